"""The lens's charts: detection by layer, first appearances and log-probabilities."""

from typing import Any

import altair as alt
import polars as pl

from ..common.drawing import (
    BLUE,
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
    with_layer_axis,
)
from ..common.samples import BY, with_own_by
from ..common.sentences import figure

MAX_PANELS = 6
SHADES = {"share": BLUE, "shuffled": GREY, "decoy": ORANGE, "every": PINK}


def lens_chart(
    detection: pl.DataFrame, first: pl.DataFrame, logprobs: pl.DataFrame | None, params: dict[str, Any]
) -> Any:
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
                detection_chart(each, params, f"Top {within}{name}")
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
    if logprobs is not None and logprobs["n"][0] and (whole := split_heads(logprobs)[0]).height:
        rows.append(alt.hconcat(_logprobs(whole, params)))
    chart = alt.vconcat(*rows).resolve_scale(color="independent", strokeDash="independent")
    subtitle = "Each head's output, decoded alone"
    if split_heads(detection)[0].height:
        subtitle = "Bands are 95% intervals"
    if params["where"]:
        subtitle += f"; where {params['where']}"
    if by and (values := detection.filter(~pl.col("pooled"))[BY].n_unique()) > MAX_PANELS:
        subtitle += f"; the first {MAX_PANELS} of {values} values of {by}"
    if params.get("tuned"):
        subtitle += "; this lens is trained to foresee the output"
    name = (
        "Tuned lens" if params.get("tuned") else "Jacobian lens" if params.get("jacobian") else "Logit lens"
    )
    return titled(chart, f"{name} for {params['target']} at {params['at']}", subtitle)


def detection_chart(frame: pl.DataFrame, params: dict[str, Any], title: str) -> Any:
    whole, heads = split_heads(frame)
    if heads.is_empty():
        return _by_layer(whole, params, title)
    panels = [_by_layer(whole, params, title)] if whole.height else []
    scale = alt.Scale(scheme="viridis", domain=[0, 1])
    for (site,), part in heads.partition_by("site", as_dict=True).items():
        panel = head_map(part, "share", "Share of samples", scale, "detected", "n", "shuffled", "decoy")
        shuffled = figure(part.select(pl.max("shuffled")).item(), ".0%")
        panels.append(titled(panel, f"{title}: {site}", f"shuffled targets: at most {shuffled}"))
    return alt.vconcat(*panels).resolve_scale(color="independent")


def _by_layer(frame: pl.DataFrame, params: dict[str, Any], title: str) -> Any:
    names = {
        "share": "target",
        "shuffled": "shuffled targets",
        **({"decoy": f"decoy: {params['against']}"} if params["against"] else {}),
    }
    tips = ("site", "layer", "detected", "n", "share", "ci_low", "ci_high", "shuffled", "decoy")
    (frame, x), extra = with_layer_axis(frame), []
    if frame["own_output"].sum():
        names["every"], extra = "with its own output", ["every"]
        frame = frame.with_columns(
            every=(pl.col("detected") + pl.col("own_output")) / (pl.col("n") + pl.col("n_own_output"))
        )
    frame = frame.select(*tips, *extra, "x")
    long = pl.concat(
        frame.with_columns(series=pl.lit(name), value=pl.col(column)) for column, name in names.items()
    )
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


def _logprobs(table: pl.DataFrame, params: dict[str, Any]) -> Any:
    frame, x = with_layer_axis(table)
    names = {"target": "target", "shuffled": "shuffled targets", "decoy": f"decoy: {params['against']}"}
    names = {column: name for column, name in names.items() if column in frame.columns}
    long = pl.concat(
        frame.select("x", "site", "layer", series=pl.lit(name), value=column)
        for column, name in names.items()
    )
    chart = (
        chart_of(long)
        .mark_line(point=alt.OverlayMarkDef(size=12))
        .encode(
            x,
            alt.Y("value:Q", title="Mean log-probability"),
            alt.Color("series:N", title=None, scale=colours(list(names.values()), [BLUE, GREY, ORANGE])),
            tooltip=tooltips(long, "series", "site", "layer", "value"),
        )
    )
    return chart.properties(
        width=320, height=190, title=f"Over the {frame['n'][0]:,} samples that have all of these"
    )
