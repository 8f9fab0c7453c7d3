"""What every kind of probe is given, and gives back."""

from dataclasses import dataclass, field

import numpy as np

from ..folds import Folds


@dataclass(frozen=True)
class Problem:
    folds: Folds
    targets: list[np.ndarray]
    """Labels to fit side by side: the real ones, then any control. Classes are numbered from 0."""
    n_classes: int = 0
    degree: int = 1
    given: np.ndarray | None = None


@dataclass
class Fit:
    """One target's out-of-fold results. Only the lines of tested folds mean anything."""

    actual: np.ndarray
    predicted: np.ndarray
    """Numbers (n,), class scores (n, classes), or for a reverse probe its squared errors (n, 2)."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """The probe itself, for the real labels."""
    degree: int | None = None
    penalty: float | None = None
    polynomial: list[float] | None = None


def powers(values: np.ndarray, degree: int, centre: float, spread: float) -> np.ndarray:
    """(n, degree). The values are standardised first, which spans the same polynomials and is stable."""
    return ((values - centre) / spread)[:, None] ** np.arange(1, degree + 1)


def middle(penalties: list[float]) -> float:
    """The penalty of the saved probe: the median of those that the folds chose."""
    return sorted(penalties)[len(penalties) // 2]
