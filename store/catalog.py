"""What a store holds: its runs' files, its results, and the SQL over them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import polars as pl

from ..catalog.copying import write_database
from ..catalog.database import connect, mentioned
from ..catalog.query import compute, keep_where, run_query
from ..schemas.tables import RUN_TABLES
from ..system.atomic import SCRATCH, digest_file, digest_json, remove, write_sealed
from ..system.errors import DamageError, StoreError, first_line, require_choice
from ..system.forks import require_unforked
from ..system.terminal import say
from ..tasks.readers.structures import from_polars
from .contents import Contents
from .disk.folder import Folder
from .disk.layout import current_run, locked, run_ids, run_names
from .disk.results import Saved
from .disk.run_files import RunFiles
from .labels.added import KIND, Added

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
        require_unforked()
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
        return self._on_lines(keep_where, frame, condition)

    def evaluate(self, frame: pl.DataFrame, expressions: str) -> pl.DataFrame:
        """Likewise, the values of some expressions, with the types that labels have."""
        return from_polars(self._on_lines(compute, frame, expressions)).frame

    def _on_lines(self, run: Callable[[Any, pl.DataFrame, str], T], frame: pl.DataFrame, sql: str) -> T:
        def read() -> T:
            with self.connect_for(sql) as connection:
                return run(connection, frame, sql)

        return self._steadily(read)

    def connect_for(self, expression: str) -> duckdb.DuckDBPyConnection:
        """With the tables that its subqueries may name."""
        if not mentioned(expression, ["from"]):
            return connect({})
        contents = self.contents()
        return connect(contents.tables(mentioned(expression, contents.names)))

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

    def all_analyses(self, runs: Sequence[RunFiles]) -> list[Saved]:
        """Everything that was saved for these runs."""
        return _of_runs(
            [Saved.open(root, name) for name, root in sorted(self.analysis_folders().items())], runs
        )

    def analyses(self, runs: Sequence[RunFiles] | None = None) -> list[Saved]:
        """The saved analyses of the current runs. Those of a run or a label that was replaced are left out."""
        found = self.all_analyses(self.all_run_files() if runs is None else runs)
        labels, known = self.label_records(skip_damaged=False), {run.name: run for run in runs or ()}
        lenders = {saved.record.labels_of or saved.record.run for saved in found}
        labelled = lenders & {saved.record.run for saved in labels} & set(self.runs)
        added = {
            name: Added(_of_runs(labels, [known.get(name) or self.run_files(name)])) for name in labelled
        }
        return [
            saved
            for saved in found
            if added.get(saved.record.labels_of or saved.record.run, Added()).holds_for(saved.record)
        ]

    def added_to(self, run: RunFiles, skip_damaged: bool = False) -> Added:
        return Added(_of_runs(self.label_records(skip_damaged), [run]))

    def label_records(self, skip_damaged: bool) -> list[Saved]:
        found = []
        for name, root in self.analysis_folders().items():
            if name.startswith(f"{KIND}-"):
                with suppress(*[DamageError] * skip_damaged):
                    found.append(Saved.open(root, name))
        return found

    def contents(self) -> Contents:
        runs = self.all_run_files()
        return Contents(runs, self.analyses(runs))

    def refresh_catalog(self) -> None:
        """Bring `catalog.duckdb` up to date, or rebuild it if it is missing or altered.

        The file is for other clients. It could be a stranger's, so midstream never queries it.
        """
        root = self.results
        if self._deferring or self.root.fetch or not os.access(root.root, os.W_OK):
            return
        if root.root != self.root.root and (owner := _other_owner(root)):
            say(f"{root.path(CATALOG)} belongs to {owner}, so it is left as it is.")
            return
        try:
            with locked(root, "catalog"):
                _refresh(root, self.contents())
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


def _refresh(root: Folder, contents: Contents) -> None:
    path, keys, held = root.path(CATALOG), contents.keys(), {}
    fingerprint = digest_json(keys)
    with suppress(DamageError):
        record = root.sealed(CATALOG_RECORD)
        if root.is_whole(CATALOG, record.get("file", "")):
            if record.get("tables") == fingerprint:
                return
            held = record["pieces"] if record.get("stamp") == _stamp(path) else {}
    if not root.path(CATALOG_RECORD).exists():  # so that the file is known as ours after a kill
        write_sealed(root.path(CATALOG_RECORD), {})
    root.path(f"{CATALOG}.wal").unlink(missing_ok=True)
    for killed in root.root.glob(f"{SCRATCH}*-{CATALOG}*"):
        remove(killed)
    write_database(path, keys, contents.pieces, held)
    record = {"tables": fingerprint, "file": digest_file(path), "stamp": _stamp(path), "pieces": keys}
    write_sealed(root.path(CATALOG_RECORD), record)


def _stamp(path: Path) -> list[int]:
    """No copy or download of a file has the same, so only one that was written here is ever opened."""
    status = path.stat()
    return [status.st_ino, status.st_ctime_ns]


def _of_runs(found: Sequence[Saved], runs: Sequence[RunFiles]) -> list[Saved]:
    current = {(run.name, run.id) for run in runs}
    return [saved for saved in found if (saved.record.run, saved.record.run_id) in current]


def _other_owner(results: Folder) -> str | None:
    """Whose the catalog in a folder of results is, if it is not ours to replace."""
    if results.path("zarr.json").exists() or run_names(results):
        return "another store"
    foreign = results.path(CATALOG).exists() and not results.path(CATALOG_RECORD).exists()
    return "another program" if foreign else None
