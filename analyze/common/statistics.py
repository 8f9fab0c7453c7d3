"""The statistics that methods share: a rank among controls, an interval over groups, and a split of the groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...store.run_sql import quote_name
from ...system.errors import InputError
from .intervals import Jackknife, number
from .sentences import LEVEL

TIE = 1e-4
"""Draws within this share of the largest are equal but for rounding. A tie counts against the statistic."""

FEWEST_TO_HALVE = 6
"""So many groups."""


class Estimate(NamedTuple):
    estimate: float | None
    ci_low: float | None
    ci_high: float | None


def rank_p_value(draws: np.ndarray, observed: float | None = None) -> float:
    """The share of draws that are as large as the first, which is the real one; or as `observed`."""
    draws = np.asarray(draws)
    observed = draws[0] if observed is None else observed
    return float(np.mean(draws >= observed - TIE * np.abs(draws[np.isfinite(draws)]).max(initial=0)))


def family_p_values(draws: np.ndarray) -> list[float]:
    """For each test of (tests, draws), allowing for all of them: its rank among each draw's largest."""
    return [rank_p_value(draws.max(0), observed) for observed in draws[:, 0]]


def relative(draws: np.ndarray) -> np.ndarray:
    """(tests, draws), each as a multiple of its test's root mean square, so that tests can be compared."""
    return draws / np.maximum(np.sqrt(np.mean(draws**2, axis=1, keepdims=True)), np.finfo(float).tiny)


def can_pass(controls: int) -> bool:
    """Whether a rank among so many controls can give a p-value as low as `LEVEL`."""
    return 1 / (1 + controls) <= LEVEL


def mean_interval(values: np.ndarray, groups: np.ndarray) -> Estimate:
    """A mean with its 95% interval, in which each group counts as one observation. NaN is left out."""
    values = np.asarray(values, float)
    if not (known := ~np.isnan(values)).any():
        return Estimate(None, None, None)
    jack = Jackknife(np.asarray(groups)[known])
    means = jack.mean(values[known])
    return Estimate(number(means[0]), **jack.interval(means))


def positive_mean_interval(values: np.ndarray, groups: np.ndarray) -> Estimate:
    """For values that are never negative, and so skewed, such as divergences. It is even in their logarithm.

    A sample tends to lack the rare large ones, so the upper end allows for one more like its largest.
    """
    mean, _, high = found = mean_interval(values, groups)
    if not mean or high is None:
        return found
    factor, raised = float(np.exp(high / mean - 1)), float(np.append(values, values.max()).mean())
    return Estimate(mean, mean / factor, raised * factor)


def ratio_intervals(above_nk: np.ndarray, below_n: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(3, k): each column's mean over that of `below_n`, and the ends of Fieller's 95% interval.

    The ends are NaN where the lower mean could be zero.
    """
    jack, below_n1 = Jackknife(groups), below_n[:, None]
    (above, of_above), (below, of_below), (_, of_sums) = map(
        jack.means, (above_nk, below_n1, above_nk + below_n1)
    )
    # The ratios r for which above - r * below could have a mean of zero: a r² - 2 b r + c ≤ 0.
    a, c = below**2 - jack.reach**2 * of_below, above**2 - jack.reach**2 * of_above
    b = above * below - jack.reach**2 * (of_sums - of_above - of_below) / 2
    half, a = np.sqrt(np.maximum(b * b - a * c, 0)), np.where(a > 0, a, np.nan)
    return np.stack([above / np.where(below, below, np.nan), (b - half) / a, (b + half) / a])


def held_out_half(groups: np.ndarray, seed: int | Sequence[int]) -> np.ndarray:
    """For each sample, whether its group is in a random half. Choose on the others, and score on these."""
    distinct, places = np.unique(groups, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(distinct))[places] % 2 == 1


def best_of(values_nk: np.ndarray, groups: np.ndarray, seed: int = 0) -> tuple[int, Estimate]:
    """The column with the highest mean on half of the groups, and its mean on the other half.

    The highest of many means is too high on the samples that chose it.
    """
    if len(np.unique(groups)) < FEWEST_TO_HALVE:
        raise InputError(f"To choose on some groups and score on others takes {FEWEST_TO_HALVE} of them.")
    held_out = held_out_half(groups, seed)
    best = int(np.nanargmax(np.nanmean(values_nk[~held_out], axis=0)))
    return best, mean_interval(values_nk[held_out, best], np.asarray(groups)[held_out])


def held_out_sql(group: str, seed: int) -> str:
    """Such a half as a condition on a label, for a study of several steps.

    A group's side depends on its value alone, so it is the same whichever samples a step takes.
    """
    return f"md5({quote_name(group)}::varchar || '{seed}') >= '8'"
