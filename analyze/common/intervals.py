"""Intervals. A bootstrapped score is an array: the score first, then its resamples."""

import numpy as np
from scipy import sparse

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


def wilson(count: int, n: int) -> dict[str, float | None]:
    """A share of independent trials with its 95% interval, which has a width even at 0 and 1."""
    if not n:
        return dict.fromkeys(("share", "ci_low", "ci_high"))
    z2 = 1.959964**2
    middle, half = (count + z2 / 2) / (n + z2), (z2 * (count * (n - count) / n + z2 / 4)) ** 0.5 / (n + z2)
    return {"share": count / n, "ci_low": max(middle - half, 0.0), "ci_high": min(middle + half, 1.0)}
