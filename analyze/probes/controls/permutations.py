"""A probe's p-value: a permutation test whose statistic needs no refitting."""

from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky, solve_triangular

from ...common.shuffling import donors, varies_within
from ..features import Features
from ..folds import N_FOLDS
from ..solvers.fits import powers
from ..solvers.ridge import safe_scale

DRAWS = 199
MAX_ROWS, MIN_ROWS = 20_000, 1000
"""The rows that a sweep tests, over all its slices; and that a slice may test, however many there are."""
MAX_COLUMNS = 8
PENALTIES = (1e-2, 1.0, 1e3)


class PermutationTest:
    """Some samples' labels, real and permuted. A statistic has a value for each, the real labels' first.

    Twins are one row, with the mean of their labels. Covariates are regressed out of both sides.
    """

    def __init__(
        self,
        labels: np.ndarray,
        rows: np.ndarray,
        group: np.ndarray,
        example: np.ndarray,
        given: np.ndarray | None,
        most: int,
        rng: np.random.Generator,
    ) -> None:
        _, first, rows, twins = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
        kept = rng.permutation(len(first))[:most]
        # Groups are dealt to blocks whatever their labels are. The probe's own folds can depend on those.
        group = np.unique(group, return_inverse=True)[1]
        blocks = (rng.permutation(group.max() + 1) % N_FOLDS)[group[first]]
        kept = kept[np.lexsort((first[kept], blocks[kept]))]
        self.lines, self.labels, self.rng = first[kept], labels, rng
        self.bounds = np.searchsorted(blocks[kept], np.arange(N_FOLDS + 1))
        self.averaging = sparse.csr_array((1 / twins[rows], (rows, np.arange(len(rows)))))[kept]

        known = np.ones((len(kept), 1))
        if given is not None:
            known = np.hstack([known, self.averaging @ (given - given.mean(0))])
        axes, lengths, _ = np.linalg.svd(known / (np.linalg.norm(known, axis=0) + 1e-12), full_matrices=False)
        self.known = axes[:, lengths > 1e-5 * lengths[0]].astype(np.float32)
        varies = given is not None or varies_within(group, labels)
        drawn = donors(group[self.lines], example[self.lines], DRAWS, rng, by_size=varies)
        self.donors = np.vstack([np.arange(len(kept), dtype=np.int32), drawn])

    def _left(self, values: np.ndarray) -> np.ndarray:
        return values - self.known @ (self.known.T @ values)

    def agreement(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """For samples that a probe was not fitted on: the covariance of its predictions with the labels."""
        actual, predicted = (self._left(self.averaging @ (each - each[0])) for each in (actual, predicted))
        return np.array([[np.einsum("nk,nk->", actual[draw], predicted) for draw in self.donors]])

    def label_columns(self, n_classes: int, degree: int, vectors: np.ndarray | None = None) -> np.ndarray:
        """(rows, draws, columns), each of length 1: the labels' orthogonal polynomials, classes or vectors."""
        if vectors is not None:
            raw = (vectors[self.labels] - vectors.mean(0)) / np.ptp(vectors, axis=0).max()
        elif n_classes:
            coding = np.diag(np.maximum(np.bincount(self.labels, minlength=n_classes), 1) ** -0.5)
            if n_classes > MAX_COLUMNS:
                coding = coding @ self.rng.standard_normal((n_classes, MAX_COLUMNS))
            raw = coding[self.labels, : min(n_classes - 1, MAX_COLUMNS)]
        else:
            raw = powers(self.labels, degree, self.labels.mean(), self.labels.std())
        means = self.averaging @ raw
        columns, triangle = np.linalg.qr(self._left(means - means.mean(0)))
        columns = np.pad(columns, ((0, 0), (0, raw.shape[1] - columns.shape[1])))
        columns[:, : len(triangle)] *= (
            np.abs(np.diag(triangle)) > 1e-5 * np.linalg.norm(means, axis=0)[: len(triangle)]
        )
        drawn = self._left(columns.astype(np.float32)[self.donors.T].reshape(len(columns), -1))
        drawn /= np.linalg.norm(drawn, axis=0) + np.float32(1e-6)
        return drawn.reshape(len(columns), len(self.donors), -1)

    def association(self, features: Features, columns: np.ndarray) -> np.ndarray:
        """(columns, penalties, draws): how well ridge's direction in one block of groups serves the others.

        With c the covariance of the site and a label in a block, and S the site's own, it is the sum over
        pairs of different blocks of c (S + penalty)⁻¹ c'. It adds up over the columns so far.
        """
        z = features.take(self.lines)
        z -= z[0].copy()
        z /= np.maximum(np.abs(z).max(0), np.finfo(np.float32).tiny)
        z -= z.mean(0)
        z = self._left(z / np.maximum(np.linalg.norm(z, axis=0), np.float32(1e-6)))
        if z.shape[1] > len(z):  # any root of the kernel gives the same statistic
            kernel = (z @ z.T).astype(float)
            z = np.linalg.cholesky(kernel + 1e-5 * (1 + np.trace(kernel)) * np.eye(len(z))).astype(np.float32)
        flat, gram = columns.reshape(len(z), -1), z.T @ z
        crosses = np.vstack([flat[a:b].T @ z[a:b] for a, b in pairwise(self.bounds)]).T
        found = []
        for penalty in PENALTIES:
            root = cholesky(gram + penalty * np.eye(len(gram)), lower=True, check_finite=False)
            whitened = solve_triangular(root.astype(np.float32), crosses, lower=True, check_finite=False)
            whitened = whitened.T.reshape(N_FOLDS, *columns.shape[1:], -1)
            found.append(np.square(whitened.sum(0)).sum(-1) - np.square(whitened).sum((0, -1)))
        return np.cumsum(np.transpose(found, (2, 0, 1)), axis=0, dtype=float)


def standardised(statistics: np.ndarray) -> np.ndarray:
    """From (statistics, draws), the largest in each draw, in units of each one's spread over the draws."""
    centred = statistics - statistics.mean(1, keepdims=True)
    return (centred / safe_scale(centred.var(1), 1e4 * (statistics**2).mean(1))[:, None]).max(0)
