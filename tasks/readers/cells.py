"""Giving a type to a column of text, without guessing."""

import re
from collections.abc import Callable

import polars as pl

from ...system.errors import InputError

MISSING = {
    "",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "none",
    "-",
    "#div/0!",
    "#value!",
    "#ref!",
    "#num!",
    "#name?",
}
TO_ASCII = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}
INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")


def _number_pattern(decimal: str) -> re.Pattern[str]:
    point, group = re.escape(decimal), "[" + ".,".replace(decimal, "") + " \u00a0\u202f']"
    whole = rf"0|[1-9][0-9]{{0,14}}|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}}){{1,4}}"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:{point}[0-9]+)?|{point}[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")


NUMBERS = {sign: _number_pattern(sign) for sign in ".,"}


def _number(text: str, decimal: str) -> float:
    return float(re.sub(rf"[^-+0-9eE{decimal}]", "", text).replace(",", "."))


def typed(
    column: pl.Series, decimal: str | None, likely: str | None, place: Callable[[int], str], notes: list[str]
) -> pl.Series:
    """Booleans, integers or floats if every cell is one, or else text. `007` is text, since 7 would lose it.

    `decimal` is the user's word on the decimal sign, and `likely` the file format's.
    """
    cells = [(cell or "").strip() for cell in column]
    values = {cell: cell.translate(TO_ASCII) for cell in set(cells) if cell.lower() not in MISSING}

    def convert(function: Callable[[str], object], dtype: type[pl.DataType]) -> pl.Series:
        converted = {cell: function(text) for cell, text in values.items()}
        return pl.Series(column.name, [converted.get(cell) for cell in cells], dtype)

    if not any(cells):
        return pl.Series(column.name, [None] * len(cells), pl.Null)
    if values and all(text.lower() in ("true", "false") for text in values.values()):
        return convert(lambda text: text.lower() == "true", pl.Boolean)
    if values and all(INTEGER.fullmatch(text) for text in values.values()):
        return convert(int, pl.Int64)
    signs = [
        sign
        for sign in decimal or ".,"
        if values and all(NUMBERS[sign].fullmatch(text) for text in values.values())
    ]
    unclear = [cell for cell, text in values.items() if len({_number(text, sign) for sign in signs}) > 1]
    if unclear and (likely != "." or any("," in cell for cell in unclear)):
        line = min(map(cells.index, unclear[:100]))
        raise InputError(
            f"At {place(line)}, {column.name} is {cells[line]}, which could be a decimal or thousands. "
            'Say which sign is the decimal one, with --decimal "." or --decimal ","'
        )
    if not signs:
        return pl.Series(column.name, [cell or None for cell in cells], pl.String)
    if signs == [","] and likely == "." and not decimal:
        notes.append(
            f'The commas in {column.name!r} are read as decimal signs. To keep them as text, use --decimal "."'
        )
    numbers = convert(lambda text: _number(text, signs[0]), pl.Float64)
    whole = not any(signs[0] in text or "e" in text.lower() for text in values.values())
    return numbers.cast(pl.Int64) if whole else numbers


def why_text(column: pl.Series, place: Callable[[int], str]) -> list[str]:
    """A note if a column of text is mostly numbers, since a probe would take them for classes."""
    if column.dtype != pl.String:
        return []
    numeric = column.str.contains(r"^[-+]?(0|[1-9][0-9]*)([.,][0-9]+)?$")
    if not numeric.sum() or numeric.sum() < column.count() / 2:
        return []
    others = (~numeric).arg_true()
    cause = (
        (f"at {place(others[0])} it is {column[others[0]][:40]!r}")
        if len(others)
        else "its numbers are written as text"
    )
    return [f"The column {column.name!r} is kept as text, since {cause}."]
