"""A probe's result: its tables, its chart, and the fitted probes."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from ...schemas.findings import Finding, Support
from ...schemas.sites import Site, make_site, site_of
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ..common.result import Result
from ..common.samples import by_column, site_keys
from ..common.sentences import LEVEL, figure, named_site, p_text, scope, span, with_interval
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
HEADLINES = {
    "r2": "R²",
    "balanced_accuracy": "a balanced accuracy of",
    "variance_explained": "a share of variance of",
}
"""The metrics that a sentence or a verdict rests on. Plain accuracy would reward unequal classes."""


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


def _above_chance(row: dict[str, Any]) -> bool:
    return (
        None not in (row["p_value"], row["ci_low"])
        and row["p_value"] <= LEVEL
        and row["ci_low"] > row["chance"]
    )


def judge(row: dict[str, Any], against_inputs: bool = True) -> str:
    """What a line's p-value, interval and margin support."""
    if row["chance"] == 1:
        return "These samples are all of one class, so that cannot be told from a constant guess."
    if row["p_value"] is None:
        return "With one group of samples, it cannot be tested."
    if row["ci_high"] is not None and row["ci_high"] < row["chance"]:
        return f"That is below chance, {row['chance']:.2f}: what the probe learns does not carry over to these samples."
    if row["p_value"] > LEVEL:
        return f"That is not distinguishable from noise ({p_text(row['p_value'])}; chance is {row['chance']:.2f})."
    if not _above_chance(row):
        return (
            f"The label is related to the activations ({p_text(row['p_value'])}), but this score is not shown to "
            f"be above chance, {row['chance']:.2f}."
        )
    text = f"That is above chance ({row['chance']:.2f}; {p_text(row['p_value'])})"
    if not against_inputs or row["margin_low"] is None:
        return f"{text}."
    inputs = f"the inputs alone, which give {row['baseline']:z.3f} ({row['baseline_kind']})"
    if row["margin_low"] > 0:
        return f"{text}, and better than {inputs}, by {row['margin_low']:.2g} to {row['margin_high']:.2g}."
    return f"{text}, but {'no better' if row['margin'] <= 0 else 'not shown to be better'} than {inputs}."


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
        "The score on samples that the probe was not fitted on. It means something only above the other "
        "lines: what the tokens give with no model, and what shuffled labels give. No function of the "
        "activation can pass the ceiling. The peak of the line is the best of many, and so too high: the "
        "sentence scores a site that was chosen on other samples."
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
        chosen = make_site(site, layer, head)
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

    @property
    def best(self) -> pl.DataFrame:
        """The lines of `probe_best` that a sentence rests on: one for each run and value of `by`."""
        return self["probe_best"].filter(
            pl.col("metric").is_in(list(HEADLINES)), pl.col("degree").eq_missing(pl.col("degree").max())
        )

    def _sentence(self) -> str:
        params = self.params
        if "probe_best" not in self.tables or not (rows := self.best.drop_nulls("score").to_dicts()):
            return f"A probe predicted {params['target']} for {self.table['n'][0]:,} samples."
        subject = (
            f"{'A saved' if 'probe' in params else 'A'} {params['kind']} probe for {params['target']} at "
            f"{params['at']}{scope(params)}"
        )
        metric = HEADLINES[rows[0]["metric"]]
        if self.best.height > 1:
            return f"{subject} scores {metric} {self._of_several(rows)}"
        (row,) = rows
        place = named_site(row)
        if len(self.sites) > 1:
            often = "most often " if row["chosen_by"] < 1 else ""
            how = "did best where it was fitted" if "probe" in params else "does best on other samples"
            place = f"the site that {how} ({often}{place})"
        return f"{subject} scores {metric} {with_interval(row)} at {place}. {judge(row, params['kind'] != 'reverse')}"

    def _of_several(self, rows: list[dict[str, Any]]) -> str:
        """The end of a sentence, from the lines of `best` that have a score."""
        parts = [f"{len(self.saved)} runs"] if len(self.saved) > 1 else []
        if by := self.params["by"]:
            parts.append(f"{self.best[by_column(by)].n_unique()} values of {by}")
        scores, above = [row["score"] for row in rows], list(filter(_above_chance, rows))
        text = f"{figure(min(scores))} to {figure(max(scores))} over {' and '.join(parts)}. "
        text += f"It is shown to be above chance in {len(above)} of {self.best.height}"
        if self.params["kind"] != "reverse" and any(row["margin_low"] is not None for row in above):
            better = sum((row["margin_low"] or 0) > 0 for row in above)
            text += f", and better than the inputs alone in {better}"
        unscored = self.best.height - len(rows)
        return f"{text}; {unscored} cannot be scored." if unscored else f"{text}."

    def conclude(self) -> Finding:
        if "probe_best" not in self.tables or not (rows := self.best.drop_nulls("score").to_dicts()):
            return Finding(self._sentence())
        params, row, above = self.params, rows[0], len(list(filter(_above_chance, rows)))
        number, of = span(self.best["score"]), row["metric"].replace("_", " ").replace("r2", "R²")
        of += (
            " on a random split, where twins can flatter it"
            if params.get("cv") == "random"
            else " on new samples"
        )
        subject = f"`{params['target']}`" + (f", beyond `{params['given']}`," if params.get("given") else "")
        if (count := self.best.height) > 1:
            words = f"A probe reads {subject} above chance in {above} of {count} slices; see each for its controls."
            return Finding(self._sentence(), Support.DESCRIBED, words, number, of)
        figures = {name: row[name] for name in ("ci_low", "ci_high", "p_value")}
        found = partial(
            Finding,
            self._sentence(),
            measure=row["metric"],
            estimate=row["score"],
            control=row["chance"],
            **figures,
        )
        of += f"; chance {row['chance']:.2f}"
        if not above:
            return found(
                Support.NOT_SHOWN, f"No probe is shown to read {subject} at `{params['at']}`.", number, of
            )
        if params["kind"] == "reverse":
            return found(
                Support.READ,
                f"Part of how layer {row['layer']} varies follows {subject} at `{params['at']}`.",
                number,
                of,
            )
        words = f"A probe reads {subject} from layer {row['layer']}"
        if row["margin_low"] is None:
            return found(Support.READ, f"{words}.", number, of)
        of += f"; the inputs alone {row['baseline']:z.{3 if row['baseline'] > 0.99 else 2}f}"
        if row["margin_low"] > 0:
            return found(Support.READ, f"{words}, better than from the inputs alone.", number, of)
        how = "no better" if row["margin"] <= 0 else "is not shown to do so better"
        return found(Support.NOT_SHOWN, f"{words}, but {how} than from the inputs alone.", number, of)

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import predictions_chart, probe_chart

        if "probe" in self.params and "error" not in (predictions := self["probe_predictions"]).columns:
            return predictions_chart(predictions, self.params["target"])
        depths = {each.record.run: each.record.summary["n_layers"] for each in self.saved}
        return probe_chart(self.table, self.params, depths)
