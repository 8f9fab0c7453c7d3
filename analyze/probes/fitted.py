"""A fitted probe, which applies to raw activations."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...system.errors import InputError, require_choice
from ..common.pooling import pool_tokens
from .metrics import log_odds
from .solvers.fits import powers


@dataclass(frozen=True)
class FittedProbe:
    """A probe on raw activations: `values @ weights + bias`. A reverse probe goes the other way."""

    kind: str
    classes: list[Any]
    weights: np.ndarray
    """(width, k): one column for a number; or one for each class, dimension of a vector, or power."""
    bias: np.ndarray
    scaling: np.ndarray | None = None
    log_prior: np.ndarray | None = None
    """For a logistic probe, how common each class was in training."""
    spans: np.ndarray | None = None
    """Along its directions, in training: the gap between each class's mean and the rest's, or one deviation."""
    pool: str | None = None
    query: np.ndarray | None = None
    """For attention pooling: a text's tokens are weighted by the softmax of their products with it."""
    chosen: np.ndarray | None = None
    """With `best_k`, the dimensions that have weights, best first."""
    positive: int | None = None
    """Of two classes, the place of the positive one."""
    threshold: float | None = None

    def __call__(self, values: np.ndarray, balanced: bool = False) -> np.ndarray:
        """Predictions (n,) or class scores (n, classes); for a reverse probe, activations for label values.

        `balanced` scores are those of `balanced_accuracy`: as if the classes were equally common.
        """
        if self.kind == "reverse":
            if self.classes:
                for value in set(np.asarray(values).tolist()):
                    require_choice("class", value, self.classes)
                basis = np.eye(len(self.classes))[
                    [self.classes.index(value) for value in np.asarray(values).tolist()]
                ]
            else:
                assert self.scaling is not None
                basis = powers(np.asarray(values, float), self.weights.shape[1], *self.scaling)
            return basis @ self.weights.T + self.bias
        if values.shape[-1] != len(self.weights):
            raise InputError(f"The probe takes vectors of width {len(self.weights)}, not {values.shape[-1]}.")
        scores = values @ self.weights + self.bias
        if balanced and self.log_prior is not None:
            scores -= self.log_prior
        return scores if self.classes or scores.shape[-1] > 1 else scores[..., 0]

    def pooled(self, tokens: np.ndarray) -> np.ndarray:
        """(1, width): one text's vector, from those of its tokens."""
        return pool_tokens(tokens, np.array([len(tokens)]), self.pool or "mean", self.query)

    def lead(self, values: np.ndarray) -> np.ndarray:
        """For two classes, the positive one's score less the other's. It is flagged above `threshold`."""
        return log_odds(self(values))[..., self.positive or 0]
