"""Finding the table in JSON, or in a Python object."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ...system.errors import InputError, listed, require_choice
from .fields import has_roles
from .records import MAX_RECORD, Reading, Records, from_frame, from_objects, is_token_ids, parse_json

INDEX = "index"
"""The column that holds the keys of a JSON object."""


def read_lines(text: str, parse: bool, first: int = 1) -> Records:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), first) if line.strip()]
    objects, problems = [], {}
    for place, (_, line) in enumerate(lines):
        try:
            if len(line) > MAX_RECORD:
                raise ValueError(f"it is over the limit of {MAX_RECORD:,} characters")
            objects.append(parse_json(line) if parse else line)
        except ValueError as error:
            problems[place] = (
                f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
            )
            objects.append({})
    return from_objects(
        objects, unit="line", places=np.array([number for number, _ in lines]), problems=problems
    )


def read_json(text: str, lines: bool, reading: Reading) -> Records:
    """One value, or a record on each line."""
    if lines and not re.match(r"\s*\[\s*($|\{.*,$|\".*,$)", text, re.MULTILINE):
        return read_lines(text, parse=True)
    try:
        content = parse_json(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return read_lines(text, parse=True)
        raise InputError(f"Line {error.lineno} is not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise InputError(f"It cannot be read as JSON: {error}.") from None
    return _from_mapping(content, reading) if isinstance(content, dict) else from_objects(_listed(content))


def read_object(source: Any, reading: Reading) -> Records:
    """A polars or pandas frame, a dictionary of columns, or any sequence of records."""
    if isinstance(source, pl.DataFrame):
        return from_polars(source)
    if _is_pandas(source) and source.ndim == 2:
        return _from_columns({name: _cells(column) for name, column in source.items()}, unit="row")
    if isinstance(source, Mapping):
        indexes = [each.index for each in source.values() if _is_pandas(each)]
        if not all(index.equals(indexes[0]) for index in indexes):
            raise InputError("The Series have different indexes, so their lines may not belong together.")
        return _from_mapping({name: _cells(each) for name, each in source.items()}, reading)
    if not hasattr(source, "__iter__") or isinstance(source, bytes | set):
        raise InputError(f"This takes a file, a list, a frame or a dataset, not {type(source).__name__}.")
    return from_objects(_cells(source))


def from_polars(frame: pl.DataFrame) -> Records:
    records = Records(frame, "row")
    records.frame = from_frame(frame, records)
    return records


def _is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _cells(column: Any) -> Any:
    """Any kind of column as a list. Anything else stays as it is."""
    if _is_pandas(column) and hasattr(column, "isna"):
        return [None if gap else cell for cell, gap in zip(column.array, column.isna(), strict=True)]
    if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__iter__"):
        return column
    return column.to_list() if isinstance(column, pl.Series) else list(column)


def _from_columns(columns: Mapping[str, list[Any]], **fields: Any) -> Records:
    if len({len(cells) for cells in columns.values()}) > 1:
        lengths = listed(f"{name} has {len(cells):,}" for name, cells in columns.items())
        raise InputError(f"The columns differ in length: {lengths}.")
    rows = zip(*columns.values(), strict=True)
    return from_objects([dict(zip(columns, row, strict=True)) for row in rows], **fields)


def _from_mapping(content: dict[Any, Any], reading: Reading) -> Records:
    values = list(content.values())
    if values and all(isinstance(each, dict) for each in values) and (rows := _keyed_rows(content, reading)):
        return from_objects(rows)
    if INDEX in reading.wanted and INDEX not in content and not any(_lists_of_records(content, reading)):
        return from_objects([{INDEX: key, "value": value} for key, value in content.items()])
    if {"columns", "data"} <= content.keys() <= {"columns", "data", "index"}:  # as pandas writes
        names, rows = content["columns"], _listed(content["data"])
        if isinstance(names, list) and all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return from_objects([dict(zip(map(str, names), row, strict=True)) for row in rows])
    only_lists = all(isinstance(each, list) for each in values)
    tables = dict(_lists_of_records(content, reading))
    is_record = only_lists or Reading().is_header(content)  # and not a heading over a list of them
    if reading.is_header(content) and (is_record or not tables):
        one_text = is_token_ids(content.get("input_ids")) or any(map(has_roles, values))
        return _from_columns(content) if only_lists and not one_text else from_objects([content])
    if reading.split is not None:
        require_choice("list of records", reading.split, tables)
        return from_objects(tables[reading.split], split=reading.split)
    if len(tables) > 1:
        raise InputError(f"Several lists hold records. Choose one with --split: {listed(tables)}.")
    if tables:
        return from_objects(*tables.values())
    lists = [each for each in values if isinstance(each, list)]
    plain = not any(isinstance(cell, dict) for each in lists for cell in each)
    if only_lists and plain and list(content) != ["prompts"] and len({len(each) for each in lists}) == 1:
        return _from_columns(content)
    return from_objects(lists[0] if len(lists) == 1 else [content])


def _keyed_rows(content: dict[Any, dict[Any, Any]], reading: Reading) -> list[dict[Any, Any]] | None:
    """From columns that are keyed by an index, as pandas writes them; or from records that are."""
    first, named = next(iter(content.values())), [*reading.wanted, *reading.named]
    others = [name for name in named if name.lower() != INDEX]
    sought = replace(reading, wanted=[name for name in reading.wanted if name in others] or others)
    outer, inner = (sought.is_header(keys) and bool(others or not named) for keys in (content, first))
    aligned = all(each.keys() == first.keys() for each in content.values())
    as_pandas = bool(first) and _numbered(first) and not _numbered(content) and others == named
    if by_column := aligned and not inner and (outer or as_pandas):
        rows = {key: {name: column[key] for name, column in content.items()} for key in first}
    elif inner or not (outer or any(_lists_of_records(content, reading))):
        rows = content
    else:
        return None
    numbers = list(map(int, rows)) if _numbered(rows) else None
    if (
        numbers
        and others == named
        and (by_column or numbers in ([*range(len(rows))], [*range(1, len(rows) + 1)]))
    ):
        return list(rows.values())  # the keys only count them
    name = INDEX + "_" * any(INDEX in row for row in rows.values())
    return [{name: key} | row for key, row in rows.items()]


def _numbered(keys: Iterable[Any]) -> bool:
    return all(str(key).isdecimal() for key in keys)


def _lists_of_records(content: dict[Any, Any], reading: Reading, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _lists_of_records(value, reading, f"{path}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict) and reading.is_header(value[0]):
            yield f"{path}{name}", value
