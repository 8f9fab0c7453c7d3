"""Activations that are set aside on disk while text is generated, so that it is not run a second time.

A run's rows are numbered by its finished texts, so they cannot be written as they come.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...schemas.sites import Site
from ..engine.batches import Batch
from ..engine.passes import Read


class SpoolWriter:
    """A file with a line of float32 for each token: its sites, side by side."""

    def __init__(self, file: BinaryIO, sites: Sequence[Site], count: int) -> None:
        self.file, self.sites, self.state, self.written = file, sites, xxhash.xxh3_128(), 0
        self.lines: list[list[int]] = [[] for _ in range(count)]

    def add(self, values: list[Tensor], requests: Sequence[int], lines: Sequence[np.ndarray]) -> None:
        joined = torch.cat(values, 1).float().numpy()
        self.file.write(joined.data)
        self.state.update(joined.data)
        for request, own in zip(requests, lines, strict=True):
            self.lines[request] += (self.written + own).tolist()
        self.written += len(joined)

    def forget(self, requests: Sequence[int]) -> None:
        for request in requests:
            self.lines[request] = []

    def record(self) -> dict[str, Any]:
        return {"sites": list(map(str, self.sites)), "checksum": self.state.hexdigest(), "lines": self.lines}


class Spool:
    def __init__(self, widths: Mapping[Site, int], dtype: torch.dtype) -> None:
        ends = np.cumsum(list(widths.values())).tolist()
        self.columns = {site: slice(end - widths[site], end) for site, end in zip(widths, ends, strict=True)}
        self.width, self.dtype = ends[-1], dtype
        self.places: dict[int, tuple[Path, np.ndarray]] = {}
        """For each example, its file and its tokens' lines there."""

    def has(self, examples: Sequence[int]) -> bool:
        return all(each in self.places for each in examples)

    def serve(self, examples: Sequence[int], batch: Batch, reads: Sequence[Read]) -> None:
        """Give each read's sink what a pass of this batch of examples would."""
        paths = list(dict.fromkeys(self.places[each][0] for each in examples))
        files, lines = np.zeros((2, batch.size), int)
        for example, slots in zip(examples, batch.slots, strict=True):
            path, lines[slots] = self.places[example]
            files[slots] = paths.index(path)
        mapped = [np.memmap(path, np.float32, "r").reshape(-1, self.width) for path in paths]
        for site, slots, sink in reads:
            columns = self.columns[site]
            values = np.empty((len(slots), columns.stop - columns.start), np.float32)
            for number, array in enumerate(mapped):
                here = files[slots] == number
                values[here] = array[lines[slots[here]], columns]
            assert sink
            sink(torch.from_numpy(values).to(self.dtype))
