"""The result of `evidence`: its conclusion, and the sentence that says it."""

from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.result import Result
from ...analyze.common.sentences import figure, named_site, p_text, with_interval
from ...schemas.findings import Finding, Support
from .conclusions import CARRIED, UNSHOWN, UNTESTABLE, USED
from .inquiry import APART, PASSES, VALUE_EDIT
from .limits import ACROSS, ANSWERING, EARLIER

if TYPE_CHECKING:
    import altair as alt

SCOPES = {
    ACROSS: "one edit gives each question its own new answer",
    EARLIER: "later layers carry it from an earlier token to the answer",
    ANSWERING: "later layers read it at the token that answers",
}
SCHEMA: dict[str, Any] = {
    "criterion": pl.Int64,
    **dict.fromkeys(("test", "verdict", "site"), pl.String),
    "layer": pl.Int64,
    "metric": pl.String,
    **dict.fromkeys(("score", "ci_low", "ci_high", "control"), pl.Float64),
    "n": pl.Int64,
    **dict.fromkeys(("detail", "at"), pl.String),
    **dict.fromkeys(("strength", "p_value", "near_miss", "whole", "unedited", "direct"), pl.Float64),
}


class EvidenceResult(Result):
    kind = "evidence"
    marks_option = "at"
    title = "Evidence"
    caption = (
        "Used: an edit that knows only the label's value brings the counterfactual answer, above random edits, at a "
        "site where the answer is not yet formed. Carried: only a donor's activations do, so the site holds the label "
        "or what determines it. Places are chosen on half of the groups, and scored on the other half. Criteria 1 to 3 "
        "describe, and have no veto."
    )
    order = 0
    about = "target"
    version = 5
    shown = ("evidence_results", "evidence_outcomes")

    def _sentence(self) -> str:
        question, conclusion = f"Is {self.params['target']} used?", self.summary["conclusion"]
        if conclusion == UNTESTABLE:
            return f"{question} Not testable: {self.summary['reason'].rstrip('.')}."
        edits = self.table.filter(criterion=4)
        edit = edits.row(by_predicate=pl.col("test") == VALUE_EDIT, named=True)
        tried = f"No value edit was scored: {edit['detail']}." if edit["site"] is None else _found(edit)
        limit, apart = self.summary["limit"], edits.filter(pl.col("test").str.starts_with(APART))
        for row in apart.drop_nulls("score").to_dicts():
            rival = row["test"].removeprefix(APART)
            tried += (
                f" Without what {rival} accounts for, the edit scores {with_interval(row, form=_form(row))}."
            )
        if conclusion == UNSHOWN:
            return f"{question} Not shown at these sites. {tried} {limit}"
        if conclusion == CARRIED:
            found = _found(edits.filter(verdict=PASSES).row(0, named=True))
            carried = "Carried: a site holds it or what determines it; use is not shown."
            return f"{question} {carried} {found} {tried} {limit}"
        return f"{question} Used: {SCOPES[self.summary['scope']]}. {tried} {limit}"

    @property
    def _decisive(self) -> dict[str, Any] | None:
        """The edit that the conclusion rests on, if one was scored."""
        edits = self.table.filter(criterion=4).drop_nulls("score")
        carried = self.summary["conclusion"] == CARRIED
        lines = edits.filter(verdict=PASSES) if carried else edits.filter(test=VALUE_EDIT)
        return lines.row(0, named=True) if lines.height else None

    def conclude(self) -> Finding:
        target, conclusion, row = f"`{self.params['target']}`", self.summary["conclusion"], self._decisive
        sentence, limit = self._sentence(), self.summary["limit"]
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
            number, verb = f"{row['score']:.0%}", "give" if row["unedited"] is None else "prefer"
            of = f"of {row['n']} edited prompts {verb} the answer for the new value; random edits {row['control']:.0%}"
        what = "the answer that goes with it" if self.summary["scope"] == ANSWERING else "what goes with it"
        support, headline = {
            USED: (
                Support.USED,
                f"The model uses {target}, or {what}: editing it in layer {row['layer']} can change the answer to "
                "match.",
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
        panel = outcomes_panel(self["evidence_outcomes"].filter(method=row["test"]), row["unedited"])
        return titled(panel, f"After {self.params['target']} is edited at {row['at']}, in {named_site(row)}")

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import evidence_chart

        outcomes, sites = (
            self[name] if name in self.tables else None for name in ("evidence_outcomes", "evidence_sites")
        )
        return evidence_chart(self.table, outcomes, sites, self.params["target"], self.summary["conclusion"])


def _form(row: dict[str, Any]) -> str:
    return ".2f" if row["metric"] == "progress" else ".0%"


def _found(row: dict[str, Any]) -> str:
    strength = f" of strength {row['strength']:g}" if row["strength"] else ""
    if row["metric"] == "progress":
        score = f"makes progress of {with_interval(row)} toward the counterfactual"
        score += f"; random edits {figure(row['control'])}"
    else:
        verb = (
            "gives the counterfactual"
            if row["unedited"] is None
            else "makes the model prefer the counterfactual"
        )
        score = f"{verb} in {with_interval(row, form='.0%')} of {row['n']} cases; random edits in {row['control']:.0%}"
    p_value = "" if row["p_value"] is None else f" ({p_text(row['p_value'])})"
    near = "" if row["near_miss"] is None else f"; an edit aimed at the next value in {row['near_miss']:.0%}"
    near += "" if row["unedited"] is None else f"; no edit in {row['unedited']:.0%}"
    near += "" if row["direct"] is None else f"; its direct effect on the logits in {row['direct']:.0%}"
    failure = "" if row["verdict"] == PASSES else f" That is {row['detail']}."
    return f"A {row['test']}{strength} at {row['at']}, in {named_site(row)}, {score}{p_value}{near}.{failure}"
