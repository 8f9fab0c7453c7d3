"""Ridge regression on standardised features, for many training sets, penalties and targets at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv  # pyright: ignore[reportAttributeAccessIssue]

from ..features import Features
from ..folds import N_FOLDS, Folds, Subset

PENALTIES = (1e-5, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e3)
"""Per training sample: scikit-learn's `alpha` is this times their number."""


class Solutions(NamedTuple):
    """For each of some penalties, the fit of every target column."""

    weights: np.ndarray
    """(penalties, width, columns), on the raw features."""
    intercepts: np.ndarray
    explained: np.ndarray
    """(penalties, columns, columns): on the training set, the columns times their fitted values."""


def safe_scale(variance: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Standard deviations, with infinity for a feature that is constant up to rounding, so that it drops out."""
    return np.where(variance > 1e-12 * mean_square, np.sqrt(np.abs(variance)), np.inf)


def _solve(gram: np.ndarray, penalties: Sequence[float], right: np.ndarray) -> np.ndarray:
    out = np.empty((len(penalties), *right.shape))
    for place, penalty in enumerate(penalties):
        shifted = gram.copy()
        shifted.flat[:: len(shifted) + 1] += penalty
        # The matrix is symmetric, and LAPACK works in place on its transpose.
        _, out[place], failure = dposv(shifted.T, right, lower=True, overwrite_a=True)
        if failure:
            raise np.linalg.LinAlgError("The features' covariance is not positive definite.")
    return out


class Ridge:
    """One pass over the features gives each fold's moments; a training set is then a sum of them.

    `targets` holds, for each training set, its target columns (n, k), centred on that set.
    """

    def __init__(self, features: Features, folds: Folds, targets: dict[Subset, np.ndarray]) -> None:
        self.folds, self.targets = folds, targets
        self.wide = features.dense() if features.width > features.n else None
        if self.wide is not None:
            return
        width = features.width
        self.sums, self.grams = np.zeros((N_FOLDS, width)), np.zeros((N_FOLDS, width, width))
        stacked = np.hstack([columns * folds.mask(subset)[:, None] for subset, columns in targets.items()])
        cross, shift = np.zeros((width, stacked.shape[1])), None
        for fold, values, counts, summed in features.folded(folds.fold, stacked):
            # Any shift cancels when a training set is centred. One near the data keeps the sums accurate.
            shift = values[0].astype(float) if shift is None else shift
            shifted = values - shift
            self.sums[fold] += counts @ shifted
            cross += shifted.T @ summed
            if counts.max() > 1:
                shifted *= np.sqrt(counts)[:, None]
            self.grams[fold] += shifted.T @ shifted
        self.shift = shift
        self.cross = dict(zip(targets, np.split(cross, len(targets), axis=1), strict=True))

    def solve(self, subset: Subset, penalties: Sequence[float]) -> Solutions:
        train = self.folds.mask(subset)
        n = int(train.sum())
        alphas = [penalty * n for penalty in penalties]
        if self.wide is not None:
            return _dual(self.wide[train].astype(float), self.targets[subset][train], alphas)
        mean = self.sums[list(subset)].sum(0) / n
        gram = np.outer(-n * mean, mean)
        for fold in subset:
            gram += self.grams[fold]
        scale = safe_scale(np.diag(gram) / n, np.diag(gram) / n + mean**2)[:, None]
        gram /= scale
        gram /= scale.T
        weights = _solve(gram, alphas, self.cross[subset] / scale) / scale
        return Solutions(weights, -(mean + self.shift) @ weights, self.cross[subset].T @ weights)


def _dual(values: np.ndarray, targets: np.ndarray, alphas: Sequence[float]) -> Solutions:
    """With fewer samples than features, the kernel is the smaller matrix."""
    mean = values.mean(0)
    scale = safe_scale(values.var(0), ((values - values[0]) ** 2).mean(0) + 1e-12 * mean**2)
    z = (values - mean) / scale
    standard = z.T @ _solve(z @ z.T, alphas, targets)
    weights = standard / scale[:, None]
    return Solutions(weights, -mean @ weights, targets.T @ z @ standard)
