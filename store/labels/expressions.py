"""Labels that follow from others: SQL expressions, nested fields, and `next_token`."""

import re
from collections.abc import Callable, Iterable

import polars as pl

from ...catalog.query import UnknownColumn
from ...system.errors import InputError
from ...system.memory import BYTES_PER_CELL, SMALLER_RUN, require_memory
from ...tasks.readers.fields import split_field
from ...tasks.readers.records import nested_column
from ..run_sql import RunSql
from .added import ALL_MARKS, KEYS

NEXT_TOKEN = "next_token"
Tables = Callable[[str], pl.DataFrame]
"""A run's `examples`, `tokens` or `marks`."""


def lacks_next_token(columns: Iterable[str]) -> bool:
    """Given those of all a run's tables. The user may have a label of that name."""
    return NEXT_TOKEN not in map(str.lower, columns)


def with_next_token(tokens: pl.DataFrame, columns: Iterable[str]) -> pl.DataFrame:
    """Whole examples' lines of `tokens`, with the text of the token after each."""
    if not (lacks_next_token(columns) and tokens["token"].count()):  # a toy model's tokens have no text
        return tokens
    following = pl.when(pl.col("position").shift(-1) > 0).then(pl.col("token").shift(-1))
    return tokens.with_columns(following.alias(NEXT_TOKEN))


def in_context(tables: Tables, name: str) -> pl.DataFrame:
    """The lines of a table, each with the columns of its token and its example."""
    if name == "examples":
        return tables(name)
    count, width = tables(name).height, tables(name).width + tables("examples").width
    require_memory(BYTES_PER_CELL * count * width, f"An expression over {count:,} {name}", SMALLER_RUN)
    lines = with_next_token(tables("tokens"), (column for each in KEYS for column in tables(each).columns))
    if name == "marks":
        lines = tables(name).join(lines, on=KEYS["tokens"], how="left", maintain_order="left")
    return lines.join(tables("examples"), on="example_id", how="left", maintain_order="left")


def evaluate(sql: RunSql, expressions: str) -> tuple[str, pl.DataFrame]:
    """The first table whose lines have all that some expressions need, and their values for each line."""

    def on(name: str) -> tuple[str, pl.DataFrame]:
        return name, sql.evaluate(in_context(sql.tables, name), expressions)

    for name in ("examples", "tokens"):
        try:
            return on(name)
        except UnknownColumn:
            continue
    if re.search(r"\bover\b", expressions, re.IGNORECASE):  # one line's value follows from the others
        sql.look_for(ALL_MARKS)
    return on("marks")


def derive(sql: RunSql, text: str) -> tuple[str, pl.Series] | None:
    """The values of a text that stands where a label could, and their table. None if it is a plain name."""
    sql.look_for(text)
    if re.fullmatch(r"\w*", text) or text in sql.columns(*KEYS):
        return None
    for name in KEYS:
        if (field := split_field(text, sql.columns(name))) and (
            inner := nested_column(sql.tables(name), text)
        ):
            sql.look_for(field[0])
            return name, inner.frame.to_series()
    if re.fullmatch(r"\w+( \w+)?", text) and not text.lower().startswith("not "):
        return None  # a misspelt name, which SQL would take for another label and an alias
    name, values = evaluate(sql, text)
    if values.width != 1 or text.startswith(("^", "*")):
        raise InputError(f"{text!r} must be one label, or one SQL expression.")
    return name, values.to_series().alias(text)
