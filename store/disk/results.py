"""Saved analyses: a folder each, renamed into place."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
from safetensors.numpy import load, save

from ...schemas.findings import Finding
from ...schemas.manifest import Analysis, Read
from ...system.atomic import SCRATCH, digest_file, digest_json, remove, replacing, write_sealed
from ...system.errors import DamageError, StoreError
from ...system.inputs import Inputs
from .folder import Folder
from .layout import LOCAL, locked

RECORD, ARRAYS = "analysis.json", "arrays.safetensors"
RECOMPUTE = "Run that analysis again to replace it, or delete its folder."
RELABEL = "Run that `label` again, or delete its folder, which brings back any labels that it replaced."


def analysis_id(kind: str, version: int, run: str, run_id: str, key: Any) -> str:
    return f"{kind}-{digest_json([version, run, run_id, key])[:12]}"


def piece_name(number: int) -> str:
    """The file with some of an added site's values."""
    return f"piece.{number}.safetensors"


@dataclass(frozen=True)
class Saved:
    folder: Folder
    record: Analysis

    @classmethod
    def open(cls, root: Folder, name: str) -> "Saved":
        folder = root.child(f"analyses/{name}", RELABEL if name.startswith("label-") else RECOMPUTE)
        if (record := folder.record(RECORD, Analysis)).id != name:
            raise DamageError(
                f"{folder.path()} holds the analysis {record.id}. Rename it back, or delete it."
            )
        return cls(folder, record)

    @property
    def table_names(self) -> list[str]:
        return [name.removesuffix(".parquet") for name in self.record.files if name.endswith(".parquet")]

    @property
    def digest(self) -> str:
        return digest_json(self.record.files)

    def local_paths(self) -> dict[str, str]:
        """Where the files that it read were, if it was made on this machine."""
        if self.record.read and self.record.read.files:
            with suppress(DamageError, KeyError):
                return {name: str(path) for name, path in self.folder.sealed(LOCAL)["files"].items()}
        return {}

    def as_read(self, read: Read) -> Inputs:
        """What reading this result comes to, given all that it read itself."""
        found = Inputs(**read.model_dump(), paths=self.local_paths())
        found.results[self.record.id] = self.digest
        return found

    def table(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(self._read(f"{name}.parquet"))

    def arrays(self) -> dict[str, np.ndarray]:
        return load(self._read(ARRAYS)) if ARRAYS in self.record.files else {}

    def check(self) -> None:
        for name, checksum in self.record.files.items():
            self.folder.checked(name, checksum)

    def _read(self, name: str) -> bytes:
        return self.folder.read(name, self.record.files[name])


@contextmanager
def writing_results(root: Folder) -> Iterator[None]:
    """Make the folder for results, and explain any failure to write there."""
    try:
        root.path("analyses").mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot save results in {root.root}: {error.strerror}. Save them elsewhere with --results DIR."
        ) from None


def save_analysis(
    root: Folder,
    record: Analysis,
    tables: Mapping[str, pl.DataFrame],
    arrays: Mapping[str, np.ndarray],
    read: Inputs,
    conclude: Callable[[Saved], Finding | None] = lambda saved: None,
    pieces: Iterable[Mapping[str, np.ndarray]] = (),
) -> Saved:
    """`conclude` is given the result as it will be read, before its record is sealed."""
    in_order = Read.model_validate_json(
        json.dumps(vars(read), sort_keys=True)
    )  # so that it has the same bytes
    record = record.model_copy(update={"read": in_order})
    keys = [pl.lit(record.run).alias("run"), pl.lit(record.id).alias("analysis_id")]
    with writing_results(root), locked(root, record.id), replacing(root.path(f"analyses/{record.id}")) as new:
        for killed in new.parent.glob(f"{SCRATCH}*-{record.id}"):
            remove(killed)
        new.mkdir()
        for name, table in tables.items():
            table.with_columns(keys).select("run", "analysis_id", *table.columns).write_parquet(
                buffer := io.BytesIO()
            )
            (new / f"{name}.parquet").write_bytes(buffer.getvalue())
        names = [f"{name}.parquet" for name in tables]
        numbered = ((piece_name(number), each) for number, each in enumerate(pieces))
        for file, own in chain([(ARRAYS, arrays)] * bool(arrays), numbered):
            (new / file).write_bytes(save({name: np.ascontiguousarray(a) for name, a in own.items()}))
            names.append(file)
        record.files = {name: digest_file(new / name) for name in names}
        record.finding = conclude(Saved(root.child(f"analyses/{new.name}", RECOMPUTE), record))
        if read.paths:
            write_sealed(new / LOCAL, {"files": read.paths})
        write_sealed(new / RECORD, record.model_dump(mode="json"))
    return Saved.open(root, record.id)
