"""A run's files, each checked as it is read."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from ...schemas.manifest import READOUT, Manifest, ShardChecksums, ShardTails
from ...schemas.sites import stored_sites
from ...schemas.tables import RUN_TABLES
from ...system.errors import DamageError, StoreError
from .folder import Folder
from .layout import OMITTED, SHARDS, TAILS, file_path, readout_path
from .shards import BadShard, Chunks, ShardShape, read_whole, shard_name

T = TypeVar("T")
MIN_RANGED_BYTES = 2**22
MAX_RANGES = 16
"""A smaller remote shard, or more of its chunks, and it is downloaded whole: the Hub limits requests."""
KNOWN_SHARDS = 4096
"""So many are remembered, since finding and checking a shard's index takes longer than reading a chunk."""


class RunFiles:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.name, self.id, self.width = manifest.name, manifest.id, manifest.model.width
        omitted = folder.sealed(OMITTED) if folder.path(OMITTED).exists() else {}
        self.layers = [layer for layer in manifest.settings.layers if layer not in omitted.get("layers", [])]
        self.has_readout = not omitted.get("readout") or folder.top.path(readout_path(manifest)).exists()
        self._known: dict[str, tuple[Path, Chunks]] = {}

    def files(self, layers: list[int] | None = None, readout: bool | None = None) -> dict[str, str]:
        """The checksum of each file for some layers, by its path in the store; by default those of this copy."""
        sites = stored_sites(self.layers if layers is None else layers, self.manifest.settings.sites)
        arrays, files = set(map(str, sites)), self.manifest.files | self._shards
        if not (self.has_readout if readout is None else readout):
            files.pop(READOUT, None)
        return {
            file_path(self.manifest, name, checksum): checksum
            for name, checksum in files.items()
            if name.count("/") < 2 or name.split("/")[1] in arrays
        }

    def own_columns(self, *tables: str) -> list[str]:
        """Of some of its tables, by default all three, as they were extracted."""
        paths = (self.checked(f"tables/{name}.parquet") for name in tables or RUN_TABLES)
        return [column for path in paths for column in pq.ParquetFile(path).schema_arrow.names]

    def read(self, name: str) -> bytes:
        return self._open(name, self.folder.top.read)

    def checked(self, name: str) -> Path:
        """The path of a file that has been found whole."""
        return self._open(name, self.folder.top.checked)

    def _open(self, name: str, how: Callable[[str, str], T]) -> T:
        self.require_complete()
        checksum = self._listed(self._shards if "/c." in name else self.manifest.files, name)
        try:
            return how(file_path(self.manifest, name, checksum), checksum)
        except DamageError:
            self._require_still_there()
            raise

    def read_rows(self, array: str, part: int, rows: np.ndarray) -> np.ndarray:
        """Some rows of an array, all of which are in one part. Format 1 can only check a shard whole."""
        shape, name = ShardShape.of(self.manifest, array), shard_name(array, part)
        rows = rows % shape.part_rows
        try:
            if not shape.has_checksums:
                return read_whole(self.read(name), shape, rows)
            if self.folder.fetch_span:
                return self._read_remote(name, shape, rows)
            return self._read_local(name, shape, rows)
        except (BadShard, FileNotFoundError, IsADirectoryError):
            self._require_still_there()
            raise self.folder.damage(name) from None

    def require_id(self, run_id: str | None) -> None:
        if run_id != self.id:
            raise StoreError(f"The run {self.name!r} was replaced or removed. Open it again.") from None

    def require_complete(self) -> None:
        if not self.manifest.complete:
            done = len(list(self.folder.path("parts").glob("[0-9]*.json")))
            raise StoreError(
                f"The run {self.name!r} is unfinished: {done} of {self.manifest.layout.n_parts} parts are "
                "done. Run the same `extract` or `pull` again to finish it."
            )

    def _read_local(self, name: str, shape: ShardShape, rows: np.ndarray) -> np.ndarray:
        size, tail = self._listed(self._tails, name)
        path, chunks = self._known.get(name) or (self.folder.path(name), None)
        with path.open("rb") as file:

            def read(start: int, length: int) -> bytes:
                file.seek(start)
                return file.read(length)

            if os.fstat(file.fileno()).st_size != size:
                raise BadShard
            if not chunks:
                chunks = Chunks(read, shape, size, tail)
                if len(self._known) < KNOWN_SHARDS:
                    self._known[name] = path, chunks
            return chunks.rows(read, rows)

    def _read_remote(self, name: str, shape: ShardShape, rows: np.ndarray) -> np.ndarray:
        assert self.folder.fetch_span
        size, tail = self._listed(self._tails, name)
        few = len(np.unique(rows // shape.chunk_rows)) <= min(MAX_RANGES, shape.n_chunks / 4)
        if few and size >= MIN_RANGED_BYTES and not self.folder.path(name).exists():
            read = partial(self.folder.fetch_span, self.folder.prefix + name)
            return Chunks(read, shape, size, tail).rows(read, rows)
        self.folder.checked(name, self._listed(self._shards, name))
        return self._read_local(name, shape, rows)

    def _require_still_there(self) -> None:
        self.require_id(self.id if self.folder.path().exists() else None)

    def _listed(self, listing: dict[str, Any], name: str) -> Any:
        if not listing.get(name):
            raise DamageError(f"The run {self.name!r} does not list {name}. {self.folder.cure}")
        return listing[name]

    @cached_property
    def _shards(self) -> dict[str, str]:
        return self._listing(SHARDS, ShardChecksums)

    @cached_property
    def _tails(self) -> dict[str, tuple[int, str]]:
        return self._listing(TAILS, ShardTails)

    def _listing(self, name: str, kind: Any) -> Any:
        try:
            return TypeAdapter(kind).validate_json(self.read(name))
        except ValidationError:
            raise DamageError(
                f"{self.folder.path(name)} is not a list of shards. {self.folder.cure}"
            ) from None
