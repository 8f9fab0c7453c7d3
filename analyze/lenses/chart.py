"""The lens's charts: detection by depth, first appearances, and one example's top tokens."""

from typing import Any

import altair as alt
import polars as pl

from ..common.drawing import (
    BLUE,
    DEPTH_TITLE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    chart_of,
    colours,
    head_map,
    split_heads,
    titled,
    tooltips,
    with_depth,
)
from ..common.samples import BY, with_own_by
from ..common.sentences import figure

MAX_PANELS = 6
SHADES = {"share": BLUE, "shuffled": GREY, "decoy": ORANGE, "every": PINK}


def lens_chart(detection: pl.DataFrame, first: pl.DataFrame, params: dict[str, Any]) -> Any:
    by = params["by"]
    detection = with_own_by(detection, by)
    parts = {"": detection}
    if by:
        split = detection.filter(~pl.col("pooled")).partition_by(BY, as_dict=True)
        parts = {"": detection.filter("pooled")} | {
            f", where {by} is {value}": part for (value,), part in list(split.items())[:MAX_PANELS]
        }
    rows = [
        alt.hconcat(
            *(
                _detection(each, params, f"Top {within}{name}")
                for (within,), each in part.partition_by("within", as_dict=True).items()
            )
        )
        for name, part in parts.items()
    ]
    first = first.filter(targets="target").drop_nulls("source")
    if "own_output" in first.columns:
        first = first.filter(~pl.col("own_output"))
    if first.height:
        rows.insert(
            1,
            alt.hconcat(
                *(
                    _first(each, within, detection)
                    for (within,), each in first.partition_by("within", as_dict=True).items()
                )
            ),
        )
    chart = alt.vconcat(*rows).resolve_scale(color="independent", strokeDash="independent")
    subtitle = "Each head's output, decoded alone"
    if split_heads(detection)[0].height:
        subtitle = f"{DEPTH_TITLE}; bands are 95% intervals"
    if params["where"]:
        subtitle += f"; where {params['where']}"
    return titled(chart, f"Logit lens for {params['target']} at {params['at']}", subtitle)


def _detection(frame: pl.DataFrame, params: dict[str, Any], title: str) -> Any:
    whole, heads = split_heads(frame)
    if heads.is_empty():
        return _by_depth(whole, params, title)
    panels = [_by_depth(whole, params, title)] if whole.height else []
    scale = alt.Scale(scheme="viridis", domain=[0, 1])
    for (site,), part in heads.partition_by("site", as_dict=True).items():
        panel = head_map(part, "share", "Share of samples", scale, "detected", "n", "shuffled", "decoy")
        shuffled = figure(part.select(pl.max("shuffled")).item(), ".0%")
        panels.append(titled(panel, f"{title}: {site}", f"shuffled targets: at most {shuffled}"))
    return alt.vconcat(*panels).resolve_scale(color="independent")


def _by_depth(frame: pl.DataFrame, params: dict[str, Any], title: str) -> Any:
    names = {
        "share": "target",
        "shuffled": "shuffled targets",
        **({"decoy": f"decoy: {params['against']}"} if params["against"] else {}),
    }
    tips = ("site", "layer", "detected", "n", "share", "ci_low", "ci_high", "shuffled", "decoy")
    frame, extra = with_depth(frame), []
    if "own_output" in frame.columns and frame["own_output"].sum():
        names["every"], extra = "with its own output", ["every"]
        frame = frame.with_columns(
            every=(pl.col("detected") + pl.col("own_output")) / (pl.col("n") + pl.col("n_own_output"))
        )
    frame = frame.select(*tips, *extra, "depth")
    long = pl.concat(
        frame.with_columns(series=pl.lit(name), value=pl.col(column)) for column, name in names.items()
    )
    x = alt.X("depth:Q", title="Depth", scale=alt.Scale(zero=False, nice=False))
    y = {"title": "Share of samples", "axis": alt.Axis(format="%")}
    colour = alt.Color(
        "series:N", title=None, scale=colours(list(names.values()), [SHADES[each] for each in names])
    )
    band = (
        chart_of(frame)
        .mark_area(opacity=0.15, color=BLUE)
        .encode(x, alt.Y("ci_low:Q", **y), alt.Y2("ci_high:Q"))
    )
    lines = (
        chart_of(long)
        .mark_line(point=alt.OverlayMarkDef(size=12))
        .encode(x, alt.Y("value:Q", **y), colour, tooltip=tooltips(frame, *tips))
    )
    return alt.layer(band, lines).properties(width=320, height=190, title=title)


def _first(frame: pl.DataFrame, within: int, detection: pl.DataFrame) -> Any:
    counts = frame.group_by("layer", "source").len("samples").sort("layer", "source")
    layers = alt.Scale(domain=detection["layer"].unique().sort().to_list())
    return (
        chart_of(counts)
        .mark_bar()
        .encode(
            alt.X(
                "layer:O",
                title="Layer",
                scale=layers,
                axis=alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=4),
            ),
            alt.Y("samples:Q", title="Samples"),
            alt.Color(
                "source:N",
                title="Brought by",
                scale=colours(["attention", "mlp", "earlier"], [GREEN, PINK, GREY]),
            ),
            tooltip=tooltips(counts, "layer", "source", "samples"),
        )
        .properties(width=320, height=130, title=f"First appearance in the top {within}")
    )


def grid_chart(grid: pl.DataFrame) -> Any:
    panels = []
    for part in grid.partition_by("example_id", "position")[:MAX_PANELS]:
        shown = pl.col("token").map_elements(lambda text: repr(text)[1:-1].replace(" ", "·"), pl.String)
        frame = with_depth(part).select("place", "rank", "probability", "spells", token=shown)
        cells = chart_of(frame).encode(
            alt.X("rank:O", title="Rank", axis=alt.Axis(orient="top", labelAngle=0)),
            alt.Y(
                "place:O", title="Layer and site", sort=frame["place"].unique(maintain_order=True).to_list()
            ),
            tooltip=tooltips(frame, *frame.columns),
        )
        shade = cells.mark_rect().encode(
            alt.Color(
                "probability:Q",
                title="Probability",
                scale=alt.Scale(range=["#ffffff", "#56B4E9"], domain=[0, 1], interpolate="rgb"),
            )
        )
        marked = cells.transform_filter("datum.spells != ''").mark_rect(
            fill=None, stroke=ORANGE, strokeWidth=1.5
        )
        text = cells.mark_text(limit=66, fontSize=10).encode(text="token:N")
        panel = alt.layer(shade, marked, text).properties(width=alt.Step(70), height=alt.Step(15))
        panels.append(
            titled(
                panel,
                repr(part["prompt"][0][-100:]),
                f"Top tokens at position {part['position'][0]}; · is a space",
            )
        )
    return alt.vconcat(*panels)
