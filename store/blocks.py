"""A dataset's samples in the order of their rows, cut into blocks that are each one read."""

import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from ..system.memory import no_scratch_space

HELD_LINES = 2**21


class Blocks:
    """Lines that have a `row`. Past `HELD_LINES` they are in a temporary file, which other processes can read too.

    A block lies within one stretch of `step` rows, and has at most `step` lines. So a row that a great many
    samples share is spread over many blocks.
    """

    def __init__(self, batches: Iterable[pl.DataFrame], step: int, distinct: bool) -> None:
        self.held: list[np.ndarray] = []
        self.path: Path | None = None
        starts, count, last_row, in_stretch = [], 0, -1, 0
        for batch in batches:
            lines = batch.to_numpy(structured=True)
            if distinct:
                lines = lines[np.diff(lines["row"], prepend=last_row) > 0]
            if not len(lines):
                continue
            places = np.arange(len(lines))
            begins = np.diff(lines["row"] // step, prepend=last_row // step) > 0
            within = places - np.maximum.accumulate(np.where(begins, places, -in_stretch))
            starts.append(count + np.flatnonzero(within % step == 0))
            count, last_row, in_stretch = count + len(lines), lines["row"][-1], within[-1] + 1
            self.dtype = lines.dtype
            self.held.append(lines)
            if count > HELD_LINES:
                self._write()
        self.held = [np.concatenate(self.held)] if self.held else []
        self.bounds = np.concatenate([*starts, [count]])

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self.path:
            return self.held[0][start:stop]
        return np.fromfile(self.path, self.dtype, stop - start, offset=start * self.dtype.itemsize)

    def _write(self) -> None:
        try:
            if not self.path:
                descriptor, name = tempfile.mkstemp(prefix="midstream-")
                os.close(descriptor)
                self.path = Path(name)
                weakref.finalize(self, _remove, self.path, os.getpid())
            with self.path.open("ab") as file:
                file.writelines(each.tobytes() for each in self.held)
        except OSError as error:
            raise no_scratch_space(error) from None
        self.held = []


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker
        path.unlink(missing_ok=True)
