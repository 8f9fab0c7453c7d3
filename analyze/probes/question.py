"""What a probe is asked, and how its answers are put in the label's own terms."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy.special import log_softmax, softmax

from .controls.permutations import MAX_COLUMNS
from .solvers.fits import Fit


@dataclass(frozen=True)
class Question:
    target: str
    kind: str
    classes: list[Any]
    """Empty when the target is taken as a number."""
    degree: int
    given: list[str]
    group: str | None
    seed: int
    unit: float = 1.0
    """A number is fitted and scored as a multiple of this, so that its scale cannot matter."""
    vectors: np.ndarray | None = None
    """The distinct values of a target that is a vector. Its column then numbers these."""
    positive: int | None = None
    """Of two classes, the place of the one that a probability or a threshold is about."""
    fpr: float | None = None

    def values(self, index: pl.DataFrame) -> np.ndarray:
        column = index[self.target]
        if self.vectors is not None:
            return column.to_numpy()
        if not self.classes:
            return column.cast(pl.Float64).to_numpy() / self.unit
        places = {value: place for place, value in enumerate(self.classes)}
        return np.array([places[value] for value in column])

    @cached_property
    def axes(self) -> np.ndarray:
        """(dimensions, some): the first principal axes of `vectors`, along which its p-value is taken."""
        assert self.vectors is not None
        some = self.vectors[:: 1 + len(self.vectors) // 1024].astype(float)
        return np.linalg.svd(some - some.mean(0), full_matrices=False)[2][:MAX_COLUMNS].T

    def arrays(self, fit: Fit) -> dict[str, np.ndarray]:
        """The probe to save."""
        scaled = {"linear": ("weights", "bias"), "reverse": ("scaling",)}.get(self.kind, ())
        return {name: each * self.unit if name in scaled else each for name, each in fit.arrays.items()}

    def polynomial(self, fit: Fit) -> list[float] | None:
        if fit.polynomial is None:
            return None
        with np.errstate(all="ignore"):
            coefficients = fit.polynomial * self.unit ** -np.arange(len(fit.polynomial), dtype=float)
        return coefficients.tolist() if np.isfinite(coefficients).all() else None

    def describe(self, fit: Fit, fold: np.ndarray, labelled: bool = True) -> dict[str, Any]:
        """The columns of `probe_predictions`. `error` is a squared error, or a class's negative log-probability."""
        actual, predicted = fit.actual[:, 0], fit.predicted[:, 0]
        if self.kind == "reverse":
            return {"error": predicted[:, 0]}
        if self.vectors is not None:
            return {"error": predicted}
        if self.classes:
            names = pl.Series(self.classes).cast(pl.String)
            columns: dict[str, Any] = {
                "predicted_class": names[predicted.argmax(1)],
                "balanced_class": names[fit.balanced(fold)[:, 0].argmax(1)],
            }
            if self.kind == "logistic":
                chances = softmax(predicted, 1)
                columns["probability"] = (
                    chances.max(1) if self.positive is None else chances[:, self.positive]
                )
            if labelled:
                error = -log_softmax(predicted, 1)[np.arange(len(actual)), actual]
                columns |= {"actual_class": names[actual], "error": error}
            return columns
        unit = self.unit if self.kind == "linear" else 1
        columns = {"predicted": predicted * unit}
        if labelled:
            with np.errstate(over="ignore"):
                columns |= {"actual": actual * unit, "error": ((actual - predicted) * unit) ** 2}
        return columns
