"""Copying the tables into a database file, for other clients."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import duckdb

from ..system.atomic import replacing
from .database import ODD_PATH, Piece, connect, quote_name, quote_text, union

Keys = Mapping[str, Sequence[str]]
"""For each table, a checksum of each of its pieces."""
Pieces = Callable[[str, Collection[str]], Sequence[Piece]]
"""A table's pieces, without those that have some keys."""
FIRST_TRY = "set memory_limit = '384MB'; set threads = 2"
"""DuckDB takes what it is allowed. This is enough, but for a great many long prompts."""


def write_database(path: Path, keys: Keys, pieces: Pieces, held: Keys) -> None:
    """Replace `path`, so that a client with the old file open keeps it.

    If that file has the pieces `held`, a copy of it is brought up to date, and only what is new is read.
    """
    try:
        _write(path, keys, pieces, held, FIRST_TRY)
    except (duckdb.OutOfMemoryException, duckdb.IOException):  # the second, if it runs out while closing
        _write(path, keys, pieces, held, "set threads = 2")


def _write(path: Path, keys: Keys, pieces: Pieces, held: Keys, settings: str) -> None:
    with replacing(path) as scratch, connect({}) as connection, tempfile.TemporaryDirectory() as folder:
        target = Path(folder, path.name) if ODD_PATH.search(scratch.as_posix()) else scratch
        if held:
            shutil.copyfile(path, target)
        connection.execute(settings)
        connection.execute(f"attach {quote_text(str(target))} as copied (storage_version 'v1.0.0')")
        connection.begin()
        for table in held.keys() - keys.keys():
            connection.execute(f"drop table copied.{quote_name(table)}")
        for table, wanted in keys.items():
            name, old = f"copied.{quote_name(table)}", set(held.get(table, ()))
            if table in held and old == set(wanted):
                continue
            grown = bool(old) and old < set(wanted)
            if not (grown and _append(connection, name, union(connection, table, pieces(table, old)))):
                connection.execute(
                    f"create or replace table {name} as {union(connection, table, pieces(table, ()))}"
                )
        connection.commit()
        connection.execute("detach copied")
        shutil.move(target, scratch)


def _append(connection: duckdb.DuckDBPyConnection, table: str, query: str) -> bool:
    """Only if the table has each of the new lines' columns, with the same type."""

    def columns(sql: str) -> set[tuple[str, str]]:
        relation = connection.sql(sql)
        return set(zip(relation.columns, map(str, relation.types), strict=True))

    if fits := columns(query) <= columns(f"from {table}"):
        connection.execute(f"insert into {table} by name from ({query})")
    return fits
