"""A probe's result: its tables, its chart, and the fitted probes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ...system.errors import InputError, require_choice
from ..common.result import Result
from ..common.sentences import highest, named_site, scope, with_interval
from .solvers.fits import powers

if TYPE_CHECKING:
    import altair as alt

SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("score", "ci_low", "ci_high", "control", "baseline", "ceiling", "penalty"), pl.Float64),
    "degree": pl.Int64,
    "polynomial": pl.List(pl.Float64),
}
METRICS = {"r2": "R²", "variance_explained": "a share of variance of"}


def array_name(site: Site, part: int, name: str) -> str:
    return f"{site}/{part}/{name}"


@dataclass(frozen=True)
class FittedProbe:
    """A probe on raw activations: `values @ weights + bias`. A reverse probe goes the other way."""

    kind: str
    classes: list[Any]
    weights: np.ndarray
    """(width, k): one column for a number, one for each class, or for a reverse probe one for each power."""
    bias: np.ndarray
    scaling: np.ndarray | None = None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Predictions (n,) or class scores (n, classes); for a reverse probe, activations for label values."""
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
        return scores if self.classes else scores[..., 0]


class ProbeResult(Result):
    kind = "probe"
    title = "Probe"
    caption = (
        "The score on samples that the probe was not fitted on. It means something only above the other "
        "lines: what the tokens give with no model, and what shuffled labels give. No function of the "
        "activation can pass the ceiling. A peak is the best of many sites, so it is slightly optimistic."
    )
    order = 2
    about = "target"
    shown = ("probe_results",)

    @property
    def function_name(self) -> str:
        return "apply_probe" if "probe" in self.params else "probe"

    @property
    def sites(self) -> list[Site]:
        return [Site(*pair) for pair in self.table.select("site", "layer").unique(maintain_order=True).rows()]

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        if len(self.saved) > 1 or self.params.get("given") or "probe" in self.params:
            raise InputError("Only a probe of one run, without --given, has fitted weights that apply alone.")
        return self.saved[0].arrays()

    def fitted(self, site: str, layer: int, *, by: Any = None) -> FittedProbe:
        """The probe at a site, and for a probe that was split `by` a label, at this value of it."""
        require_choice("site of this probe", str(Site(site, layer)), map(str, self.sites))
        values = self.summary["by_values"]
        if self.params["by"]:
            by = by if isinstance(by, bool | int | float | None) else str(by)
            require_choice(f"value of {self.params['by']} for this probe", by, values)
        prefix = array_name(Site(site, layer), values.index(by) if self.params["by"] else 0, "")
        names = [name for name in ("weights", "bias", "scaling") if prefix + name in self._arrays]
        return FittedProbe(
            self.params["kind"], self.summary["classes"], *(self._arrays[prefix + name] for name in names)
        )

    def displays(self) -> list[pl.DataFrame]:
        (table,) = super().displays()
        if "polynomial" in table.columns:
            terms = [
                " ".join(f"{c:+.3g}·t^{power}" if power else f"{c:+.3g}" for power, c in enumerate(each))
                for each in table["polynomial"]
            ]
            table = table.with_columns(polynomial=pl.Series(terms))
        return [table.drop("target")]

    def sentence(self) -> str:
        params, table = self.params, self.table
        best = highest(table.filter(metric=table["metric"][0]), "score")
        if best["score"] is None:
            return f"A saved probe predicted {params['target']} for {best['n']:,} samples."
        beside = [
            f"{name} {best[column]:z.2f}"
            for column, name in (
                ("baseline", "inputs alone"),
                ("control", "shuffled labels"),
                ("ceiling", "ceiling"),
            )
            if best[column] is not None
        ]
        return (
            f"{'A saved' if 'probe' in params else 'A'} {params['kind']} probe for {params['target']} at "
            f"{params['at']}{scope(params)} peaks at "
            f"{METRICS.get(best['metric'], best['metric'])} {with_interval(best)}, at {named_site(best)}"
            f"{' for one value of ' + params['by'] if params['by'] else ''}; {', '.join(beside)}."
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import probe_chart

        depths = {each.record.run: each.record.summary["n_layers"] for each in self.saved}
        return probe_chart(self.table, self.params, depths)
