"""The linear, Taylor and reverse probes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from ..features import Features
from ..folds import N_FOLDS, Subset
from .fits import Fit, Problem, best_polynomial, middle, powers
from .ridge import PENALTIES, Ridge, safe_scale


class _Probes(NamedTuple):
    """One training set's probes. The last two axes are the penalty and the task."""

    mixes: np.ndarray
    """Of the basis's columns: what each probe predicts."""
    centres: np.ndarray
    weights: np.ndarray
    biases: np.ndarray


class _Regression:
    """Ridge for each task, which is a target and a degree."""

    def __init__(self, features: Features, problem: Problem, taylor: bool) -> None:
        self.features = features if problem.given is None else features.beside(problem.given)
        self.problem, self.folds, self.taylor = problem, problem.folds, taylor
        self.tasks = [
            (target, degree)
            for target in range(len(problem.targets))
            for degree in range(1, problem.degree + 1)
        ]
        columns = {subset: basis.columns for subset, basis in problem.bases.items()}
        self.ridge = Ridge(self.features, self.folds, columns)

    def fit(self, subset: Subset, penalties: Sequence[float]) -> _Probes:
        basis, solved = self.problem.bases[subset], self.ridge.solve(subset, penalties)
        mixes = np.zeros((len(penalties), basis.columns.shape[1], len(self.tasks)))
        centres = np.zeros((len(penalties), len(self.tasks)))
        for place, (target, degree) in enumerate(self.tasks):
            own = self.problem.columns_of(target, degree)
            if self.taylor:
                explained = solved.explained[:, own, own]
                mixes[:, own, place] = best_polynomial(basis.whiteners[target, degree], explained)
            else:
                mixes[:, own, place] = basis.scalings[target][1]
                if self.problem.given is None:
                    centres[:, place] = basis.scalings[target][0]
        biases = (solved.intercepts[:, None] @ mixes)[:, 0] + centres
        return _Probes(mixes.swapaxes(0, 1), centres, (solved.weights @ mixes).swapaxes(0, 1), biases)

    def fit_chosen(self, subset: Subset, penalties: Sequence[float]) -> _Probes:
        """With a penalty for each task. The penalty axis has one place."""
        distinct, places = np.unique(penalties, return_inverse=True)
        every, tasks = self.fit(subset, distinct.tolist()), np.arange(len(penalties))
        return _Probes(*(each[..., places[None], tasks[None]] for each in every))

    def predict(
        self, trainings: Mapping[tuple[int, int], Subset], probes: Mapping[Subset, _Probes]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actual and the predicted values (n, versions, penalties, tasks)."""
        versions = 1 + max(version for _, version in trainings)
        weights = np.zeros(
            (N_FOLDS, self.features.width, versions, *next(iter(probes.values())).biases.shape)
        )
        for (fold, version), subset in trainings.items():
            weights[fold, :, version] = probes[subset].weights
        predicted = self.features.dot_by_fold(self.folds.fold, weights)
        actual = np.zeros(predicted.shape)
        for (fold, version), subset in trainings.items():
            lines, own = self.folds.lines[fold], probes[subset]
            columns = self.problem.bases[subset].columns[lines]
            actual[lines, version] = np.einsum("nc,cpt->npt", columns, own.mixes) + own.centres
            predicted[lines, version] += own.biases
        return actual, predicted


def fit_ridge(features: Features, problem: Problem, taylor: bool = False) -> list[list[Fit]]:
    """For each target, a fit of each degree. The linear probe is the Taylor probe of degree 1, in its units."""
    folds, regression = problem.folds, _Regression(features, problem, taylor)
    penalties = np.array(PENALTIES[::-1])  # a tie goes to the larger
    trials = {subset: regression.fit(subset, penalties.tolist()) for subset in set(folds.inner.values())}
    actual, predicted = regression.predict(folds.inner, trials)
    errors = [((actual[lines] - predicted[lines]) ** 2).sum(0) for lines in folds.lines]
    losses = folds.validated(np.stack(errors))
    chosen = losses.argmin(1)
    actual, predicted = (
        np.take_along_axis(each, chosen[folds.fold][:, None, None], 2)[:, :, 0]
        for each in (actual, predicted)
    )

    outer = {
        subset: regression.fit_chosen(subset, penalties[chosen[fold]].tolist())
        for (fold, _), subset in folds.outer.items()
    }
    actual[:, 0], predicted[:, 0] = (each[:, 0, 0] for each in regression.predict(folds.outer, outer))
    typical = [middle(each) for each in penalties[chosen[list(folds.tested)]].T.tolist()]
    final = outer.get(folds.final) or regression.fit_chosen(folds.final, typical)

    fits: list[list[Fit]] = [[] for _ in problem.targets]
    for place, (target, degree) in enumerate(regression.tasks):
        versions = 1 if target else N_FOLDS
        fit = Fit(actual[:, :versions, place], predicted[:, :versions, place], losses[..., place].min(1))
        fit.degree, fit.penalty = degree if taylor else None, typical[place]
        fit.arrays = {"weights": final.weights[..., place], "bias": final.biases[:, place]}
        if taylor and not target:
            fit.polynomial = _coefficients(problem, final.mixes[:degree, 0, place])
        fits[target].append(fit)
    return fits


def _coefficients(problem: Problem, mix: np.ndarray) -> np.ndarray:
    """A mix of the standardised target's powers, as a polynomial in the target, with a mean of 0."""
    final = problem.folds.final
    centre, spread = problem.bases[final].scalings[0]
    polynomial = Polynomial([0, *mix])(Polynomial([-centre / spread, 1 / spread]))
    return (polynomial - polynomial(problem.targets[0][problem.folds.mask(final)]).mean()).coef


def fit_reverse(features: Features, problem: Problem) -> list[list[Fit]]:
    """Regress the site on the target's powers, or on its classes.

    A fit's `predicted` is each sample's squared error, raw and with dimensions standardised, and its
    `actual` is the same for a prediction without the target.
    """
    folds, n = problem.folds, features.n
    base = np.ones((n, 1)) if problem.given is None else np.hstack([np.ones((n, 1)), problem.given])
    scaling = float(problem.targets[0].mean()), float(problem.targets[0].std())  # changes no prediction
    designs = [base] + [
        np.hstack(
            [base, np.eye(problem.n_classes)[y] if problem.n_classes else powers(y, problem.degree, *scaling)]
        )
        for y in problem.targets
    ]
    crosses = [np.zeros((N_FOLDS, design.shape[1], features.width)) for design in designs]
    squares, shift = np.zeros((N_FOLDS, features.width)), None
    for lines, values in features.blocks():
        shift = values[0].astype(float) if shift is None else shift
        for fold in range(N_FOLDS):
            here = folds.fold[lines] == fold
            shifted = values[here] - shift
            squares[fold] += (shifted**2).sum(0)
            for design, cross in zip(designs, crosses, strict=True):
                cross[fold] += design[lines[here]].T @ shifted

    included = np.array([[fold in subset for fold in range(N_FOLDS)] for subset in folds.subsets], float)
    coefficients = []
    for design, cross in zip(designs, crosses, strict=True):
        grams = np.stack([design[lines].T @ design[lines] for lines in folds.lines])
        solved = _least_squares(np.tensordot(included, grams, 1), np.tensordot(included, cross, 1))
        coefficients.append(dict(zip(folds.subsets, solved, strict=True)))
    counts = included @ np.array([[len(lines)] for lines in folds.lines])
    means, mean_squares = included @ crosses[0][:, 0] / counts, included @ squares / counts
    scales = safe_scale(mean_squares - means**2, mean_squares)
    weightings = dict(zip(folds.subsets, np.stack([np.ones(scales.shape), scales**-2], -1), strict=True))

    errors = [np.zeros((n, versions, 2)) for versions in (N_FOLDS, N_FOLDS, 1)[: len(designs)]]
    trainings = folds.outer | folds.inner
    for lines, values in features.blocks():
        held = [folds.fold[lines] == fold for fold in range(N_FOLDS)]
        shifted = [values[here] - shift for here in held]
        for (fold, version), subset in trainings.items():
            own = lines[held[fold]]
            for design, solved, out in zip(designs, coefficients, errors, strict=True):
                if version < out.shape[1]:
                    left = design[own] @ solved[subset]
                    left -= shifted[fold]
                    out[own, version] = np.square(left, out=left) @ weightings[subset]

    degree = None if problem.n_classes else problem.degree
    fits = [Fit(errors[0][:, : each.shape[1]], each, degree=degree) for each in errors[1:]]
    without, with_target = (folds.validated(folds.totals(each[..., 0])) for each in errors[:2])
    fits[0].losses = np.divide(with_target, without, out=np.full(N_FOLDS, np.inf), where=without > 0)
    final = coefficients[1][folds.final]
    fits[0].arrays = {
        "weights": final[base.shape[1] :].T,
        "bias": final[0] + shift,
        "scaling": np.array(scaling),
    }
    return [[fit] for fit in fits]


def _least_squares(grams: np.ndarray, crosses: np.ndarray) -> np.ndarray:
    """For several training sets. A class can be absent from one."""
    squares = np.diagonal(grams, axis1=1, axis2=2)[..., None]
    norms = np.where(squares > 0, np.sqrt(squares), np.inf)
    return (
        np.linalg.pinv(grams / norms / norms.swapaxes(1, 2), 1e-12, hermitian=True)
        @ (crosses / norms)
        / norms
    )
