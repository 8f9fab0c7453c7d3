"""The result of `ablate`, and its chart."""

from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL, p_text, with_interval
from ...analyze.common.statistics import can_pass
from ...schemas.findings import Finding, Support

if TYPE_CHECKING:
    import altair as alt

VERBS = {"zero": "Zeroing", "mean": "Mean-ablating", "resample": "Resampling"}


class AblationResult(Result):
    kind = "ablate"
    title = "Ablation"
    caption = (
        "The change in the metric when a set is knocked out, or kept alone, beside random sets of the same size. "
        "Later layers can make up for a set that matters, so a small effect does not show that it is unused."
    )
    order = 5
    version = 2
    shown = ("ablate_results",)

    @property
    def action(self) -> str:
        verb = VERBS[self.params["mode"]]
        if self.params["keep"]:
            return f"Keeping {self.summary['set']}, and {verb.lower()} the other {self.summary['others']}"
        return f"{verb} {self.summary['set']}"

    def conclude(self) -> Finding:
        (row, *rest), summary, keep = self.table.to_dicts(), self.summary, self.params["keep"]
        text = (
            f"{self.action}{',' * keep} takes {summary['measure']} from {row['before']:z.2f} to {row['after']:z.2f}: "
            f"a change of {with_interval(row, 'effect', '.2f' if abs(row['effect']) >= 0.05 else '.2g')}."
        )
        if preferred := summary.get("preferred"):
            text += f" The right answer leads in {preferred[0]} of {row['n']} examples, and then in {preferred[1]}."
        if keep:
            share = {
                "score": row["faithfulness"],
                "ci_low": row["faithfulness_low"],
                "ci_high": row["faithfulness_high"],
            }
            text += f" With none of them kept it is {rest[-1]['after']:z.2f}, "
            text += f"so the faithfulness is {with_interval(share)}."
        support, verdict, limit = self._test(row)
        claim = "keeps the output nearer to the model's than" if keep else "changes the output more than"
        headlines = {
            Support.EDITED: f"{claim} random sets do",
            Support.NOT_SHOWN: f"is not shown to {'keep more of the output' if keep else 'do more'} than random sets",
            Support.DESCRIBED: "was not tested against random sets",
        }
        return Finding(
            f"{text} {verdict}",
            support,
            f"{self.action}{',' * keep} {headlines[support]}.",
            f"{row['effect']:+.2f}",
            f"is the change in {summary['measure']}, from {row['before']:z.2f}",
            f"change in {summary['measure']}",
            row["effect"],
            row["ci_low"],
            row["ci_high"],
            rest[0]["effect"] if self.params["controls"] else None,
            row["p_value"],
            limit,
        )

    def _test(self, row: dict[str, Any]) -> tuple[Support, str, str | None]:
        """What the random sets show, that in words, and why they can show nothing."""
        controls = self.params["controls"]
        if not controls:
            return Support.DESCRIBED, "No random set was tried.", "no controls"
        others, p_value = f"{controls} random sets of {row['size']:,}", p_text(row["p_value"])
        if row["p_value"] <= LEVEL:
            stands_out = "is smaller than with" if self.params["keep"] else "stands out among"
            return Support.EDITED, f"The change {stands_out} {others} ({p_value}).", None
        if not can_pass(controls):
            return (
                Support.DESCRIBED,
                f"{others} are too few to test that: it takes --controls 19.",
                "too few controls",
            )
        if (1 + (copies := self["ablate_null"].filter(units=row["units"]).height)) / (1 + controls) > LEVEL:
            text = f"There are too few other sets to test that: {copies} of the {others} are this one."
            return Support.DESCRIBED, text, "too few other sets"
        return (
            Support.NOT_SHOWN,
            f"The change is not distinguishable from what {others} do ({p_value}).",
            None,
        )

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ...analyze.common.drawing import BLUE, GREY, chart_of, titled, tooltips

        own = self.table.filter(pl.col("set") != "random").select(
            "set", "units", "effect", "ci_low", "ci_high"
        )
        axis = f"Change in {self.summary['measure']}"
        x, y = alt.X("effect:Q", title=axis), alt.Y("set:N", title=None, sort=["chosen", "random", "none"])
        tips = tooltips(own, "units", "effect")
        layers = [
            chart_of(own)
            .mark_rule(color=BLUE, strokeWidth=2)
            .encode(alt.X("ci_low:Q", title=axis), alt.X2("ci_high:Q"), y),
            chart_of(own).mark_circle(color=BLUE, size=90, opacity=1).encode(x, y, tooltip=tips),
        ]
        if "ablate_null" in self.tables:
            null = self["ablate_null"].select(
                pl.col("units").str.slice(0, 200), "effect", set=pl.lit("random")
            )
            layers.append(chart_of(null).mark_tick(color=GREY, thickness=2).encode(x, y, tooltip=tips))
        return titled(
            alt.layer(*layers).properties(width=480, height=90),
            self.action,
            f"At {self.params['at']}, over {self.table['n'][0]} examples; the line is a 95% interval, and each tick "
            "a random set",
        )
