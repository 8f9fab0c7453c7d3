"""Lists and objects inside a cell, and names such as `fact.subject` or `answers[0]` that reach into them."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import polars as pl

STEP = re.compile(r"\.([^.\[\]]+)|\[(-?[0-9]+)\]")
ITEM = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[0-9]\.?|[]}])(\s+(?=['"0-9[{-]))?""")


def _from_python(text: str) -> Any:
    """NumPy writes a list with no commas, and Python would take its items for one string."""
    return ast.literal_eval(ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), text))


def unpacked(cell: Any) -> Any:
    """The list or object that a cell holds as JSON, or as pandas or NumPy write one into a CSV. Or else the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _from_python):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def has_roles(value: Any) -> bool:
    """Whether it is a conversation."""
    return isinstance(value, list) and any(
        isinstance(each, dict) and ("role" in each or {"from", "value"} <= each.keys()) for each in value
    )


def split_field(name: str, columns: Iterable[str]) -> tuple[str, list[str]] | None:
    """The column that a name reaches into, and the keys that follow."""
    for column in sorted(columns, key=len, reverse=True):
        start, rest = name[: len(column)], name[len(column) :]
        if start.lower() == column.lower() and rest and not STEP.sub("", rest):
            return column, [key or place for key, place in STEP.findall(rest)]
    return None


def _inside(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return value.get(key)
    if not isinstance(value, list):
        return None
    if re.fullmatch(r"-?[0-9]{1,9}", key):
        return value[int(key)] if -len(value) <= int(key) < len(value) else None
    found = [_inside(each, key) for each in value]
    return found if any(each is not None for each in found) else None


def field_values(frame: pl.DataFrame, name: str) -> list[Any]:
    """A field's value in each line, or None where it is absent. Nothing if the name reaches into no column."""
    if not (found := split_field(name, frame.columns)):
        return []
    values = list(map(unpacked, frame[found[0]]))
    for key in found[1]:
        values = [_inside(value, key) for value in values]
    return values


def field_names(column: pl.Series) -> list[str]:
    """The fields of a column's first object, for a message."""

    def walk(name: str, value: Any) -> list[str]:
        if not isinstance(value, dict):
            return [name]
        return [each for key, inner in value.items() for each in walk(f"{name}.{key}", inner)]

    first = unpacked(next(iter(column.drop_nulls()), None))
    return walk(column.name, first)[:20] if isinstance(first, dict) else []
