"""A table as an Excel workbook, in which text is text, whatever it starts with."""

import io
import json
import math
from decimal import Decimal

import polars as pl
from xlsxwriter import Workbook

from ..system.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_575, 16_384, 32_767
MAX_EXACT = 10**15
"""A spreadsheet keeps 15 digits, so a longer whole number is written as text."""


def workbook(frame: pl.DataFrame) -> bytes:
    if frame.height > MAX_ROWS or frame.width > MAX_COLUMNS:
        raise InputError(
            f"The table has {frame.height:,} rows and {frame.width:,} columns, and a sheet holds {MAX_ROWS:,} and "
            f"{MAX_COLUMNS:,}. Use --format csv."
        )
    with Workbook(content := io.BytesIO(), {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        for row, values in enumerate([frame.columns, *frame.iter_rows()]):
            for column, value in enumerate(values):
                if isinstance(value, bool):
                    sheet.write_boolean(row, column, value)
                elif isinstance(value, float | Decimal) and math.isfinite(value):
                    sheet.write_number(row, column, float(value))
                elif isinstance(value, int) and abs(value) < MAX_EXACT:
                    sheet.write_number(row, column, value)
                elif value is not None:
                    text = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
                    if len(text) > MAX_CHARACTERS:
                        raise InputError(
                            f"Row {row} of {frame.columns[column]} has {len(text):,} characters, and a cell holds "
                            f"{MAX_CHARACTERS:,}. Use --format csv."
                        )
                    sheet.write_string(row, column, text)
    return content.getvalue()
