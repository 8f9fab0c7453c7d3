"""Ridge regression onto vectors. A target is a line of `Problem.vectors`, and a prediction is its squared error."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..features import Features
from ..folds import N_FOLDS
from .fits import Fit, Problem, middle
from .ridge import PENALTIES, safe_scale


class _Spectrum:
    """One training set's standardised features, in the axes in which every penalty is a scaling."""

    def __init__(self, values: np.ndarray, train: np.ndarray) -> None:
        own, self.values, self.train = values[train].astype(float), values, train
        self.mean = own.mean(0)
        scale = safe_scale(own.var(0), np.square(own - own[0]).mean(0) + 1e-12 * self.mean**2)
        self.z = z = (own - self.mean) / scale
        if z.shape[1] <= len(z):
            self.squares, self.axes = np.linalg.eigh(z.T @ z)
        else:  # the kernel is the smaller matrix
            squares, left = np.linalg.eigh(z @ z.T)
            real = squares > 1e-10 * max(squares[-1], 1)
            self.squares, self.axes = squares[real], z.T @ left[:, real] / np.sqrt(squares[real])
        self.raw_axes = self.axes / scale[:, None]

    def solutions(
        self, targets: np.ndarray, penalties: Sequence[float]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each penalty, the weights on the axes, and the targets' mean."""
        own = targets[self.train].astype(float)
        cross = self.axes.T @ (self.z.T @ (own - (mean := own.mean(0))))
        for penalty in penalties:
            yield cross / (self.squares + penalty * len(own))[:, None], mean

    def errors(self, targets: np.ndarray, lines: np.ndarray, penalties: Sequence[float]) -> np.ndarray:
        """(lines, penalties)"""
        along, fits = (self.values[lines] - self.mean) @ self.raw_axes, self.solutions(targets, penalties)
        return np.column_stack(
            [np.square(along @ weights + mean - targets[lines]).sum(1) for weights, mean in fits]
        )


def fit_vectors(features: Features, problem: Problem) -> list[list[Fit]]:
    """One penalty serves all dimensions. The control chooses its own."""
    assert problem.vectors is not None
    folds, values, penalties = problem.folds, features.dense(), PENALTIES[::-1]
    targets = [problem.vectors[lines] for lines in problem.targets]
    errors = np.zeros((len(targets), features.n, N_FOLDS, len(penalties)))
    for subset in sorted(set(folds.inner.values())):
        versions = np.zeros(features.n, int)
        for (fold, version), own in folds.inner.items():
            if own == subset:
                versions[folds.lines[fold]] = version
        spectrum, lines = _Spectrum(values, folds.mask(subset)), np.flatnonzero(versions)
        for out, own in zip(errors, targets, strict=True):
            out[lines, versions[lines]] = spectrum.errors(own, lines, penalties)
    losses = [folds.validated(folds.totals(each)) for each in errors]
    chosen = np.argmin(losses, 2)
    found = [np.take_along_axis(errors[0], chosen[0, folds.fold][:, None, None], 2)[..., 0]]
    found += [np.zeros((features.n, 1)) for _ in targets[1:]]
    for (fold, _), subset in folds.outer.items():
        spectrum, lines = _Spectrum(values, folds.mask(subset)), folds.lines[fold]
        for out, own, best in zip(found, targets, chosen[:, fold], strict=True):
            out[lines, :1] = spectrum.errors(own, lines, [penalties[best]])

    fits = [Fit(lines[:, None].copy(), out) for lines, out in zip(problem.targets, found, strict=True)]
    penalty = middle([penalties[chosen[0, fold]] for fold in folds.tested])
    spectrum = _Spectrum(values, folds.mask(folds.final))
    ((weights, mean),) = spectrum.solutions(targets[0], [penalty])
    weights = spectrum.raw_axes @ weights
    fits[0].losses, fits[0].penalty = losses[0].min(1), penalty
    fits[0].arrays = {"weights": weights.astype(np.float32), "bias": mean - spectrum.mean @ weights}
    return [[fit] for fit in fits]
