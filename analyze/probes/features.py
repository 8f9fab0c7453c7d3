"""What a probe reads: a site, in memory or streamed, or the inputs alone for a baseline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.sites import Site
from ...store.runs import Run
from ...system.errors import InputError
from ..common.samples import codes

MEMORY_BYTES = 2**30
BLOCK_BYTES = 2**26
WINDOW = 64
MAX_INPUT_TOKENS = 2**24
ENTRIES_AT_ONCE = 2**20
MAX_INPUT_FEATURES = 2048
MAX_LEVELS = 256

Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Features:
    """A matrix (n, width) that can be read in blocks: some line numbers, and their values."""

    n: int
    width: int
    blocks: Callable[[], Blocks]

    @classmethod
    def of(cls, values: np.ndarray) -> "Features":
        return cls.computed(len(values), values.shape[1], values.__getitem__)

    @classmethod
    def computed(cls, n: int, width: int, block: Callable[[slice], np.ndarray]) -> "Features":
        step = max(1, BLOCK_BYTES // (4 * width))
        spans = [slice(start, min(start + step, n)) for start in range(0, n, step)]
        return cls(n, width, lambda: ((np.arange(span.start, span.stop), block(span)) for span in spans))

    def beside(self, extra: np.ndarray) -> "Features":
        def blocks() -> Blocks:
            return ((lines, np.hstack([values, extra[lines]])) for lines, values in self.blocks())

        return Features(self.n, self.width + extra.shape[1], blocks)

    @property
    def can_be_dense(self) -> bool:
        return 4 * self.n * self.width <= 4 * MEMORY_BYTES

    def dense(self) -> np.ndarray:
        if not self.can_be_dense:
            raise InputError(
                f"{self.n:,} samples of width {self.width} are too many for this probe to hold in memory. "
                "Narrow them with --where."
            )
        out = np.empty((self.n, self.width), np.float32)
        for lines, values in self.blocks():
            out[lines] = values
        return out

    def dot(self, weights: np.ndarray) -> np.ndarray:
        out = np.empty((self.n, weights.shape[1]))
        for lines, values in self.blocks():
            out[lines] = values @ weights
        return out


def site_features(run: Run, site: Site, index: pl.DataFrame, parts: list[np.ndarray]) -> Iterator[Features]:
    """A site for each of several sets of lines. It is read once if it fits in memory, and else streamed."""
    if 4 * index.height * run.width <= MEMORY_BYTES:
        values = run.values(site, index)
        yield from (Features.of(values if len(lines) == len(values) else values[lines]) for lines in parts)
        return
    for lines in parts:
        yield Features(len(lines), run.width, lambda chosen=index[lines]: run.stream(site, chosen))


Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each entry of a sparse matrix: its line, the key of its column, and its value."""


def _number_entries(line: np.ndarray, offset: np.ndarray, position: np.ndarray, seen: np.ndarray) -> Entries:
    """A number enters as itself, by its distance from the mark."""
    return line, offset, seen


def _token_entries(line: np.ndarray, offset: np.ndarray, position: np.ndarray, seen: np.ndarray) -> Entries:
    """A token is named three ways: by its distance from the mark, by its position, and by itself alone."""
    token, near, early = seen << 32, offset < WINDOW, position < WINDOW
    keys = np.concatenate([(token + 2 * offset + 1)[near], (token + 2 * position + 2)[early], token])
    return np.concatenate([line[near], line[early], line]), keys, np.ones(len(keys))


CODINGS = {TEXT: (_token_entries, MAX_INPUT_TOKENS), NUMBERS: (_number_entries, 0)}
"""How inputs become entries, and how many inputs in all can count from beyond the window."""


def input_features(run: Run, index: pl.DataFrame, seed: int) -> list[Features]:
    """What can be read with no model from the tokens up to each sample: linearly, and through random ReLUs."""
    tokens = run.tokens
    ids, wanted = tokens["example_id"].to_numpy(), index["example_id"].to_numpy()
    starts = np.searchsorted(ids, wanted)
    if index["position"].null_count():  # a mean sees the whole prompt
        positions = np.searchsorted(ids, wanted, "right") - starts - 1
    else:
        positions = index["position"].to_numpy()
    # Every earlier token counts, unless there are so many samples that only the nearest can.
    coding, most = CODINGS[run.kind]
    reach = max(WINDOW, most // index.height)
    back, n = np.arange(min(reach, positions.max() + 1)), index.height
    stream = tokens[run.kind.input_column].to_numpy()

    def entries(span: slice) -> Entries:
        line, offset = np.nonzero(back <= positions[span, None])
        position = positions[span][line] - offset
        return coding(line, offset, position, stream[starts[span][line] + position])

    known = np.zeros(0, int)
    for start in range(0, n, step := max(ENTRIES_AT_ONCE // len(back), 1)):
        known = np.union1d(known, entries(slice(start, start + step))[1])
    rng, columns = np.random.default_rng([seed, 2]), np.arange(len(known))
    if len(known) > MAX_INPUT_FEATURES:
        columns = rng.integers(MAX_INPUT_FEATURES, size=len(known))
    width, n_random = int(columns.max()) + 1, int(np.clip(n // 4, 64, 1024))
    mixing = rng.standard_normal((width, n_random), np.float32) / np.float32(np.sqrt(len(back)))
    bias = rng.standard_normal(n_random, np.float32) / 4

    def inputs(span: slice) -> sparse.csr_array:
        line, keys, value = entries(span)
        places = line, columns[np.searchsorted(known, keys)]
        return sparse.csr_array((value.astype(np.float32), places), shape=(span.stop - span.start, width))

    return [
        Features.computed(n, width, lambda span: inputs(span).toarray()),
        Features.computed(n, n_random, lambda span: np.maximum(inputs(span) @ mixing + bias, 0)),
    ]


def covariates(index: pl.DataFrame, names: list[str]) -> np.ndarray:
    """Columns for `--given`. A number enters as itself; a label with few values also has one column for each."""
    columns = []
    for name in names:
        column, numbered = index[name], codes(index[name])
        levels = numbered.max() + 1
        if column.dtype.is_numeric():
            columns.append(column.cast(pl.Float64).to_numpy()[:, None])
        elif levels > MAX_INPUT_FEATURES:
            raise InputError(
                f"--given {name} has {levels:,} different values. It can have {MAX_INPUT_FEATURES:,}."
            )
        if not column.dtype.is_numeric() or levels <= min(MAX_LEVELS, index.height / 5):
            columns.append(numbered[:, None] == np.arange(levels))
    return np.hstack(columns).astype(float)


def unexplained(values: np.ndarray, given: np.ndarray | None, train: np.ndarray) -> np.ndarray:
    """What is left of `values` after least squares on the covariates, fitted on `train` alone."""
    if given is None:
        return values
    spread = given[train].std(0)
    z = (given - given[train].mean(0)) / np.where(spread > 0, spread, np.inf)
    centred = values - values[train].mean(0, dtype=float)
    # With any penalty, a trace of the covariates would be left, which standardising would blow up again.
    inverse = np.linalg.pinv(z[train].T @ z[train], 1e-10, hermitian=True)
    left = centred - z @ (inverse @ (z[train].T @ centred[train]))
    return left * (left[train].var(0) > 1e-10 * centred[train].var(0))
