"""The result of `evidence`: its conclusion, and the sentence that says it."""

from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.overview import Overview, renamed
from ...analyze.common.result import Result
from ...analyze.common.sentences import capitalised, figure, interval_text, named_site, p_text, with_interval
from ...schemas.findings import Finding, Support
from .conclusions import CARRIED, UNSHOWN, UNTESTABLE, USED
from .inquiry import APART, ERASURE, FAILS, PASSES, VALUE_EDIT, in_words
from .limits import ACROSS, ANSWERING, EARLIER

if TYPE_CHECKING:
    import altair as alt

SCOPES = {
    ACROSS: "the same edit gives different prompts their own new answers, and so does not just write one word",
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
    title = "Test of use"
    caption = (
        "The verdict rests on the edits. Adding the difference of means should bring the answer for the new value, far "
        "more often than random edits of that size do. Taking another prompt's activation is there for comparison. "
        "The probes have no say in the verdict. They are fitted on the examples that chose the place and scored on the "
        "others, so their figures can differ from those of a probe of its own."
    )
    order = 0
    about = "target"
    version = 6
    shown = ("evidence_results", "evidence_outcomes")

    @property
    def verdict(self) -> str:
        """used, carried, not shown or not testable."""
        return self.summary["conclusion"]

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
            headline, reason = f"Whether the model uses {target} is not testable here.", capitalised(limit)
            return Finding(
                sentence, Support.DESCRIBED, headline, limited_by=limit, caveat=f"{reason.rstrip('.')}."
            )
        if row is None:
            headline = f"The model is not shown to use {target}."
            return Finding(sentence, Support.NOT_SHOWN, headline, limited_by=limit, caveat=limit)
        form = _form(row)
        if row["metric"] == "progress":
            of = "of the way to the answer for the new value is how far the output moves"
        else:
            verb = "give" if row["unedited"] is None else "prefer"
            of = f"of {row['n']} edited prompts {verb} the answer for the new value"
        of += f"{interval_text(row, form)}, against {figure(row['control'], form)} after random edits"
        of += "" if row["unedited"] is None else f" and {row['unedited']:.0%} with none"
        what = "the answer that goes with it" if self.summary["scope"] == ANSWERING else "what goes with it"
        place = f"at `{row['at']}` in layer {row['layer']}"
        support, headline = {
            USED: (
                Support.USED,
                f"The model uses {target}, or {what}: an edit {place} can change the answer to match.",
            ),
            CARRIED: (
                Support.EDITED,
                f"The activation {place} carries {target}, or what determines it, but its use is not shown.",
            ),
            UNSHOWN: (
                Support.NOT_SHOWN,
                f"The model is not shown to use {target}. The best edit is {place}.",
            ),
        }[conclusion]
        detail = row["detail"].replace("0.1 above", "10 points above") if form == ".0%" else row["detail"]
        failure = f"That score is {detail}. " * (row["verdict"] != PASSES)
        figures = (row[name] for name in ("score", "ci_low", "ci_high", "control", "p_value"))
        return Finding(
            sentence,
            support,
            headline,
            figure(row["score"], form),
            of,
            f"{row['metric']}, by a {row['test']}",
            *figures,
            limited_by=limit,
            caveat=failure + limit,
        )

    @property
    def _edits(self) -> pl.DataFrame:
        """Those that were scored."""
        edits = self.table.filter(pl.col("test") != ERASURE, criterion=4).drop_nulls("score")
        names = [
            in_words(test) + f" × {strength or 1:g}" * ((strength or 1) > 1)
            for test, strength in edits["test", "strength"].rows()
        ]
        return edits.with_columns(name=pl.Series(names, dtype=pl.String))

    @property
    def _in_words(self) -> pl.DataFrame:
        """The table, with its tests and verdicts as the chart names them."""
        tests = pl.Series(map(in_words, self.table["test"]), dtype=pl.String)
        return self.table.with_columns(pl.col("verdict").replace(FAILS, UNSHOWN), test=tests)

    def overview(self) -> Overview:
        title = ", ".join(filter(None, (f"Verdict: {self.summary['conclusion']}", self.summary["scope"])))
        if (edits := self._edits).is_empty():
            rows = self._in_words.filter(pl.col("criterion") < 4)
            names = {name: name for name in ("test", "verdict", "layer", "score", "control")}
            return Overview(f"{title}. No edit was scored, and these only describe", renamed(rows, names))
        form = _form(edits.row(0, named=True))
        names = {
            "name": "edit",
            "at": "at",
            "layer": "layer",
            "score": "progress" if form == ".2f" else "new answer",
        }
        names |= {"control": "random edits", "passes": "passes"}
        passes = pl.when(verdict=PASSES).then(pl.lit("yes")).otherwise(pl.lit("no"))
        return Overview(title, renamed(edits.with_columns(passes=passes), names), form=form)

    def details(self) -> list[pl.DataFrame]:
        """The rows of the whole chart."""
        table = self._in_words.with_columns(pl.col("metric").str.replace_all("_", " "))
        names = (
            "test",
            "verdict",
            "at",
            "layer",
            "metric",
            "score",
            "ci_low",
            "ci_high",
            "control",
            "n",
            "detail",
        )
        return [table.select(names)]

    def counts(self) -> str | None:
        if not (row := self._decisive):
            return None
        return (
            f"{row['n']:,} of the examples that have `{self.params['target']}` were edited and scored. The place to "
            "edit was chosen on some of the others, so that the choice cannot flatter the score."
        )

    def lead_chart(self) -> "alt.TopLevelMixin":
        from .chart import edits_chart

        return edits_chart(self._edits, self.params["target"]) if self._edits.height else self.chart()

    def chart(self) -> "alt.TopLevelMixin":
        from ...analyze.common.drawing import titled
        from .chart import evidence_chart

        outcomes, sites = (
            self[name] if name in self.tables else None for name in ("evidence_outcomes", "evidence_sites")
        )
        chart = evidence_chart(self.table, self._edits, outcomes, sites, self.params["target"])
        return titled(chart, f"Is {self.params['target']} used? {self.verdict.capitalize()}")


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
