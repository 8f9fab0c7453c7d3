"""A ranking of features by a label."""

from typing import TYPE_CHECKING

import polars as pl

from ...schemas.findings import Finding, Support
from ..common.overview import Overview, renamed
from ..common.result import Result
from ..common.sentences import LEVEL, figure, interval_text, p_text, scope
from .result import percent

if TYPE_CHECKING:
    import altair as alt

LISTED = 10


class RankingResult(Result):
    kind = "ranking"
    title = "Features by a label"
    caption = (
        "The features were put in this order on half of the groups, and the scores are from the other half. A feature "
        "that goes with a label may only mark a word that does. Whether the model uses it takes an ablation."
    )
    order = 2
    about = "target"

    @property
    def function_name(self) -> str:
        return "features"

    @property
    def _measure(self) -> str:
        return "AUROC" if self.summary["positive"] is not None else "rank correlation"

    def conclude(self) -> Finding:
        row, params, positive = self.table.row(0, named=True), self.params, self.summary["positive"]
        label = f"`{params['target']}`"
        side = f"{row['goes_with']} of {label}" if positive is None else f"{label} = {row['goes_with']}"
        at = f"by its {params['pool']} over the text" if params["pool"] else f"at `{params['at']}`"
        feature = f"Feature {row['feature']} of `{params['name']}`"
        of = f"is its {self._measure} on held-out groups{interval_text(row)}"
        if positive is not None:
            of += (
                f"; it fires in {percent(row['fires'])} of those samples, and "
                f"{percent(row['fires_elsewhere'])} of the others"
            )
        support, headline = (
            Support.READ,
            f"{feature} goes with {side}, {at}.",
        )
        if row["p_value"] > LEVEL:
            support, headline = (
                Support.NOT_SHOWN,
                f"{feature} was the best for {label} {at}, and is not shown to go with it.",
            )
        others = (self.table["p_value"][1:] <= LEVEL).sum()
        return Finding(
            f"{headline} {figure(row['score'])} {of} ({p_text(row['p_value'])}){scope(params)}. Of the next "
            f"{self.table.height - 1}, {others} pass.",
            support,
            headline,
            figure(row["score"]),
            of,
            row["metric"],
            row["score"],
            row["ci_low"],
            row["ci_high"],
            0.5 if positive is not None else 0.0,
            row["p_value"],
            caveat="A feature may only mark words that go with the label. To see whether the model uses it, ablate it."
            * (support is Support.READ),
        )

    def overview(self) -> Overview:
        rows = self.table.head(LISTED).with_columns(
            pl.col("feature").cast(pl.String), p=pl.col("p_value").round(3).cast(pl.String)
        )
        names = {
            "feature": "feature",
            "goes_with": "goes with",
            "score": self._measure,
            "p": "p",
            "example": "top example",
        }
        return Overview(
            "Scores on one half of the groups, in the order that the other half gave", renamed(rows, names)
        )

    def counts(self) -> str:
        return (
            f"{self.summary['chosen_on']:,} samples chose the features, and {self.summary['scored_on']:,} "
            "others scored them."
        )

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ..common.drawing import BLUE, GREY, chart_of, titled, tooltips

        frame = self.table.select("feature", "score", "ci_low", "ci_high", "p_value", "example")
        chance = 0.5 if self.summary["positive"] is not None else 0
        axis = {"title": f"Held-out {self._measure}", "scale": alt.Scale(zero=False, nice=False, padding=15)}
        base = chart_of(frame).encode(alt.Y("feature:N", title="Feature", sort=frame["feature"].to_list()))
        chart = alt.layer(
            chart_of(pl.DataFrame({"chance": [chance]}))
            .mark_rule(color=GREY, strokeDash=[4, 3])
            .encode(alt.X("chance:Q", **axis)),
            base.mark_rule(color=BLUE).encode(alt.X("ci_low:Q", **axis), alt.X2("ci_high:Q")),
            base.mark_circle(color=BLUE, size=60, opacity=1).encode(
                alt.X("score:Q", **axis), tooltip=tooltips(frame, *frame.columns)
            ),
        )
        title = f"Features of {self.params['name']} by {self.params['target']}"
        details = "In the order of the other half of the groups. Lines are 95% intervals, and the dashed one is chance."
        return titled(chart.properties(width=420, height=alt.Step(15)), title, details)
