"""Zarr v3 shards, written a chunk at a time.

zarr writes the metadata, and reads the result. It can only write a shard that is whole in memory, and a
part is a shard of every array: gigabytes, for long prompts or a large model. So shards are appended to
here, in the layout of Zarr's `sharding_indexed` codec.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import google_crc32c
import numpy as np
import xxhash
from numcodecs import Blosc

from ...system.atomic import scratch_path, sync
from ...system.errors import DamageError
from .floats import widen

ABSENT = 2**64 - 1
BLOSC = Blosc(cname="lz4", clevel=1, shuffle=Blosc.BITSHUFFLE)


def shard_name(array: str, part: int) -> str:
    return f"{array}/c.{part}.0"


def describe_array(rows: int, width: int, part_rows: int, chunk_rows: int, dimension: str) -> bytes:
    """The `zarr.json` of an array whose shards `ShardWriter` writes."""
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    files = {}
    zarr.create_array(
        files,
        shape=(rows, width),
        dtype="float32",
        shards=(part_rows, width),
        chunks=(chunk_rows, width),
        compressors=[BloscCodec(cname="lz4", clevel=1, shuffle="bitshuffle", typesize=4), Crc32cCodec()],
        fill_value=np.nan,
        dimension_names=[dimension, "dimension"],
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    return files["zarr.json"].to_bytes()


def _crc(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")


class ShardWriter:
    """One part of one array. It has its final name only after `finish_shards`."""

    def __init__(self, path: Path, width: int, part_rows: int, chunk_rows: int) -> None:
        self.path, self.scratch = path, scratch_path(path)
        self.hash = xxhash.xxh3_128()
        self.index = np.full((part_rows // chunk_rows, 2), ABSENT, dtype="<u8")
        self.pending = np.empty((chunk_rows, width), np.float32)
        self.rows = self.size = 0

    def append(self, values_nd: np.ndarray) -> None:
        pieces = []
        while len(values_nd):
            room = self.pending[self.rows % len(self.pending) :]
            taken, values_nd = values_nd[: len(room)], values_nd[len(room) :]
            widen(taken, room[: len(taken)])
            self.rows += len(taken)
            if len(taken) == len(room):
                pieces += self._encode()
        self._write(pieces)

    def seal(self) -> None:
        """Write the last chunk and the index."""
        filled = self.rows % len(self.pending)
        self.pending[filled:] = np.nan
        last = self._encode() if filled else []
        index = self.index.tobytes()
        self._write([*last, index, _crc(index)])

    def discard(self) -> None:
        self.scratch.unlink(missing_ok=True)

    def _encode(self) -> list[bytes]:
        data = BLOSC.encode(self.pending)
        self.index[(self.rows - 1) // len(self.pending)] = self.size, len(data) + 4
        self.size += len(data) + 4
        return [data, _crc(data)]

    def _write(self, pieces: list[bytes]) -> None:
        if not pieces:
            return
        with self.scratch.open("ab") as file:
            start = file.tell()
            for piece in pieces:
                file.write(piece)
                self.hash.update(piece)
            file.flush()
            if hasattr(
                os, "posix_fadvise"
            ):  # Linux starts to write now, so that `sync` has little to wait for
                os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def finish_shards(shards: Sequence[ShardWriter]) -> list[str]:
    """Make shards durable under their final names, and return their checksums."""
    for shard in shards:
        shard.seal()
    for shard in shards:
        sync(shard.scratch)
    for shard in shards:
        os.replace(shard.scratch, shard.path)
    for shard in shards:
        sync(shard.path.parent)
    return [shard.hash.hexdigest() for shard in shards]


def read_rows(shard: bytes, rows: np.ndarray, width: int, part_rows: int, chunk_rows: int) -> np.ndarray:
    """Some rows of a shard whose checksum is right. Only their chunks are decoded."""
    out = np.empty((len(rows), width), np.float32)
    chunk_values = np.empty((chunk_rows, width), np.float32)
    chunks, within = np.divmod(rows, chunk_rows)
    try:
        index = np.frombuffer(shard[-16 * (part_rows // chunk_rows) - 4 : -4], "<u8").reshape(-1, 2)
        for chunk in np.unique(chunks):
            start, size = map(int, index[chunk])
            data = memoryview(shard)[start : start + size - 4]
            # Blosc trusts the two sizes in its header.
            if np.frombuffer(data[:16], "<u4")[[1, 3]].tolist() != [chunk_values.nbytes, len(data)]:
                raise ValueError("a chunk has the wrong size")
            BLOSC.decode(data, out=chunk_values)
            here = chunks == chunk
            out[here] = chunk_values[within[here]]
    except (ValueError, IndexError, RuntimeError) as error:
        raise DamageError(f"A shard does not have the layout that the manifest states: {error}") from None
    return out
