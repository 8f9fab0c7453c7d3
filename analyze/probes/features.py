"""What a probe reads: a site, in memory or streamed, and any covariates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ...store.runs import Run
from ...system.errors import InputError
from ..common.samples import codes

MEMORY_BYTES = 2**30
BLOCK_BYTES = 2**26
MAX_COVARIATE_VALUES = 2048
MAX_LEVELS = 256

Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


class Folded(NamedTuple):
    fold: int
    values: np.ndarray
    counts: np.ndarray
    """How many lines each row stands for."""
    targets: np.ndarray
    """Summed over those lines."""


def _spans(n: int, width: int) -> list[slice]:
    step = max(1, BLOCK_BYTES // (4 * width))
    return [slice(start, min(start + step, n)) for start in range(0, n, step)]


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
        spans = _spans(n, width)
        return cls(n, width, lambda: ((np.arange(span.start, span.stop), block(span)) for span in spans))

    def beside(self, extra: np.ndarray) -> "Features":
        def blocks() -> Blocks:
            return ((lines, np.hstack([values, extra[lines]])) for lines, values in self.blocks())

        return Features(self.n, self.width + extra.shape[1], blocks)

    def within(self, basis: np.ndarray) -> "Features":
        return Features.of(self.dot(basis).astype(np.float32))

    def only(self, wanted: np.ndarray) -> "Features":
        """The lines of a mask. The blocks must be in order, as those in memory are."""
        return Features.of(np.concatenate([values[wanted[lines]] for lines, values in self.blocks()]))

    def mean(self) -> np.ndarray:
        return np.sum([values.sum(0, dtype=float) for _, values in self.blocks()], axis=0) / self.n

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

    def folded(self, fold: np.ndarray, targets: np.ndarray) -> Iterator[Folded]:
        """Blocks that each lie in one fold. Lines of fold -1 are left out."""
        for lines, values in self.blocks():
            for number in np.unique(fold[lines][fold[lines] >= 0]):
                here = fold[lines] == number
                yield Folded(number, values[here], np.ones(here.sum()), targets[lines[here]])

    def dot_by_fold(self, fold: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each line times the weights of its own fold: (folds, width, ...) gives (n, ...)."""
        out = np.zeros((self.n, weights[0, 0].size))
        for lines, values in self.blocks():
            for number, own in enumerate(weights):
                here = fold[lines] == number
                out[lines[here]] = values[here] @ own.reshape(self.width, -1)
        return out.reshape(self.n, *weights.shape[2:])

    def take(self, wanted: np.ndarray) -> np.ndarray:
        """Some distinct lines, in the order given."""
        out, places = np.empty((len(wanted), self.width), np.float32), np.full(self.n, -1)
        places[wanted] = np.arange(len(wanted))
        for lines, values in self.blocks():
            here = places[lines] >= 0
            out[places[lines[here]]] = values[here]
        return out


@dataclass(frozen=True)
class Lookup(Features):
    """Each line is a row of a table, such as its token's. Ridge then takes a row once for each fold that has it."""

    table: np.ndarray
    rows: np.ndarray

    @classmethod
    def into(cls, table: np.ndarray, rows: np.ndarray) -> "Lookup":
        whole = Features.computed(len(rows), table.shape[1], lambda span: table[rows[span]])
        return cls(whole.n, whole.width, whole.blocks, table, rows)

    def folded(self, fold: np.ndarray, targets: np.ndarray) -> Iterator[Folded]:
        for number in range(fold.max() + 1):
            used, places, counts = np.unique(
                self.rows[fold == number], return_inverse=True, return_counts=True
            )
            sums = np.zeros((len(used), targets.shape[1]))
            np.add.at(sums, places, targets[fold == number])
            for span in _spans(len(used), self.width):
                yield Folded(number, self.table[used[span]], counts[span], sums[span])

    def dot_by_fold(self, fold: np.ndarray, weights: np.ndarray) -> np.ndarray:
        out = np.zeros((self.n, weights[0, 0].size))
        for number, own in enumerate(weights):
            used, places = np.unique(self.rows[fold == number], return_inverse=True)
            out[fold == number] = Lookup.into(self.table, used).dot(own.reshape(self.width, -1))[places]
        return out.reshape(self.n, *weights.shape[2:])


def site_features(run: Run, site: Site, index: pl.DataFrame, parts: list[np.ndarray]) -> Iterator[Features]:
    """A site for each of several sets of lines. It is read once if it fits in memory, and else streamed."""
    width = run.width_of(site)
    if 4 * index.height * width <= MEMORY_BYTES:
        values = run.values(site, index)
        yield from (Features.of(values if len(lines) == len(values) else values[lines]) for lines in parts)
        return
    for lines in parts:
        yield Features(len(lines), width, lambda chosen=index[lines]: run.stream(site, chosen))


def unit_of(values: np.ndarray) -> float:
    """A power of two near the size of some numbers. In that unit they lose no bit, and their squares exist."""
    return float(np.ldexp(0.5, np.frexp(np.abs(values).max())[1]))


def covariates(index: pl.DataFrame, names: list[str]) -> np.ndarray:
    """Columns for `--given`. A number enters as itself; a label with few values also has one column for each."""
    columns = []
    for name in names:
        column, numbered = index[name], codes(index[name])
        levels = numbered.max() + 1
        if column.dtype.is_numeric():
            values = column.cast(pl.Float64).to_numpy()
            columns.append(values[:, None] / unit_of(values))
        elif levels > MAX_COVARIATE_VALUES:
            raise InputError(
                f"--given {name} has {levels:,} different values. It can have {MAX_COVARIATE_VALUES:,}."
            )
        if not column.dtype.is_numeric() or levels <= min(MAX_LEVELS, index.height / 5):
            columns.append(numbered[:, None] == np.arange(levels))
    return np.hstack(columns).astype(float)


def regress(values: np.ndarray, given: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Weighted least squares of centred values on centred covariates: the slopes (covariates, columns)."""
    spread = np.sqrt(share @ given**2)
    scale = np.where(spread > 1e-12, spread, np.inf)
    weighted = (given / scale).T * share
    # With any penalty, a trace of the covariates would be left, which standardising would blow up again.
    inverse = np.linalg.pinv(weighted @ (given / scale), 1e-10, hermitian=True)
    return inverse @ (weighted @ values) / scale[:, None]


def unexplained(values: np.ndarray, given: np.ndarray | None, train: np.ndarray) -> np.ndarray:
    """What is left of `values` after least squares on the covariates, fitted on `train` alone."""
    if given is None:
        return values
    centred, known = values - values[train].mean(0, dtype=float), given - given[train].mean(0)
    left = centred - known @ regress(centred, known, train / train.sum())
    return left * (left[train].var(0) > 1e-10 * centred[train].var(0))
