"""CSV, TSV and Excel files as people save them.

DuckDB's sniffer does not find the header for us: it silently misreads a title above it, or a line of spaces below.
"""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from ...system.errors import InputError, first_line, listed, require_choice
from .records import MAX_RECORD, MAX_UNPACKED_BYTES, TEXT_COLUMNS, Reading, Records

HEADER_WITHIN = 50

Rows = Iterable[tuple[int, list[str]]]
"""Each row's line number and cells."""
Lines = Callable[[], Iterable[str]]
"""Gives a text's lines from its start, with their ends."""


class BadQuotes(InputError):
    """A quoted cell does not end where it should."""


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _find_header(rows: Rows, reading: Reading) -> tuple[int, list[str]] | None:
    """A title above the header can look like one, but has fewer cells."""
    start: list[tuple[int, list[str]]] = []
    with suppress(InputError):  # this may be the wrong delimiter; with the right one, the error comes again
        for row in itertools.islice(rows, HEADER_WITHIN):
            start.append(row)
    if reading.columns:
        fits = any(len(cells) == len(reading.columns) for _, cells in start)
        return (0, list(reading.columns)) if fits else None
    found = None
    for place, (line, cells) in enumerate(start):
        filled = len(_filled(cells))
        named = reading.is_header([cell.strip().strip('"') for cell in cells])
        if named and (found is None or (filled > 1 and not _is_prose(cells))) and not _is_data(start, place):
            found = line, cells
            if filled > 1:
                break
    return found


def _is_prose(cells: list[str]) -> bool:
    """As a prompt or a title with commas in it is."""
    return any(cell.startswith(" ") for cell in cells)


def _is_data(rows: list[tuple[int, list[str]]], place: int) -> bool:
    """Whether a row that could be the header is one of a table that began above it, like `text,NOUN`."""
    cells, above = rows[place][1], [each for _, each in rows[:place] if _filled(each)]
    alike = [each for each in above if len(_filled(each)) >= len(_filled(cells)) and not _is_prose(each)]
    if not alike or (len(above) == 1 and len(_filled(cells)) == 1):
        return False
    first = _filled(alike[0])
    titled = " " in first[0] or any(map(str.isdecimal, first))  # as a header seldom is
    if titled and len(_filled(cells)) == 1:
        return False
    others = [each for _, each in rows if each != cells]
    recurs = any(cell and each[at : at + 1] == [cell] for at, cell in enumerate(cells) for each in others)
    set_apart = not _filled(rows[place - 1][1]) or (titled and len(alike) == 1)
    return recurs or any(map(str.isdecimal, cells)) or not set_apart


def _table(rows: Rows, start: int, header: list[str], unit: str, last: bool = True) -> Records:
    names = [cell.strip() for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"The header at {unit} {start} has two columns named {twice[0]!r}.")
    needed = max(place for place, name in enumerate(names) if name) + 1
    places, body, problems, above = [], [], {}, 0
    for line, cells in rows:
        if line <= start or not any(cell.strip() for cell in cells):
            above += line < start and any(cell.strip() for cell in cells)
            continue
        if [cell.strip() for cell in cells] == names:
            problems[len(body)] = "it repeats the header"
        elif len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            problems[len(body)] = (
                f"it has {len(cells)} cells, and the header {len(names)} (text that holds the delimiter needs quotes)"
            )
        elif sum(map(len, cells)) > MAX_RECORD:
            problems[len(body)] = f"it is over the limit of {MAX_RECORD:,} characters"
        body.append((([] if len(body) in problems else cells) + [""] * len(names))[: len(names)])
        places.append(line)
    text_first = len(names) > 1 and names[0].lower() in TEXT_COLUMNS
    if (
        last
        and text_first
        and len(body) > 1
        and body[-1][0].strip().lower().rstrip(":") in ("total", "totals")
    ):
        problems[len(body) - 1] = "it looks like a row of totals"
    columns = {
        name or f"column_{place + 1}": [row[place] for row in body]
        for place, name in enumerate(names)
        if name or any(row[place].strip() for row in body)
    }
    notes = [f"Took {unit} {start} for the header, and left out what is above it."] if above else []
    frame = pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
    return Records(frame, unit, np.array(places), untyped=True, problems=problems, notes=notes)


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """The limit on a cell is the whole process's, so it is put back before any other code runs."""
    limit = csv.field_size_limit(MAX_RECORD)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def _csv_rows(
    lines: Lines, delimiter: str, padded: bool = False, literal: bool = False
) -> Iterator[tuple[int, list[str]]]:
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    reader = csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=padded, quoting=quoting)
    line = 1
    try:
        while (cells := _next_row(reader)) is not None:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cure = 'Inside quotes, write a quotation mark as "".'
        if "limit" in str(error):  # the csv module has one type for all of its errors
            raise InputError(
                f"At line {line}, a cell is over the limit of {MAX_RECORD:,} characters. {cure}"
            ) from None
        raise BadQuotes(f"At line {line}, a quoted cell does not end where it should. {cure}") from None


class NoTextColumn(InputError):
    def __init__(self, first: Iterable[str]) -> None:
        self.first = ", ".join(first)[:200]
        super().__init__(
            f"No header names the text column. The first row has: {self.first}. Call one `prompt` or `text`, or "
            "give a --text-column or a --template whose columns exist. If there is no header, name the columns "
            "with --columns."
        )


def _no_header(first: list[str], reading: Reading) -> InputError:
    if not reading.columns:
        return NoTextColumn(first)
    return InputError(
        f"--columns has {len(reading.columns)} names, and no row has as many cells. The first: {', '.join(first)[:200]}"
    )


def read_delimited(lines: Lines, reading: Reading, usual: str, block: int | None = None) -> Iterator[Records]:
    """All the rows, or about `block` at a time."""
    headers = {
        delimiter: found
        for delimiter in dict.fromkeys(usual + ",;\t|")
        for literal in ([True, False] if reading.columns and delimiter == "\t" else [reading.quotes is False])
        if (found := _find_header(_csv_rows(lines, delimiter, literal=literal), reading))
    }
    if not headers:
        raise _no_header([next(filter(None, map(str.strip, lines())), "")], reading)
    delimiter = max(headers, key=lambda key: len(headers[key][1]))
    start, header = headers[delimiter]
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    notes: list[str] = []
    quotes = (
        _are_quoted(lines, delimiter, padded, start, len(header), notes)
        if reading.quotes is None
        else reading.quotes
    )
    if padded:
        notes.append("The header has a space after each delimiter, so such spaces are not part of a cell.")
    rows = _csv_rows(lines, delimiter, padded, literal=not quotes)
    some = list(itertools.islice(rows, block and block + start))
    header = dict(some).get(start, header)
    while some:
        following = list(itertools.islice(rows, block))
        if (
            sum(bool(_filled(cells)) for _, cells in following) < 2
        ):  # so that a row of totals is seen as the last
            some, following = some + following, list(itertools.islice(rows, block))
        records = _table(some, start, header, "line", last=not following)
        records.decimal = None if delimiter == ";" else "."
        records.notes += notes
        yield records
        some = following


def _are_quoted(lines: Lines, delimiter: str, padded: bool, start: int, width: int, notes: list[str]) -> bool:
    """Quotation marks enclose cells, but in many a TSV they are just text."""
    if not any('"' in line for line in lines()):
        return True
    plain = _csv_rows(lines, delimiter, padded, literal=True)
    ragged, joined, needless, in_header = False, 0, 0, False
    try:
        for line, cells in _csv_rows(lines, delimiter, padded):
            for _, own in itertools.islice(plain, 1 + sum(cell.count("\n") for cell in cells)):
                ragged |= line > start and len(own) != width and bool(_filled(own))
                in_header |= line == start and '"' in "".join(own)
                if line > start and cells != own:
                    joined = joined or line * any("\n" in cell for cell in cells)
                    needless = needless or line * ('"' not in "".join(cells))
    except BadQuotes:
        if delimiter != "\t":
            raise
        return False
    cure = "If the quotation marks are part of the text, give --no-quotes; if they enclose cells, --quotes."
    if joined and not ragged:
        doubt = (
            f"From line {joined}, quotation marks make one cell of several lines that could each be a row."
        )
        if delimiter == "\t" and width > 1:
            raise InputError(f"{doubt} {cure}")
        notes.append(f"{doubt} {cure}")
    elif needless and delimiter == "\t" and not ragged and not in_header:
        notes.append(f"The quotation marks around a cell were taken off, first at line {needless}. {cure}")
    return True


def _cell_text(value: Any, decimal: str | None) -> str:
    """A cell that is a real number is written with the sign by which the sheet's text is then read."""
    if isinstance(value, float):
        return (
            str(int(value))
            if value.is_integer() and abs(value) < 1e15
            else str(value).replace(".", decimal or ".")
        )
    return str(value).replace("\r\n", "\n")


def read_workbook(data: bytes, reading: Reading) -> Records:
    from python_calamine import CalamineError, CalamineWorkbook

    sheet, decimal = reading.split, reading.decimal
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError("It unpacks to more than 1 GB. Save it as CSV or Parquet.")
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
            if sheet is not None:
                require_choice("sheet", sheet, workbook.sheet_names)
            cells = {
                name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in ([sheet] if sheet else workbook.sheet_names)
            }
    except (zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"It is not a readable Excel workbook: {first_line(error)}") from None
    sheets = {
        name: [(line, [_cell_text(cell, decimal) for cell in row]) for line, row in enumerate(rows, 1)]
        for name, rows in cells.items()
    }
    headers = {name: found for name, rows in sheets.items() if (found := _find_header(rows, reading))}
    if len(headers) > 1:
        raise InputError(f"Several sheets hold prompts. Choose one with --split: {listed(headers)}.")
    if not headers:
        raise _no_header(next((row for rows in sheets.values() for _, row in rows if any(row)), []), reading)
    ((name, header),) = headers.items()
    records = _table(sheets[name], *header, "row")
    records.split = name
    texts = (cell for row in cells[name] for cell in row if isinstance(cell, str))
    records.decimal = None if any(re.fullmatch(r"-?\d{1,3}\.\d{3}", text) for text in texts) else "."
    return records
