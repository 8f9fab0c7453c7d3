"""Scores, each with a bootstrap over groups. Every function gives the score first, then its resamples."""

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from .fits import Fit, powers
from .regressions import best_polynomial

RESAMPLES = 500
MAX_GROUPS = 2000


class Bootstrap:
    """Draws whole groups with replacement. Very many are first pooled at random, and a lone one is not drawn."""

    def __init__(self, group: np.ndarray, seed: int = 0, resamples: int = RESAMPLES) -> None:
        rng = np.random.default_rng([seed, 3])
        group = np.unique(group, return_inverse=True)[1]
        count = min(int(group.max()) + 1, MAX_GROUPS)
        self.group = (rng.permutation(group.max() + 1) % count)[group]
        resamples = resamples if count > 1 else 0
        drawn = rng.integers(count, size=(resamples, count)) + count * np.arange(resamples)[:, None]
        counts = np.bincount(drawn.ravel(), minlength=resamples * count).reshape(resamples, count)
        self.weights = np.vstack([np.ones(count), counts])
        self.members = sparse.csr_array((np.ones(len(group)), (self.group, np.arange(len(group)))))

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.weights @ (self.members @ values.astype(float))

    def mean(self, values: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        among = np.ones(len(values)) if among is None else among
        return ratio(self.total(np.where(among, values, 0)), self.total(among))


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0)


def number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def interval(scores: np.ndarray) -> dict[str, float | None]:
    """The 95% percentile interval. There is none without resamples."""
    drawn = scores[1:][np.isfinite(scores[1:])]
    low, high = np.quantile(drawn, [0.025, 0.975]) if len(drawn) else (np.nan, np.nan)
    return {"ci_low": number(low), "ci_high": number(high)}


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


def wilson(count: int, n: int) -> dict[str, float | None]:
    """A share of independent trials with its 95% interval, which has a width even at 0 and 1."""
    if not n:
        return dict.fromkeys(("share", "ci_low", "ci_high"))
    z2 = 1.959964**2
    middle, half = (count + z2 / 2) / (n + z2), (z2 * (count * (n - count) / n + z2 / 4)) ** 0.5 / (n + z2)
    return {"share": count / n, "ci_low": max(middle - half, 0.0), "ci_high": min(middle + half, 1.0)}
