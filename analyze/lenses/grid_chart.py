"""An example's top tokens: by layer and position, or at one position by layer and rank."""

from typing import Any

import altair as alt
import polars as pl

from ..common.drawing import ORANGE, PALETTE, chart_of, titled, token_label, tooltips, visible, with_depth
from ..common.sentences import last_words

MAX_EXAMPLES = 6
ROW_POSITIONS, MAX_POSITIONS = 16, 128


def grid_chart(grid: pl.DataFrame, title: str) -> Any:
    """What is left out is said in the subtitle."""
    examples, details = grid.partition_by("example_id"), ["· is a space"]
    if len(examples) > MAX_EXAMPLES:
        details.append(f"the first {MAX_EXAMPLES} of {len(examples):,} examples")
    return titled(alt.vconcat(*map(_example, examples[:MAX_EXAMPLES])), title, "; ".join(details))


def _example(grid: pl.DataFrame) -> Any:
    title, positions = repr(last_words(grid["prompt"][0], 100)), grid["position"].unique().sort()
    if len(positions) == 1:
        panel = _cells(grid.with_columns(column="rank"), alt.Axis(orient="top", labelAngle=0, title="Rank"))
        return titled(panel, title, "The mean" if positions[0] is None else f"At position {positions[0]}")
    details = "Each column is what the layers would put after that token"
    if len(positions) > MAX_POSITIONS:
        details += f"; the last {MAX_POSITIONS} of {len(positions):,} positions (see --where)"
        positions = positions[-MAX_POSITIONS:]
    inputs = grid["input"] if "input" in grid.columns else [""] * grid.height
    tops = grid.with_columns(column=pl.Series(map(token_label, grid["position"], inputs))).filter(rank=1)
    axis = alt.Axis(orient="top", labelAngle=0, title=None, labelLimit=68, labelFontWeight="bold")
    rows = [
        _cells(
            tops.filter(pl.col("position").is_in(positions[start : start + ROW_POSITIONS].implode())), axis
        )
        for start in range(0, len(positions), ROW_POSITIONS)
    ]
    return titled(alt.vconcat(*rows), title, details)


def _cells(grid: pl.DataFrame, axis: alt.Axis) -> Any:
    shown = pl.col("token").map_elements(visible, pl.String)
    frame = with_depth(grid).select("place", "column", pl.col("probability").round(3), "spells", token=shown)
    columns, places = (frame[name].unique(maintain_order=True).to_list() for name in ("column", "place"))
    cells = chart_of(frame).encode(
        alt.X("column:O", sort=columns, axis=axis),
        alt.Y("place:O", title="Layer and site", sort=places[::-1]),
        tooltip=tooltips(frame, "place", "token", "probability", "spells"),
    )
    scale = alt.Scale(range=["#ffffff", PALETTE[5]], domain=[0, 1], interpolate="rgb")
    shade = cells.mark_rect().encode(alt.Color("probability:Q", title="Probability", scale=scale))
    marked = cells.transform_filter("datum.spells != ''").mark_rect(fill=None, stroke=ORANGE, strokeWidth=1.5)
    text = cells.mark_text(limit=66, fontSize=10).encode(text="token:N")
    return alt.layer(shade, marked, text).properties(width=alt.Step(70), height=alt.Step(15))
