"""What a store holds: its runs' files, its results, and the SQL over them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import polars as pl

from ..catalog.copying import write_database
from ..catalog.database import connect, mentioned, quote_name
from ..catalog.parsing import with_names_quoted
from ..catalog.query import run_query
from ..schemas.tables import RUN_TABLES
from ..system.atomic import SCRATCH, digest_file, digest_json, remove, write_sealed
from ..system.errors import DamageError, StoreError, first_line, require_choice
from ..system.forks import require_unforked
from ..system.terminal import caution, say
from .contents import Contents
from .currency import Currency, needed_by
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
        return self.steadily(lambda: RunFiles(*current_run(self.root, name)))

    def all_run_files(self) -> list[RunFiles]:
        return self.steadily(lambda: [RunFiles(*current_run(self.root, name)) for name in self.runs])

    def sql(self, query: str) -> pl.DataFrame:
        """Run a query in DuckDB's SQL on the catalog."""
        require_unforked()
        return self.steadily(lambda: self._query(query))

    def _query(self, query: str) -> pl.DataFrame:
        contents = self.contents()
        needed = mentioned(query, contents.names)
        for line in contents.lines["runs"]:
            if not line["complete"] and set(needed) & set(RUN_TABLES):
                say(f"The run {line['run']!r} is unfinished, and has no rows in this result.")
        for _, added in contents.labelled if set(needed) & set(RUN_TABLES) else ():
            for name in added.withdrawn:
                if mentioned(query, [name.lower()]):
                    caution(added.withdrawal(name))
        for note in contents.cautions(needed, self):
            caution(note)
        with connect(contents.tables(needed)) as connection:
            columns = [column for table in needed for column in connection.table(quote_name(table)).columns]
            return run_query(connection, with_names_quoted(query, columns), contents.names)

    def steadily(self, read: Callable[[], T]) -> T:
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

    def saved(self, prefix: str = "", skip_damaged: bool = False) -> list[Saved]:
        """All that is in `analyses/`, current or not; or those whose ids start so."""
        found = []
        for name, root in sorted(self.analysis_folders().items()):
            if name.startswith(prefix):
                with suppress(*[DamageError] * skip_damaged):
                    found.append(Saved.open(root, name))
        return found

    def currency(self, runs: Sequence[RunFiles] = (), skip_damaged: bool = False) -> Currency:
        return Currency(self.root, self.saved(skip_damaged=skip_damaged), runs)

    def currency_of(
        self, names: Iterable[str], runs: Sequence[RunFiles], skip_damaged: bool = False
    ) -> Currency:
        """Enough to judge the labels, and the results of these ids, without opening all others."""
        folders, found = (
            self.analysis_folders(),
            {each.record.id: each for each in self.saved(f"{KIND}-", skip_damaged)},
        )
        wanted = {*names, *(name for each in found.values() for name in needed_by(each.record))}
        while left := (wanted & folders.keys()) - found.keys():
            name = left.pop()
            try:
                found[name] = Saved.open(folders[name], name)
                wanted |= needed_by(found[name].record)
            except DamageError:
                wanted.remove(name)
        return Currency(self.root, found.values(), runs)

    def analyses(
        self, runs: Sequence[RunFiles] | None = None, currency: Currency | None = None
    ) -> list[Saved]:
        """The current results of some runs, by default of all; and every record of their labels."""
        runs = self.all_run_files() if runs is None else runs
        currency = currency or self.currency(runs)
        own = of_runs(currency.saved.values(), runs)
        return [saved for saved in own if saved.record.kind == KIND or not currency.why_stale(saved)]

    def added_to(self, run: RunFiles, skip_damaged: bool = False) -> Added:
        return self.currency_of((), [run], skip_damaged).added(run.name)

    def contents(self) -> Contents:
        runs = self.all_run_files()
        currency = self.currency(runs)
        return Contents(runs, self.analyses(runs, currency), currency)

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


def of_runs(found: Iterable[Saved], runs: Sequence[RunFiles]) -> list[Saved]:
    current = {(run.name, run.id) for run in runs}
    return [saved for saved in found if (saved.record.run, saved.record.run_id) in current]


def _other_owner(results: Folder) -> str | None:
    """Whose the catalog in a folder of results is, if it is not ours to replace."""
    if results.path("zarr.json").exists() or run_names(results):
        return "another store"
    foreign = results.path(CATALOG).exists() and not results.path(CATALOG_RECORD).exists()
    return "another program" if foreign else None
