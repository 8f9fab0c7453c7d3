"""How far a probe's score may be from what the saved probe would score on fresh samples.

Scores are (1 + groups, versions): as `Jackknife` gives them, for each version of `Folds`.
"""

from typing import NamedTuple

import numpy as np

from ...common.intervals import Jackknife, number
from ..metrics import SHARES

LEARNING = 0.6
"""Where the loss falls as 1 / n, going from 4 folds to 5 gains this share of what going from 3 to 4 does."""
FITTING = 2.0
"""The refits keep each fold's penalty and site, so they miss what choosing those adds. See docs/calibration.md."""


class Uncertainty(NamedTuple):
    variance: float
    gain: float
    """What training on all five folds, and not four, may add."""


def _uncertainty(jack: Jackknife, scores: np.ndarray, crossed: bool) -> Uncertainty:
    variance, refits = float(jack.variance(scores[:, 0])), scores[:, 1:]
    if not refits.size:
        return Uncertainty(variance, 0)
    # Each refit leaves out one of the training folds, so together they are a jackknife of the training set.
    moves = refits - refits.mean(1, keepdims=True)
    inflation = refits.shape[1] - 1
    if not crossed:
        return Uncertainty(variance + inflation * float(np.mean(moves[0] ** 2)), 0)
    # Every group both is predicted and moves the others' predictions. The first variance counts only the first.
    variance += FITTING * inflation * float(jack.variance(moves).mean())
    return Uncertainty(variance, LEARNING * float(scores[0, 0] - refits[0].mean()))


def score_interval(
    jack: Jackknife, metric: str, scores: np.ndarray, crossed: bool
) -> dict[str, float | None]:
    """`crossed` says that every fold is tested, and the saved probe is fitted on all."""
    score = scores[0, 0]
    if metric in SHARES:
        variance, gain = _uncertainty(jack, scores, crossed)
        low, high = jack.share_bounds(score, variance)
        high = np.minimum(high + max(gain, 0) * (1 - high) / max(1 - score, 1e-12), 1)
    else:  # the share left unexplained is a ratio of sums of squares, whose logarithm is nearer normal
        logs = -np.log(np.maximum(1 - scores, 1e-15))
        variance, gain = _uncertainty(jack, logs, crossed)
        half = np.minimum(jack.reach * np.sqrt(variance), 50)
        low, high = 1 - np.exp(-logs[0, 0] + half), 1 - np.exp(-logs[0, 0] - half - max(gain, 0))
    return {"ci_low": number(np.minimum(low, score)), "ci_high": number(np.maximum(high, score))}


def margin(
    jack: Jackknife, scores: np.ndarray, baseline: np.ndarray, crossed: bool
) -> dict[str, float | None]:
    """The two are scored on the same samples, and fitted on the same, so their difference is paired."""
    # A site that is its own baseline differs from it by the order of the sums, which must not pass for a margin.
    gaps = np.where(np.abs(scores - baseline) < 1e-9, 0, scores - baseline)
    variance, gain = _uncertainty(jack, gaps, crossed)
    half = jack.reach * np.sqrt(variance)
    return {
        "margin": number(gaps[0, 0]),
        "margin_low": number(gaps[0, 0] - half + min(gain, 0)),
        "margin_high": number(gaps[0, 0] + half + max(gain, 0)),
    }
