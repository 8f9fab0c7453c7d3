"""Opening a store, and querying its catalog."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import duckdb
import polars as pl

from ..catalog.database import connect, mentioned, write_database
from ..catalog.query import keep_where, run_query
from ..schemas.options import Flag
from ..schemas.sites import format_numbers
from ..schemas.tables import RUN_TABLES
from ..system.atomic import digest_file, digest_json, write_sealed
from ..system.errors import DamageError, InputError, StoreError, first_line, require_choice
from ..system.terminal import say
from .contents import Contents
from .disk.folder import Folder
from .disk.layout import current_run, locked, require_store, run_ids, run_names
from .disk.results import Saved
from .remote.index import open_mirror
from .runs import Run

T = TypeVar("T")
RETRIES = 3
CATALOG, CATALOG_RECORD = "catalog.duckdb", "catalog.json"


class Store:
    """A folder of runs and their results. Get one from `open_store`."""

    def __init__(self, root: Folder, results: Folder, location: str) -> None:
        self.root, self.results, self.location = root, results, location
        self.extracted: list[str] = []
        """In the store that `extract` returns, the runs that the call made or found whole."""
        self._deferring = False

    def __str__(self) -> str:
        return self.location

    def __repr__(self) -> str:
        return f"<Store {self.location!r}: {', '.join(self.runs)}>"

    @property
    def runs(self) -> list[str]:
        """The names of the runs."""
        return run_names(self.root)

    def run(self, name: str | None = None) -> Run:
        """A finished run.

        The name may be left out when there is one run (untrained controls aside), or one in `extracted`.
        """
        names = self.runs
        if name is None and len(names) > 1:
            likely = self.extracted or [
                run.name for run in self.all_runs() if not run.manifest.model.random_init
            ]
            name = likely[0] if len(likely) == 1 else None
        if name is None and len(names) != 1:
            cure = f"Choose one with --run: {', '.join(names)}." if names else "Add one with `extract`."
            raise InputError(f"{self} has {len(names)} runs. {cure}")
        name = names[0] if name is None else name
        require_choice("run", name, names)
        run = self._steadily(lambda: Run(self, *current_run(self.root, name)))
        run.require_complete()
        return run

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

    def all_runs(self) -> list[Run]:
        """Every run, finished or not."""
        return self._steadily(lambda: [Run(self, *current_run(self.root, name)) for name in self.runs])

    def analysis_folders(self) -> dict[str, Folder]:
        """For each saved analysis, the root that holds it. The results folder wins over the store."""
        return {
            name: root for root in (self.root, self.results) for name in root.child("analyses", "").folders()
        }

    def analyses(self, runs: list[Run] | None = None) -> list[Saved]:
        """The saved analyses of the current runs. Those of a run that was replaced are left out."""
        current = {(run.name, run.id) for run in (self.all_runs() if runs is None else runs)}
        found = [Saved.open(root, name) for name, root in sorted(self.analysis_folders().items())]
        return [saved for saved in found if (saved.record.run, saved.record.run_id) in current]

    def contents(self) -> Contents:
        runs = self.all_runs()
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


StoreLike = Store | str | os.PathLike[str]


def open_store(
    path: StoreLike, *, results: str | os.PathLike[str] | None = None, revision: str | None = None
) -> Store:
    """Open a store: a folder, `hf://datasets/user/name` (at a `revision`), or `s3://bucket/path`.

    With `results`, new analyses are saved in that folder, and the store is only read.
    """
    location = str(path) if isinstance(path, Store) else os.fspath(path)
    if isinstance(path, Store):
        if results is None:
            return path
        root, saved = path.root, path.results
    elif "://" in location:
        root, saved = open_mirror(location, revision)
        location = f"{location.partition('@')[0]}@{revision}" if revision else location
    elif revision:
        raise InputError("A revision is for a store on the Hub, and this one is a local folder.")
    else:
        require_store(Path(location).expanduser())
        root = saved = Folder(Path(location).expanduser().resolve())
    return Store(root, saved if results is None else Folder(Path(results).expanduser().resolve()), location)


def sql(
    store: StoreLike, query: Annotated[str, Flag("A query in DuckDB's SQL.", positional=True)]
) -> pl.DataFrame:
    """Run a query on a store's catalog."""
    store = open_store(store)
    frame = store.sql(query)
    store.refresh_catalog()
    return frame


def info(store: StoreLike) -> pl.DataFrame:
    """A line for each run: what it holds, its labels and marks, and its size on this disk."""
    store = open_store(store)
    contents, lines = store.contents(), []
    for run, line in zip(store.all_runs(), contents.lines["runs"], strict=False):
        complete = run.manifest.complete
        labels = [*run.examples.columns[2:], *run.marks.columns[3:]] if complete else []
        lines.append(
            {name: line[name] for name in ("run", "model", "task", "dtype", "complete")}
            | {name: line[name] for name in ("n_layers", "width", "n_examples", "n_tokens", "n_rows")}
            | {
                "layers": format_numbers(run.layers),
                "at": ",".join(run.manifest.settings.at),
                "marks": ", ".join(run.marks["mark"].unique(maintain_order=True)) if complete else "",
                "labels": ", ".join(labels),
                "analyses": sum(saved["run"] == run.name for saved in contents.lines["analyses"]),
                "bytes": sum(path.lstat().st_size for path in run.folder.path().rglob("*") if path.is_file()),
            }
        )
    store.refresh_catalog()
    return pl.DataFrame(lines)
