"""Patching's effect over pairs: the mean change, as a share of the mean gap."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...analyze.common.intervals import number
from ...analyze.common.statistics import FEWEST_TO_HALVE, held_out_half, ratio_intervals

Cell = tuple[int, int]
"""A unit and a place."""


@dataclass(frozen=True)
class Shares:
    changes: np.ndarray
    """(pairs, units, places), with NaN where a pair lacks the place."""
    gaps: np.ndarray
    groups: np.ndarray

    @property
    def has(self) -> np.ndarray:
        """(pairs, places)."""
        return ~np.isnan(self.changes[:, 0])

    def over(self, pairs: np.ndarray | bool = True) -> np.ndarray:
        """(3, units, places): the effect over some of the pairs, and the ends of its interval."""
        found = np.full((3, *self.changes.shape[1:]), np.nan)
        for place, having in enumerate(self.has.T & pairs):
            if having.any():
                found[..., place] = ratio_intervals(
                    self.changes[having, :, place], self.gaps[having], self.groups[having]
                )
        return found

    def held_out(self, seed: int) -> np.ndarray | None:
        """The pairs that score a cell that the others chose, if there are enough.

        Were each left out in turn, all would make one lucky choice.
        """
        half = held_out_half(self.groups, seed)
        enough = len(set(self.groups)) >= FEWEST_TO_HALVE and self.changes[0].size > 1
        return half if enough and (self.has[half].any(0) & self.has[~half].any(0)).any() else None

    def ranked(self, held_out: np.ndarray | None, among: np.ndarray | bool = True) -> list[Cell]:
        """The cells by the size of their effect on the pairs that choose; those `among` some first."""
        sizes = np.abs(self.over(True if held_out is None else ~held_out)[0])
        if held_out is not None:
            sizes[:, ~self.has[held_out].any(0)] = np.nan
        order = np.lexsort([np.nan_to_num(-sizes, nan=1).ravel(), ~(among & ~np.isnan(sizes)).ravel()])
        return [divmod(each, sizes.shape[1]) for each in order.tolist()]

    def score(self, cell: Cell, held_out: np.ndarray | None) -> dict[str, Any]:
        """A cell that was chosen on the pairs that score it gets no interval."""
        unit, place = cell
        scoring = self.has[:, place] & (True if held_out is None else held_out)
        figures = ratio_intervals(
            self.changes[scoring, unit, place, None], self.gaps[scoring], self.groups[scoring]
        )
        effect, low, high = map(number, figures[:, 0])
        tested = held_out is not None or (len(set(self.groups)) > 1 and self.changes[0].size == 1)
        found = {"effect": effect, "ci_low": low if tested else None, "ci_high": high if tested else None}
        chosen_on = 0 if held_out is None else int((~held_out).sum())
        return found | {"n": int(scoring.sum()), "chosen_on": chosen_on, "tested": tested}


def agreement(exact: np.ndarray, estimate: np.ndarray) -> dict[str, Any]:
    """How the estimates compare with the cells that were also patched exactly."""
    exact, estimate = exact[np.isfinite(exact)], estimate[np.isfinite(exact)]
    varies = len(exact) > 2 and exact.std() > 0 and estimate.std() > 0
    return {
        "cells": len(exact),
        "correlation": float(np.corrcoef(exact, estimate)[0, 1]) if varies else None,
        "same_sign": int((np.sign(exact) == np.sign(estimate)).sum()),
        "largest_error": float(np.abs(exact - estimate).max(initial=0)),
    }
