"""A permutation p-value: the rank of a statistic among those of its controls."""

import numpy as np

TIE = 1e-4
"""Draws within this share of the largest are equal but for rounding. A tie counts against the statistic."""


def rank_p_value(draws: np.ndarray, observed: float | None = None) -> float:
    """The share of draws that are as large as the first, which is the real one; or as `observed`."""
    observed = draws[0] if observed is None else observed
    return float(np.mean(draws >= observed - TIE * np.abs(draws[np.isfinite(draws)]).max(initial=0)))


def family_p_values(draws: np.ndarray) -> list[float]:
    """For each test of (tests, draws), allowing for all of them: its rank among each draw's largest."""
    return [rank_p_value(draws.max(0), observed) for observed in draws[:, 0]]


def relative(draws: np.ndarray) -> np.ndarray:
    """(tests, draws), each as a multiple of its test's root mean square, so that tests can be compared."""
    return draws / np.maximum(np.sqrt(np.mean(draws**2, axis=1, keepdims=True)), np.finfo(float).tiny)
