"""The logistic and difference-of-means probes. Both give a score for each class."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from .features import Features, unexplained
from .fits import Fit, Problem, middle
from .folds import Subset
from .ridge import safe_scale

PENALTIES = (100.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)
"""Per training sample: scikit-learn's `C` is 1 / (this times their number)."""
NEVER = -1e30
"""The score of a class that was absent from training."""

Probe = tuple[np.ndarray, np.ndarray]
_pools = cache(ThreadpoolController)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class Logistic:
    """L2 logistic regression on one training set, standardised.

    The set is factored once for all penalties and targets. On its principal axes the penalty keeps its
    form, there are no more features than distinct rows, and rescaling each axis makes L-BFGS converge fast.
    """

    def __init__(self, distinct: np.ndarray, rows: np.ndarray) -> None:
        used, self.rows, counts = np.unique(rows, return_inverse=True, return_counts=True)
        values, share = distinct[used].astype(float), counts / len(rows)
        self.mean = share @ values
        self.scale = safe_scale(
            share @ (values - self.mean) ** 2, share @ (values - values[0]) ** 2 + 1e-12 * self.mean**2
        )
        z = (values - self.mean) / self.scale
        weighted = z * np.sqrt(share)[:, None]
        wide = len(z) < z.shape[1]
        variances, axes = np.linalg.eigh(weighted @ weighted.T if wide else weighted.T @ weighted)
        real = variances > 1e-10 * max(variances[-1], 1)
        self.variances = variances[real]
        self.axes = weighted.T @ (axes[:, real] / np.sqrt(self.variances)) if wide else axes[:, real]
        self.rotated = z @ self.axes
        self.squares = self.rotated**2

    def path(self, classes: np.ndarray, n_classes: int, penalties: tuple[float, ...]) -> Iterator[Probe]:
        """The weights and intercepts on the raw features for each penalty, each starting from the last."""
        present, numbered = np.unique(classes, return_inverse=True)
        observed = np.zeros((len(self.rotated), len(present)))
        np.add.at(observed, (self.rows, numbered), 1 / len(classes))
        free = 1 if len(present) == 2 else len(present)  # two classes need one direction
        solution = np.zeros((len(self.variances) + 1, free))
        for penalty in penalties:
            solution = self._minimise(observed, penalty, solution)
            weights, bias = np.zeros((len(self.mean), n_classes)), np.full(n_classes, NEVER)
            bias[present] = 0
            weights[:, present[-free:]] = self.axes @ solution[:-1] / self.scale[:, None]
            bias[present[-free:]] = solution[-1] - self.mean @ weights[:, present[-free:]]
            yield weights, bias

    def _minimise(self, observed: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        share, free = observed.sum(1, keepdims=True), start.shape[1]
        scores = np.zeros(observed.shape)
        scores[:, -free:] = self.rotated @ start[:-1] + start[-1]
        chances = np.exp(log_softmax(scores))[:, -free:]
        curvature = share * (chances * (1 - chances) + 1e-3)  # the Hessian's diagonal sets each axis's scale
        step = np.vstack([self.squares.T @ curvature + penalty, curvature.sum(0)]) ** -0.5

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            solution = flat.reshape(start.shape) * step
            weights = solution[:-1]
            scores[:, -free:] = self.rotated @ weights + solution[-1]
            logprobs = log_softmax(scores)
            surprise = (share * np.exp(logprobs) - observed)[:, -free:]
            gradient = np.vstack([self.rotated.T @ surprise + penalty * weights, surprise.sum(0)])
            return -np.sum(observed * logprobs) + penalty * np.sum(weights**2) / 2, (gradient * step).ravel()

        options = {"gtol": 1e-5, "ftol": 1e-9, "maxiter": 2000}
        # NumPy and SciPy each have a pool of threads, and the two spin against each other on such small steps.
        with _pools().limit(limits=1, user_api="blas"):
            found = minimize(loss, (start / step).ravel(), jac=True, method="L-BFGS-B", options=options)
        return found.x.reshape(start.shape) * step


def distinct_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first line of each distinct row, and each line's place among those."""
    places: dict[bytes, int] = {}
    rows = np.array([places.setdefault(row.tobytes(), len(places)) for row in values])
    return np.unique(rows, return_index=True)[1], rows


def _seen_from(features: Features, problem: Problem) -> Callable[[Subset], Features]:
    """The features as a training set sees them: without what `--given` explains there."""
    if problem.given is None:
        return lambda _: features
    values = features.dense()
    return lambda subset: Features.of(unexplained(values, problem.given, problem.folds.mask(subset)))


def _down_to(penalty: float) -> tuple[float, ...]:
    return tuple(each for each in PENALTIES if each >= penalty)


def fit_logistic(features: Features, problem: Problem) -> list[list[Fit]]:
    folds, k = problem.folds, problem.n_classes
    seen = _seen_from(features, problem)
    held: dict[Subset | None, tuple[np.ndarray, np.ndarray]] = {}

    def prepare(subset: Subset) -> tuple[Logistic, Callable[[Probe], np.ndarray]]:
        if (key := None if problem.given is None else subset) not in held:
            values = seen(subset).dense()
            first, rows = distinct_rows(values)
            held.clear()
            held[key] = values[first], rows
        distinct, rows = held[key]
        return Logistic(distinct, rows[folds.mask(subset)]), lambda probe: (distinct @ probe[0] + probe[1])[
            rows
        ]

    losses: dict[tuple[int, int], list[float]] = {}
    inner = {test: folds.without(test, folds.validation(test)) for test in folds.tested}
    for subset in dict.fromkeys(inner.values()):
        solver, score = prepare(subset)
        for target, classes in enumerate(problem.targets):
            for probe in solver.path(classes[folds.mask(subset)], k, PENALTIES):
                surprise = -log_softmax(score(probe))[np.arange(features.n), classes] * (
                    probe[1][classes] > NEVER
                )
                for test in (test for test in inner if inner[test] == subset):
                    losses.setdefault((target, test), []).append(
                        surprise[folds.fold == folds.validation(test)].sum()
                    )
    chosen = {key: PENALTIES[int(np.argmin(each))] for key, each in losses.items()}

    fits = [Fit(classes, np.zeros((features.n, k))) for classes in problem.targets]
    for test in folds.tested:
        solver, score = prepare(subset := folds.without(test))
        for target, fit in enumerate(fits):
            *_, probe = solver.path(fit.actual[folds.mask(subset)], k, _down_to(chosen[target, test]))
            fit.predicted[folds.fold == test] = score(probe)[folds.fold == test]
    fits[0].penalty = middle([chosen[0, test] for test in folds.tested])
    *_, probe = prepare(folds.final)[0].path(
        fits[0].actual[folds.mask(folds.final)], k, _down_to(fits[0].penalty)
    )
    fits[0].arrays = {"weights": probe[0], "bias": probe[1]}
    return [[fit] for fit in fits]


def nearest_mean(features: Features, classes: np.ndarray, n_classes: int, train: np.ndarray) -> Probe:
    """Scores that are highest for the nearest class mean. Two columns differ by a difference of means."""
    members = np.eye(n_classes)[classes] * train[:, None]
    counts = members.sum(0)
    sums = np.sum([values.T @ members[lines] for lines, values in features.blocks()], axis=0)
    centre = sums.sum(1) / counts.sum()
    weights = np.where(counts > 0, sums / np.maximum(counts, 1) - centre[:, None], 0)
    return weights, np.where(counts > 0, -centre @ weights - (weights**2).sum(0) / 2, NEVER)


def fit_means(features: Features, problem: Problem) -> list[list[Fit]]:
    folds, k = problem.folds, problem.n_classes
    seen = _seen_from(features, problem)
    fits = [Fit(classes, np.zeros((features.n, k))) for classes in problem.targets]
    for test in folds.tested:
        values = seen(subset := folds.without(test))
        for fit in fits:
            weights, bias = nearest_mean(values, fit.actual, k, folds.mask(subset))
            fit.predicted[folds.fold == test] = (values.dot(weights) + bias)[folds.fold == test]
    weights, bias = nearest_mean(seen(folds.final), fits[0].actual, k, folds.mask(folds.final))
    fits[0].arrays = {"weights": weights, "bias": bias}
    return [[fit] for fit in fits]
