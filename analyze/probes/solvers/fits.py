"""What every kind of probe is given, and gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..features import unexplained
from ..folds import Folds, Subset


class Basis(NamedTuple):
    """Every target's powers, side by side, prepared on one training set."""

    columns: np.ndarray
    scalings: list[tuple[float, float]]
    whiteners: dict[tuple[int, int], np.ndarray]
    """By target and degree, `whitener` of those columns."""


class Training(NamedTuple):
    mask: np.ndarray
    classes: np.ndarray
    """Of all the samples. Only those in `mask` may be used."""


class View(NamedTuple):
    """All the samples, as a probe sees them after it has learned on one training set what to look at."""

    values: np.ndarray
    query: np.ndarray | None = None
    columns: np.ndarray | None = None


Learner = Callable[[Sequence[Training]], list[View]]


@dataclass(frozen=True)
class Problem:
    folds: Folds
    targets: list[np.ndarray]
    """Labels to fit side by side: the real ones, then any control. Classes are numbered from 0."""
    n_classes: int = 0
    degree: int = 1
    given: np.ndarray | None = None
    control_folds: Folds | None = None
    """Where folds are balanced by class, those that are balanced by the control's classes."""
    vectors: np.ndarray | None = None
    """Where the target is a vector, `targets` number the lines of this."""
    thresholded: bool = False

    def folds_of(self, target: int) -> Folds:
        return self.control_folds if target and self.control_folds else self.folds

    def columns_of(self, target: int, degree: int) -> slice:
        """Where a target's powers, up to a degree, are in a basis."""
        return slice(target * self.degree, target * self.degree + degree)

    @cached_property
    def bases(self) -> dict[Subset, Basis]:
        return {subset: self._basis(self.folds.mask(subset)) for subset in self.folds.subsets}

    def _basis(self, train: np.ndarray) -> Basis:
        scalings = [(float(y[train].mean()), float(y[train].std()) or 1.0) for y in self.targets]
        raw = [powers(y, self.degree, *scaling) for y, scaling in zip(self.targets, scalings, strict=True)]
        columns = unexplained(np.hstack(raw), self.given, train)
        columns = columns - columns[train].mean(0)
        whiteners = {
            (target, degree): whitener(columns[train, self.columns_of(target, degree)])
            for target in range(len(self.targets))
            for degree in range(1, self.degree + 1)
        }
        return Basis(columns, scalings, whiteners)


@dataclass
class Fit:
    """One target's out-of-fold results, by sample and then version (see `Folds`).

    Only the lines of tested folds mean anything. A control has version 0 alone.
    """

    actual: np.ndarray
    """Numbers or classes (n, versions), or for a reverse probe the squared errors without the target."""
    predicted: np.ndarray
    """Numbers (n, versions), class scores (n, versions, classes), or squared errors (n, versions, 2)."""
    losses: np.ndarray | None = None
    """For each test fold, the probe's loss on the other folds, when fitted without it."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """The probe itself, for the real labels."""
    degree: int | None = None
    penalty: float | None = None
    polynomial: np.ndarray | None = None
    converged: bool = True
    log_priors: np.ndarray | None = None
    """(folds, versions, classes), where scores include how common each class was in training."""
    alike: np.ndarray | None = None
    """(n, classes): version 0 under the saved probe's own penalty, so that a threshold on these carries over to it."""

    @classmethod
    def of_classes(cls, classes: np.ndarray, versions: int, n_classes: int) -> "Fit":
        """With no scores yet."""
        actual = np.repeat(classes[:, None], versions, axis=1)
        return cls(actual, np.zeros((*actual.shape, n_classes)))

    def balanced(self, fold: np.ndarray) -> np.ndarray:
        """The class scores, as if all classes had been equally common."""
        return self.predicted if self.log_priors is None else self.predicted - self.log_priors[fold]


def powers(values: np.ndarray, degree: int, centre: float, spread: float) -> np.ndarray:
    """(n, degree). The values are standardised first, which spans the same polynomials and is stable."""
    return ((values - centre) / spread)[:, None] ** np.arange(1, degree + 1)


def whitener(centred: np.ndarray) -> np.ndarray:
    """Mixes of the columns that are uncorrelated and have variance 1. A target with few values has fewer."""
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    real = variances > 1e-10 * variances[-1]
    return axes[:, real] / np.sqrt(variances[real]) if real.any() else np.eye(len(axes))[:, :1]


def best_polynomial(whiten: np.ndarray, explained: np.ndarray) -> np.ndarray:
    """Canonical correlation: the mix of some powers, of variance 1, that is fitted best.

    `explained` (..., powers, powers) is their product with their fitted values.
    """
    within = whiten.T @ explained @ whiten
    mix = np.linalg.eigh(within + np.swapaxes(within, -1, -2))[1][..., -1] @ whiten.T
    return mix * np.sign(np.take_along_axis(mix, np.abs(mix).argmax(-1)[..., None], -1))


def middle(penalties: list[float]) -> float:
    """The penalty of the saved probe: the median of those that the folds chose."""
    return sorted(penalties)[len(penalties) // 2]


def directions(weights: np.ndarray) -> np.ndarray:
    """Columns of length 1, or 0: the way in which a number rises, or each class gains on the others."""
    if weights.shape[1] > 1:
        weights = weights - weights.mean(1, keepdims=True)
    lengths = np.hypot.reduce(weights, axis=0, initial=0)
    return weights / np.where(lengths > 0, lengths, 1)
