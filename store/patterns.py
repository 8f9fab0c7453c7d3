"""Reading attention patterns. A row at position p has p + 1 lines, one for each token that it can see."""

import numpy as np
import polars as pl

from ..schemas.sites import Site
from .disk.run_files import RunFiles


class Patterns:
    def __init__(self, files: RunFiles, tokens: pl.DataFrame) -> None:
        self.files, self.layout = files, files.manifest.layout
        stored = tokens.drop_nulls("row_id")
        self.lengths = np.zeros(self.layout.n_rows, np.int64)
        """For each row, how many tokens it can see."""
        self.lengths[stored["row_id"].to_numpy()] = stored["position"].to_numpy() + 1
        before = np.cumsum(self.lengths) - self.lengths
        firsts = np.arange(len(before)) // self.layout.part_rows * self.layout.part_rows
        self.starts = before - before[firsts]
        """Where each row's lines begin in its part."""
        self.longest = int(self.lengths.max())

    def weights(self, layer: int, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """(n, heads): the attention from each row to a position that it can see."""
        array, parts = f"patterns/{Site('pattern', layer)}", rows // self.layout.part_rows
        out = np.empty((len(rows), self.files.manifest.arrays[array].shape[1]), np.float32)
        for part in np.unique(parts).tolist():
            here = parts == part
            out[here] = self.files.read_rows(array, part, self.starts[rows[here]] + positions[here])
        return out

    def padded(self, layer: int, rows: np.ndarray, heads: slice) -> np.ndarray:
        """(n, heads, the longest row's tokens), with zeros after each row's own position."""
        lines, positions = np.nonzero(np.arange(self.longest) < self.lengths[rows][:, None])
        weights = self.weights(layer, rows[lines], positions)[:, heads]
        out = np.zeros((len(rows), weights.shape[1], self.longest), np.float32)
        out[lines, :, positions] = weights
        return out
