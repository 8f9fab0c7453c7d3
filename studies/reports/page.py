"""The report as HTML. Every piece of text goes through `escape`, and all data through `script_json`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from importlib.resources import files
from typing import Any

from altair.utils.schemapi import debug_mode

from ...analyze.common.drawing import script_json, specification, vega_script
from ...analyze.common.overview import Overview
from ...schemas.findings import Finding, Support
from ...system.markup import html_table, with_code

POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data:"
)
MAX_ROWS, MAX_SITES, PHONE_LETTERS = 60, 170, 42
DETAIL_BYTES, MAX_BYTES = 8_000_000, 9_500_000
"""Past the first, a page takes no more charts or tables. Past the second, it is full."""
LEFT_OUT = "To keep the page under 10 MB, this is left out here. The command below gives it."
SUPPORT = {
    Support.USED: "Passed the test of use",
    Support.EDITED: "Shown by editing the model",
    Support.READ: "Read from the activations",
    Support.NOT_SHOWN: "Not shown",
    Support.DESCRIBED: "Measured, with no test",
}


def _table(overview: Overview) -> str:
    cells = overview.cells(MAX_ROWS if overview.ranked else MAX_SITES)
    title = f'<p class="help">{escape(cells.title)}</p>' * bool(cells.title)
    words = (" ".join(column).split() for column in zip(cells.header, *cells.rows, strict=True))
    stacked = " stacked" * (sum(max(map(len, each), default=0) + 1 for each in words) > PHONE_LETTERS)
    return f'{title}<div class="wide numbers{stacked}">{html_table(cells.header, cells.rows, cells.numeric)}</div>'


class Page:
    def __init__(self, title: str) -> None:
        self.title, self.script = title, vega_script()
        self.size = len(self.script.encode())
        self.body: list[str] = []
        self.contents: list[str] = []
        self.charts: dict[str, Callable[[], Any]] = {}
        """All of them, whether or not the page had room."""
        self.data: dict[str, str] = {}

    @property
    def is_full(self) -> bool:
        return self.size > MAX_BYTES

    @property
    def has_room(self) -> bool:
        """For a chart or a table."""
        return self.size < 0.99 * DETAIL_BYTES

    def _add(self, html: str, to: list[str] | None = None) -> None:
        (self.body if to is None else to).append(html)
        self.size += len(html.encode()) + 1

    def _add_if_room(self, html: str, name: str = "", data: str = "") -> None:
        if self.size + len(html.encode()) + len(data) > DETAIL_BYTES:
            return self._left_out()
        self._add(html)
        if name:
            self.data[name], self.size = data, self.size + len(data)

    def _left_out(self) -> None:
        if escape(LEFT_OUT) not in self.body[-1]:
            self.text(LEFT_OUT, "note")

    def _listed(self, text: str, anchor: str | None, style: str) -> str:
        anchor = anchor or f"s{len(self.body)}"
        self._add(f'<li class="{style}"><a href="#{escape(anchor)}">{escape(text)}</a></li>', self.contents)
        return anchor

    def heading(self, text: str, anchor: str | None = None) -> None:
        self._add(f'<h2 id="{self._listed(text, anchor, "part")}">{escape(text)}</h2>')

    def subheading(self, text: str) -> None:
        self._add(f"<h3>{escape(text)}</h3>")

    @contextmanager
    def folded(self, title: str, gist: str = "", anchor: str | None = None) -> Iterator[None]:
        """With an `anchor`, it is in the table of contents."""
        named = f' class="result" id="{self._listed(title, anchor, "result")}"' if anchor else ""
        self._add(
            f"<details{named}><summary><strong>{escape(title)}</strong> <span>{with_code(gist)}</span></summary>"
        )
        yield
        self._add("</details>")

    @contextmanager
    def conclusion(self, finding: Finding, remarks: Sequence[str], anchor: str) -> Iterator[None]:
        """Its chart goes inside, and `anchor` is that of its details."""
        untested = finding.support is Support.DESCRIBED and finding.limited_by
        self._add(
            f'<section class="conclusion {finding.support.name.lower()}"><p class="support">'
            f"{'Not tested' if untested else SUPPORT[finding.support]}</p><h3>{with_code(finding.headline)}</h3>"
        )
        if finding.figure:
            self._add(
                f'<p class="figure"><strong>{escape(finding.figure)}</strong> {with_code(finding.of)}.</p>'
            )
        yield
        caveats = with_code(" ".join([finding.caveat, *remarks]))
        self._add(
            f'<p class="remarks">{caveats} <a href="#{escape(anchor)}">Details and cautions</a></p></section>'
        )

    def text(self, text: str, style: str = "") -> None:
        self._add(f'<p class="{style}">{with_code(text)}</p>')

    def items(self, texts: Iterable[str]) -> None:
        self._add(f"<ul>{''.join(f'<li>{with_code(each)}</li>' for each in texts)}</ul>")

    def example(self, prompt: str, answers: Mapping[str, str]) -> None:
        said = "".join(
            f"<span>{name}: <strong>{escape(text)}</strong></span> " for name, text in answers.items()
        )
        self._add(
            f'<div class="example"><small>For example</small><p class="prompt">{escape(prompt)}</p>{said}</div>'
        )

    def excerpts(self, lines: Iterable[tuple[float, str, str, str]]) -> None:
        """Each is a number, and a token with the text before and after it."""
        items = (
            f"<li><small>{value:.3g}</small> {escape(before)}<mark>{escape(token)}</mark>{escape(after)}</li>"
            for value, before, token, after in lines
        )
        self._add_if_room(f'<ul class="excerpts">{"".join(items)}</ul>')

    def command(self, command: str) -> None:
        self._add(f"<pre><code>{escape(command)}</code></pre>")

    def rows(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """A table of words, which a narrow screen shows as a paragraph for each row."""
        self._add(f'<div class="stacked">{html_table(header, rows)}</div>')

    def table(self, *tables: Overview, fold: str = "") -> None:
        html = "".join(map(_table, tables))
        self._add_if_room(f"<details><summary>{escape(fold)}</summary>{html}</details>" if fold else html)

    def figure(self, name: str, draw: Callable[[], Any], caption: str = "") -> None:
        name = f"{len(self.charts) + 1:02}-{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:80]}"
        self.charts[name] = draw
        if not self.has_room:
            return self._left_out()
        holder = f'<div class="chart wide" data-chart="{name}"></div>'
        html = f"<figure>{holder}<figcaption>{escape(caption)}</figcaption></figure>"
        with debug_mode(False):  # or Altair checks each piece against its schema as it is made
            self._add_if_room(html, name, script_json(specification(draw())))

    def explorer(self, data: dict[str, Any]) -> None:
        name = f"explorer-{len(self.body)}"
        self._add_if_room(f'<div class="explorer" data-explorer="{name}"></div>', name, script_json(data))

    def html(self) -> str:
        own = files(str(__package__))
        style, *scripts = (
            own.joinpath(name).read_text("utf-8") for name in ("report.css", "explorer.js", "report.js")
        )
        data = ",".join(f'"{name}":{each}' for name, each in self.data.items())
        return "\n".join(
            [
                '<!doctype html><html lang="en"><head><meta charset="utf-8">',
                f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
                '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">',
                f"<title>{escape(self.title)}</title><style>{style}</style></head><body>",
                f"<nav><details><summary>Contents</summary><ul>{''.join(self.contents)}</ul></details></nav>",
                f"<main><h1>{escape(self.title)}</h1>",
                *self.body,
                f'</main><script type="application/json" id="data">{{{data}}}</script>',
                *(f"<script>{script}</script>" for script in (self.script, *scripts)),
                "</body></html>",
            ]
        )
