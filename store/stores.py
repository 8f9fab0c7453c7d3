"""Opening a store."""

import os
from pathlib import Path
from typing import Annotated

import polars as pl

from ..schemas.options import Flag
from ..schemas.sites import STREAM, format_numbers
from ..system.errors import InputError, listed
from .catalog import Catalog
from .disk.folder import Folder
from .disk.layout import readout_path, require_store
from .introductions import Facts, as_html, as_text, in_short
from .labels.added import KIND
from .remote.index import open_mirror
from .runs import Run


class Store(Catalog):
    """A folder of runs and their results. Get one from `open_store`."""

    def __init__(self, root: Folder, results: Folder, location: str) -> None:
        super().__init__(root, results, location)
        self.extracted: list[str] = []
        """In the store that `extract` returns, the runs that the call made or found whole."""

    def __repr__(self) -> str:
        return as_text(*self._introduction())

    def _repr_html_(self) -> str:
        return as_html(*self._introduction())

    def _introduction(self) -> tuple[str, Facts]:
        runs = self.all_runs()
        saved = [each.record for each in self.analyses(runs, self.currency(runs, skip_damaged=True))]
        steps, facts = {part for each in saved for part in each.summary.get("parts", ())}, []
        for run in runs:
            own = [
                each for each in saved if each.run == run.name and each.kind != KIND and each.id not in steps
            ]
            asked = listed(
                dict.fromkeys(f"{each.kind} {each.params.get('target') or ''}".strip() for each in own)
            )
            facts.append((run.name, in_short(run) + f". Results: {asked}" * bool(own)))
        return f"Store {self.location!r}: {len(runs)} run{'s' * (len(runs) != 1)}", facts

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
            cure = f"Choose one with --run: {listed(names)}." if names else "Add one with `extract`."
            raise InputError(f"{self} has {len(names)} runs. {cure}")
        return Run.open(self, names[0] if name is None else name)

    def all_runs(self) -> list[Run]:
        """Every run, finished or not."""
        return [Run(self, each.folder, each.manifest) for each in self.all_run_files()]


StoreLike = Catalog | str | os.PathLike[str]


def open_store(
    path: StoreLike, *, results: str | os.PathLike[str] | None = None, revision: str | None = None
) -> Store:
    """Open a store: a folder, `hf://datasets/user/name` (at a `revision`), or `s3://bucket/path`.

    With `results`, new analyses are saved in that folder, and the store is only read.
    """
    location = str(path) if isinstance(path, Catalog) else os.fspath(path)
    if isinstance(path, Catalog):
        if results is None and isinstance(path, Store):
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
    """A row for each run: what it holds, its labels and marks, and its size on this disk."""
    store = open_store(store)
    contents, lines = store.contents(), []
    for run, line in zip(store.all_runs(), contents.lines["runs"], strict=False):
        complete = run.manifest.complete
        labels = [*run.columns("examples")[2:], *run.marks.columns[3:]] if complete else []
        labels += run.additions.labels_of("tokens")
        lines.append(
            {name: line[name] for name in ("run", "model", "task", "dtype", "complete")}
            | {name: line[name] for name in ("n_layers", "width", "n_examples", "n_tokens", "n_rows")}
            | {
                "layers": format_numbers(run.layers),
                "sites": ",".join([*(run.manifest.settings.sites or STREAM), *run.additions.sites]),
                "at": ",".join(run.manifest.settings.at),
                "marks": ", ".join(run.mark_names) if complete else "",
                "labels": ", ".join(labels),
                "analyses": sum(
                    saved["run"] == run.name and saved["kind"] != KIND for saved in contents.lines["analyses"]
                ),
                "bytes": _size(run),
            }
            | ({"description": run.additions.description} if complete and run.additions.description else {})
            | ({"outdated": line["outdated"]} if line["outdated"] else {})
        )
    store.refresh_catalog()
    return pl.DataFrame(lines, infer_schema_length=None)


def _size(run: Run) -> int:
    """With its readout, which other runs may share."""
    paths = {*run.folder.path().rglob("*"), run.folder.top.path(readout_path(run.manifest))}
    return sum(path.stat().st_size for path in paths if path.is_file())
