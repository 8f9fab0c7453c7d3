"""The catalog as DuckDB sees it: each table is the union of its Parquet files."""

import logging
import re
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from ..schemas.tables import TABLES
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


def connect(tables: Tables, **settings: str) -> duckdb.DuckDBPyConnection:
    """A private database in memory, with a view for each table. It locks nothing."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": str(Path(tempfile.gettempdir(), f"midstream-{uuid.uuid4().hex}")),
            **settings,
        }
    )
    connection.execute("set enable_external_file_cache = false")
    with suppress(duckdb.InvalidInputException):  # in a notebook with no ipywidgets, where it is off already
        connection.execute("set enable_progress_bar = false")
    for table, pieces in tables.items():
        connection.execute(f"create view {quote_name(table)} as {union(connection, table, pieces)}")
    return connection


def seal(connection: duckdb.DuckDBPyConnection, paths: Iterable[Path] = ()) -> None:
    """From now on it can open these files and no other, and cannot be given the right to."""
    if allowed := ", ".join(quote_text(str(path)) for path in paths):
        connection.execute(f"set allowed_paths = [{allowed}]")
    connection.execute("set autoload_known_extensions = false; set enable_external_access = false")


def connect_apart(tables: Mapping[str, pa.Table]) -> duckdb.DuckDBPyConnection:
    """One that can open no file, and whose settings and views hold no path of this machine."""
    connection = connect(
        {name: [table] for name, table in tables.items()}, temp_directory="", secret_directory="."
    )
    seal(connection)
    return connection


def source(connection: duckdb.DuckDBPyConnection, piece: Piece) -> str:
    """What stands for one piece after `from`."""
    if _is_plain_file(piece):
        return _files([piece])
    name = f"_{uuid.uuid4().hex}"
    connection.register(name, pq.ParquetFile(piece).read() if isinstance(piece, Path) else piece)
    return name


def _is_plain_file(piece: Piece) -> bool:
    return isinstance(piece, Path) and not ODD_PATH.search(piece.as_posix())


def _files(paths: Iterable[Piece]) -> str:
    return f"read_parquet([{', '.join(quote_text(str(path)) for path in paths)}], hive_partitioning = false)"


def union(connection: duckdb.DuckDBPyConnection, table: str, pieces: Sequence[Piece]) -> str:
    """The query that stacks a table's pieces by column name, and never casts a value."""
    sources: list[tuple[str, pa.Schema]] = []
    files: dict[pa.Schema, list[Piece]] = defaultdict(list)
    for piece in pieces:
        schema = pq.ParquetFile(piece).schema_arrow if isinstance(piece, Path) else piece.schema
        if _is_plain_file(piece):
            files[schema.remove_metadata()].append(piece)
        else:
            sources.append((source(connection, piece), schema))
    sources += [(_files(paths), schema) for schema, paths in files.items()]

    fixed = TABLES.get(table, {"run": "VARCHAR"})
    kinds: dict[str, set[str]] = defaultdict(set)
    typed: list[tuple[str, dict[str, str]]] = []
    for each, schema in sources:
        types = map(str, connection.sql(f"from {each}").types)
        columns = {
            f.name: kind for f, kind in zip(schema, types, strict=True) if not pa.types.is_null(f.type)
        }
        typed.append((each, columns))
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
