"""The store as a push will leave it, laid out in a scratch folder, where it can be read and changed."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from ...system.atomic import digest_file, write_sealed
from ..disk.folder import Folder
from ..disk.results import Saved
from ..stores import Store
from .base import Remote
from .index import Records, fetch_into, lay_out


class Draft:
    def __init__(self, records: Records, files: dict[str, Path], remote: Remote, path: Path) -> None:
        """`files` are those to send. Any other is fetched from the place when it is read."""
        self.records, self.files, self.remote, self.path = dict(records), dict(files), remote, path

    def store(self) -> Store:
        root = lay_out(self.records, self.path)

        def fetch(name: str) -> None:
            if name not in self.files:
                return fetch_into(self.remote, root, name)
            root.path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.files[name], root.path(name))

        fetching = replace(root, fetch=fetch)
        return Store(fetching, fetching, "")

    def drop(self, results: Iterable[Saved]) -> None:
        gone = tuple(saved.folder.prefix for saved in results)
        self.records = {name: text for name, text in self.records.items() if not name.startswith(gone)}
        self.files = {name: path for name, path in self.files.items() if not name.startswith(gone)}

    def rewrite(
        self, folder: Folder, record: str, changes: dict[str, Any], tables: dict[str, pl.DataFrame]
    ) -> None:
        """Change some fields of a record, and some of the files that it lists."""
        content = folder.sealed(record) | changes
        for name, table in tables.items():
            table.write_parquet(path := folder.path(name))
            self.files[folder.prefix + name], content["files"][name] = path, digest_file(path)
        write_sealed(folder.path(record), content)
        self.records[folder.prefix + record] = folder.path(record).read_text()
