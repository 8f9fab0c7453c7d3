"""Running a user's SQL."""

from collections.abc import Iterable
from itertools import count

import duckdb
import polars as pl
import pyarrow as pa

from ..system.errors import InputError

WRITES = {"INSERT", "UPDATE", "DELETE", "DROP", "ALTER", "CREATE", "MERGE_INTO"}


class UnknownColumn(InputError):
    """An expression names a column that its lines lack."""


def run_query(connection: duckdb.DuckDBPyConnection, query: str, tables: Iterable[str]) -> pl.DataFrame:
    try:
        statements = connection.extract_statements(query)
        if not statements:
            raise InputError("The query is empty. Try: select * from runs")
        if statements[-1].type.name in WRITES:
            raise InputError("The catalog is read-only. To keep a result: copy (select …) to 'file.parquet'")
        frame = _fetch(connection, query)
    except (duckdb.Error, OSError) as error:
        missing_table = isinstance(error, duckdb.CatalogException) and "Table with name" in str(error)
        hint = f" The tables are: {', '.join(tables)}." if missing_table else f" {_line(error, 1)}"
        raise InputError(f"Bad SQL: {_line(error, 0)}{hint}".strip()) from None
    return frame.with_columns(map(_plain_integers, frame.get_columns()))


def keep_where(connection: duckdb.DuckDBPyConnection, frame: pl.DataFrame, condition: str) -> pl.Series:
    """For each line of `frame`, whether a SQL condition is true of it."""
    result = _for_lines(connection, frame, f"(\n{condition}\n) as _keep", f"condition {condition!r}")
    if result.schema.get("_keep") != pl.Boolean or result.height != frame.height:
        raise InputError(f"The condition {condition!r} must be true or false, as in: {condition} = 1")
    return result["_keep"].fill_null(False)


def compute(connection: duckdb.DuckDBPyConnection, frame: pl.DataFrame, expressions: str) -> pl.DataFrame:
    """A column for each of some SQL expressions, with a line for each of `frame`."""
    result = _for_lines(connection, frame, expressions, f"expression {expressions!r}")
    if result.height != frame.height:
        raise InputError(f"{expressions!r} must give one value for each line.")
    return pl.DataFrame(list(map(_plain_integers, result.get_columns())))


def _for_lines(
    connection: duckdb.DuckDBPyConnection, frame: pl.DataFrame, columns: str, what: str
) -> pl.DataFrame:
    connection.register("_samples", frame.with_row_index("_line"))
    query = f"select _line,\n{columns}\nfrom _samples"
    try:
        if len(connection.extract_statements(query)) != 1:
            raise InputError(f"The {what} must be one SQL expression.")
        return _fetch(connection, query).sort("_line").drop("_line")
    except (duckdb.Error, OSError) as error:
        kind = UnknownColumn if isinstance(error, duckdb.BinderException) else InputError
        raise kind(
            f"Cannot use the {what}: {_line(error, 0)}\nThe columns are: {', '.join(frame.columns)}."
        ) from None


def _fetch(connection: duckdb.DuckDBPyConnection, query: str) -> pl.DataFrame:
    relation = connection.sql(query)
    if relation is None:  # a statement such as COPY
        return pl.DataFrame()
    table = relation.to_arrow_table()
    for place, field in enumerate(table.schema):
        if pa.types.is_interval(field.type) or pa.types.is_union(field.type):
            raise InputError(f"A frame cannot hold column {place + 1}, {field.name}. Cast it: (…)::varchar")
    names: list[str] = []
    for name in table.column_names:  # a join can repeat a name, and a frame cannot
        names.append(next(new for i in count() if (new := f"{name}_{i}" if i else name) not in names))
    return pl.DataFrame(table.rename_columns(names))


def _line(error: Exception, index: int) -> str:
    return [*str(error).splitlines(), "", ""][index].strip()


def _plain_integers(column: pl.Series) -> pl.Series:
    """DuckDB sums integers into 128 bits, which arrive as decimals."""
    if column.dtype == pl.Int128 or (isinstance(column.dtype, pl.Decimal) and column.dtype.scale == 0):
        narrow = column.cast(pl.Int64, strict=False)
        if narrow.null_count() == column.null_count():
            return narrow
    return column
