"""`pca`: the directions in which a site varies most."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import polars as pl
from scipy.linalg import eigh

from ...schemas import options as o
from ...schemas.findings import Finding, Support
from ...schemas.options import Flag, Options
from ...schemas.sites import Site, format_numbers, make_site, site_of
from ...store.runs import KEY, Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.terminal import track
from ..common.asking import analysis
from ..common.intervals import ratio
from ..common.outliers import first_token_note
from ..common.overview import Overview, by_site
from ..common.result import Computed, Result, fingerprint
from ..common.samples import choose_samples, drop_missing, site_keys, with_site
from ..common.sentences import named_site, scope, short_site, span
from ..probes.features import Features, site_features
from .points import Color, PictureLayers, colouring, pictured_layers

if TYPE_CHECKING:
    import altair as alt

MAX_POINTS = 20_000


class Components(NamedTuple):
    """Call it on activations (n, width) for their coordinates (n, components)."""

    mean: np.ndarray
    axes: np.ndarray
    """(components, width), of length 1, each with its largest entry positive."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) @ self.axes.T


def principal_axes(features: Features, count: int) -> Components:
    """Exact, through the covariance; or with fewer samples than dimensions, through the samples themselves."""
    mean = features.mean()
    if features.n < features.width:
        axes = np.linalg.svd(features.dense() - mean, full_matrices=False)[2][:count]
    else:
        scatter = np.zeros((features.width, features.width))
        for _, values in features.blocks():
            centred = values - mean
            scatter += centred.T @ centred
        axes = eigh(scatter, subset_by_index=(features.width - count, features.width - 1))[1].T[::-1]
    return Components(mean, axes * np.sign(axes[np.arange(count), np.abs(axes).argmax(1)])[:, None])


class PcaResult(Result):
    kind = "pca"
    title = "PCA"
    caption = (
        "Each point is a sample, on the two directions of most variance; hover to see its prompt. A label that "
        "does not show here may still lie in a direction of less variance: try a probe."
    )
    order = 3
    about = "color"
    shown = ("pca_results",)

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self.saved[0].arrays()

    def fitted(self, site: str, layer: int, head: int | None = None) -> Components:
        chosen = make_site(site, layer, head)
        require_choice(
            "site of this result", str(chosen), (str(site_of(row)) for row in self.planes.to_dicts())
        )
        return Components(*(self._arrays[f"{chosen}/{name}"] for name in Components._fields))

    @property
    def planes(self) -> pl.DataFrame:
        """For each site, the shares of the first two components together."""
        first = self.table.filter(pl.col("component") <= 2).group_by(
            site_keys(self.table), maintain_order=True
        )
        shares = pl.col("explained", "fitted_explained")
        return first.agg(pl.when(shares.count() > 0).then(shares.sum()), pl.first("n"))

    def displays(self) -> list[pl.DataFrame]:
        (table,) = super().displays()
        return [table if self.summary["apart"] else table.drop("fitted_explained", "n_fitted", strict=False)]

    def _sentence(self) -> str:
        planes = self.planes
        place = named_site(planes.row(0, named=True)) if planes.height == 1 else f"{planes.height} sites"
        text = (
            f"The first two components hold {span(planes['explained'], '.0%')} of the variance at {self.params['at']}"
            f"{scope(self.params)}, in {place}."
        )
        if self.summary["apart"]:
            text += f" In the samples that they were fitted on, they hold {span(planes['fitted_explained'], '.0%')}."
        return text

    def conclude(self) -> Finding:
        planes = self.planes
        place = short_site(planes.row(0, named=True)) if planes.height == 1 else f"{planes.height} sites"
        return Finding(
            self._sentence(),
            Support.DESCRIBED,
            f"The activations at `{self.params['at']}` are drawn on their two main directions, in {place}.",
            span(planes["explained"], ".0%"),
            "of their variance is in the picture",
        )

    def overview(self) -> Overview:
        names = {"fitted_explained": "where fitted"} if self.summary["apart"] else {}
        return by_site(
            "The share in the first two components", self.planes, {"explained": "variance"} | names, ".0%"
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import pca_chart

        return pca_chart(self["pca_points"], self.table, self.params, self.summary["apart"])


class PcaOptions(Options):
    color: Color = None
    at: o.At = "last"
    where: o.Where = None
    sites: o.Sites = None
    layers: PictureLayers = None
    heads: o.Heads = None
    components: Annotated[int, Flag("How many components to keep.", "N")] = 10
    fit_where: Annotated[str | None, Flag("Fit on these samples, and show those of --where.", "SQL")] = None
    fit_run: Annotated[str | None, Flag("Fit on this run of the store, and show the other.", "NAME")] = None
    seed: o.Seed = 0


@analysis(PcaOptions)
def pca(run: Run, options: PcaOptions) -> PcaResult:
    """Project sites on their principal components; by default those of the first, middle and last layers."""
    require_at_least(2, components=options.components)
    kept, notes = pictured_layers(run, options.layers, options.heads), []
    chosen = run.sweep_heads(options.sites, kept, options.heads)
    index = drop_missing(
        choose_samples(run, options.at, options.where, [options.color]), [options.color], notes
    )
    source = run if options.fit_run is None else Run.open(run.store, options.fit_run)
    apart = options.fit_run is not None or options.fit_where is not None
    fitting = choose_samples(source, options.at, options.fit_where, []) if apart else index
    if min(index.height, fitting.height) < 3:
        raise InputError(f"PCA needs 3 samples or more, and has {min(index.height, fitting.height)}.")
    for site in chosen:
        if source.width_of(site) != run.width_of(site):
            raise InputError(
                f"The runs differ in the width of {site.name}, so one cannot be shown on the other's axes."
            )
    if source.manifest.settings.weights != run.manifest.settings.weights:
        notes.append(
            f"{options.fit_run} has other weights, so its directions may mean something else in {run.name}."
        )
    params = options.saved() | {"layers": format_numbers(kept)}

    def compute() -> Computed:
        drawn = np.sort(np.random.default_rng(options.seed).permutation(index.height)[:MAX_POINTS])
        if len(drawn) < index.height:
            notes.append(
                f"pca_points has {MAX_POINTS:,} of the {index.height:,} samples. The variances are of all."
            )
        samples = index.select(*KEY, "prompt", **colouring(index, options.color))[drawn]
        results, points, arrays = [], [], {}
        for site in track(chosen, f"PCA of {run.name}"):
            fitted_on = _features(source, site, fitting)
            fit = principal_axes(fitted_on, min(options.components, fitted_on.n - 1, fitted_on.width))
            own = _Spread.of(fit, fitted_on)
            shown = _Spread.of(fit, _features(run, site, index)) if apart else own
            notes.extend(first_token_note(fitting, own.squares, named_site(site.columns)))
            lines = pl.DataFrame({"component": np.arange(1, len(fit.axes) + 1), "variance": shown.variances})
            lines = lines.with_columns(
                explained=shown.shares,
                cumulative=shown.shares.cumsum(),
                n=pl.lit(index.height, pl.Int64),
                fitted_explained=own.shares,
                n_fitted=pl.lit(fitting.height, pl.Int64),
            )
            results.append(with_site(lines.fill_nan(None), site).select(*site.columns, *lines.columns))
            coordinates: dict[str, Any] = {f"pc{k}": each for k, each in enumerate(shown.places[drawn].T, 1)}
            points.append(with_site(samples, site).with_columns(**coordinates))
            arrays |= {f"{site}/{name}": each for name, each in fit._asdict().items()}
        tables = {
            "pca_results": pl.concat(results, how="diagonal"),
            "pca_points": pl.concat(points, how="diagonal"),
        }
        return Computed(tables, {"apart": apart}, notes, arrays)

    key = [fingerprint(index, *KEY), source.id, fingerprint(fitting, *KEY)]
    return PcaResult.obtain(run, params, key, compute, options.recompute, chosen).announce()


def _features(run: Run, site: Site, index: pl.DataFrame) -> Features:
    return next(site_features(run, site, index, [np.arange(index.height)]))


class _Spread(NamedTuple):
    """Some samples on some components. Their variances are about their own mean."""

    places: np.ndarray
    squares: np.ndarray
    """Each sample's squared distance from that mean."""

    @classmethod
    def of(cls, fit: Components, features: Features) -> "_Spread":
        mean, places, squares = features.mean(), np.empty((features.n, len(fit.axes))), np.empty(features.n)
        for lines, values in features.blocks():
            places[lines], squares[lines] = fit(values), np.square(values - mean).sum(1)
        return cls(places, squares)

    @property
    def variances(self) -> np.ndarray:
        return self.places.var(0, ddof=1)

    @property
    def shares(self) -> np.ndarray:
        """NaN where all the samples are one vector."""
        return ratio(self.variances, np.array(self.squares.sum() / (len(self.squares) - 1)))
