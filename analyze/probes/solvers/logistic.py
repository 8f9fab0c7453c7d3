"""L2 logistic regression on standardised features, for many training sets and targets in each pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from ..features import Features
from .ridge import safe_scale

NEVER = -1e30
"""The score of a class that was absent from training."""
VALUES_AT_ONCE = 2**21
"""Bounds the weights and scores of the models that share a pass."""


def log_softmax(scores: np.ndarray, axis: int = 1) -> np.ndarray:
    shifted = scores - scores.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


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


class Model:
    """One target on one training set. `solution` is (free classes, axes + 1), with the intercept last."""

    def __init__(self, axes: Axes, n_lines: int, lines: np.ndarray, classes: np.ndarray) -> None:
        self.axes = axes
        self.present, numbered = np.unique(classes, return_inverse=True)
        self.observed = np.zeros((len(self.present), n_lines))
        np.add.at(self.observed, (numbered, lines), 1 / len(classes))
        self.share = self.observed.sum(0)
        self.free = 1 if len(self.present) == 2 else len(self.present)  # two classes need one direction
        self.solution = np.zeros((self.free, len(axes.variances) + 1))
        prior = self.observed.sum(1, keepdims=True)[-self.free :]
        self.curvature = prior * (1 - prior)

    def raw(self) -> tuple[np.ndarray, np.ndarray]:
        """The free classes' weights (free, width) and intercepts, on the raw features."""
        weights = self.solution[:, :-1] @ self.axes.directions.T
        return weights, self.solution[:, -1] - weights @ self.axes.mean

    def probe(self, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights (width, classes) and intercepts of all classes."""
        weights, bias = np.zeros((n_classes, len(self.axes.mean))), np.full(n_classes, NEVER)
        bias[self.present] = 0
        weights[self.present[-self.free :]], bias[self.present[-self.free :]] = self.raw()
        return weights.T, bias

    def errors(self, scores: np.ndarray, lines: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """For some lines' scores (free, lines): the loss, its gradient by them, and its curvature by class."""
        if self.free < len(self.present):
            scores = np.vstack([np.zeros_like(scores), scores])
        logprobs, observed = log_softmax(scores, 0), self.observed[:, lines]
        chances = np.exp(logprobs[-self.free :])
        expected = chances * self.share[lines]
        curvature = (expected * (1 - chances)).sum(1, keepdims=True)
        return -float(np.vdot(observed, logprobs)), expected - observed[-self.free :], curvature


def together(models: Sequence[Model]) -> Iterator[Sequence[Model]]:
    step = max(1, VALUES_AT_ONCE // max(model.observed.size + model.solution.size for model in models))
    return (models[start : start + step] for start in range(0, len(models), step))


@cache
def _optimiser_threads() -> ThreadpoolController:
    """NumPy and SciPy each have a pool of threads, and the two spin against each other on such small steps."""
    pools = ThreadpoolController().select(user_api="blas")
    return pools.select(
        filepath=[pool["filepath"] for pool in pools.info() if "numpy" not in pool["filepath"]]
    )


def refit(features: Features, models: Sequence[Model], penalty: float) -> None:
    """Move each model to its optimum for this penalty. They are independent, so one search finds them all."""
    # The Hessian's diagonal sets each axis's scale.
    steps = [
        ((model.curvature + 1e-3) * np.append(model.axes.variances, 1) + penalty * _penalised(model)) ** -0.5
        for model in models
    ]
    sizes, rows = (np.cumsum(each)[:-1] for each in ([s.size for s in steps], [m.free for m in models]))

    def adopt(flat: np.ndarray) -> None:
        for model, step, own in zip(models, steps, np.split(flat, sizes), strict=True):
            model.solution = own.reshape(step.shape) * step

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        adopt(flat)
        for model in models:
            model.curvature = np.zeros((model.free, 1))
        weights, bias = (
            np.concatenate(each) for each in zip(*(model.raw() for model in models), strict=True)
        )
        total, by_weights, by_bias = 0.0, np.zeros(weights.shape), np.zeros(bias.shape)
        for lines, block in features.blocks():
            values = block.astype(float, copy=False)
            scores = weights @ values.T + bias[:, None]
            for model, own in zip(models, np.split(scores, rows), strict=True):
                part, own[:], curvature = model.errors(own, lines)
                total, model.curvature = total + part, model.curvature + curvature
            by_weights += scores @ values
            by_bias += scores.sum(1)
        gradients = []
        for model, step, raw, sums in zip(
            models, steps, np.split(by_weights, rows), np.split(by_bias[:, None], rows), strict=True
        ):
            shrunk = penalty * model.solution * _penalised(model)
            total += np.vdot(shrunk, model.solution) / 2
            gradient = np.hstack([(raw - sums * model.axes.mean) @ model.axes.directions, sums])
            gradients.append(((gradient + shrunk) * step).ravel())
        return float(total), np.concatenate(gradients)

    start = np.concatenate(
        [(model.solution / step).ravel() for model, step in zip(models, steps, strict=True)]
    )
    options = {"gtol": 1e-5, "ftol": 1e-10, "maxiter": 3000}
    with _optimiser_threads().limit(limits=1):
        adopt(minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x)


def _penalised(model: Model) -> np.ndarray:
    return np.append(np.ones(len(model.axes.variances)), 0)
