"""The result of `ablate`, and its chart."""

from typing import TYPE_CHECKING

import polars as pl

from ...analyze.common.conclusions import Conclusion, Support
from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL, p_text, with_interval

if TYPE_CHECKING:
    import altair as alt

VERBS = {"zero": "Zeroing", "mean": "Mean-ablating", "resample": "Resampling"}


class AblationResult(Result):
    kind = "ablate"
    title = "Ablation"
    caption = (
        "The change in the measure when a set is knocked out, beside random sets of the same size. Later layers "
        "can make up for a set that matters, so a small effect does not show that it is unused."
    )
    order = 5
    shown = ("ablate_results",)

    @property
    def action(self) -> str:
        row = self.table.row(0, named=True)
        units = row["units"] if len(row["units"]) < 60 else f"({row['size']:,} in all)"
        return f"{VERBS[self.params['mode']]} {self.summary['kind']}s {units}"

    def sentence(self) -> str:
        row, summary = self.table.row(0, named=True), self.summary
        text = (
            f"{self.action} takes {summary['measure']} from "
            f"{row['before']:z.2f} to {row['after']:z.2f}: a change of {with_interval(row, 'effect')}."
        )
        if preferred := summary.get("preferred"):
            text += f" The right answer leads in {preferred[0]} of {row['n']} examples, and then in {preferred[1]}."
        if row["p_value"] is None:
            return f"{text} No random set was tried."
        others = f"{self.params['controls']} random sets of {row['size']:,}"
        if row["p_value"] <= LEVEL:
            return f"{text} The change stands out among {others} ({p_text(row['p_value'])})."
        if 1 / (1 + self.params["controls"]) > LEVEL:
            return f"{text} {others.capitalize()} are too few to test that: it takes --controls 19."
        copies = self["ablate_null"].filter(units=row["units"]).height
        if (1 + copies) / (1 + self.params["controls"]) > LEVEL:
            return f"{text} There are too few other sets to test that: {copies} of the {others} are this one."
        return f"{text} The change is not distinguishable from what {others} do ({p_text(row['p_value'])})."

    def conclusion(self) -> Conclusion:
        row = self.table.row(0, named=True)
        numbers = (
            f"{row['effect']:+.2f}",
            f"is the change in {self.summary['measure']}, from {row['before']:z.2f}",
        )
        if row["p_value"] is not None and row["p_value"] <= LEVEL:
            return Conclusion(
                Support.EDITED, f"{self.action} changes the output more than random ones do.", *numbers
            )
        return Conclusion(
            Support.NOT_SHOWN, f"{self.action} is not shown to do more than random ones.", *numbers
        )

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ...analyze.common.drawing import BLUE, GREY, chart_of, titled, tooltips

        own = self.table.head(1).select("set", "units", "effect", "ci_low", "ci_high")
        axis = f"Change in {self.summary['measure']}"
        x, y = alt.X("effect:Q", title=axis), alt.Y("set:N", title=None, sort=["chosen", "random"])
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
