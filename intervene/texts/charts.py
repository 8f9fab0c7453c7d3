"""Charts that are made of text. It is set in a font of fixed width, so that its places can be computed."""

import textwrap
from typing import Any

import altair as alt
import polars as pl
from rich.cells import cell_len, chop_cells

from ...analyze.common.drawing import BLUE, ORANGE, chart_of, titled, tooltips
from ...analyze.common.sentences import last_words
from ...system.terminal import printable

FONT: dict[str, Any] = {
    "font": "DejaVu Sans Mono, Menlo, Consolas, monospace",
    "fontSize": 12,
    "align": "left",
}
LETTER, LINE = 7.25, 18
COLUMN, MOST_LINES = 56, 8
PAGE, MOST_TOKENS = 100, 1000
LEFT = 110


def _shown(text: str) -> str:
    return printable(text.replace("\n", "↵"))


def _placed(frame: pl.DataFrame) -> alt.Chart:
    return chart_of(frame).encode(alt.X("x:Q", scale=None, axis=None), alt.Y("y:Q", scale=None, axis=None))


def steered_chart(parts: list[pl.DataFrame], params: dict[str, Any]) -> Any:
    how = params.get("direction") or params["probe"]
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
            wrapped = textwrap.wrap(_shown(text), COLUMN)
            lines = [piece for line in wrapped for piece in chop_cells(line, COLUMN)]
            lines = lines if len(lines) <= MOST_LINES else [*lines[: MOST_LINES - 1], "…"]
            words += [(xs[edit], y + n * LINE, line, "black") for n, line in enumerate(lines)]
            figures = f"perplexity {perplexity:.3g}; {repeated:.0%} repeats"
            words.append((xs[edit], y + len(lines) * LINE, figures, "#666666"))
            height = max(height, len(lines) + 1)
        y += (height + 0.6) * LINE
    schema = {"x": pl.Float64, "y": pl.Float64, "text": pl.String, "colour": pl.String}
    chart = _placed(pl.DataFrame(words, schema, orient="row")).mark_text(baseline="top", **FONT)
    chart = chart.encode(alt.Text("text:N"), alt.Color("colour:N", scale=None))
    return titled(
        chart.properties(width=LEFT + (2 * COLUMN + 3) * LETTER, height=y),
        printable(last_words(part["prompt"][0], 110)),
    )


def monitor_chart(
    parts: list[pl.DataFrame], ends: tuple[float, float], title: str, place: str, total: int
) -> Any:
    boxes, y = [], 0.0
    for part in parts:
        column = 0
        for line in part.head(MOST_TOKENS).select("position", "token", "score", "shade").to_dicts():
            text = _shown(line["token"])[:PAGE]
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
    base = _placed(frame).encode(tooltip=tooltips(frame, "position", "token", "score"))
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
