"""Pieces of HTML for notebooks and the report. All text is escaped here."""

import re
from collections.abc import Iterable, Sequence
from html import escape


def with_code(text: str) -> str:
    """What stands in backticks is set as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[bool] = ()) -> str:
    """Each cell has its column's name, for a narrow screen that shows a row as a paragraph."""
    styles = [
        ' class="number"' if each else ' style="text-align:left"' for each in numeric or [False] * len(header)
    ]
    head = "".join(f"<th{style}>{escape(name)}</th>" for style, name in zip(styles, header, strict=True))
    starts = [f'<td{style} data-name="{escape(name)}">' for style, name in zip(styles, header, strict=True)]
    cells = ((f"{start}{escape(each)}</td>" for start, each in zip(starts, row, strict=True)) for row in rows)
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
