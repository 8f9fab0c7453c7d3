"""Printing results and tables."""

import json
import re
import sys
from typing import TYPE_CHECKING, Any

from ..system.terminal import cautions, printable, say, screen_width, wrapped

if TYPE_CHECKING:
    import polars as pl

    from ..analyze import Result

BYTES_PER_PRINTED = 200
"""A cell, as the Python objects that it passes through."""


def _cell(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 1000 else f"{value:.4g}"
    return printable(str(value))


def _aligned(frame: "pl.DataFrame") -> str:
    from rich.cells import cell_len

    columns = []
    for column in frame.get_columns():
        cells = [_cell(column.name), *map(_cell, column.to_list())]
        width = max(map(cell_len, cells))
        cells.insert(1, "-" * width)
        gaps = [" " * (width - cell_len(cell)) for cell in cells]
        right = column.dtype.is_numeric()
        columns.append([gap + cell if right else cell + gap for gap, cell in zip(gaps, cells, strict=True)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _plain(value: Any) -> Any:
    """JSON has no NaN, infinity or decimal."""
    from decimal import Decimal
    from math import isfinite

    if isinstance(value, float | Decimal):
        return float(value) if isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value


def print_table(frame: "pl.DataFrame", format: str) -> None:
    from ..system.memory import require_memory

    if format != "csv":
        cure = "Add a limit, or print them with --format csv."
        require_memory(
            BYTES_PER_PRINTED * frame.height * frame.width, f"Printing {frame.height:,} rows", cure
        )
    if format == "json":
        text = json.dumps(_plain(frame.to_dicts()), default=str, ensure_ascii=False)
        print(
            re.sub(
                r"[^ -~]", lambda each: each[0] if each[0].isprintable() else json.dumps(each[0])[1:-1], text
            )
        )
    elif format == "xlsx":
        from .workbook import workbook

        sys.stdout.buffer.write(workbook(frame))
    elif format == "csv":
        import csv

        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(frame.columns)
        for row in frame.iter_rows():
            writer.writerow(
                json.dumps(v, default=str) if isinstance(v, bool | list | dict) else v for v in row
            )
    else:
        print(_aligned(frame))


def print_records(frame: "pl.DataFrame") -> None:
    """A wide table as a paragraph for each row."""
    gap, width = max(map(len, frame.columns), default=0) + 2, screen_width()
    records = (
        "\n".join(wrapped(f"{key:{gap}}{_cell(value)}", width, " " * gap) for key, value in row.items())
        for row in frame.to_dicts()
    )
    print("\n\n".join(records))


def _unsaid(notes: list[str], said: str) -> list[str]:
    """Without those that an earlier text holds."""
    kept = []
    for note in notes:
        if note.lower().rstrip(".") not in " ".join([said, *kept]).lower():
            kept.append(note)
    return kept


def print_result(result: "Result", flags: dict[str, Any]) -> None:
    """The finding and the table go to stdout, and then the cautions to stderr."""
    ids = [each.record.id for each in result.saved]
    saved = f"Saved as {', '.join(ids)}" if len(ids) < 10 else f"Saved as {len(ids)} results"
    if chart := flags.get("chart"):
        result.save_chart(chart)
        saved += f"; the chart is {chart}"
    if flags["format"] != "table":
        print_table(result.table, flags["format"])
        sys.stdout.flush()
        cautions.release()
        return say("\n".join(map(printable, filter(None, (result.sentence(), saved)))))
    width, finding = screen_width(), result.finding
    caveats = _unsaid(
        [*result.caveats, *cautions.take()], finding.sentence if finding and flags["full"] else ""
    )
    more = ["--full prints the statistics and every column"] * (not flags["full"])
    more += ["--chart FILE draws it"] * ("chart" in flags and result.has_chart and not chart)
    after = [
        *(f"Note: {each}" for each in caveats),
        f"{saved}. {', and '.join(more)}{'.' * bool(more)}".strip(),
    ]
    if flags["full"]:
        if finding:
            print(wrapped(finding.sentence, width, indent=""), end="\n\n")
        for frame in result.displays():
            print_table(frame, "table")
            print()
    else:
        from ..analyze.common.showing import as_text

        print(as_text(finding.brief if finding else "", result.overview(), after, width), end="\n\n")
    if sys.stdout.isatty() and (text := result.highlighted()):
        from rich.console import Console

        Console().print(text, end="\n\n")
    sys.stdout.flush()
    say("\n".join(wrapped(each, width) for each in after))
