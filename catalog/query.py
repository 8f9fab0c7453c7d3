"""Running a user's SQL."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count

import duckdb
import polars as pl
import pyarrow as pa

from ..system.errors import InputError, listed
from ..system.memory import require_memory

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
        hint = f" The tables are: {listed(tables)}." if missing_table else f" {_line(error, 1)}"
        raise InputError(f"Bad SQL: {_line(error, 0)}{hint}".strip()) from None
    return frame.with_columns(map(_plain_integers, frame.get_columns()))


def keep_where(connection: duckdb.DuckDBPyConnection, frame: pl.DataFrame, condition: str) -> pl.Series:
    """For each line of `frame`, whether a SQL condition is true of it."""
    result = _for_lines(connection, frame, _as_keep(condition), f"condition {condition!r}")
    if result.dtypes != [pl.Boolean] or result.height != frame.height:
        raise _not_a_condition(condition)
    return result["_keep"].fill_null(False)


def lines_where(
    connection: duckdb.DuckDBPyConnection, condition: str, wanted: list[str], order: str, columns: list[str]
) -> Iterator[pl.DataFrame]:
    """The `wanted` of those lines of `_samples` for which a condition holds, a batch at a time."""
    query = f"select {', '.join(wanted)},\n{_as_keep(condition)}\nfrom _samples"
    with _explaining(connection, query, f"condition {condition!r}", columns):
        relation = connection.sql(query)
        if list(map(str, relation.types[len(wanted) :])) != ["BOOLEAN"]:
            raise _not_a_condition(condition)
        kept = relation.filter("_keep").project(*wanted)
        for batch in pa.RecordBatchReader.from_stream(kept.order(order) if order else kept):
            yield pl.DataFrame(batch)


def named_in(sql: str, columns: Iterable[str]) -> list[str]:
    """The columns that some SQL could need. A prompt on each of its tokens is too much to pass for nothing."""
    text = sql.lower().replace('""', '"')
    everything = re.search(r"columns|_samples|#|(^|[(,]|select)\s*\*", text)
    return [name for name in columns if everything or name.lower() in text]


def _as_keep(condition: str) -> str:
    return f"(\n{condition}\n) as _keep"


def _not_a_condition(condition: str) -> InputError:
    return InputError(f"The condition {condition!r} must be true or false, as in: {condition} = 1")


def compute(connection: duckdb.DuckDBPyConnection, frame: pl.DataFrame, expressions: str) -> pl.DataFrame:
    """A column for each of some SQL expressions, with a line for each of `frame`."""
    result = _for_lines(connection, frame, expressions, f"expression {expressions!r}")
    if result.height != frame.height:
        raise InputError(f"{expressions!r} must give one value for each line.")
    return pl.DataFrame(list(map(_plain_integers, result.get_columns())))


def _for_lines(
    connection: duckdb.DuckDBPyConnection, frame: pl.DataFrame, columns: str, what: str
) -> pl.DataFrame:
    connection.register(
        "_samples", frame.with_row_index("_line")[["_line", *named_in(columns, frame.columns)]]
    )
    query = f"select _line,\n{columns}\nfrom _samples"
    with _explaining(connection, query, what, frame.columns):
        return _fetch(connection, query).sort("_line").drop("_line")


@contextmanager
def _explaining(
    connection: duckdb.DuckDBPyConnection, query: str, what: str, columns: list[str]
) -> Iterator[None]:
    try:
        if len(connection.extract_statements(query)) != 1:
            raise InputError(f"The {what} must be one SQL expression.")
        yield
    except (duckdb.Error, OSError) as error:
        kind = UnknownColumn if isinstance(error, duckdb.BinderException) else InputError
        quotes = " Text goes in single quotes." * (kind is UnknownColumn and '"' in query)
        raise kind(
            f"Cannot use the {what}: {_line(error, 0)}{quotes}\nThe columns are: {listed(columns)}."
        ) from None


def _fetch(connection: duckdb.DuckDBPyConnection, query: str) -> pl.DataFrame:
    relation = connection.sql(query)
    if relation is None:  # a statement such as COPY
        return pl.DataFrame()
    reader, batches, size = pa.RecordBatchReader.from_stream(relation), [], 0
    for batch in reader:
        batches.append(batch)
        size += batch.nbytes
        require_memory(
            2 * size, "The result", "Add a limit, or write it out: copy (select …) to 'file.parquet'"
        )
    table = pa.Table.from_batches(batches, reader.schema)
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
