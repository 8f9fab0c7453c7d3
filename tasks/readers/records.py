"""A user's table, wherever it came from, and the limits on it."""

import json
import math
import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from ...system.errors import InputError, require_choice, unknown
from ...system.shelf import Shelf
from .cells import typed, why_text
from .fields import field_names, field_values, split_field

MAX_RECORD = 4_000_000
"""Characters in a record: about a million tokens."""
MAX_NESTING = 32
TEXT_COLUMNS = ("prompt", "text", "messages")
MAX_UNPACKED_BYTES = 2**30
SEEN = 1000
"""How many first cells of a column tell what it holds."""


@dataclass(frozen=True)
class Reading:
    """What the user has said about a source."""

    wanted: Sequence[str] = ()
    """Columns or nested fields that it must have."""
    usual: Sequence[str] = TEXT_COLUMNS
    """If none is wanted, it must have one of these."""
    split: str | None = None
    decimal: str | None = None
    columns: Sequence[str] = ()
    """The names for a file that has no header."""
    quotes: bool | None = None
    sample: int | None = None
    seed: int = 0
    long: Sequence[str] = ()
    """Columns, in lower case, that are read a cell at a time, and that a stream may keep out of memory."""
    encoding: str | None = None
    named: Sequence[str] = ()
    """Further columns that the user has named."""

    def __post_init__(self) -> None:
        require_choice("--decimal sign", self.decimal or ".", ".,")
        try:
            b"a".decode(self.encoding or "utf-8", "replace")
        except (LookupError, UnicodeError):
            raise InputError(
                f"There is no encoding {self.encoding!r}. Try one such as cp1250 or gbk."
            ) from None

    def is_header(self, cells: Iterable[object]) -> bool:
        names = [str(cell).lower() for cell in cells]
        if not self.wanted:
            return any(name.lower() in names for name in self.usual)
        return all(name.lower() in names or split_field(name, names) for name in self.wanted)


@dataclass
class Records:
    frame: pl.DataFrame
    unit: str = "record"
    places: np.ndarray | None = None
    """Each record's line (or other `unit`) in its file. By default they count from 1."""
    ids: np.ndarray | None = None
    """Each record's place in the whole input, if only some were kept."""
    untyped: bool = False
    """Whether every cell is text as it was typed, and columns still need their types."""
    decimal: str | None = None
    """The decimal sign that the file's format suggests."""
    problems: dict[int, str] = field(default_factory=dict)
    """Why a record cannot be used, by its line of `frame`."""
    notes: list[str] = field(default_factory=list)
    nested: set[str] = field(default_factory=set)
    """The columns that held lists or objects, and now hold their JSON."""
    padded: set[str] = field(default_factory=set)
    """Those of them that had one type for all lines, which gives each object the keys of all others, as nulls."""
    fields: set[str] = field(default_factory=set)
    """The columns that were taken from inside others."""
    split: str | None = None
    """The split, sheet or list that they are, where the source names its tables."""
    shortened: bool = False
    """Whether a line break in a cell had two characters in the file."""
    words: str | None = None
    """The column that holds each text's words, if the file's format has one."""
    shelved: dict[str, Shelf] = field(default_factory=dict)
    """The `long` columns of a stream. Past its first `SEEN` lines, `frame` has nulls in their place."""

    def cell(self, line: int, column: str) -> Any:
        if column in self.shelved:
            return pickle.loads(self.shelved[column].read(line))
        return self.frame[column][line]

    def place(self, line: int) -> str:
        return f"{self.unit} {line + 1 if self.places is None else self.places[line]}"

    def find(self, *names: str) -> list[str]:
        """The columns that have one of these names, in any letter case."""
        return [column for column in self.frame.columns if column.lower() in map(str.lower, names)]

    def column(self, name: str) -> str:
        """The column that a user means. A nested field, such as `fact.subject`, becomes one."""
        columns = self.frame.columns
        if len(found := [name] if name in columns else self.find(name)) == 1:
            return found[0]
        if inner := nested_column(self.frame, name):
            self.frame = self.frame.hstack(inner.frame)
            self.nested |= inner.nested
            self.fields.add(name)
            return name
        inside = [each for column in columns for each in field_names(self.frame[column])]
        raise unknown("column", name, [*columns, *inside])

    def values(self, name: str, decimal: str | None, notes: list[str]) -> pl.Series:
        """A column as a label, with its type."""
        column = self.frame[name]
        if name in self.shelved:
            column = pl.Series(name, [self.cell(line, name) for line in range(len(column))], pl.String)
        if self.untyped and name not in self.fields:
            column = typed(column, decimal, self.decimal, self.place, notes)
        notes += [] if self.words else why_text(column, self.place)  # a treebank's ids are meant as text
        return column


def nested_column(frame: pl.DataFrame, name: str) -> Records | None:
    """Records whose one column is a field inside a column of `frame`, if any line has it."""
    values = field_values(frame, name)
    return None if all(value is None for value in values) else from_objects([{name: v} for v in values])


def sample_keys(seed: int) -> Callable[[int], np.ndarray]:
    """Draws the next examples' keys. A sample is the examples with the smallest, so a stream can be sampled."""
    return np.random.default_rng(seed).random


def sample_table(table: pl.DataFrame, sample: int | None, seed: int) -> pl.DataFrame:
    """A seeded sample, in the table's order. A smaller sample is part of a larger one."""
    if sample is None or sample >= table.height:
        return table
    return table[np.sort(np.argsort(sample_keys(seed)(table.height))[:sample])]


def parse_json(text: str) -> Any:
    """JSON, refusing deep nesting before it is parsed, and a key that is given twice."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        brackets = np.frombuffer(re.sub(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++', "", text).encode(), np.uint8)
        if np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1)).max(initial=0) > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"the key {next(key for key in found if keys.count(key) > 1)!r} is given twice")
        return found

    return json.loads(text, object_pairs_hook=distinct)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_unwrapped)


def _unwrapped(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        value = float(str(value))  # a float32 0.1 stays 0.1
    elif hasattr(value, "tolist"):  # an array, a tensor or one of their values
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(_plain(each)) is int for each in value)


def from_objects(objects: Sequence[Any], **fields: Any) -> Records:
    """Records from prompts, dictionaries, conversations or lists of token ids. Nested values become JSON text."""
    records, rows = Records(pl.DataFrame(), **fields), []
    for line, item in enumerate(objects):
        row = _plain(item)
        if isinstance(row, str):
            row = {"prompt": row}
        elif isinstance(row, list):
            row = {"input_ids" if is_token_ids(row) else "messages": row}
        try:
            if not isinstance(row, dict):
                raise ValueError(f"it is {_as_json(row)[:40]}, and not a prompt or an object")
            if len(_as_json(row).encode()) > MAX_RECORD:
                raise ValueError(f"it is over the limit of {MAX_RECORD:,} characters")
        except (ValueError, RecursionError) as error:
            records.problems.setdefault(
                line, "it is not valid Unicode" if isinstance(error, UnicodeError) else str(error)
            )
            row = {}
        rows.append({str(name): _plain(value) for name, value in row.items()})
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values} - {type(None)}
        exact = all(
            abs(value) < (2**63 if kinds == {int} else 2**53) for value in values if type(value) is int
        )
        if kinds & {list, dict, tuple}:
            records.nested.add(name)
        if name in records.nested or not exact or (len(kinds) > 1 and kinds != {int, float}):
            if len(kinds) > 1:
                records.notes.append(f"The column {name!r} mixes types, so it is kept as text.")
            values = [
                value if value is None or isinstance(value, str) else _as_json(value) for value in values
            ]
        dtype = pl.Float64 if kinds == {int, float} and exact else None
        if len(kinds) == 1 and issubclass(next(iter(kinds)), timedelta):  # polars 1 does not know pandas' own
            dtype = pl.Duration("us")
        columns.append(pl.Series(name, values, dtype))
    if not columns and records.problems:
        line = min(records.problems)
        raise InputError(f"No record can be used. At {records.place(line)}, {records.problems[line]}.")
    records.frame = from_frame(pl.DataFrame(columns), records)
    return records


def from_frame(frame: pl.DataFrame, records: Records) -> pl.DataFrame:
    """A frame with few types, so that the same labels have the same types from any source.

    What it had to do is noted in `records`.
    """
    columns = []
    for column in frame.get_columns():
        kind = column.dtype
        if kind in (pl.Binary, pl.Object) or "Binary" in str(kind):
            records.notes.append(f"The column {column.name!r} holds bytes or objects, and is left out.")
        elif kind == pl.Duration:
            columns.append(column.dt.to_string())
        elif kind.is_nested():
            records.nested.add(column.name)
            records.padded.add(column.name)
            texts = [None if value is None else _as_json(value) for value in column.to_list()]
            columns.append(pl.Series(column.name, texts, pl.String))
        elif kind.is_integer():
            narrow = column.cast(pl.Int64, strict=False)
            columns.append(narrow if narrow.null_count() == column.null_count() else column.cast(pl.String))
        elif kind.is_numeric():
            columns.append(column.cast(pl.String).cast(pl.Float64).fill_nan(None))
        else:
            columns.append(column if kind in (pl.Boolean, pl.Null) else column.cast(pl.String))
    return pl.DataFrame(columns)
