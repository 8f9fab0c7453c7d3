"""What a store holds: its runs' files, its results, and the SQL over them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import duckdb
import polars as pl

from ..catalog.database import connect, mentioned, write_database
from ..catalog.query import keep_where, run_query
from ..schemas.tables import RUN_TABLES
from ..system.atomic import digest_file, digest_json, write_sealed
from ..system.errors import DamageError, StoreError, first_line, require_choice
from ..system.terminal import say
from .contents import Contents
from .disk.folder import Folder
from .disk.layout import current_run, locked, run_ids, run_names
from .disk.results import Saved
from .disk.run_files import RunFiles

T = TypeVar("T")
RETRIES = 3
CATALOG, CATALOG_RECORD = "catalog.duckdb", "catalog.json"


class Catalog:
    """All of a store that a run needs. `Store` adds the runs themselves."""

    def __init__(self, root: Folder, results: Folder, location: str) -> None:
        self.root, self.results, self.location = root, results, location
        self._deferring = False

    def __str__(self) -> str:
        return self.location

    @property
    def runs(self) -> list[str]:
        """The names of the runs."""
        return run_names(self.root)

    def run_files(self, name: str) -> RunFiles:
        require_choice("run", name, self.runs)
        return self._steadily(lambda: RunFiles(*current_run(self.root, name)))

    def all_run_files(self) -> list[RunFiles]:
        return self._steadily(lambda: [RunFiles(*current_run(self.root, name)) for name in self.runs])

    def sql(self, query: str) -> pl.DataFrame:
        """Run a query in DuckDB's SQL on the catalog."""
        return self._steadily(lambda: self._query(query))

    def _query(self, query: str) -> pl.DataFrame:
        contents = self.contents()
        needed = mentioned(query, contents.names)
        for line in contents.lines["runs"]:
            if not line["complete"] and set(needed) & set(RUN_TABLES):
                say(f"The run {line['run']!r} is unfinished, and has no lines in this result.")
        with connect(contents.tables(needed)) as connection:
            return run_query(connection, query, contents.names)

    def matches(self, frame: pl.DataFrame, condition: str) -> pl.Series:
        """For each line of `frame`, whether a condition holds. Its subqueries see the catalog."""

        def read() -> pl.Series:
            tables = {}
            if mentioned(condition, ["from"]):
                contents = self.contents()
                tables = contents.tables(mentioned(condition, contents.names))
            with connect(tables) as connection:
                return keep_where(connection, frame, condition)

        return self._steadily(read)

    def _steadily(self, read: Callable[[], T]) -> T:
        """Readers lock nothing. If a read fails because a writer has replaced something, it starts again."""

        def folders() -> list[Any]:
            results = (root.path("analyses") for root in (self.root, self.results))
            changed = [path.stat().st_mtime_ns for path in results if path.is_dir()]
            return [changed, [run_ids(self.root, name) for name in self.runs]]

        for _ in range(RETRIES):
            before = folders()
            try:
                return read()
            except Exception:
                if folders() == before:
                    raise
        return read()

    def analysis_folders(self) -> dict[str, Folder]:
        """For each saved analysis, the root that holds it. The results folder wins over the store."""
        return {
            name: root for root in (self.root, self.results) for name in root.child("analyses", "").folders()
        }

    def analyses(self, runs: Sequence[RunFiles] | None = None) -> list[Saved]:
        """The saved analyses of the current runs. Those of a run that was replaced are left out."""
        current = {(run.name, run.id) for run in (self.all_run_files() if runs is None else runs)}
        found = [Saved.open(root, name) for name, root in sorted(self.analysis_folders().items())]
        return [saved for saved in found if (saved.record.run, saved.record.run_id) in current]

    def contents(self) -> Contents:
        runs = self.all_run_files()
        return Contents(runs, self.analyses(runs))

    def refresh_catalog(self) -> None:
        """Rebuild `catalog.duckdb` if it is missing, stale or altered.

        The file is for other clients. midstream never opens it, since it could be a stranger's.
        """
        root = self.results
        if self._deferring or self.root.fetch or not os.access(root.root, os.W_OK):
            return
        try:
            with locked(root, "catalog"):
                contents = self.contents()
                fingerprint = digest_json(contents.fingerprint())
                with suppress(DamageError):
                    record = root.sealed(CATALOG_RECORD)
                    if record.get("tables") == fingerprint and root.is_whole(CATALOG, record.get("file", "")):
                        return
                root.path(f"{CATALOG}.wal").unlink(missing_ok=True)
                write_database(contents.tables(contents.names), root.path(CATALOG))
                record = {"tables": fingerprint, "file": digest_file(root.path(CATALOG))}
                write_sealed(root.path(CATALOG_RECORD), record)
        except (OSError, duckdb.Error, StoreError) as error:
            say(f"{CATALOG} was not brought up to date: {first_line(error)}")

    @contextmanager
    def one_refresh(self) -> Iterator[None]:
        """Rebuild `catalog.duckdb` once, after a block that saves many things."""
        outer, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = outer
            self.refresh_catalog()
