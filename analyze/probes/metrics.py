"""A probe's scores. Each function gives the score first, then what it is without each group in turn."""

import numpy as np
from scipy import sparse

from ..common.intervals import Jackknife, number, ratio
from .solvers.fits import best_polynomial, powers, whitener

SHARES = ("accuracy", "balanced_accuracy", "auroc")


def r2(jack: Jackknife, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Of values (n, versions)."""
    centred = actual - actual.mean(0)
    n, sums, squares, errors = (
        jack.total(each)
        for each in (np.ones((len(actual), 1)), centred, centred**2, (actual - predicted) ** 2)
    )
    spread = squares - sums**2 / n
    return 1 - ratio(errors, np.where(spread > 1e-12 * squares[0], spread, 0))


def vector_r2(jack: Jackknife, actual: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The share of the summed variance of `actual` (n, dimensions), given squared errors (n, versions)."""
    centred = actual - actual.mean(0, dtype=float)
    n, squares = jack.total(np.ones(len(actual))), jack.total(np.square(centred).sum(1))
    spread = squares - np.square(jack.total(centred)).sum(1) / n
    return 1 - ratio(jack.total(errors), np.where(spread > 1e-12 * squares[0], spread, 0)[:, None])


def _below(levels: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """For each sample, how many of the counted ones have a lower level. Ties count half."""
    places = np.unique(levels, return_inverse=True)[1]
    counts = np.bincount(places, counted)
    return (counts.cumsum() - counts / 2)[places]


def auroc(jack: Jackknife, positive: np.ndarray, score: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative, with ties counting half."""
    level, negative = np.unique(score, return_inverse=True)[1], ~positive
    wins = _below(level, negative) * positive
    losses = (positive.sum() - _below(level, positive)) * negative
    of_earlier_groups = np.cumsum(each := np.bincount(jack.group, negative)) - each
    within = (_below(jack.group * len(level) + level, negative) - of_earlier_groups[jack.group]) * positive
    # A group takes with it its positives' wins and its negatives' losses. A pair within it is in both.
    ups, downs, rest = jack.total(np.column_stack([positive, negative, wins + losses - within])).T
    return ratio(rest - rest[0] + wins.sum(), ups * downs)


def _mean_of_classes(scores: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(scores, axis=-1), np.isfinite(scores).sum(-1))


def log_odds(scores: np.ndarray) -> np.ndarray:
    """Of each class against the rest, which are those before it and those after it."""
    before, after = np.full((2, *scores.shape), -np.inf)
    before[..., 1:] = np.logaddexp.accumulate(scores[..., :-1], axis=-1)
    after[..., -2::-1] = np.logaddexp.accumulate(scores[..., :0:-1], axis=-1)
    return scores - np.logaddexp(before, after)


def class_scores(
    jack: Jackknife, classes: np.ndarray, scores: np.ndarray, balanced: np.ndarray
) -> dict[str, np.ndarray]:
    """Of scores (n, versions, classes), and the same as if the classes were equally common.

    AUROC is each class against the rest, by its log-odds, averaged.
    """
    k = scores.shape[2]
    members, right = np.eye(k)[classes][:, None], balanced.argmax(2) == classes[:, None]
    odds = log_odds(balanced).T
    areas = [
        [auroc(jack, classes == c, version) for version in odds[c]]
        for c in ([1] if k == 2 else np.unique(classes))
    ]
    return {
        "accuracy": jack.total(scores.argmax(2) == classes[:, None]) / jack.total(np.ones((len(classes), 1))),
        "balanced_accuracy": _mean_of_classes(
            ratio(jack.total(members * right[..., None]), jack.total(members))
        ),
        "auroc": _mean_of_classes(np.transpose(areas)),
    }


def variance_scores(jack: Jackknife, without: np.ndarray, errors: np.ndarray) -> dict[str, np.ndarray]:
    explained = 1 - ratio(jack.total(errors), jack.total(without))
    return {"variance_explained": explained[..., 0], "standardised_variance_explained": explained[..., 1]}


def chance(metric: str, actual: np.ndarray) -> float:
    """The best score that knows nothing of a sample."""
    if metric == "accuracy":
        return float(np.bincount(actual).max() / len(actual))
    if metric == "balanced_accuracy":
        return 1 / len(np.unique(actual))
    return 0.5 if metric == "auroc" else 0.0


def ceilings(target: np.ndarray, rows: np.ndarray, n_classes: int, degree: int) -> dict[str, float | None]:
    """The best score of any function of the row: it can only give twins the same answer."""
    rows = np.unique(rows, return_inverse=True)[1]
    if rows.max() + 1 == len(rows) or target.min() == target.max():
        return {}
    whole = Jackknife(np.zeros(len(rows), int))
    columns = np.eye(n_classes)[target] if n_classes else powers(target, degree, target.mean(), target.std())
    members = sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    means = (members @ columns / np.bincount(rows)[:, None])[rows]
    if not n_classes:
        centred = columns - columns.mean(0)
        mix = best_polynomial(whitener(centred), centred.T @ means)[:, None]
        return {"r2": number(r2(whole, columns @ mix, means @ mix)[0, 0])}
    plain, balanced = (np.log(each + 1e-300)[:, None] for each in (means, means / (columns.mean(0) + 1e-300)))
    best = class_scores(whole, target, plain, balanced)
    best["auroc"] = class_scores(whole, target, plain, plain)["auroc"]
    return {metric: number(scores[0, 0]) for metric, scores in best.items()}
