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

from ..catalog.files import scratch_path, sync
from ..schemas.errors import DamageError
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
    """One part of several arrays. No shard has its final name until `finish`."""

    def __init__(self, paths: Sequence[Path], width: int, part_rows: int, chunk_rows: int) -> None:
        self.paths = paths
        self.scratch = [scratch_path(path) for path in paths]
        self.hashes = [xxhash.xxh3_128() for _ in paths]
        self.index = np.full((len(paths), part_rows // chunk_rows, 2), ABSENT, dtype="<u8")
        self.sizes = [0] * len(paths)
        self.pending = np.empty((len(paths), chunk_rows, width), np.float32)
        self.rows = 0

    def append(self, values_and: np.ndarray) -> None:
        """Add the next rows of every array: (arrays, rows, width)."""
        count, chunk_rows = values_and.shape[1], self.pending.shape[1]
        for array, (values, pending) in enumerate(zip(values_and, self.pending, strict=True)):
            taken, full = 0, []
            while taken < count:
                filled = (self.rows + taken) % chunk_rows
                step = min(chunk_rows - filled, count - taken)
                widen(values[taken : taken + step], pending[filled : filled + step])
                taken += step
                if filled + step == chunk_rows:
                    full.append(self._encode(array, (self.rows + taken) // chunk_rows - 1))
            self._write(array, full)
        self.rows += count

    def finish(self) -> list[str]:
        """Make the shards durable, and return their checksums."""
        chunk, filled = divmod(self.rows, self.pending.shape[1])
        self.pending[:, filled:] = np.nan
        for array in range(len(self.paths)):
            last = [self._encode(array, chunk)] if filled else []
            index = self.index[array].tobytes()
            self._write(array, [*last, index + _crc(index)])
        for scratch, path in zip(self.scratch, self.paths, strict=True):
            sync(scratch)
            os.replace(scratch, path)
        for path in self.paths:
            sync(path.parent)
        return [state.hexdigest() for state in self.hashes]

    def discard(self) -> None:
        for scratch in self.scratch:
            scratch.unlink(missing_ok=True)

    def _encode(self, array: int, chunk: int) -> bytes:
        data = BLOSC.encode(self.pending[array])
        data += _crc(data)
        self.index[array, chunk] = self.sizes[array], len(data)
        self.sizes[array] += len(data)
        return data

    def _write(self, array: int, pieces: list[bytes]) -> None:
        if pieces:
            with self.scratch[array].open("ab") as file:
                for piece in pieces:
                    file.write(piece)
                    self.hashes[array].update(piece)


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
