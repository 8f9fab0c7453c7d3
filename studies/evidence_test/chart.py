"""Each test's figure beside its control, what the edits made the model say, and where they were tried."""

from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PINK,
    axis_to_one,
    chart_of,
    colours,
    titled,
    tooltips,
)
from ...intervene.counterfactuals.scoring import GOAL, UNCHANGED
from .inquiry import ERASURE

SKY = PALETTE[5]


def evidence_chart(
    table: pl.DataFrame,
    outcomes: pl.DataFrame | None,
    sites: pl.DataFrame | None,
    target: str,
    conclusion: str,
) -> Any:
    frame = (
        table.drop("run", "analysis_id")
        .filter(pl.col("test") != ERASURE)
        .with_columns(name=pl.format("{}. {}: {}", "criterion", "test", "verdict"))
    )
    y = alt.Y(
        "name:N",
        title=None,
        scale=alt.Scale(domain=frame["name"].to_list()),
        axis=alt.Axis(labelLimit=330),
    )
    x = axis_to_one("The test's own metric, with its 95% interval", frame["score", "ci_low", "control"])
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
        panels.append(outcomes_panel(outcomes, next(iter(table["unedited"].drop_nulls()), None)))
    if sites is not None:
        panels.append(_search_panel(sites, table.filter(criterion=4).drop_nulls("site")))
    title = f"Is {target} used? {conclusion.capitalize()}"
    return titled(alt.vconcat(*panels).resolve_scale(color="independent"), title)


def outcomes_panel(outcomes: pl.DataFrame, unedited: float | None) -> Any:
    """`unedited` is the score with no edit, where two answers are set against each other."""
    name = pl.when(edit="edit").then("method").otherwise(pl.format("{}: random control", "method"))
    counts = outcomes.select("outcome", "count", "share", name=name)
    if unedited is not None:
        none = pl.DataFrame(
            {"outcome": [GOAL, UNCHANGED], "share": [unedited, 1 - unedited], "name": "no edit"}
        )
        counts = pl.concat([counts, none], how="diagonal").with_columns(
            pl.col("outcome").replace(UNCHANGED, "own answer")
        )
    counts = counts.with_row_index("order")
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
                title=None,
                sort=counts["name"].unique(maintain_order=True).to_list(),
                axis=alt.Axis(labelLimit=330),
            ),
            alt.Color(
                "outcome:N",
                title="The model says" if unedited is None else "The model prefers",
                scale=colours(
                    kinds, [GREEN, ORANGE, PINK, GREY, "#000000"] if unedited is None else [GREEN, GREY]
                ),
            ),
            alt.Order("order:Q"),
            tooltip=tooltips(counts, "outcome", "count", "share"),
        )
    )
    return bars.properties(width=380, height=alt.Step(24))


def _search_panel(sites: pl.DataFrame, scored: pl.DataFrame) -> Any:
    """The search at the mark that was chosen."""
    at = scored["at"][0] if scored.height else sites["at"][-1]
    name = pl.coalesce(pl.format("{} × {}", "method", pl.col("strength").cast(pl.Int64)), "method")
    several = sites["site"].n_unique() > 1
    place = pl.format("{} {}", "layer", "site") if several else pl.col("layer").cast(pl.String)
    frame = sites.filter(at=at).select("merit", "donors_answer", "formed", "n", name=name, place=place)
    x = alt.X(
        "place:N",
        title="Layer and site" if several else f"Layer ({sites['site'][0]})",
        scale=alt.Scale(domain=frame["place"].unique(maintain_order=True).to_list(), type="band", padding=0),
        axis=alt.Axis(labelAngle=-45 if several else 0, labelOverlap=True, labelSeparation=4),
    )
    progress = "progress" in scored["metric"]
    title = "Progress" if progress else "Share counterfactual (smoothed)"
    y = alt.Y("merit:Q", **axis_to_one(title, frame.select("merit")))
    colour = alt.Color(
        "name:N",
        title="Edit",
        scale=colours(frame["name"].unique(maintain_order=True).to_list(), [ORANGE, SKY, BLUE, "#000000"]),
    )
    shade = (
        chart_of(frame.filter("formed").unique("place", maintain_order=True))
        .mark_rect(color=GREY, opacity=0.25)
        .encode(x)
    )
    curves = (
        chart_of(frame).mark_line(point=True).encode(x, y, colour, tooltip=tooltips(frame, *frame.columns))
    )
    shaded = "; shaded where the answer is formed" if frame["formed"].any() else ""
    return titled(
        (shade + curves).properties(width=380, height=200),
        f"The search at {at}",
        f"On {frame['n'][0]} cases of the other half{shaded}",
    )
