"""Printing tables."""

import json
import re
import sys
from typing import TYPE_CHECKING, Any

from ..system.terminal import printable

if TYPE_CHECKING:
    import polars as pl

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
            BYTES_PER_PRINTED * frame.height * frame.width, f"Printing {frame.height:,} lines", cure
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
    """A wide table as a paragraph for each line."""
    width = max(map(len, frame.columns), default=0)
    records = (
        "\n".join(f"{key:{width}}  {_cell(value)}" for key, value in row.items()) for row in frame.to_dicts()
    )
    print("\n\n".join(records))
