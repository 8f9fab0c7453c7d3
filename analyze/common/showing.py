"""A result on one screen: its finding, an overview, and its cautions. As text, and for a notebook as HTML."""

import io
from collections.abc import Sequence
from html import escape

from ...system.markup import html_table, with_code
from ...system.terminal import printable, wrapped
from .overview import Cells, Overview

LINES, FEWEST_ROWS, MOST_ROWS, BAR = 40, 4, 28, 20


def as_text(finding: str, overview: Overview, after: Sequence[str], width: int) -> str:
    """The finding and the table, with as many rows as leave room on the screen for the paragraphs `after` them."""
    opening = [*(wrapped(each, width, indent="") for each in finding.split("\n")), ""] if finding else []
    rest = ["", *(wrapped(each, width) for each in after)]
    text = ""
    for most in range(MOST_ROWS, FEWEST_ROWS - 1, -1):
        text = "\n".join([*opening, _table(overview.cells(most), overview.whole, width)])
        if "\n".join([text, *rest]).count("\n") < LINES:
            break
    return text


def _table(cells: Cells, whole: float, width: int) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, bars = Table(box=None, pad_edge=False, show_edge=False), _bars(cells.values, whole)
    for name, numeric in zip(cells.header, cells.numeric, strict=True):
        table.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
    for place, row in enumerate(cells.rows):
        table.add_row(*(Text(printable(each)) for each in row), *map(Text, bars[place : place + 1]))
    Console(file=(text := io.StringIO()), width=width, force_jupyter=False, color_system=None).print(table)
    lines = [wrapped(cells.title, width, indent="")] * bool(cells.title) + text.getvalue().splitlines()
    return "\n".join(line.rstrip() for line in lines)


def _bars(values: Sequence[float | None], whole: float) -> list[str]:
    """From zero, so that a negative one goes left."""
    if len(values) < 2:
        return []
    known = [0, whole, *(each for each in values if each is not None)]
    unit = (max(known) - min(known)) / BAR or 1
    zero = round(-min(known) / unit)
    lengths = [round((each or 0) / unit) for each in values]
    return [" " * (zero + min(each, 0)) + "█" * abs(each) for each in lengths]


def as_html(finding: str, chart: str, overview: Overview, notes: Sequence[str], more: str) -> str:
    cells = overview.cells(MOST_ROWS)
    headline, _, figure = finding.partition("\n")
    parts = [f"<p><strong>{with_code(headline)}</strong><br>{with_code(figure)}</p>"] * bool(finding)
    parts += [chart, *(f"<p>{with_code(each)}</p>" for each in notes)]
    parts += [f"<details><summary>{escape(cells.title or 'The numbers')}</summary>"]
    parts += [html_table(cells.header, cells.rows, cells.numeric), "</details>"]
    # Jupyter would typeset what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}<p><small>{with_code(more)}</small></p></div>'
