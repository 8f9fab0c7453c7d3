"""A threshold for a false-positive rate, set on held-out negatives, and the share of positives that pass it."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from ...schemas.examples import as_text
from ...system.errors import InputError
from ..common.classes import parse_value
from ..common.intervals import Jackknife, number

FEWEST_ALARMS = 3
"""With fewer negatives than this many over the rate, even no alarm among them would not show that it is met."""
ROUNDING = 1e-4
"""Of the scores' size. A threshold is raised by this, so that a tie stays under it in float32."""
USUAL_PAIRS = ({"false", "true"}, {"0", "1"}, {"-1", "1"}, {"0.0", "1.0"}, {"no", "yes"})
Line = dict[str, Any]


def positive_class(classes: list[Any], target: str, named: Any, needed: bool) -> int | None:
    """Its place among two classes. Unless it is `needed`, it is by default the last."""
    if len(classes) != 2:
        if needed or named is not None:
            held = f"has {len(classes)} classes" if classes else "is taken as a number"
            raise InputError(
                f"--fpr and --positive are for two classes, and {target} {held}. Give a condition as the --target."
            )
        return None
    if named is not None:
        return classes.index(parse_value(named, classes))
    texts = [as_text(each).lower() for each in classes]
    if set(texts) in USUAL_PAIRS:
        return texts.index(max(texts))
    if needed:
        raise InputError(
            f"Say which of {classes[0]!r} and {classes[1]!r} should raise the alarm, with --positive."
        )
    return 1


def negatives_needed(rate: float) -> int:
    return math.ceil(round(FEWEST_ALARMS / rate, 6))


class Cut(NamedTuple):
    threshold: float
    flags: np.ndarray
    """(samples, 3): who passes it, the strictest threshold that the rate may call for, and the most lenient."""
    bounds: tuple[float, float]
    """Of its rate on fresh negatives."""


class Alarms:
    """For samples that no probe that scores them was fitted on."""

    def __init__(self, rate: float, positive: np.ndarray, rows: np.ndarray, groups: np.ndarray) -> None:
        self.rate, self.positive, self.groups = rate, positive, groups
        self.negatives = len(np.unique(rows[~positive]))
        self.can_set = self.negatives >= negatives_needed(rate)

    def cut(self, scores: np.ndarray, saved: np.ndarray | None) -> Cut | None:
        """At the k-th highest of n negatives, a fresh one is higher with a chance of k / (n + 1).

        Where many tie, as when no feature fires, the `saved` probe's own scores of them could all lie just above it.
        """
        if not self.can_set:
            return None
        falling = np.sort(negatives := scores[~self.positive])[::-1]
        count, k = len(falling), int(self.rate * (len(falling) + 1))
        # Related negatives score alike, and so count for less. The few past the threshold are too few to tell by.
        high = negatives >= falling[min(max(k, 30), count // 2)]
        jack = Jackknife(self.groups[~self.positive])
        spread = jack.variance(jack.mean(high)) * (count - 1) / max(high.mean() * (1 - high.mean()), 1e-12)
        worth = 1 / max(round(float(spread), 6), 1) if np.isfinite(spread) else np.nan
        lost = np.nan_to_num(1 / worth - 1)  # the one that is at the threshold stands for more than itself
        if (k := int(self.rate * (count + 1) - lost)) < 1:
            return None
        bounds = betaincinv(worth * (k + lost), worth * (count + 1 - k), [0.025, 0.975])
        ends = np.nan_to_num(bounds * (count + 1), nan=k) + [-0.5, 0.5]
        ranks = np.clip([k, *np.round(ends).astype(int)], 1, count)
        least = -np.inf if saved is None else np.sort(saved[~self.positive])[-k]
        cuts = falling[ranks - 1]
        cuts[:2] = np.maximum(cuts[:2], least)
        cuts += ROUNDING * np.abs(scores).mean()
        return Cut(float(cuts[0]), scores[:, None] > cuts, tuple(bounds))

    def lines(self, cut: Cut | None) -> list[Line]:
        """The interval of the true-positive rate allows for the threshold's own uncertainty."""
        if cut is None:
            return [_line(metric, (None,) * 3, members, None) for metric, members in self._sides]
        caught, strict, lenient = cut.flags[self.positive].mean(0) if self.positive.any() else [np.nan] * 3
        _, low, high = self._share(cut.flags[:, 0], self.positive)
        ends = (
            caught - np.hypot(caught - low, caught - strict),
            caught + np.hypot(high - caught, lenient - caught),
        )
        alarms = cut.flags[~self.positive, 0].mean()
        return [
            _line("tpr", (caught, *np.clip(ends, 0, 1)), self.positive, cut.threshold),
            _line("fpr", (alarms, min(cut.bounds[0], alarms), cut.bounds[1]), ~self.positive, cut.threshold),
        ]

    def at(self, threshold: float, scores: np.ndarray) -> list[Line]:
        """For a threshold that was set on other samples."""
        return [
            _line(metric, self._share(scores > threshold, members), members, threshold)
            for metric, members in self._sides
        ]

    @property
    def _sides(self) -> list[tuple[str, np.ndarray]]:
        return [("tpr", self.positive), ("fpr", ~self.positive)]

    def _share(self, flags: np.ndarray, members: np.ndarray) -> tuple[float, float, float]:
        if not members.any():
            return np.nan, np.nan, np.nan
        jack = Jackknife(self.groups[members])
        shares = jack.mean(flags[members])
        return shares[0], *jack.share_bounds(shares[0], float(jack.variance(shares)))


def _line(metric: str, figures: tuple[Any, ...], members: np.ndarray, threshold: float | None) -> Line:
    known = (None if each is None else number(each) for each in figures)
    line = dict(zip(("score", "ci_low", "ci_high"), known, strict=True))
    return {"metric": metric, **line, "n": int(members.sum()), "threshold": threshold}
