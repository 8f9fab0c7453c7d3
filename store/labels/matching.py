"""Which examples, tokens or marks the rows of a user's table are about. They are joined by key, never by order."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from ...schemas.examples import as_text
from ...system.errors import InputError
from ...tasks.readers.records import Records
from .added import KEYS, keyed
from .expressions import NEXT_TOKEN, Tables, in_context
from .own_text import OwnText

ROW = "_row"
SHOWN = 3


def listed(records: Records, rows: Sequence[int]) -> str:
    more = f" and {len(rows) - SHOWN:,} more" if len(rows) > SHOWN else ""
    return ", ".join(map(records.place, rows[:SHOWN])) + more


def match(
    records: Records,
    keys: dict[str, str],
    tables: Tables,
    own_text: OwnText,
    decimal: str | None,
    notes: list[str],
) -> tuple[str, pl.DataFrame]:
    """The table that the key picks lines of; and those lines' own keys, each with the `ROW` that it matches."""
    contexts = ((name, in_context(tables, name)) for name in KEYS)
    name, lines = next((name, lines) for name, lines in contexts if set(keys.values()) <= set(lines.columns))
    lines = keyed(lines, name)
    ours, theirs = lines.select(KEYS[name]), pl.DataFrame({ROW: range(records.frame.height)})
    for place, (column, own) in enumerate(keys.items()):
        values = records.frame[column]
        if own == "prompt":
            prompts = set(lines[own])
            values = pl.Series(
                [own_text.as_stored(each, prompts) for each in values.cast(pl.String)], dtype=pl.String
            )
        elif records.untyped and lines[own].dtype == pl.String and own not in ("token", NEXT_TOKEN):
            values = values.str.strip_chars()
        elif records.untyped and lines[own].dtype != pl.String:
            values = records.values(column, decimal, [])
        ours = ours.with_columns(_texts(lines[own]).alias(f"_key{place}"))
        theirs = theirs.with_columns(_texts(values).alias(f"_key{place}"))
    on = theirs.columns[1:]
    pairs = ours.join(theirs, on=on, maintain_order="left_right").drop(on)
    what = f"{name[:-1]} by {', '.join(keys.values())}"
    if pairs.is_empty():
        raise InputError(
            f"No row matches any {what}. The first has {', '.join(map(repr, theirs.select(on).row(0)))[:200]}, and "
            f"the run's first {', '.join(map(repr, ours.select(on).row(0)))[:200]}."
        )
    counts = Counter(pairs[ROW])
    if lost := [row for row in theirs[ROW] if row not in counts]:
        notes.append(f"{len(lost):,} of {theirs.height:,} rows match no {what}: {listed(records, lost)}.")
    if several := sorted(row for row, count in counts.items() if count > 1):
        notes.append(
            f"{len(several):,} rows match more than one {what}, and label each: {listed(records, several)}."
        )
    return name, pairs


def one_each(records: Records, lines: pl.DataFrame, key: list[str], notes: list[str]) -> pl.DataFrame:
    """Rows that are about the same thing must agree."""
    distinct = lines.unique(
        [name for name in lines.columns if name != ROW], keep="first", maintain_order=True
    )
    if (clashing := distinct.filter(pl.len().over(key) > 1)).height:
        first = clashing.join(clashing.select(key).head(1), on=key, maintain_order="left")
        raise InputError(
            f"{listed(records, first[ROW].to_list())} give different labels to example {first['example_id'][0]}"
            + (f" at position {first['position'][0]}" if "position" in key else "")
            + ". Keep one, or name more columns with --key."
        )
    if repeats := sorted(set(lines[ROW]) - set(distinct[ROW])):
        notes.append(f"{len(repeats):,} rows repeat an earlier one: {listed(records, repeats)}.")
    return distinct.drop(ROW)


def _texts(column: pl.Series) -> pl.Series:
    """So that 7, 7.0 and "7" are one key."""
    if column.dtype.is_float():
        return pl.Series([None if value is None else as_text(value) for value in column], dtype=pl.String)
    return column.cast(pl.String)
