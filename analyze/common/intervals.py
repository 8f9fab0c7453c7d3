"""Intervals. A resampled score is an array: the score first, then its resamples."""

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, stdtrit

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


class Jackknife:
    """Leaves out each group in turn. Very many are first pooled, and a lone one is not left out."""

    def __init__(self, group: np.ndarray) -> None:
        self.group = np.unique(group, return_inverse=True)[1] % MAX_GROUPS
        self.members = sparse.csr_array((np.ones(len(group)), (self.group, np.arange(len(group)))))
        sizes = np.bincount(self.group)
        self.count = len(sizes)
        self.effective = float(sizes.sum() ** 2 / (sizes**2).sum())
        """As many equal groups would say as much."""

    def total(self, values: np.ndarray) -> np.ndarray:
        each = (self.members @ values.reshape(len(values), -1).astype(float)).reshape(-1, *values.shape[1:])
        whole = each.sum(0, keepdims=True)
        return np.concatenate([whole, whole - each]) if self.count > 1 else whole

    def mean(self, values: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        among = np.ones(len(values)) if among is None else among
        return ratio(self.total(np.where(among, values, 0)), self.total(among))

    def variance(self, scores: np.ndarray) -> np.ndarray:
        """It is NaN if a score cannot be had without some group."""
        return (self.count - 1) * scores[1:].var(0) if self.count > 1 else scores[0] * np.nan

    @property
    def reach(self) -> float:
        """How many standard errors a 95% interval spans on each side."""
        return float(stdtrit(max(self.effective - 1, 1), 0.975))

    def interval(self, scores: np.ndarray) -> dict[str, float | None]:
        half = self.reach * np.sqrt(self.variance(scores))
        return {"ci_low": number(scores[0] - half), "ci_high": number(scores[0] + half)}

    def means(self, values_nk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean, and the variance of that."""
        scores = self.total(values_nk) / self.total(np.ones((len(values_nk), 1)))
        return scores[0], self.variance(scores)

    def mean_bounds(self, mean: float, variance: float) -> tuple[float, float]:
        """For the mean of values from 0 to 1. It is even in log-odds, since such values are skewed near either end."""
        if not 0 < mean < 1:
            return (mean, mean) if np.isfinite(variance) else (np.nan, np.nan)
        half = self.reach * np.sqrt(variance) / (mean * (1 - mean))
        return float(expit(logit(mean) - half)), float(expit(logit(mean) + half))

    def share_bounds(self, share: float, variance: float) -> tuple[float, float]:
        """Wilson's interval, for as many independent trials as would give this variance."""
        # Refits can vary by more than is left between the share and its end, which would leave hardly a trial.
        room = max(min(share, 1 - share), min(np.sqrt(variance), 0.5))
        trials = room * (1 - room) / variance if min(variance, share, 1 - share) > 1e-12 else self.effective
        return _wilson_bounds(share, trials, self.reach) if np.isfinite(variance) else (np.nan, np.nan)


def _wilson_bounds(share: float, n: float, z: float) -> tuple[float, float]:
    middle = (share * n + z**2 / 2) / (n + z**2)
    half = z * max(n * share * (1 - share) + z**2 / 4, 0) ** 0.5 / (n + z**2)
    return max(min(middle - half, share), 0.0), min(max(middle + half, share), 1.0)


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
    low, high = _wilson_bounds(count / n, n, 1.959964)
    return {"share": count / n, "ci_low": low, "ci_high": high}
