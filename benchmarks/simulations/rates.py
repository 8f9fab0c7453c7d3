"""What a cell measures, and the targets that it is held to."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

LEVEL = 0.05
HEADER = "| claim | false alarms | power | coverage | width |\n|---|---|---|---|---|"


@dataclass
class Rates:
    alarms: list[bool] = field(default_factory=list)
    """Whether each trial with no effect reported one."""
    finds: list[bool] = field(default_factory=list)
    """Whether each trial with a planted effect reported it."""
    intervals: dict[str, list[tuple[float, float, float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """For each kind of interval: the estimate, its bounds, and the truth."""

    def add_interval(
        self, name: str, row: dict[str, Any], truth: float, columns: str = "score ci_low ci_high"
    ) -> None:
        """One that has no bounds claims nothing, and is left out."""
        estimate, low, high = (row[column] for column in columns.split())
        if low is not None:
            self.intervals[name].append((estimate, low, high, truth))

    def coverage(self) -> dict[str, float]:
        return {
            name: float(np.mean([low - 1e-9 <= truth <= high + 1e-9 for _, low, high, truth in each]))
            for name, each in self.intervals.items()
        }

    def widths(self) -> dict[str, float]:
        """Against the one width, centred on the estimate, that would just cover 95% of the time."""
        found = {}
        for name, each in self.intervals.items():
            estimates, lows, highs, truths = np.array(each).T
            found[name] = float((highs - lows).mean() / (2 * np.quantile(np.abs(estimates - truths), 0.95)))
        return found

    def misses(self) -> list[bool]:
        """For each figure, whether it misses its target; or nothing, if none does."""
        missed = [
            bool(self.alarms) and np.mean(self.alarms) > 0.08,
            bool(self.finds) and np.mean(self.finds) < 0.8,
            bool(self.intervals) and min(self.coverage().values()) < 0.9,
            bool(self.intervals) and np.mean(list(self.widths().values())) > 1.5,
        ]
        return missed if any(missed) else []

    def line(self, name: str) -> str:
        cells = [f"{np.mean(each):.1%}" if each else "" for each in (self.alarms, self.finds)] + ["", ""]
        if self.intervals:
            shares = sorted(self.coverage().values())
            cells[2] = "–".join(dict.fromkeys(f"{each:.1%}" for each in (shares[0], shares[-1])))
            cells[3] = f"{np.mean(list(self.widths().values())):.2f}×"
        marked = [
            f"**{cell}**" if missed else cell
            for cell, missed in zip(cells, self.misses() or [False] * 4, strict=True)
        ]
        return f"| {' | '.join([name, *marked])} |"


def just_detectable(power_of: Callable[[float], float], largest: float) -> float:
    """The size of effect that a plain test finds 90% of the time."""
    low, high = 0.0, largest
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (low, middle) if power_of(middle) >= 0.9 else (middle, high)
    return high
