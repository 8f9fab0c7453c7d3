"""The result of `evidence`: its conclusion, and the sentence that says it."""

from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.result import Result
from ...analyze.common.sentences import figure, named_site, p_text, with_interval
from ...schemas.findings import Finding, Support
from .causal import CARRIED, UNSHOWN, UNTESTABLE, USED
from .inquiry import FAILS, PASSES, VALUE_EDIT

if TYPE_CHECKING:
    import altair as alt

INPUT_TESTS = ("beats the inputs", "adds to the inputs and the answer")
SCHEMA: dict[str, Any] = {
    "criterion": pl.Int64,
    **dict.fromkeys(("test", "verdict", "site"), pl.String),
    "layer": pl.Int64,
    "metric": pl.String,
    **dict.fromkeys(("score", "ci_low", "ci_high", "control"), pl.Float64),
    "n": pl.Int64,
    **dict.fromkeys(("detail", "at"), pl.String),
    **dict.fromkeys(("strength", "p_value", "near_miss", "whole"), pl.Float64),
}


class EvidenceResult(Result):
    kind = "evidence"
    marks_option = "at"
    title = "Evidence"
    caption = (
        "Used: an edit that knows only the label's value gives the counterfactual answer, above random edits, at a "
        "site where the answer is not yet formed. Carried: only a donor's activations do, so the site holds the label "
        "or what determines it. Places are chosen on half of the groups, and scored on the other half. Criteria 1 to 3 "
        "describe, and have no veto."
    )
    order = 0
    about = "target"
    version = 4
    shown = ("evidence_results", "evidence_outcomes")

    def _sentence(self) -> str:
        question, conclusion = f"Is {self.params['target']} used?", self.summary["conclusion"]
        if conclusion == UNTESTABLE:
            return f"{question} Not testable: {self.summary['reason'].rstrip('.')}."
        edits = self.table.filter(criterion=4)
        edit = edits.row(by_predicate=pl.col("test") == VALUE_EDIT, named=True)
        tried = f"No value edit was scored: {edit['detail']}." if edit["site"] is None else _found(edit)
        if conclusion == UNSHOWN:
            return f"{question} Not shown at these sites. {tried}"
        if conclusion == CARRIED:
            found = _found(edits.filter(verdict=PASSES).row(0, named=True))
            return f"{question} Carried: a site holds it or what determines it; use is not shown. {found} {tried}"
        tied = self.table.filter(pl.col("test").is_in(INPUT_TESTS), verdict=FAILS).height
        rival = f", apart from {self.params['rival']}" if self.params["rival"] else ""
        return f"{question} Used{rival}{', and not separable from the inputs by a probe' if tied else ''}. {tried}"

    @property
    def _decisive(self) -> dict[str, Any] | None:
        """The edit that the conclusion rests on, if one was scored."""
        edits = self.table.filter(criterion=4).drop_nulls("score")
        carried = self.summary["conclusion"] == CARRIED
        lines = edits.filter(verdict=PASSES) if carried else edits.filter(test=VALUE_EDIT)
        return lines.row(0, named=True) if lines.height else None

    def conclude(self) -> Finding:
        target, conclusion, row = f"`{self.params['target']}`", self.summary["conclusion"], self._decisive
        sentence, limit = self._sentence(), self.summary["reason"]
        if conclusion == UNTESTABLE:
            headline = f"Whether the model uses {target} could not be tested."
            return Finding(sentence, Support.NOT_SHOWN, headline, limited_by=limit)
        if row is None:
            return Finding(
                sentence, Support.NOT_SHOWN, f"The model is not shown to use {target}.", limited_by=limit
            )
        if row["metric"] == "progress":
            number = figure(row["score"])
            of = f"of the way to the answer for the new value; random edits {figure(row['control'])}"
        else:
            number = f"{row['score']:.0%}"
            of = f"of {row['n']} edited prompts give the answer for the new value; random edits {row['control']:.0%}"
        support, headline = {
            USED: (
                Support.USED,
                f"The model uses {target}, or what goes with it: editing it in layer {row['layer']} can change the "
                "answer to match.",
            ),
            CARRIED: (
                Support.EDITED,
                f"Layer {row['layer']} carries {target}, or what determines it. Its use is not shown.",
            ),
            UNSHOWN: (Support.NOT_SHOWN, f"The model is not shown to use {target} at the sites tried."),
        }[conclusion]
        figures = (row[name] for name in ("score", "ci_low", "ci_high", "control", "p_value"))
        return Finding(
            sentence,
            support,
            headline,
            number,
            of,
            f"{row['metric']}, by a {row['test']}",
            *figures,
            limited_by=limit,
        )

    def lead_chart(self) -> "alt.TopLevelMixin":
        from ...analyze.common.drawing import titled
        from .chart import outcomes_panel

        row = self._decisive
        if (
            not row
            or "evidence_outcomes" not in self.tables
            or row["test"] not in self["evidence_outcomes"]["method"]
        ):
            return self.chart()
        panel = outcomes_panel(self["evidence_outcomes"].filter(method=row["test"]))
        return titled(panel, f"After {self.params['target']} is edited at {row['at']}, in {named_site(row)}")

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import evidence_chart

        outcomes, sites = (
            self[name] if name in self.tables else None for name in ("evidence_outcomes", "evidence_sites")
        )
        return evidence_chart(self.table, outcomes, sites, self.params["target"], self.summary["conclusion"])


def _found(row: dict[str, Any]) -> str:
    strength = f" of strength {row['strength']:g}" if row["strength"] else ""
    if row["metric"] == "progress":
        score = f"makes progress of {with_interval(row)} toward the counterfactual"
        score += f"; random edits {figure(row['control'])}"
    else:
        score = f"gives the counterfactual in {with_interval(row, form='.0%')} of {row['n']} cases"
        score += f"; random edits in {row['control']:.0%}"
    p_value = "" if row["p_value"] is None else f" ({p_text(row['p_value'])})"
    near = "" if row["near_miss"] is None else f"; an edit aimed at the next value in {row['near_miss']:.0%}"
    failure = "" if row["verdict"] == PASSES else f" That is {row['detail']}."
    return f"A {row['test']}{strength} at {row['at']}, in {named_site(row)}, {score}{p_value}{near}.{failure}"
