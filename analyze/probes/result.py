"""A probe's result: its tables, its chart, and the fitted probes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from ...schemas.findings import Finding
from ...schemas.sites import Site, from_the_end, make_site, site_of
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ..common.overview import Overview, by_site, renamed, sliced
from ..common.result import Result
from ..common.samples import by_column, site_keys
from ..common.sentences import capitalised
from .findings import HEADLINES, NAMES, SERIES, of_one, of_slices
from .solvers.fits import powers

if TYPE_CHECKING:
    import altair as alt

SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("score", "ci_low", "ci_high", "p_value", "chance", "control", "baseline"), pl.Float64),
    "baseline_kind": pl.String,
    **dict.fromkeys(("margin", "margin_low", "margin_high", "ceiling", "penalty"), pl.Float64),
    "degree": pl.Int64,
    "polynomial": pl.List(pl.Float64),
}
HEADLINE = pl.col("metric").is_in(list(HEADLINES))
HIGHEST_DEGREE = pl.col("degree").eq_missing(pl.col("degree").max())


def results_table(lines: list[dict[str, Any]]) -> pl.DataFrame:
    table = pl.DataFrame(lines, schema_overrides=SCHEMA, infer_schema_length=None)
    first = [*table.columns[: table.columns.index("site")], *site_keys(table)]
    return table.select(*first, pl.exclude(first))


def best_table(best: pl.DataFrame, results: pl.DataFrame, by: str | None) -> pl.DataFrame:
    """A best site takes the least p-value of its sweep, and the control of the site that it names."""
    keys = ["metric", "degree", *([by_column(by)] if by else [])]
    known = results.select(*keys, *site_keys(results), "control", pl.col("p_value").min().over(keys))
    joined = best.drop("control", "p_value").join(
        known, on=[*keys, *site_keys(best)], nulls_equal=True, maintain_order="left"
    )
    return joined.select(best.columns).drop("penalty", "polynomial")


def array_name(site: Site, part: int, name: str) -> str:
    return f"{site}/{part}/{name}"


@dataclass(frozen=True)
class FittedProbe:
    """A probe on raw activations: `values @ weights + bias`. A reverse probe goes the other way."""

    kind: str
    classes: list[Any]
    weights: np.ndarray
    """(width, k): one column for a number; or one for each class, dimension of a vector, or power."""
    bias: np.ndarray
    scaling: np.ndarray | None = None
    log_prior: np.ndarray | None = None
    """For a logistic probe, how common each class was in training."""
    spans: np.ndarray | None = None
    """Along its directions, in training: the gap between each class's mean and the rest's, or one deviation."""

    def __call__(self, values: np.ndarray, balanced: bool = False) -> np.ndarray:
        """Predictions (n,) or class scores (n, classes); for a reverse probe, activations for label values.

        `balanced` scores are those of `balanced_accuracy`: as if the classes were equally common.
        """
        if self.kind == "reverse":
            if self.classes:
                for value in set(np.asarray(values).tolist()):
                    require_choice("class", value, self.classes)
                basis = np.eye(len(self.classes))[
                    [self.classes.index(value) for value in np.asarray(values).tolist()]
                ]
            else:
                assert self.scaling is not None
                basis = powers(np.asarray(values, float), self.weights.shape[1], *self.scaling)
            return basis @ self.weights.T + self.bias
        if values.shape[-1] != len(self.weights):
            raise InputError(f"The probe takes vectors of width {len(self.weights)}, not {values.shape[-1]}.")
        scores = values @ self.weights + self.bias
        if balanced and self.log_prior is not None:
            scores -= self.log_prior
        return scores if self.classes or scores.shape[-1] > 1 else scores[..., 0]


class ProbeResult(Result):
    kind = "probe"
    title = "Probe"
    caption = (
        "The score on samples that the probe was not fitted on. It means something only above the other lines: what "
        "the same probe reads from the inputs with no model, and what it does with shuffled labels."
    )
    order = 2
    version = 2
    about = "target"
    shown = ("probe_results", "probe_best")

    @classmethod
    def find(cls, run: Run, wanted: Result | str) -> Self:
        """For the commands that apply a probe, or steer by it."""
        found = super().find(run, wanted)
        if "dimensions" in found.summary:
            raise InputError(f"{found.id} predicts a vector. Use its result's `fitted` from Python.")
        return found

    @property
    def function_name(self) -> str:
        return "apply_probe" if "probe" in self.params else "probe"

    @property
    def sites(self) -> list[Site]:
        return list(
            map(site_of, self.table.select(site_keys(self.table)).unique(maintain_order=True).to_dicts())
        )

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        if len(self.saved) > 1 or self.params.get("given") or "probe" in self.params:
            raise InputError("Only a probe of one run, without --given, has fitted weights that apply alone.")
        return self.saved[0].arrays()

    def fitted(self, site: str, layer: int, head: int | None = None, *, by: Any = None) -> FittedProbe:
        """The probe at a site, and for a probe that was split `by` a label, at this value of it."""
        chosen = make_site(site, from_the_end(layer, self.summary.get("n_layers", 0)), head)
        require_choice("site of this probe", str(chosen), map(str, self.sites))
        values = self.summary["by_values"]
        if self.params["by"]:
            by = by if isinstance(by, bool | int | float | None) else str(by)
            require_choice(f"value of {self.params['by']} for this probe", by, values)
        prefix = array_name(chosen, values.index(by) if self.params["by"] else 0, "")
        own = {
            name.removeprefix(prefix): each for name, each in self._arrays.items() if name.startswith(prefix)
        }
        return FittedProbe(self.params["kind"], self.summary["classes"], **own)

    def displays(self) -> list[pl.DataFrame]:
        table, *best = super().displays()
        if "polynomial" in table.columns:
            terms = [
                " ".join(
                    f"{c:+.3g}·t^{power}" if power else f"{c:+.3g}" for power, c in enumerate(each or [])
                )
                for each in table["polynomial"].to_list()
            ]
            table = table.with_columns(polynomial=pl.Series(terms))
        return [each.drop("target") for each in (table, *(best if len(self.sites) > 1 else []))]

    @cached_property
    def best(self) -> pl.DataFrame:
        """The rows of `probe_best` that a sentence rests on: one for each run and value of `by`."""
        return self["probe_best"].filter(HEADLINE, HIGHEST_DEGREE)

    @property
    def _scored(self) -> bool:
        return "probe_best" in self.tables and bool(self.best["score"].count())

    def conclude(self) -> Finding:
        params = self.params
        if not self._scored:
            return Finding(f"A probe predicted {params['target']} for {self.table['n'][0]:,} samples.")
        if self.best.height > 1:
            return of_slices(self.best, params, len(self.saved))
        elsewhere = (params.get("test_where") or "probe" in params) and len(self.summary["classes"]) == 2
        auroc = next(
            self["probe_best"].filter(pl.lit(bool(elsewhere)), metric="auroc").iter_rows(named=True), None
        )
        return of_one(
            self.best.row(0, named=True), auroc, self.table.filter(HEADLINE, HIGHEST_DEGREE), params
        )

    def overview(self) -> Overview:
        if not self._scored:
            return super().overview()
        best, by = self.best, self.params["by"]
        title = f"{capitalised(NAMES[best['metric'][0]])} at {self.params['at']}"
        if best.height == 1:
            rows = self.table.filter(HEADLINE, HIGHEST_DEGREE)
            return by_site(title, rows, SERIES, chosen=best.row(0, named=True))
        best, names = sliced(best, by)
        keys = ["run"] * (len(self.saved) > 1) + ["layer", "head", "site"]
        rows = renamed(best, names | {name: name for name in keys} | SERIES)
        return Overview(f"{title}, each at a site chosen on other samples", rows, "probe", ranked=False)

    def details(self) -> list[pl.DataFrame]:
        """Without `p_value`, which is of a test of its own, and can be small beside a score at chance."""
        table = self.displays()[0].sort(~HEADLINE, "metric", maintain_order=True)
        table = table.drop(
            "p_value", "penalty", "baseline_kind", "margin", "margin_low", "margin_high", strict=False
        )
        return [
            table.rename({old: new for old, new in SERIES.items() if new not in table.columns}, strict=False)
        ]

    def counts(self) -> str | None:
        if not self._scored or self.best.height > 1 or "probe" in self.params:
            return None
        return f"{self.best['n'][0]:,} samples were scored, each by a probe that was fitted without it."

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import predictions_chart, probe_chart

        if "probe" in self.params and "error" not in (predictions := self["probe_predictions"]).columns:
            return predictions_chart(predictions, self.params["target"])
        depths = {each.record.run: each.record.summary["n_layers"] for each in self.saved}
        return probe_chart(self.table, self.params, depths)
