"""Pieces of HTML for notebooks and the report. All text is escaped here."""

import re
from collections.abc import Iterable, Sequence
from html import escape


def with_code(text: str) -> str:
    """What stands in backticks is set as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[bool] = ()) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        styles = [
            ' class="number"' if each else ' style="text-align: left"'
            for each in numeric or [False] * len(cells)
        ]
        return "".join(
            f"<{tag}{style}>{escape(each)}</{tag}>" for style, each in zip(styles, cells, strict=True)
        )

    body = "".join(f"<tr>{row('td', each)}</tr>" for each in rows)
    head = f"<thead><tr>{row('th', header)}</tr></thead>" if header else ""
    return f"<table>{head}<tbody>{body}</tbody></table>"
