"""Zarr v3 shards, written and read a chunk at a time.

zarr writes the metadata, and reads the result. It can only write a shard that is whole in memory, and a
part is a shard of every array: gigabytes, for long prompts or a large model. So shards are appended to
here, in the layout of Zarr's `sharding_indexed` codec. That layout lets a shard hold bytes that its index
does not point to, which is where format 2 keeps a checksum of each chunk.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np
import xxhash
from numcodecs import Blosc

from ...schemas.manifest import ArrayInfo, Manifest
from ...system.atomic import digest, scratch_path, sync
from ...system.errors import StoreError
from .bfloat16 import compress_as_float32
from .floats import BFLOAT16_NAN, HELD_AS, as_float32

ABSENT = 2**64 - 1
COMPRESSORS = {
    "lz4": Blosc(cname="lz4", clevel=1, shuffle=Blosc.BITSHUFFLE),
    "zstd": Blosc(cname="zstd", clevel=1, shuffle=Blosc.SHUFFLE),
}

ReadSpan = Callable[[int, int], bytes | memoryview]
"""Given a start and a size, those bytes of a shard."""


class BadShard(Exception):
    """A shard's bytes are not those that were written."""


def shard_name(array: str, part: int) -> str:
    return f"{array}/c.{part}.0"


@dataclass(frozen=True)
class ShardShape:
    array: ArrayInfo
    part_rows: int
    chunk_rows: int
    has_checksums: bool

    @classmethod
    def of(cls, manifest: Manifest, array: str) -> "ShardShape":
        _, part_rows, chunk_rows = manifest.layout.shape(array.partition("/")[0])
        return cls(manifest.arrays[array], part_rows, chunk_rows, manifest.format > 1)

    @property
    def n_chunks(self) -> int:
        return self.part_rows // self.chunk_rows

    def describe(self, dimensions: Sequence[str]) -> bytes:
        """The array's `zarr.json`."""
        import zarr
        from zarr.codecs import BloscCodec, Crc32cCodec

        compressors, files, width = [], {}, self.array.shape[1]
        if blosc := COMPRESSORS.get(self.array.codec):
            config = blosc.get_config()
            shuffle = "bitshuffle" if config["shuffle"] == Blosc.BITSHUFFLE else "shuffle"
            compressors = [
                BloscCodec(cname=config["cname"], clevel=1, shuffle=shuffle, typesize=4),
                Crc32cCodec(),
            ]
        zarr.create_array(
            files,
            shape=self.array.shape,
            dtype=HELD_AS[self.array.dtype],
            shards=(self.part_rows, width),
            chunks=(self.chunk_rows, width),
            compressors=compressors,
            fill_value=BFLOAT16_NAN if self.array.dtype == "bfloat16" else np.nan,
            dimension_names=list(dimensions),
            chunk_key_encoding={"name": "default", "separator": "."},
        )
        return files["zarr.json"].to_bytes()


class Sealed(NamedTuple):
    checksum: str
    size: int
    tail: str
    """The checksum of all that follows the chunks."""


def _crc(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")


class ShardWriter:
    """One part of one array, for one thread at a time. It has its final name only after `finish_shards`."""

    def __init__(self, path: Path, shape: ShardShape) -> None:
        self.path, self.scratch, self.shape = path, scratch_path(path), shape
        self.compressor = COMPRESSORS.get(shape.array.codec)
        self.hash = xxhash.xxh3_128()
        self.index = np.full((shape.n_chunks, 2), ABSENT, dtype="<u8")
        self.checksums = np.zeros(shape.n_chunks, "<u8")
        self.pending: np.ndarray | None = None
        """Room for a chunk, as the model computes it."""
        self.rows = self.size = 0

    def append(self, values_nd: np.ndarray) -> None:
        """`values_nd` is as the model computed it, with bfloat16 as its bits."""
        size = self.shape.chunk_rows
        if self.pending is None:
            self.pending = np.empty((size, values_nd.shape[1]), values_nd.dtype)
        with self.scratch.open("ab") as file:
            start = file.tell()
            while len(values_nd):
                room = self.pending[self.rows % size :]
                chunk, values_nd = values_nd[: len(room)], values_nd[len(room) :]
                self.rows += len(chunk)
                if len(chunk) < size:
                    room[: len(chunk)] = chunk
                    chunk = self.pending
                if self.rows % size == 0:
                    file.write(self._encode(np.ascontiguousarray(chunk)))
            file.flush()
            if hasattr(os, "posix_fadvise"):  # Linux starts to write now, so `sync` has little to wait for
                os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)

    def seal(self) -> Sealed:
        """Write the last chunk, the chunks' checksums and the index."""
        with self.scratch.open("ab") as file:
            if self.pending is not None and (filled := self.rows % len(self.pending)):
                self.pending[filled:] = BFLOAT16_NAN if self.pending.dtype == np.uint16 else np.nan
                file.write(self._encode(self.pending))
            tail = self.checksums.tobytes()
            tail += self.index.tobytes() + _crc(self.index.tobytes())
            file.write(tail)
            if file.tell() != self.size + len(tail):
                raise StoreError(
                    f"Something removed or changed {self.scratch} while it was written. Run again to resume."
                )
        self.hash.update(tail)
        return Sealed(self.hash.hexdigest(), self.size + len(tail), digest(tail))

    def discard(self) -> None:
        self.scratch.unlink(missing_ok=True)

    def _encode(self, chunk: np.ndarray) -> bytes | memoryview:
        if self.compressor:
            quick = chunk.dtype == np.uint16 and self.shape.array.codec == "lz4"
            compressed = (quick and compress_as_float32(chunk)) or self.compressor.encode(as_float32(chunk))
            data = compressed + _crc(compressed)
        else:
            data = chunk.data.cast("B")
        number = (self.rows - 1) // len(chunk)
        self.index[number] = self.size, len(data)
        self.checksums[number] = xxhash.xxh3_64_intdigest(data)
        self.hash.update(data)
        self.size += len(data)
        return data


def finish_shards(shards: Sequence[ShardWriter]) -> list[Sealed]:
    """Make shards durable under their final names."""
    sealed = [shard.seal() for shard in shards]
    for shard in shards:
        sync(shard.scratch)
    for shard in shards:
        os.replace(shard.scratch, shard.path)
    for shard in shards:
        sync(shard.path.parent)
    return sealed


class Chunks:
    """Where the chunks of a shard of `size` bytes are, from its end.

    That end is checked against `tail`, and each chunk against that end. Without a `tail`, the whole
    shard must have been checked.
    """

    def __init__(self, read: ReadSpan, shape: ShardShape, size: int, tail: str | None) -> None:
        index_size = 16 * shape.n_chunks + 4
        tail_size = index_size + 8 * shape.n_chunks if tail else index_size
        if tail_size > size:
            raise BadShard
        end = read(size - tail_size, tail_size)
        if tail and digest(end) != tail:
            raise BadShard
        self.shape, self.size = shape, size
        self.index = np.frombuffer(end[-index_size:-4], "<u8").reshape(-1, 2)
        self.checksums = np.frombuffer(end[:-index_size], "<u8") if tail else None

    def rows(self, read: ReadSpan, rows: np.ndarray) -> np.ndarray:
        """Some of the shard's rows, in float32. Only their chunks are read."""
        chunks, within = np.divmod(rows, self.shape.chunk_rows)
        room = np.empty((self.shape.chunk_rows, self.shape.array.shape[1]), HELD_AS[self.shape.array.dtype])
        if len(rows) and (chunks == chunks[0]).all():
            values = self._chunk(read, chunks[0], room)
            whole = values is room and np.array_equal(within, np.arange(len(room)))
            return as_float32(values if whole else values[within])
        out = np.empty((len(rows), room.shape[1]), np.float32)
        order = np.argsort(chunks, kind="stable")
        distinct, firsts = np.unique(chunks[order], return_index=True)
        for chunk, here in zip(distinct, np.split(order, firsts[1:]), strict=False):
            out[here] = as_float32(self._chunk(read, chunk, room)[within[here]])
        return out

    def _chunk(self, read: ReadSpan, number: int, room: np.ndarray) -> np.ndarray:
        try:
            start, length = self.index[number].tolist()
            if start + length > self.size:
                raise BadShard
            data = read(start, length)
            if self.checksums is not None and xxhash.xxh3_64_intdigest(data) != int(self.checksums[number]):
                raise BadShard
            return _decode(data, self.shape.array.codec, room)
        except (ValueError, IndexError, RuntimeError):
            raise BadShard from None


def read_whole(shard: bytes, shape: ShardShape, rows: np.ndarray) -> np.ndarray:
    """Some rows of a shard that has been read and checked whole."""

    def read(start: int, size: int) -> memoryview:
        return memoryview(shard)[start : start + size]

    return Chunks(read, shape, len(shard), None).rows(read, rows)


def _decode(data: bytes | memoryview, codec: str, room: np.ndarray) -> np.ndarray:
    if codec not in COMPRESSORS:
        return np.frombuffer(data, room.dtype).reshape(room.shape)
    data = memoryview(data)[:-4]
    # Blosc trusts the two sizes in its header.
    if np.frombuffer(data[:16], "<u4")[[1, 3]].tolist() != [room.nbytes, len(data)]:
        raise BadShard
    COMPRESSORS[codec].decode(data, out=room)
    return room
