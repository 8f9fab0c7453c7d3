"""Charts that are made of text. It is set in a font of fixed width, so that its places can be computed."""

from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import chart_of
from ...system.terminal import printable

FONT: dict[str, Any] = {
    "font": "DejaVu Sans Mono, Menlo, Consolas, monospace",
    "fontSize": 12,
    "align": "left",
}
LETTER, LINE = 7.25, 18


def shown(text: str) -> str:
    return printable(text.replace("\n", "↵"))


def placed(frame: pl.DataFrame) -> alt.Chart:
    return chart_of(frame).encode(alt.X("x:Q", scale=None, axis=None), alt.Y("y:Q", scale=None, axis=None))
