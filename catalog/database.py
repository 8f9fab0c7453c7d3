"""The catalog as DuckDB sees it: each table is the union of its Parquet files."""

import logging
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from ..schemas.tables import TABLES
from ..system.atomic import replacing
from ..system.terminal import printable

Piece = Path | pa.Table
Tables = Mapping[str, Sequence[Piece]]
ODD_PATH = re.compile(r"[][*?\\]")
"""DuckDB takes these for a pattern, an option or a separator, so it is not given such a path."""


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def mentioned(query: str, tables: Iterable[str]) -> list[str]:
    """The tables that a query could need, so that the others are neither fetched nor checked."""
    words = set(re.findall(r"\w+", query.lower()))
    everything = re.search(r"\b(show|describe|pragma|information_schema|duckdb_|sqlite_|pg_)", query.lower())
    return [table for table in tables if everything or table in words]


def connect(tables: Tables) -> duckdb.DuckDBPyConnection:
    """A private database in memory, with a view for each table. It locks nothing."""
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
    )
    connection.execute("set enable_progress_bar = false")
    for table, pieces in tables.items():
        connection.execute(f"create view {quote_name(table)} as {_union(connection, table, pieces)}")
    return connection


def write_database(tables: Tables, path: Path) -> None:
    """Copy the tables into a new file that replaces `path`. A client with the old one open keeps it."""
    with replacing(path) as scratch, connect(tables) as connection, tempfile.TemporaryDirectory() as folder:
        target = Path(folder, path.name) if ODD_PATH.search(scratch.as_posix()) else scratch
        connection.execute(f"attach {quote_text(str(target))} as copied (storage_version 'v1.0.0')")
        connection.begin()
        for name in map(quote_name, tables):
            connection.execute(f"create table copied.{name} as from memory.{name}")
        connection.commit()
        connection.execute("detach copied")
        shutil.move(target, scratch)


def _union(connection: duckdb.DuckDBPyConnection, table: str, pieces: Sequence[Piece]) -> str:
    """The query that stacks a table's pieces by column name, and never casts a value."""
    sources: list[tuple[str, pa.Schema]] = []
    files: dict[pa.Schema, list[str]] = defaultdict(list)
    for index, piece in enumerate(pieces):
        if isinstance(piece, Path) and not ODD_PATH.search(piece.as_posix()):
            files[pq.read_schema(piece).remove_metadata()].append(quote_text(str(piece)))
        else:
            lines = pq.ParquetFile(piece).read() if isinstance(piece, Path) else piece
            connection.register(f"_{table}_{index}", lines)
            sources.append((quote_name(f"_{table}_{index}"), lines.schema))
    for schema, paths in files.items():
        sources.append((f"read_parquet([{', '.join(paths)}], hive_partitioning = false)", schema))

    fixed = TABLES.get(table, {"run": "VARCHAR"})
    kinds: dict[str, set[str]] = defaultdict(set)
    typed: list[tuple[str, dict[str, str]]] = []
    for source, schema in sources:
        types = map(str, connection.sql(f"from {source}").types)
        columns = {
            f.name: kind for f, kind in zip(schema, types, strict=True) if not pa.types.is_null(f.type)
        }
        typed.append((source, columns))
        for name, kind in columns.items():
            kinds[name.lower()].add(kind)

    def select(name: str, kind: str) -> str:
        if len(kinds[name.lower()]) == 1:
            return quote_name(name)
        alias = name + "_" + re.sub(r"\W+", "_", kind.lower().replace("[]", "_list")).strip("_")
        _warn_once(f"{table}.{name} has different types in different runs: its {kind} values are in {alias}.")
        return f"{quote_name(name)} as {quote_name(alias)}"

    empty = ", ".join(f"null::{kind} as {quote_name(name)}" for name, kind in fixed.items())
    selects = [f"select {', '.join(select(*c) for c in columns.items())} from {s}" for s, columns in typed]
    return " union all by name ".join([f"(select {empty} limit 0)", *selects])


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("midstream").warning(printable(message))
