"""Checking every file of a store against its checksum."""

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from ..system.errors import DamageError, StoreError
from ..system.terminal import track
from .disk.layout import run_ids
from .disk.results import Saved
from .stores import StoreLike, open_store

SHOWN = 20


def verify(store: StoreLike) -> pl.DataFrame:
    """Read every file of every run and analysis, and return how many each has.

    Raises `DamageError`, naming the files, if any is missing or altered or a run is unfinished.
    """
    store = open_store(store)
    problems: list[str] = []
    lines = []

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            problems.append(str(error))

    for name in store.runs:
        with noting():
            run = store.run_files(name)
            run.require_complete()
            files = run.files()
            for file, checksum in track(list(files.items()), f"Verifying {name}"):
                with noting():
                    run.folder.top.checked(file, checksum)
            if run_ids(store.root, name)[-1] != run.id:
                problems.append(
                    f"The replacement of the run {name!r} is unfinished. Run its `extract` again."
                )
            lines.append({"kind": "run", "name": name, "files": len(files), "status": "ok"})
    for name, root in store.analysis_folders().items():
        with noting():
            saved = Saved.open(root, name)
            saved.check()
            lines.append({"kind": "analysis", "name": name, "files": len(saved.record.files), "status": "ok"})
    if not store.runs:
        problems.append("It has no runs. Add one with `extract`.")
    if problems:
        more = [f"… and {len(problems) - SHOWN:,} more."] if len(problems) > SHOWN else []
        raise DamageError("\n".join([f"{store} is not whole:", *problems[:SHOWN], *more]))
    store.refresh_catalog()
    return pl.DataFrame(lines)
