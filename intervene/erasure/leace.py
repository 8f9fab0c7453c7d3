"""LEACE (Belrose et al. 2023): the least change to a site that leaves it uncorrelated with a label."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Eraser:
    """Call it on activations (n, width) to erase the label."""

    mean: np.ndarray
    reads: np.ndarray
    writes: np.ndarray
    """Both are (width, rank)."""

    @property
    def rank(self) -> int:
        return self.reads.shape[1]

    def moves(self, values: np.ndarray) -> np.ndarray:
        return (self.mean - values) @ self.reads @ self.writes.T

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values + self.moves(values)


class Leace:
    """Fits erasers to one site's samples.

    With `shrink`, the covariance is Ledoit and Wolf's. The plain one of few samples has directions that hardly
    vary, and an eraser that leans on those moves new samples far.
    """

    def __init__(self, values: np.ndarray, shrink: bool = True) -> None:
        from sklearn.covariance import empirical_covariance, ledoit_wolf

        self.mean = values.mean(0, dtype=float)
        self.centred = values - self.mean
        covariance = (
            ledoit_wolf(self.centred)[0]
            if shrink and self.centred.any()
            else empirical_covariance(self.centred)
        )
        self.precision = np.linalg.pinv(covariance, hermitian=True)

    def fit(self, labels: np.ndarray) -> Eraser:
        """`labels` is (samples, columns)."""
        labels = labels - labels.mean(0)
        axes, sizes, _ = np.linalg.svd(self.centred.T @ labels, full_matrices=False)
        writes = axes[:, sizes > 1e-8 * np.linalg.norm(self.centred) * np.linalg.norm(labels)]
        weighted = self.precision @ writes
        return Eraser(self.mean, weighted @ np.linalg.pinv(writes.T @ weighted, hermitian=True), writes)
