"""The logistic and difference-of-means probes. Both give a score for each class."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import log_softmax

from ...common.samples import distinct_rows
from ..features import MEMORY_BYTES, Features, unexplained
from ..folds import N_FOLDS, Subset
from .fits import Fit, Learner, Problem, Training, View, middle
from .logistic import NEVER, Axes, Model, refit

PENALTIES = (100.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)
"""Per training sample: scikit-learn's `C` is 1 / (this times their number)."""
ROUGH, FINE = 1e-3, 1e-5
"""Tolerances: for choosing a penalty and for the control, and for the probes that are scored or saved."""

Probe = tuple[np.ndarray, np.ndarray]


def _without_twins(features: Features) -> tuple[Features, np.ndarray]:
    """If they fit in memory, the distinct rows, held there. With them, each sample's line."""
    if not features.can_be_dense:
        return features, np.arange(features.n)
    first, rows = distinct_rows(values := features.dense())
    values = values if len(first) == len(values) else values[first]
    return Features.of(values.astype(float) if 2 * values.nbytes <= MEMORY_BYTES else values), rows


class _Logistic:
    def __init__(self, features: Features, problem: Problem) -> None:
        self.problem, self.converged = problem, True
        self.distinct, self.rows = _without_twins(features)
        if problem.given is not None:
            both = np.hstack([features.dense(), problem.given])
            first, self.rows = distinct_rows(both)
            self.distinct = Features.of(both[first])

    def model(self, subset: Subset, target: int = 0) -> Model:
        problem, train = self.problem, self.problem.folds_of(target).mask(subset)
        observed = np.zeros((problem.n_classes, self.distinct.n))
        np.add.at(observed, (problem.targets[target][train], self.rows[train]), 1 / train.sum())
        if problem.given is None:
            return Model(Axes.of(self.distinct, observed.sum(0)), observed)
        return Model(Axes.given(self.distinct, problem.given.shape[1], observed.sum(0)), observed)

    def refit(self, models: Sequence[Model], penalties: Sequence[float], tolerance: float) -> bool:
        return refit(self.distinct, models, penalties, tolerance)

    def outputs(self, models: Sequence[Model]) -> list[np.ndarray]:
        weights, biases = zip(*(model.probe() for model in models), strict=True)
        return np.split(self.distinct.dot(np.hstack(weights)) + np.hstack(biases), len(models), axis=1)

    def arrays(self, model: Model, width: int) -> dict[str, np.ndarray]:
        weights, bias = model.probe()
        return {"weights": weights[:width], "bias": bias}

    def scores(
        self, models: Mapping[Subset, Model], trainings: Mapping[tuple[int, int], Subset], target: int = 0
    ) -> np.ndarray:
        """(n, versions, classes)"""
        own = dict(zip(models, self.outputs(list(models.values())), strict=True))
        out = np.zeros((len(self.rows), 1 + max(version for _, version in trainings), self.problem.n_classes))
        for (fold, version), subset in trainings.items():
            lines = self.problem.folds_of(target).lines[fold]
            out[lines, version] = own[subset][self.rows[lines]]
        return out

    def choose(self, fit: Fit) -> np.ndarray:
        """Each test fold's penalty. It fills in the fit's losses and its later versions.

        The penalty falls until every fold's loss has risen twice running. Each fit starts from the one before.
        """
        folds, classes = self.problem.folds, self.problem.targets[0]
        models = {subset: self.model(subset) for subset in sorted(set(folds.inner.values()))}
        chosen, fit.losses, history = np.zeros(N_FOLDS), np.full(N_FOLDS, np.inf), []
        for penalty in PENALTIES:
            self.converged &= self.refit(list(models.values()), [penalty] * len(models), ROUGH)
            scores = self.scores(models, folds.inner)
            surprise = -np.take_along_axis(log_softmax(scores, 2), classes[:, None, None], 2)[..., 0]
            losses = folds.validated(folds.totals(np.where(surprise < -NEVER / 2, surprise, 0)))
            for fold in folds.tested:
                if losses[fold] < fit.losses[fold]:
                    chosen[fold], fit.losses[fold] = penalty, losses[fold]
                    fit.predicted[folds.lines[fold]] = scores[folds.lines[fold]]
            history.append(losses[list(folds.tested)])
            if len(history) > 2 and (np.diff(history[-3:], axis=0) > 0).all():
                break
        return chosen

    def fit(self, penalties: Mapping[Subset, float], target: int) -> dict[Subset, Model]:
        models = {subset: self.model(subset, target) for subset in penalties}
        for start in PENALTIES[3:]:  # a small penalty is reached sooner by way of larger ones
            if early := [models[subset] for subset, own in penalties.items() if own < start]:
                self.refit(early, [start] * len(early), ROUGH)
        tolerance = ROUGH if target else FINE
        self.converged &= self.refit(list(models.values()), list(penalties.values()), tolerance)
        return models


class _Learned(_Logistic):
    """Each training set has its own view of the samples, so a test fold has no part in what its probe looks at."""

    def __init__(self, learn: Learner, problem: Problem) -> None:
        self.problem, self.converged, self.rows = problem, True, np.arange(len(problem.folds.fold))
        keys = [(subset, 0) for subset in problem.folds.subsets]
        keys += [
            (subset, target)
            for target in range(1, len(problem.targets))
            for subset in problem.folds.outer.values()
        ]
        trainings = [
            Training(problem.folds_of(target).mask(subset), problem.targets[target])
            for subset, target in keys
        ]
        self.views = dict(zip(keys, zip(trainings, learn(trainings), strict=True), strict=True))
        self.own: dict[Model, tuple[Features, View]] = {}

    def model(self, subset: Subset, target: int = 0) -> Model:
        (train, classes), view = self.views[subset, target]
        features = Features.of(view.values[train])
        observed = np.eye(self.problem.n_classes)[:, classes[train]] / train.sum()
        self.own[model := Model(Axes.of(features, observed.sum(0)), observed)] = features, view
        return model

    def refit(self, models: Sequence[Model], penalties: Sequence[float], tolerance: float) -> bool:
        pairs = zip(models, penalties, strict=True)
        return all([refit(self.own[model][0], [model], [penalty], tolerance) for model, penalty in pairs])

    def outputs(self, models: Sequence[Model]) -> list[np.ndarray]:
        return [
            self.own[model][1].values @ weights + bias
            for model in models
            for weights, bias in [model.probe()]
        ]

    def arrays(self, model: Model, width: int) -> dict[str, np.ndarray]:
        (weights, bias), view = model.probe(), self.own[model][1]
        if view.columns is None:
            return {"weights": weights, "bias": bias, "query": np.asarray(view.query)}
        whole = np.zeros((width, weights.shape[1]))
        whole[view.columns] = weights
        return {"weights": whole, "bias": bias, "chosen": view.columns}


def fit_logistic(features: Features, problem: Problem, learn: Learner | None = None) -> list[list[Fit]]:
    """The control takes the penalties that the real labels chose."""
    folds, fits = problem.folds, _blank_fits(problem)
    logistic = _Learned(learn, problem) if learn else _Logistic(features, problem)
    chosen = logistic.choose(fits[0])
    penalties = {subset: float(chosen[fold]) for (fold, _), subset in folds.outer.items()}
    fits[0].penalty = middle(list(penalties.values()))
    for target, fit in enumerate(fits):
        models = logistic.fit(penalties if target else penalties | {folds.final: fits[0].penalty}, target)
        fit.predicted[:, :1] = logistic.scores(models, folds.outer, target)
        fit.log_priors = np.zeros((N_FOLDS, *fit.predicted.shape[1:]))
        for place, subset in (folds.outer if target else folds.outer | folds.inner).items():
            fit.log_priors[place] = _log_prior(problem, subset, target)
        if not target:
            fit.arrays = logistic.arrays(models[folds.final], features.width)
            fit.arrays["log_prior"] = _log_prior(problem, folds.final, target)
        if not target and problem.thresholded:
            saved = middle(list(penalties.values()))
            if others := {subset: saved for subset, own in penalties.items() if own != saved}:
                models |= logistic.fit(others, target)
            fit.alike = logistic.scores(models, folds.outer)[:, 0]
    fits[0].converged = logistic.converged
    return [[fit] for fit in fits]


def _log_prior(problem: Problem, subset: Subset, target: int) -> np.ndarray:
    classes = problem.targets[target][problem.folds_of(target).mask(subset)]
    return np.log(np.maximum(np.bincount(classes, minlength=problem.n_classes), 1) / len(classes))


def _blank_fits(problem: Problem) -> list[Fit]:
    return [
        Fit.of_classes(classes, 1 if target else N_FOLDS, problem.n_classes)
        for target, classes in enumerate(problem.targets)
    ]


def nearest_mean(sums: np.ndarray, counts: np.ndarray) -> Probe:
    """From each class's sum (width, classes), scores that are highest for the nearest class mean."""
    centre = sums.sum(1) / counts.sum()
    weights = np.where(counts > 0, sums / np.maximum(counts, 1) - centre[:, None], 0)
    return weights, np.where(counts > 0, -centre @ weights - (weights**2).sum(0) / 2, NEVER)


def fit_means(features: Features, problem: Problem) -> list[list[Fit]]:
    fits = _blank_fits(problem)
    for target, fit in enumerate(fits):
        folds = problem.folds_of(target)
        trainings = folds.outer if target else folds.outer | folds.inner
        (_means_alone if problem.given is None else _means_given)(features, problem, target, trainings, fit)
    folds, classes = problem.folds, problem.targets[0]
    wrong = fits[0].predicted.argmax(2) != classes[:, None]
    fits[0].losses = folds.validated(folds.totals(wrong / np.bincount(classes)[classes, None]))
    return [[fit] for fit in fits]


def _means_alone(
    features: Features, problem: Problem, target: int, trainings: Mapping[tuple[int, int], Subset], fit: Fit
) -> None:
    folds, members = problem.folds_of(target), np.eye(problem.n_classes)[problem.targets[target]]
    sums, counts = np.zeros((N_FOLDS, features.width, problem.n_classes)), folds.totals(members)
    for lines, values in features.blocks():
        for fold in range(N_FOLDS):
            here = folds.fold[lines] == fold
            sums[fold] += values[here].T @ members[lines[here]]
    probes = {
        subset: nearest_mean(sums[list(subset)].sum(0), counts[list(subset)].sum(0))
        for subset in {*trainings.values(), folds.final}
    }
    weights = np.zeros((N_FOLDS, features.width, *fit.predicted.shape[1:]))
    for (fold, version), subset in trainings.items():
        weights[fold, :, version], fit.predicted[folds.lines[fold], version] = probes[subset]
    fit.predicted += features.dot_by_fold(folds.fold, weights)
    fit.arrays = dict(zip(("weights", "bias"), probes[folds.final], strict=True))


def _means_given(
    features: Features, problem: Problem, target: int, trainings: Mapping[tuple[int, int], Subset], fit: Fit
) -> None:
    """Each training set sees the features without what the covariates explain there."""
    folds, members = problem.folds_of(target), np.eye(problem.n_classes)[problem.targets[target]]
    values = features.dense()
    for subset in set(trainings.values()):
        train = folds.mask(subset)
        left = unexplained(values, problem.given, train)
        weights, bias = nearest_mean(left[train].T @ members[train], members[train].sum(0))
        for (fold, version), own in trainings.items():
            if own == subset:
                fit.predicted[folds.lines[fold], version] = left[folds.lines[fold]] @ weights + bias
