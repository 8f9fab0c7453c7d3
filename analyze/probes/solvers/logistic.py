"""L2 logistic regression on standardised features, for many training sets and targets in each pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from ..features import MEMORY_BYTES, Features, regress
from .ridge import safe_scale

NEVER = -1e30
"""The score of a class that was absent from training."""
VALUES_AT_ONCE = 2**21
"""Bounds the weights and scores of the models that share a pass."""
CLASSES_AT_ONCE = 16
"""With so many, a product with rows in memory runs at full speed, and sharing a pass only adds unused rows."""
MAX_ITERATIONS = 3000
SETTLED = 1e-2
"""A search that ends with a larger gradient, in units of the curvature, has not converged."""


@dataclass(frozen=True)
class Axes:
    """A training set's principal axes, once standardised.

    On them the penalty keeps its form, there are no more features than distinct rows, and rescaling each
    makes L-BFGS converge fast.
    """

    mean: np.ndarray
    directions: np.ndarray
    """(width, axes), acting on the raw features."""
    variances: np.ndarray

    @classmethod
    def of(cls, features: Features, share: np.ndarray) -> "Axes":
        """`share` is each line's part of the training set, and sums to 1."""
        mean = np.sum([share[lines] @ values for lines, values in features.blocks()], axis=0)
        weighted = (
            (values[used] - mean) * np.sqrt(share[lines][used])[:, None]
            for lines, values in features.blocks()
            for used in [share[lines] > 0]
        )
        wide = np.vstack(list(weighted)) if np.count_nonzero(share) < features.width else None
        gram = sum((block.T @ block for block in weighted), np.zeros(()))
        variance = np.diag(gram) if wide is None else (wide**2).sum(0)
        scale = safe_scale(variance, 1e-6 * mean**2)
        if wide is None:
            variances, axes = np.linalg.eigh(gram / scale / scale[:, None])
        else:  # with fewer rows than features, the kernel is the smaller matrix
            wide = wide / scale
            variances, axes = np.linalg.eigh(wide @ wide.T)
            axes = wide.T @ (axes / np.sqrt(np.maximum(variances, 1e-30)))
        real = variances > 1e-10 * max(variances[-1], 1)
        return cls(mean, axes[:, real] / scale[:, None], variances[real])

    @classmethod
    def given(cls, features: Features, n_covariates: int, share: np.ndarray) -> "Axes":
        """Of what the last features, the covariates, leave unexplained in the others."""
        both = np.concatenate([values for _, values in features.blocks()], dtype=float)
        mean = share @ both
        both -= mean
        values, covariates = np.split(both, [features.width - n_covariates], axis=1)
        slopes = regress(values, covariates, share)
        left = values - covariates @ slopes
        left *= share @ left**2 > 1e-10 * (share @ values**2)
        own = cls.of(Features.of(left), share)
        return cls(mean, np.vstack([own.directions, -slopes @ own.directions]), own.variances)


class Model:
    """One target on one training set. `solution` is (free classes, axes + 1), with the intercept first."""

    def __init__(self, axes: Axes, observed: np.ndarray) -> None:
        """`observed` (classes, lines) is each pair's share of the training set."""
        self.axes, self.observed = axes, observed
        prior = observed.sum(1)
        self.absent = np.where(prior > 0, 0, NEVER)
        self.free = 1 if len(prior) == 2 else len(prior)  # two classes need one direction
        self.solution = np.zeros((self.free, len(axes.variances) + 1))
        logs = np.log(np.where(prior > 0, prior, 1))
        self.solution[:, 0] = logs[1] - logs[0] if self.free == 1 else logs
        self.curvature = (prior * (1 - prior))[-self.free :]

    def probe(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights (width, classes) and intercepts of all classes, on the raw features."""
        weights, bias = np.zeros((len(self.axes.mean), len(self.absent))), self.absent.copy()
        weights[:, -self.free :] = self.axes.directions @ self.solution[:, 1:].T
        bias[-self.free :] += self.solution[:, 0] - self.axes.mean @ weights[:, -self.free :]
        return weights, bias


def _together(features: Features, models: Sequence[Model]) -> Iterator[Sequence[Model]]:
    step = max(1, VALUES_AT_ONCE // max(model.observed.size + model.solution.size for model in models))
    if models[0].free >= CLASSES_AT_ONCE and _can_copy(features):
        step = 1
    return (models[start : start + step] for start in range(0, len(models), step))


def _can_copy(features: Features) -> bool:
    return 8 * features.n * features.width <= MEMORY_BYTES


@cache
def _optimiser_threads() -> ThreadpoolController:
    """NumPy and SciPy each have a pool of threads, and the two spin against each other on such small steps."""
    pools = ThreadpoolController().select(user_api="blas")
    return pools.select(
        filepath=[pool["filepath"] for pool in pools.info() if "numpy" not in pool["filepath"]]
    )


def refit(features: Features, models: Sequence[Model], penalties: Sequence[float], tolerance: float) -> bool:
    """Move each model to its optimum for its penalty, and say whether all got there."""
    own = dict(zip(models, penalties, strict=True))
    groups = _together(features, models)
    return all([_search(features, some, [own[each] for each in some], tolerance) for some in groups])


def _search(
    features: Features, models: Sequence[Model], penalties: Sequence[float], tolerance: float
) -> bool:
    """The models are independent, so one search finds them all. Arrays are (models, free classes, ...)."""
    free, sizes = models[0].free, [model.solution.shape[1] for model in models]
    start, variances, shrinking = np.zeros((3, len(models), free, max(sizes)))
    for place, (model, size) in enumerate(zip(models, sizes, strict=True)):
        start[place, :, :size], shrinking[place, :, 1:] = model.solution, penalties[place]
        variances[place, :, :size] = np.append(1, model.axes.variances)
    curvature = np.stack([model.curvature for model in models])
    steps = ((curvature[..., None] + 1e-3) * variances + shrinking) ** -0.5  # from the Hessian's diagonal
    observed = np.stack([model.observed for model in models])
    if not (used := observed.sum((0, 1)) > 0).all() and _can_copy(features):
        features, observed = features.only(used), observed[..., used]
    shares, absent = observed.sum(1, keepdims=True), np.stack([model.absent for model in models])[..., None]
    means = np.stack([model.axes.mean for model in models])[:, None]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        solution, weights = flat.reshape(steps.shape) * steps, np.empty((len(models), free, features.width))
        for place, (model, size) in enumerate(zip(models, sizes, strict=True)):
            weights[place] = solution[place, :, 1:size] @ model.axes.directions.T
        biases = solution[..., :1] - (weights * means).sum(2, keepdims=True)
        gradient, by_weights = shrinking * solution, np.zeros(weights.shape)
        total, curvature[:] = np.vdot(gradient, solution) / 2, 0
        for lines, block in features.blocks():
            values, seen = block.astype(float, copy=False), observed[..., lines]
            scores = np.zeros(seen.shape) + absent
            products = weights.reshape(-1, features.width) @ values.T
            scores[:, -free:] += products.reshape(len(models), free, -1) + biases
            scores -= scores.max(1, keepdims=True)
            odds, share = np.exp(scores), shares[..., lines]
            sums = odds.sum(1, keepdims=True)
            chances = odds[:, -free:] / sums
            expected = chances * share
            errors = expected - seen[:, -free:]
            total += np.vdot(share, np.log(sums)) - np.vdot(seen, scores)
            curvature[:] += (expected * (1 - chances)).sum(2)
            gradient[..., 0] += errors.sum(2)
            by_weights += (errors.reshape(-1, len(lines)) @ values).reshape(weights.shape)
        by_weights -= gradient[..., :1] * means
        for place, (model, size) in enumerate(zip(models, sizes, strict=True)):
            gradient[place, :, 1:size] += by_weights[place] @ model.axes.directions
        return float(total), (gradient * steps).ravel()

    options = {"gtol": tolerance, "ftol": tolerance**2, "maxiter": MAX_ITERATIONS}
    with _optimiser_threads().limit(limits=1):
        found = minimize(loss, (start / steps).ravel(), jac=True, method="L-BFGS-B", options=options)
    solution = found.x.reshape(steps.shape) * steps
    for place, (model, size) in enumerate(zip(models, sizes, strict=True)):
        model.solution, model.curvature = solution[place, :, :size], curvature[place]
    return found.nit < MAX_ITERATIONS and np.abs(found.jac).max() < SETTLED
