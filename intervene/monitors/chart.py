"""Texts, with each token coloured by its score."""

from typing import Any

import altair as alt
import polars as pl
from rich.cells import cell_len

from ...analyze.common.drawing import BLUE, ORANGE, titled, tooltips
from ..common.typeset import FONT, LETTER, LINE, placed, shown

PAGE, MOST_TOKENS = 100, 1000


def monitor_chart(
    parts: list[pl.DataFrame], ends: tuple[float, float], title: str, place: str, total: int
) -> Any:
    boxes, y = [], 0.0
    for part in parts:
        column = 0
        for line in part.head(MOST_TOKENS).select("position", "token", "score", "shade").to_dicts():
            text = shown(line["token"])[:PAGE]
            if column + (size := cell_len(text)) > PAGE:
                column, y = 0, y + LINE + 2
            boxes.append(
                line
                | {"text": text, "x": column * LETTER, "x2": (column + size) * LETTER, "y": y, "y2": y + LINE}
            )
            column = PAGE + 1 if line["token"].endswith("\n") else column + size
        y += 2 * LINE
    # Vega trims a text's spaces, so each is moved past its own.
    spaces = pl.col("text").str.extract("^( *)").str.len_chars()
    frame = pl.DataFrame(boxes).with_columns(start=pl.col("x") + LETTER * spaces)
    scale = alt.Scale(
        domain=[ends[0], sum(ends) / 2, ends[1]], range=[ORANGE, "white", BLUE], clamp=True, interpolate="rgb"
    )
    base = placed(frame).encode(tooltip=tooltips(frame, "position", "token", "score"))
    colours = base.mark_rect(opacity=0.7).encode(
        alt.X2("x2:Q"),
        alt.Y2("y2:Q"),
        alt.Color("shade:Q", scale=scale, title=None, legend=alt.Legend(gradientLength=100)),
    )
    words = base.mark_text(baseline="top", dy=3, **FONT).encode(
        alt.Text("text:N"), alt.X("start:Q", scale=None)
    )
    if total > len(parts):
        place += f"; the first {len(parts)} of {total:,} texts"
    if any(part.height > MOST_TOKENS for part in parts):
        place += f"; up to {MOST_TOKENS:,} tokens of each"
    chart = alt.layer(colours, words).properties(width=PAGE * LETTER, height=max(y - LINE, 100))
    return titled(chart, title, place).configure_view(stroke=None)
