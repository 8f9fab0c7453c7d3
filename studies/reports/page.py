"""The report as HTML. Every piece of text goes through `escape`, and all data through `script_json`."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import polars as pl

from ...analyze.common.drawing import script_json, specification, vega_script

POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data:"
)
MAX_ROWS = 60


def _cell(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return f"<td>{escape('' if value is None else str(value))}</td>"
    return (
        f'<td class="number">{value:,}</td>'
        if isinstance(value, int)
        else f'<td class="number">{value:.3g}</td>'
    )


class Page:
    def __init__(self, title: str) -> None:
        self.title = title
        self.findings: dict[str, list[tuple[str, str]]] = {}
        self.body: list[str] = []
        self.charts: dict[str, Any] = {}
        self.explorers: list[Any] = []

    def finding(self, subject: str, text: str) -> None:
        """Add a line to the list at the top, linked to whatever is added next."""
        anchor = f"f{len(self.body)}"
        self.findings.setdefault(subject, []).append((anchor, text))
        self.body.append(f'<a id="{anchor}"></a>')

    def heading(self, text: str, level: int = 2) -> None:
        self.body.append(f"<h{level}>{escape(text)}</h{level}>")

    def text(self, text: str, style: str = "") -> None:
        self.body.append(f'<p class="{style}">{escape(text)}</p>')

    def command(self, command: str) -> None:
        self.body.append(f"<pre><code>{escape(command)}</code></pre>")

    def rows(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        head = "".join(f"<th>{escape(name)}</th>" for name in header)
        body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
        self.body.append(
            f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
        )

    def table(self, frame: pl.DataFrame, folded: bool = False) -> None:
        if folded:
            first = f" (the first {MAX_ROWS} of {frame.height:,} lines)" if frame.height > MAX_ROWS else ""
            self.body.append(f"<details><summary>The numbers{first}</summary>")
        self.rows(frame.columns, frame.head(MAX_ROWS).rows())
        if folded:
            self.body.append("</details>")

    def figure(self, name: str, chart: Any, caption: str) -> None:
        name = f"{len(self.charts) + 1:02}-{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:80]}"
        self.charts[name] = chart
        self.body.append(
            '<figure><div class="chart wide" '
            f'data-chart="{name}"></div><figcaption>{escape(caption)}</figcaption></figure>'
        )

    def explorer(self, grid: pl.DataFrame, labels: list[str]) -> None:
        """`grid` is a `lens_grid`, and `labels` are those whose spellings it marks."""
        examples = []
        for part in grid.partition_by("example_id", "position"):
            cells = pl.struct("token", pl.col("probability").round(3), "spells")
            sites = part.group_by("layer", "site", maintain_order=True).agg(cells=cells).rows()
            sites = [[f"{layer} {site}", [list(cell.values()) for cell in row]] for layer, site, row in sites]
            examples.append({"prompt": part["prompt"][0], "sites": sites[::-1]})
        self.body.append(f'<div class="explorer" data-explorer="{len(self.explorers)}"></div>')
        self.explorers.append({"labels": labels, "examples": examples})

    def html(self) -> str:
        own = files(str(__package__))
        findings = "".join(
            f"<h3>{escape(subject)}</h3><ul>"
            + "".join(f'<li>{escape(text)} <a href="#{anchor}">See</a></li>' for anchor, text in lines)
            + "</ul>"
            for subject, lines in self.findings.items()
        )
        data = {
            "charts": {name: specification(chart) for name, chart in self.charts.items()},
            "explorers": self.explorers,
        }
        return "\n".join(
            [
                '<!doctype html><html lang="en"><head><meta charset="utf-8">',
                f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
                '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
                f"<title>{escape(self.title)}</title><style>{own.joinpath('report.css').read_text('utf-8')}</style></head>",
                f"<body><main><h1>{escape(self.title)}</h1><h2>Findings</h2>",
                findings or "<p>Nothing has been analysed yet. Try <code>midstream probe</code>.</p>",
                *self.body,
                f'</main><script type="application/json" id="data">{script_json(data)}</script>',
                f"<script>{vega_script()}</script><script>{own.joinpath('report.js').read_text('utf-8')}</script></body></html>",
            ]
        )
