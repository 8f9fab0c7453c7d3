"""Labels that follow from others: SQL expressions, nested fields, and `next_token`."""

import re
from collections.abc import Callable, Iterable

import polars as pl

from ...catalog.query import UnknownColumn
from ...system.errors import InputError
from ...system.memory import BYTES_PER_CELL, SMALLER_RUN, require_memory
from ...tasks.readers.fields import split_field
from ...tasks.readers.records import nested_column
from ..catalog import Catalog
from .added import KEYS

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


def evaluate(store: Catalog, run: str, tables: Tables, expressions: str) -> tuple[str, pl.DataFrame]:
    """The first table whose lines have all that some expressions need, and their values for each line."""

    def on(name: str) -> tuple[str, pl.DataFrame]:
        return name, store.evaluate(in_context(tables, name).with_columns(run=pl.lit(run)), expressions)

    for name in ("examples", "tokens"):
        try:
            return on(name)
        except UnknownColumn:
            continue
    return on("marks")


def derive(
    store: Catalog, run: str, tables: Tables, columns: Callable[[str], list[str]], text: str
) -> tuple[str, pl.Series] | None:
    """The values of a text that stands where a label could, and their table. None if it is a plain name."""
    if re.fullmatch(r"\w*", text) or any(text in columns(name) for name in KEYS):
        return None
    for name in KEYS:
        if split_field(text, columns(name)) and (inner := nested_column(tables(name), text)):
            return name, inner.frame.to_series()
    if re.fullmatch(r"\w+( \w+)?", text) and not text.lower().startswith("not "):
        return None  # a misspelt name, which SQL would take for another label and an alias
    name, values = evaluate(store, run, tables, text)
    if values.width != 1 or text.startswith(("^", "*")):
        raise InputError(f"{text!r} must be one label, or one SQL expression.")
    return name, values.to_series().alias(text)
