"""The logistic and difference-of-means probes. Both give a score for each class."""

from collections.abc import Callable, Iterator

import numpy as np

from ...common.samples import distinct_rows
from ..features import MEMORY_BYTES, Features, unexplained
from ..folds import Subset
from .fits import Fit, Problem, middle
from .logistic import NEVER, Axes, Model, log_softmax, refit, together

PENALTIES = (100.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)
"""Per training sample: scikit-learn's `C` is 1 / (this times their number)."""

Probe = tuple[np.ndarray, np.ndarray]
Key = tuple[Subset, int]
"""A training set and a target."""


def _seen_from(features: Features, problem: Problem) -> Callable[[Subset], Features]:
    """The features as a training set sees them: without what `--given` explains there."""
    if problem.given is None:
        return lambda _: features
    values = features.dense()
    return lambda subset: Features.of(unexplained(values, problem.given, problem.folds.mask(subset)))


def _without_twins(features: Features) -> tuple[Features, np.ndarray]:
    """If they fit in memory, the distinct rows, held there. With them, each sample's line."""
    if not features.can_be_dense:
        return features, np.arange(features.n)
    first, rows = distinct_rows(values := features.dense())
    values = values if len(first) == len(values) else values[first]
    return Features.of(values.astype(float) if 2 * values.nbytes <= MEMORY_BYTES else values), rows


def _paths(
    features: Features, problem: Problem, lowest: dict[Key, float]
) -> Iterator[tuple[Key, float, Probe, np.ndarray]]:
    """Each key's probe and scores at each penalty down to its lowest. A fit starts from the one before."""
    seen, k = _seen_from(features, problem), problem.n_classes
    subsets = list(dict.fromkeys(subset for subset, _ in lowest))
    for sharing in [subsets] if problem.given is None else [[subset] for subset in subsets]:
        distinct, rows = _without_twins(seen(sharing[0]))
        keys: dict[Model, Key] = {}
        for subset in sharing:
            train = problem.folds.mask(subset)
            axes = Axes.of(distinct, np.bincount(rows[train], minlength=distinct.n) / train.sum())
            for target in (target for own, target in lowest if own == subset):
                keys[Model(axes, distinct.n, rows[train], problem.targets[target][train])] = subset, target
        for group in together(list(keys)):
            for penalty in PENALTIES:
                if not (models := [model for model in group if penalty >= lowest[keys[model]]]):
                    break
                refit(distinct, models, penalty)
                probes = [model.probe(k) for model in models]
                products = np.split(distinct.dot(np.hstack([w for w, _ in probes])), len(models), axis=1)
                for model, probe, product in zip(models, probes, products, strict=True):
                    yield keys[model], penalty, probe, (product + probe[1])[rows]


def fit_logistic(features: Features, problem: Problem) -> list[list[Fit]]:
    folds, targets = problem.folds, range(len(problem.targets))
    inner = {test: folds.without(test, folds.validation(test)) for test in folds.tested}
    losses: dict[tuple[int, int], list[float]] = {(target, test): [] for target in targets for test in inner}
    trials = {(subset, target): PENALTIES[-1] for subset in inner.values() for target in targets}
    for (subset, target), _, (_, bias), scores in _paths(features, problem, trials):
        classes = problem.targets[target]
        surprise = -log_softmax(scores)[np.arange(features.n), classes] * (bias[classes] > NEVER)
        for test in (test for test in inner if inner[test] == subset):
            losses[target, test].append(surprise[folds.fold == folds.validation(test)].sum())
    chosen = {
        (folds.without(test), target): PENALTIES[np.argmin(each)] for (target, test), each in losses.items()
    }

    fits = [Fit(classes, np.zeros((features.n, problem.n_classes))) for classes in problem.targets]
    fits[0].penalty = chosen[folds.final, 0] = middle([chosen[folds.without(test), 0] for test in inner])
    for (subset, target), penalty, (weights, bias), scores in _paths(features, problem, chosen):
        if penalty == chosen[subset, target]:
            held = folds.mask(folds.tested) & ~folds.mask(subset)
            fits[target].predicted[held] = scores[held]
            if (subset, target) == (folds.final, 0):
                fits[0].arrays = {"weights": weights, "bias": bias}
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
