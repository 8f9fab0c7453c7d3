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
from ...analyze.common.sentences import figure
from ...intervene.counterfactuals.scoring import DONORS, GOAL, UNCHANGED, VALUE
from .inquiry import FAILS, WORDS, in_words

SKY = PALETTE[5]
OUTCOMES = {
    GOAL: "the answer for the new value",
    DONORS: "the other prompt's answer",
    UNCHANGED: "its first answer",
    VALUE: "the label's new value",
}


def evidence_chart(
    table: pl.DataFrame,
    edits: pl.DataFrame,
    outcomes: pl.DataFrame | None,
    sites: pl.DataFrame | None,
    target: str,
) -> Any:
    """What the verdict rests on comes first."""
    panels = [edits_chart(edits, target)] if edits.height else []
    if sites is not None:
        panels.append(_search_panel(sites, table.filter(criterion=4).drop_nulls("site")))
    if outcomes is not None and not table["unedited"].count():  # between two answers, the score says it all
        panels.append(_outcomes_panel(outcomes.filter(edit="edit")))
    if (described := table.filter(pl.col("criterion") < 4)).height:
        panels.append(_probes_panel(described))
    return alt.vconcat(*panels).resolve_scale(color="independent")


def _probes_panel(table: pl.DataFrame) -> Any:
    frame = table.drop("run", "analysis_id").with_columns(pl.col("verdict").replace(FAILS, "not shown"))
    frame = frame.with_columns(name=pl.Series(map(in_words, frame["test"])) + ": " + frame["verdict"])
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
    chart = alt.layer(*layers).properties(width=380, height=alt.Step(24))
    return titled(chart, "What probes show", "These have no say in the verdict")


def edits_chart(edits: pl.DataFrame, target: str) -> Any:
    """Each edit's score, above the mean of its random edits."""
    progress, first = edits["metric"][0] == "progress", edits.row(0, named=True)
    place = pl.format("{}: at {}, layer {}", "name", "at", "layer")
    own = edits.select("ci_low", "ci_high", "n", name=place, value="score", series=pl.lit("this edit"))
    frames = [own, edits.select(name=place, value="control", series=pl.lit("random edits"))]
    if first["unedited"] is not None:
        frames.append(edits.select(name=place, value="unedited", series=pl.lit("no edit")).drop_nulls())
    long = pl.concat(frames, how="diagonal")
    texts = (
        f"{figure(value, '.2f' if progress else '.0%')} {name}"
        for value, name in long["value", "series"].rows()
    )
    long = long.with_columns(text=pl.Series(texts))
    series = long["series"].unique(maintain_order=True).to_list()
    title = (
        "Progress toward" if progress else f"Share that {'gives' if first['unedited'] is None else 'prefers'}"
    )
    x = axis_to_one(f"{title} the answer for the new value", long["value", "ci_low"])
    x["axis"] = alt.Axis(format=".1f" if progress else "%")
    base = chart_of(long).encode(
        alt.Y("name:N", title=None, sort=own["name"].to_list(), axis=alt.Axis(labelLimit=330)),
        alt.YOffset("series:N", sort=series),
    )
    scale = colours(series, [BLUE, GREY, ORANGE])
    colour = alt.Color("series:N", title=None, scale=scale, legend=None)
    layers = [
        base.mark_bar().encode(alt.X("value:Q", **x), colour, tooltip=tooltips(long, *long.columns)),
        base.mark_rule().encode(alt.X("ci_low:Q", **x), alt.X2("ci_high:Q")),
        base.mark_text(align="left", dx=4)
        .transform_calculate(end="max(datum.value, datum.ci_high, 0)")
        .encode(alt.X("end:Q", **x), alt.Text("text:N")),
    ]
    chart = alt.layer(*layers).properties(width=380, height=22 * len(series) * edits.height)
    how = (
        f"An edit gives {target} another value inside the model, and leaves the prompt as it is. The answer for the "
        "new value is the one that would then be right. Each edit has random ones of its own size. "
        "Lines are 95% intervals."
    )
    return titled(chart, f"What the model does after {target} is edited", how)


def _outcomes_panel(outcomes: pl.DataFrame) -> Any:
    counts = outcomes.select("count", "share", pl.col("outcome").replace(OUTCOMES))
    counts = counts.with_columns(name=pl.Series(map(in_words, outcomes["method"]))).with_row_index("order")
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
                title="The model says",
                scale=colours(kinds, [GREEN, ORANGE, PINK, GREY, "#000000"]),
            ),
            alt.Order("order:Q"),
            tooltip=tooltips(counts, "outcome", "count", "share"),
        )
    )
    return titled(bars.properties(width=380, height=alt.Step(24)), "What else the model says after each edit")


def _search_panel(sites: pl.DataFrame, scored: pl.DataFrame) -> Any:
    """The search at the mark that was chosen."""
    at = scored["at"][0] if scored.height else sites["at"][-1]
    method = pl.col("method").replace(WORDS)
    name = pl.coalesce(pl.format("{} × {}", method, pl.col("strength").cast(pl.Int64)), method)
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
    title = "Progress" if progress else "New answer (smoothed share)"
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
        f"On {frame['n'][0]} examples that were not scored{shaded}",
    )
