"""Each test's figure beside its control, and what the edits made the model say."""

from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import BLUE, GREEN, GREY, ORANGE, PINK, chart_of, colours, titled, tooltips


def evidence_chart(table: pl.DataFrame, outcomes: pl.DataFrame | None, target: str) -> Any:
    frame = table.drop("run", "analysis_id").with_columns(
        name=pl.format("{}. {}: {}", "criterion", "test", "verdict")
    )
    y = alt.Y(
        "name:N",
        title="Test",
        scale=alt.Scale(domain=frame["name"].to_list()),
        axis=alt.Axis(labelLimit=330, titlePadding=150),
    )
    x: dict[str, Any] = {
        "title": "The test's own metric, with its 95% interval",
        "scale": alt.Scale(domain=[-0.25, 1], clamp=True),
    }
    long = pl.concat(frame.with_columns(series=pl.lit(name), value=name) for name in ("score", "control"))
    colour = alt.Color("series:N", title=None, scale=colours(["score", "control"], [BLUE, GREY]))
    tips = tooltips(frame, "metric", "site", "layer", "score", "ci_low", "ci_high", "control", "n", "detail")
    layers = [
        chart_of(frame.drop_nulls("ci_low"))
        .mark_rule(color=BLUE, strokeWidth=2)
        .encode(alt.X("ci_low:Q", **x), alt.X2("ci_high:Q"), y),
        chart_of(long.drop_nulls("value"))
        .mark_circle(size=70, opacity=1)
        .encode(alt.X("value:Q", **x), y, colour, tooltip=tips),
    ]
    panels: list[Any] = [alt.layer(*layers).properties(width=380, height=alt.Step(24))]
    if outcomes is not None:
        name = pl.when(edit="edit").then("method").otherwise(pl.format("{}: random control", "method"))
        counts = outcomes.select("outcome", "count", "share", name=name).with_row_index("order")
        kinds = counts["outcome"].unique(maintain_order=True).to_list()
        bars = (
            chart_of(counts)
            .mark_bar()
            .encode(
                alt.X(
                    "share:Q",
                    title="Share of cases",
                    axis=alt.Axis(format="%"),
                    scale=alt.Scale(domain=[0, 1]),
                ),
                alt.Y(
                    "name:N",
                    title="Edit",
                    sort=counts["name"].unique(maintain_order=True).to_list(),
                    axis=alt.Axis(labelLimit=330, titlePadding=60),
                ),
                alt.Color(
                    "outcome:N",
                    title="The model says",
                    scale=colours(kinds, [GREEN, ORANGE, PINK, GREY, "#000000"]),
                ),
                alt.Order("order:Q"),
                tooltip=tooltips(counts, "outcome", "count", "share"),
            )
        )
        panels.append(bars.properties(width=380, height=alt.Step(24)))
    return titled(alt.vconcat(*panels).resolve_scale(color="independent"), f"Is {target} used?")
