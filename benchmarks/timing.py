"""Timing ways of doing the same work, within one run."""

import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peak_bytes() -> int:
    """This process's own peak, on Linux. `getrusage` would count its parent's too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def spread(values: Sequence[float], unit: str, digits: int = 1) -> str:
    """The median, with the range."""
    middle, low, high = (
        f"{value:.{digits}f}" for value in (statistics.median(values), min(values), max(values))
    )
    return f"{middle}{unit} ({low} to {high})"


def ratios(slow: Sequence[float], fast: Sequence[float]) -> str:
    """Each round gives a ratio, so that a slow spell of the machine falls on both sides of it."""
    found = np.divide(slow, fast).tolist()
    return spread(found, "×", 2 if max(found) < 3 else 1)


def compare(
    name: str, ours: Callable[[], object], other: Callable[[], object], repeats: int, within: float
) -> None:
    """Interleave the two, require that their numbers agree `within`, and print the ratio of their times."""
    fast: list[float] = []
    slow: list[float] = []
    for _ in range(repeats):
        results = []
        for times, work in ((fast, ours), (slow, other)):
            start = time.perf_counter()
            results.append(np.asanyarray(work(), float))
            times.append(time.perf_counter() - start)
        if not (gap := np.abs(results[0] - results[1]).max()) <= within:
            raise SystemExit(f"{name}: the two differ by {gap:.2g}")
    print(
        f"{name}: {ratios(slow, fast)}; {spread(fast, ' s')} against {spread(slow, ' s')}; differ by {gap:.1g}",
        flush=True,
    )
