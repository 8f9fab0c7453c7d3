"""`umap`: a picture of some sites, with a cluster score from the space that they really live in."""

import warnings
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from ...schemas import options as o
from ...schemas.findings import Finding, Support
from ...schemas.options import Flag, Options
from ...schemas.sites import Site, format_numbers
from ...store.runs import Run
from ...system.errors import require_at_least
from ...system.terminal import track
from ..common.asking import analysis
from ..common.fitted_on import held_out
from ..common.intervals import Bootstrap, interval, number
from ..common.near_duplicates import with_near_duplicates
from ..common.overview import Overview, by_site
from ..common.result import Computed, Result, fingerprint
from ..common.samples import (
    choose_samples,
    codes,
    distinct_rows,
    drop_missing,
    related,
    with_site,
)
from ..common.sentences import figure, interval_text, named_site, with_interval
from ..common.statistics import held_out_half
from ..common.subspaces import Subspaces
from .points import Color, PictureLayers, colouring, pictured_layers

if TYPE_CHECKING:
    import altair as alt

MIN_POINTS = 16
SCORED_SAMPLES = 2000


class UmapResult(Result):
    kind = "umap"
    title = "UMAP"
    caption = (
        "Each point is a distinct activation; hover to see a prompt. Distances between clusters mean "
        "little, so trust the silhouette, which is computed before embedding: 1 is perfect separation, and "
        "0 none."
    )
    order = 3
    about = "color"
    version = 3
    shown = ("umap_results",)

    def conclude(self) -> Finding | None:
        if not (best := self.summary.get("best")):
            return None
        chosen = " (chosen on half of the samples, and scored on the others)" * (self.table.height > 1)
        return Finding(
            f"Clusters by {self.params['color']} at {self.params['at']} are clearest at {named_site(best)}{chosen}: "
            f"silhouette {with_interval(best, 'silhouette')}; shuffled labels {best['control']:z.2f}.",
            Support.DESCRIBED,
            f"The activations at `{self.params['at']}` are drawn by `{self.params['color']}`"
            + f", and are furthest apart in {named_site(best)}" * (self.table.height > 1)
            + ".",
            figure(best["silhouette"]),
            f"is their silhouette{interval_text(best)}, where 1 is perfect separation; shuffled labels give "
            f"{best['control']:z.2f}",
            measure="silhouette",
            estimate=best["silhouette"],
            **{name: best[name] for name in ("ci_low", "ci_high", "control")},
            caveat="That is on the half of the samples that did not choose this site. The chart's figures are on all."
            * (self.table.height > 1),
        )

    def overview(self) -> Overview:
        if not self.summary.get("best"):
            return super().overview()
        return by_site(
            "On all the samples", self.table, {"silhouette": "silhouette", "control": "shuffled labels"}
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import umap_chart

        return umap_chart(self["umap_points"], self.table, self.params)


class UmapOptions(Options):
    color: Color = None
    at: o.At = "last"
    where: o.Where = None
    sites: o.Sites = None
    layers: PictureLayers = None
    heads: o.Heads = None
    neighbors: Annotated[int, Flag("The size of UMAP's neighbourhoods.")] = 15
    subspace: o.Subspace = None
    seed: o.Seed = 0
    other_model: o.OtherModel = False


@analysis(UmapOptions)
def umap(run: Run, options: UmapOptions) -> UmapResult:
    """Embed sites in two dimensions, side by side; by default those of the first, middle and last layers."""
    sites, layers = options.sites, options.layers
    require_at_least(2, neighbors=options.neighbors)
    if within := Subspaces.find(run, options.subspace, options.other_model):
        sites, layers = within.defaults(sites, layers)
    (run,) = (
        with_near_duplicates([run], {"at": options.at, "where": options.where, "target": options.color})
        if options.color
        else [run]
    )
    kept = pictured_layers(run, layers, options.heads)
    chosen, notes = run.sweep_heads(sites, kept, options.heads), []
    index = drop_missing(
        choose_samples(run, options.at, options.where, [options.color]), [options.color], notes
    )
    params = options.saved("subspace", sites=sites, layers=layers) | {"layers": format_numbers(kept)}
    bases = {site: within.basis(site, options.at) for site in chosen} if within else {}
    if within:
        params["subspace"], index = within.name, held_out(run, index, within.record, within.arrays)

    def compute() -> Computed:
        groups = related(run, index, options.at, None)
        choosing = ~held_out_half(groups, options.seed)
        done = [
            _embed_site(run, site, index, bases.get(site), params, notes, choosing)
            for site in track(chosen, f"UMAP of {run.name}")
        ]
        floats: dict[str, Any] = dict.fromkeys(("silhouette", "ci_low", "ci_high", "control"), pl.Float64)
        results = pl.DataFrame(
            [each.line for each in done], schema_overrides=floats, infer_schema_length=None
        )
        return Computed(
            {
                "umap_results": results,
                "umap_points": pl.concat((each.points for each in done), how="diagonal"),
            },
            {"best": _best(done)},
            notes,
        )

    return UmapResult.obtain(
        run, params, fingerprint(index, "example_id", "position"), compute, options.recompute, chosen
    ).announce()


class Embedded(NamedTuple):
    line: dict[str, Any]
    points: pl.DataFrame
    halves: list[dict[str, float | None]]
    """The scores of the samples that choose a site, and of the others."""


def _best(done: list[Embedded]) -> dict[str, Any] | None:
    """The highest of several scores is too high, so the site is scored on samples that did not choose it."""
    if len(done) == 1:
        return None if done[0].line["silhouette"] is None else done[0].line
    scored = [each for each in done if all(half.get("silhouette") is not None for half in each.halves)]
    best = max(scored, key=lambda each: each.halves[0]["silhouette"] or 0, default=None)
    return best and best.line | best.halves[1]


def embed(distinct: np.ndarray, neighbors: int, seed: int) -> tuple[np.ndarray, str]:
    """(n, 2) for vectors that all differ, and the method that gave it."""
    if len(distinct) < MIN_POINTS:
        left, sizes, _ = np.linalg.svd(distinct - distinct.mean(0), full_matrices=False)
        return np.pad(left * sizes, ((0, 0), (0, 2)))[:, :2], "pca"
    # Starting, numba changes the number of OpenMP threads, and with it torch's rounding. This puts it back.
    with warnings.catch_warnings(), threadpool_limits(limits=None):
        warnings.simplefilter("ignore")
        from umap import UMAP

        # The spectral start fails on a graph in pieces, which tight clusters give.
        model = UMAP(
            n_neighbors=min(neighbors, len(distinct) - 1),
            init="pca" if distinct.shape[1] > 2 else "random",
            random_state=seed % 2**32,
        )
        return np.asarray(model.fit_transform(distinct)), "umap"


def cluster_score(
    distinct: np.ndarray, rows: np.ndarray, classes: np.ndarray, seed: int
) -> dict[str, float | None]:
    """The silhouette of the classes, with an interval over distinct vectors and a shuffled control."""
    from sklearn.metrics import pairwise_distances, silhouette_samples

    rng = np.random.default_rng(seed)
    lines = rng.permutation(len(rows))[:SCORED_SAMPLES]
    if not 1 < len(np.unique(classes[lines])) < len(lines):
        return {}
    used, places = np.unique(rows[lines], return_inverse=True)
    distances = pairwise_distances(distinct[used].astype(float))[np.ix_(places, places)]
    real, shuffled = (
        np.asarray(silhouette_samples(distances, labels, metric="precomputed"))
        for labels in (classes[lines], rng.permutation(classes[lines]))
    )
    scores = Bootstrap(places, seed).mean(real)
    return {"silhouette": number(scores[0]), **interval(scores), "control": number(shuffled.mean())}


def _embed_site(
    run: Run,
    site: Site,
    index: pl.DataFrame,
    basis: np.ndarray | None,
    params: dict[str, Any],
    notes: list[str],
    choosing: np.ndarray,
) -> Embedded:
    values = run.values(site, index)
    values = values if basis is None else values @ basis
    first, rows = distinct_rows(values)
    places, method = embed(values[first], params["neighbors"], params["seed"])
    if method == "pca":
        notes.append(
            f"{named_site(site.columns)} has only {len(first)} distinct vectors, so it is shown by PCA."
        )
    line = {
        **site.columns,
        "method": method,
        "n": index.height,
        "n_distinct": len(first),
    }
    line |= dict.fromkeys(("silhouette", "ci_low", "ci_high", "control"))
    colours, halves = colouring(index, params["color"]), [{}, {}]
    if params["color"]:
        classes, amount = codes(index[params["color"]]), colours["amount"].drop_nulls().to_numpy()
        if len(amount):  # a quantity is scored by its quartiles
            classes = np.searchsorted(np.quantile(amount, [0.25, 0.5, 0.75]), amount)
        line |= cluster_score(values[first], rows, classes, params["seed"])
        halves = [
            cluster_score(values[first], rows[own], classes[own], params["seed"])
            for own in (choosing, ~choosing)
        ]
    samples = index.select("example_id", "position", "prompt", **colours, point=rows)
    points = samples.group_by("point", "label", maintain_order=True).agg(
        pl.all().first(), count=pl.len().cast(pl.Int64)
    )
    x, y = places[points["point"].to_numpy()].astype(float).T
    return Embedded(line, with_site(points, site).with_columns(x=x, y=y), halves)
