"""Steered texts, side by side."""

import textwrap
from typing import Any

import altair as alt
import polars as pl
from rich.cells import chop_cells

from ...analyze.common.drawing import BLUE, ORANGE, titled
from ...analyze.common.sentences import last_words
from ...system.terminal import printable
from ..common.typeset import FONT, LETTER, LINE, placed, shown
from .given import direction_name

COLUMN, MOST_LINES, LEFT = 56, 8, 110


def steered_chart(parts: list[pl.DataFrame], params: dict[str, Any]) -> Any:
    how = direction_name(params) or params["probe"]
    tokens = {
        "prompt": "the prompt",
        "generated": "generated tokens",
        "both": "the prompt and generated tokens",
    }
    drawn = f"sampled at temperature {params['temperature']:g}" if params["temperature"] else "greedy"
    subtitle = f"{how}; {params['site']} of layer {params['layers']}; on {tokens[params['on']]}; {drawn}"
    chart = titled(alt.vconcat(*map(_side_by_side, parts), spacing=30), "Steered text", subtitle)
    return chart.configure_view(stroke=None)


def _side_by_side(part: pl.DataFrame) -> Any:
    """A row for each strength, with the steered text on the left."""
    xs = {"none": LEFT, "steered": LEFT, "random": LEFT + (COLUMN + 3) * LETTER}
    words: list[tuple[float, float, str, str]] = [
        (xs[edit], 0, text, "black")
        for edit, text in (("steered", "The direction"), ("random", "A random one"))
    ]
    words, y = words[: 1 + ("random" in part["edit"])], 1.5 * LINE
    for row in part.with_columns(_edited=pl.col("edit") != "none").partition_by("strength", "_edited"):
        strength, edited, height = row["strength"][0], row["_edited"][0], 0
        label = "no edit" if not edited else "removed" if strength is None else f"strength {strength:+g}"
        words.append((0, y, label, "black" if not edited else ORANGE if (strength or 0) < 0 else BLUE))
        for edit, text, perplexity, repeated in row.select("edit", "text", "perplexity", "repeated").rows():
            wrapped = textwrap.wrap(shown(text), COLUMN)
            lines = [piece for line in wrapped for piece in chop_cells(line, COLUMN)]
            lines = lines if len(lines) <= MOST_LINES else [*lines[: MOST_LINES - 1], "…"]
            words += [(xs[edit], y + n * LINE, line, "black") for n, line in enumerate(lines)]
            figures = f"perplexity {perplexity:.3g}; {repeated:.0%} repeats"
            words.append((xs[edit], y + len(lines) * LINE, figures, "#666666"))
            height = max(height, len(lines) + 1)
        y += (height + 0.6) * LINE
    schema = {"x": pl.Float64, "y": pl.Float64, "text": pl.String, "colour": pl.String}
    chart = placed(pl.DataFrame(words, schema, orient="row")).mark_text(baseline="top", **FONT)
    chart = chart.encode(alt.Text("text:N"), alt.Color("colour:N", scale=None))
    return titled(
        chart.properties(width=LEFT + (2 * COLUMN + 3) * LETTER, height=y),
        printable(last_words(part["prompt"][0], 110)),
    )
