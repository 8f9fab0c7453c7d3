"""Scores, each with a bootstrap over groups. Every function gives the score first, then its resamples."""

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from ..common.intervals import Bootstrap, number, ratio
from .solvers.fits import Fit, powers
from .solvers.regressions import best_polynomial


def r2(boot: Bootstrap, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    centred = actual - actual.mean()
    columns = np.stack([np.ones(len(actual)), centred, centred**2, (actual - predicted) ** 2], axis=1)
    n, sums, squares, errors = boot.total(columns).T
    spread = squares - sums**2 / n
    return 1 - ratio(errors, np.where(spread > 1e-12 * squares, spread, 0))


def auroc(boot: Bootstrap, positive: np.ndarray, score: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative, with ties counting half."""
    level = np.unique(score, return_inverse=True)[1]
    shape = int(level.max()) + 1, boot.weights.shape[1]
    ups, downs = (
        sparse.csr_array((side.astype(float), (level, boot.group)), shape=shape)
        for side in (positive, ~positive)
    )
    results = []
    for weights in np.array_split(boot.weights, 1 + shape[0] * len(boot.weights) // 2**22):
        up, down = ups @ weights.T, downs @ weights.T
        results.append(ratio((up * (down.cumsum(0) - down / 2)).sum(0), up.sum(0) * down.sum(0)))
    return np.concatenate(results)


def _mean_of_classes(scores: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(scores, axis=1), np.isfinite(scores).sum(1))


def class_scores(boot: Bootstrap, classes: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
    """AUROC is each class against the rest, by its log-odds, averaged."""
    k = scores.shape[1]
    members, right = np.eye(k)[classes], scores.argmax(1) == classes
    areas = [
        auroc(boot, classes == c, scores[:, c] - logsumexp(np.delete(scores, c, axis=1), axis=1))
        for c in ([1] if k == 2 else np.unique(classes))
    ]
    return {
        "accuracy": boot.mean(right),
        "balanced_accuracy": _mean_of_classes(
            ratio(boot.total(members * right[:, None]), boot.total(members))
        ),
        "auroc": _mean_of_classes(np.stack(areas, axis=1)),
    }


def score_fit(kind: str, boot: Bootstrap, fit: Fit, tested: np.ndarray) -> dict[str, np.ndarray]:
    actual, predicted = fit.actual[tested], fit.predicted[tested]
    if kind == "reverse":
        raw, standardised = (1 - ratio(boot.total(predicted), boot.total(actual))).T
        return {"variance_explained": raw, "standardised_variance_explained": standardised}
    return (
        class_scores(boot, actual, predicted) if predicted.ndim == 2 else {"r2": r2(boot, actual, predicted)}
    )


def ceilings(target: np.ndarray, rows: np.ndarray, n_classes: int, degree: int) -> dict[str, float | None]:
    """The best score of any function of the row: it can only give twins the same answer."""
    rows = np.unique(rows, return_inverse=True)[1]
    if rows.max() + 1 == len(rows) or target.min() == target.max():
        return {}
    boot = Bootstrap(rows, resamples=0)
    columns = np.eye(n_classes)[target] if n_classes else powers(target, degree, target.mean(), target.std())
    members = sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    means = (members @ columns / np.bincount(rows)[:, None])[rows]
    if not n_classes:
        mix = best_polynomial(columns - columns.mean(0), means - columns.mean(0))
        return {"r2": number(r2(boot, columns @ mix, means @ mix)[0])}
    best = class_scores(boot, target, np.log(means + 1e-300))
    balanced = class_scores(boot, target, np.log(means / np.maximum(columns.mean(0), 1e-300) + 1e-300))
    best["balanced_accuracy"] = balanced["balanced_accuracy"]
    return {metric: number(scores[0]) for metric, scores in best.items()}
