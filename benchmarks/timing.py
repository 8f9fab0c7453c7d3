"""Timing two ways of doing the same work, within one run."""

import statistics
import time
from collections.abc import Callable

import numpy as np


def compare(
    name: str, ours: Callable[[], object], other: Callable[[], object], repeats: int, within: float
) -> None:
    """Interleave the two, require that their numbers agree `within`, and print the ratio of their times."""
    times: list[list[float]] = [[], []]
    for _ in range(repeats):
        results = []
        for own, work in zip(times, (ours, other), strict=True):
            start = time.perf_counter()
            results.append(np.asarray(work(), float))
            own.append(time.perf_counter() - start)
        if (gap := np.abs(results[0] - results[1]).max()) > within:
            raise SystemExit(f"{name}: the two differ by {gap:.2g}")
    ratios = [slow / fast for fast, slow in zip(*times, strict=True)]
    fast, slow = map(statistics.median, times)
    print(
        f"{name}: {statistics.median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f}); "
        f"{fast:.2f} s against {slow:.2f} s; differ by {gap:.1g}"
    )
