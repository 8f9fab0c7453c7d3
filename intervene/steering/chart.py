"""The chart of `steer`."""

import textwrap
from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import BLUE, GREY, chart_of, colours, titled, tooltips
from ...analyze.common.samples import BY, with_own_by
from .given import direction_name

MAX_PANELS = 6


def steer_chart(table: pl.DataFrame, params: dict[str, Any], measure: str) -> Any:
    by = params["by"]
    table = with_own_by(table, by)
    parts = table.partition_by(BY)[:MAX_PANELS] if by else [table]
    effect = textwrap.wrap(f"Change in {measure}", 42)
    rows = []
    for part in parts:
        panels = [_steer_panel(part, "effect", effect)] if part["effect"].null_count() < part.height else []
        panels += (
            [_steer_panel(part, "changed", "Share of answers changed")] if "changed" in part.columns else []
        )
        rows.append(titled(alt.hconcat(*panels), f"{by} is {part[BY][0]}" if by else ""))
    how = f"{params['ablate']} ablation" if params["ablate"] else direction_name(params) or params["probe"]
    subtitle = f"{params['site']} of layer {params['layer']} at {params['at']}; {how}"
    bars = "Bars: the edit's 95% interval, and the middle 95% of the random directions"
    subtitles = [subtitle, bars if "controls" in params else "Bars are 95% intervals"]
    return titled(alt.vconcat(*rows), "Steering, beside random directions of the same norm", subtitles)


def _steer_panel(part: pl.DataFrame, column: str, title: str | list[str]) -> Any:
    frame = part.select("strength", "edit", "norm", "n", "ci_low", "ci_high", column)
    swept = frame["strength"].null_count() == 0
    if swept:  # a strength of 0 does nothing, and the lines must show it
        unedited = frame.unique("edit", maintain_order=True).select(
            "edit", "n", pl.lit(0.0).alias(column), strength=0.0
        )
        frame = pl.concat([frame.filter(pl.col("strength") != 0), unedited], how="diagonal")
    x = (
        alt.X("strength:Q", title="Strength", scale=alt.Scale(padding=16, nice=False))
        if swept
        else alt.X("edit:N", title="Edit", axis=alt.Axis(labelAngle=0))
    )
    base = chart_of(frame).encode(
        x,
        alt.Color(
            "edit:N",
            title=None,
            scale=colours(["steered", "random"], [BLUE, GREY]),
            legend=alt.Legend(symbolOpacity=1),
        ),
    )
    y = alt.Y(f"{column}:Q", title=title)
    layers = []
    if column == "effect":
        bounds = alt.Y("ci_low:Q", title=title), alt.Y2("ci_high:Q")
        for edit, width, opacity in (("random", 12, 0.4), ("steered", 2, 1)):
            bars = base.transform_filter(alt.datum.edit == edit)
            layers.append(bars.mark_rule(strokeWidth=width, opacity=opacity).encode(*bounds))
    layers += [base.mark_line().encode(y)] if swept else []
    layers.append(base.mark_circle(size=60, opacity=1).encode(y, tooltip=tooltips(frame, *frame.columns)))
    return alt.layer(*layers).properties(width=280, height=240)
