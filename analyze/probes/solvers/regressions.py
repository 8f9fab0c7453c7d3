"""The linear, Taylor and reverse probes."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

from ..features import Features, unexplained
from ..folds import Subset
from .fits import Fit, Problem, middle, powers
from .ridge import PENALTIES, Ridge, safe_scale


def best_polynomial(basis: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Canonical correlation: the mix of the basis's columns, of variance 1, that `fitted` explains best."""
    variances, axes = np.linalg.eigh(basis.T @ basis / len(basis))
    real = variances > 1e-10 * variances[-1]  # a target with few values has fewer independent powers
    if not real.any():
        return np.eye(basis.shape[1])[0]
    whiten = axes[:, real] / np.sqrt(variances[real])
    explained = whiten.T @ (basis.T @ fitted) @ whiten
    mix = whiten @ np.linalg.eigh(explained + explained.T)[1][:, -1]
    return mix * np.sign(mix[np.abs(mix).argmax()])


@dataclass(frozen=True)
class _Basis:
    """Every target's powers, side by side, prepared on one training set."""

    columns: np.ndarray
    scalings: list[tuple[float, float]]

    @classmethod
    def of(cls, problem: Problem, subset: Subset) -> "_Basis":
        train = problem.folds.mask(subset)
        scalings = [(float(y[train].mean()), float(y[train].std()) or 1.0) for y in problem.targets]
        raw = [
            powers(y, problem.degree, *scaling) for y, scaling in zip(problem.targets, scalings, strict=True)
        ]
        columns = unexplained(np.hstack(raw), problem.given, train)
        return cls(columns - columns[train].mean(0), scalings)


def fit_ridge(features: Features, problem: Problem, taylor: bool = False) -> list[list[Fit]]:
    """For each target, a fit of each degree. The linear probe is the Taylor probe of degree 1, in its units."""
    folds, top = problem.folds, problem.degree
    if problem.given is not None:
        features = features.beside(problem.given)
    inner = {test: folds.without(test, folds.validation(test)) for test in folds.tested}
    outer = {test: folds.without(test) for test in folds.tested}
    bases = {subset: _Basis.of(problem, subset) for subset in {*inner.values(), *outer.values(), folds.final}}
    ridge = Ridge(features, folds, {subset: bases[subset].columns for subset in sorted(bases)})
    tasks = [(target, degree) for target in range(len(problem.targets)) for degree in range(1, top + 1)]

    def fit_all(wanted: dict[Subset, set[float]]) -> dict[tuple[Subset, float], tuple[np.ndarray, ...]]:
        """The weights, intercepts and fitted values for each training set and penalty, in one pass."""
        probes = {}
        for subset, penalties in wanted.items():
            solve = ridge.solver(subset)
            probes |= {(subset, penalty): solve(penalty, slice(None)) for penalty in sorted(penalties)}
        products = np.split(features.dot(np.hstack([w for w, _ in probes.values()])), len(probes), axis=1)
        return {
            key: (w, b, product + b) for (key, (w, b)), product in zip(probes.items(), products, strict=True)
        }

    def project(subset: Subset, fitted: np.ndarray, target: int, degree: int) -> tuple[np.ndarray, ...]:
        """The task's mix of all columns, and with it the actual and the predicted values."""
        basis, own = bases[subset], slice(target * top, target * top + degree)
        mix = np.zeros(fitted.shape[1])
        if taylor:
            train = folds.mask(subset)
            mix[own] = best_polynomial(basis.columns[train, own], fitted[train, own])
        else:
            mix[own] = basis.scalings[target][1]
        return mix, basis.columns @ mix, fitted @ mix

    trials = fit_all({subset: set(PENALTIES) for subset in inner.values()})

    def choose(test: int, target: int, degree: int) -> float:
        held = folds.fold == folds.validation(test)
        errors = {}
        for penalty in reversed(PENALTIES):
            _, actual, predicted = project(inner[test], trials[inner[test], penalty][2], target, degree)
            errors[penalty] = np.mean((actual - predicted)[held] ** 2)
        return min(errors, key=errors.__getitem__)

    chosen = {task: {test: choose(test, *task) for test in folds.tested} for task in tasks}
    wanted = {outer[test]: {chosen[task][test] for task in tasks} for test in folds.tested}
    typical = {task: middle(list(chosen[task].values())) for task in tasks}
    wanted[folds.final] = wanted.get(folds.final, set()) | {typical[task] for task in tasks if task[0] == 0}
    probes = fit_all(wanted)

    fits: list[list[Fit]] = [[] for _ in problem.targets]
    in_units = not taylor and problem.given is None
    for target, degree in tasks:
        fit = Fit(np.zeros(features.n), np.zeros(features.n), degree=degree if taylor else None)
        for test, penalty in chosen[target, degree].items():
            _, actual, predicted = project(outer[test], probes[outer[test], penalty][2], target, degree)
            held, centre = folds.fold == test, bases[outer[test]].scalings[target][0] * in_units
            fit.actual[held], fit.predicted[held] = actual[held] + centre, predicted[held] + centre
        if target == 0:
            fit.penalty = typical[target, degree]
            weights, intercepts, fitted = probes[folds.final, fit.penalty]
            mix, (centre, spread) = project(folds.final, fitted, 0, degree)[0], bases[folds.final].scalings[0]
            fit.arrays = {
                "weights": weights @ mix[:, None],
                "bias": np.array([intercepts @ mix + centre * in_units]),
            }
            if taylor:
                polynomial = Polynomial([0, *mix[:degree]])(Polynomial([-centre / spread, 1 / spread]))
                polynomial -= polynomial(problem.targets[0][folds.mask(folds.final)]).mean()
                fit.polynomial = polynomial.coef.tolist()
        fits[target].append(fit)
    return fits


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
    subsets = list(dict.fromkeys([*(folds.without(test) for test in folds.tested), folds.final]))
    masks = np.stack([folds.mask(subset) for subset in subsets], axis=1).astype(float)
    stacked = np.hstack(designs)
    cross = np.zeros((len(subsets), stacked.shape[1], features.width))
    squares, shift = np.zeros((len(subsets), features.width)), None
    for lines, values in features.blocks():
        shift = values[0].astype(float) if shift is None else shift
        shifted = values - shift
        squares += masks[lines].T @ shifted**2
        for s in range(len(subsets)):
            cross[s] += (stacked[lines] * masks[lines, s, None]).T @ shifted
    bounds = np.cumsum([0, *(design.shape[1] for design in designs)])

    def solve(s: int, d: int) -> np.ndarray:
        design = designs[d][masks[:, s] > 0]
        norms = np.where(design.any(0), np.linalg.norm(design, axis=0), np.inf)[
            :, None
        ]  # a class can be absent
        gram = (design.T / norms) @ (design.T / norms).T
        return (
            np.linalg.pinv(gram, 1e-12, hermitian=True)
            @ (cross[s, bounds[d] : bounds[d + 1]] / norms)
            / norms
        )

    coefficients = [[solve(s, d) for d in range(len(designs))] for s in range(len(subsets))]
    mean_squares = squares / masks.sum(0)[:, None]
    scales = safe_scale(mean_squares - (cross[:, 0] / masks.sum(0)[:, None]) ** 2, mean_squares)
    errors = np.zeros((len(designs), n, 2))
    for lines, values in features.blocks():
        for s, test in enumerate(folds.tested):
            held = folds.fold[lines] == test
            weighting = np.stack([np.ones(features.width), scales[s] ** -2], axis=1)
            for d, design in enumerate(designs):
                errors[d, lines[held]] = (
                    values[held] - shift - design[lines[held]] @ coefficients[s][d]
                ) ** 2 @ weighting
    fits = [Fit(errors[0], each, degree=None if problem.n_classes else problem.degree) for each in errors[1:]]
    final = coefficients[subsets.index(folds.final)][1]
    fits[0].arrays = {
        "weights": final[base.shape[1] :].T,
        "bias": final[0] + shift,
        "scaling": np.array(scaling),
    }
    return [[fit] for fit in fits]
