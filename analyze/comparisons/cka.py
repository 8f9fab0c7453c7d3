"""Linear centred kernel alignment, debiased, with a jackknife interval.

It is the cosine of two kernels once their diagonals are left out, and all that is a sum of a row's and a column's part
is taken away (the U-centring of Székely and Rizzo, which gives the estimator of Song et al.). Here pairs within one
unit, such as the tokens of one text, are left out with the diagonal.
"""

from collections.abc import Sequence

import numpy as np

from ...store.added_sites import places_by_value
from ..common.intervals import Jackknife, ratio


class Kernels:
    """Those of some sites, for the same samples."""

    def __init__(self, units: np.ndarray, count: int) -> None:
        self.units = np.unique(units, return_inverse=True)[1]
        self.values = np.zeros((len(units), count, len(units)), np.float32)
        """(samples, sites, samples)"""
        self.apart = self.units[:, None] != self.units
        sizes = np.bincount(self.units)
        self.others = len(units) - sizes[self.units]
        # Summed over a unit, the equations for the rows' parts have only the units' sums as unknowns.
        self.solving = (
            np.linalg.pinv(np.diag(len(units) - 2.0 * sizes) + sizes[:, None]) if sizes.max() > 1 else None
        )

    def put(self, place: int, values: np.ndarray) -> None:
        centred = values - values[0].astype(float)
        centred -= centred.mean(0)
        if not (size := np.abs(centred).max()):
            return
        kernel = (centred / size) @ (centred / size).T * self.apart
        sums = kernel.sum(1)
        if self.solving is None:
            parts = (sums - sums.sum() / (2 * len(sums) - 2)) / (len(sums) - 2)
        else:
            of_units = self.solving @ np.bincount(self.units, sums)
            parts = (sums - of_units.sum() + of_units[self.units]) / self.others
        self.values[:, place] = (kernel - parts - parts[:, None]) * self.apart


def alignments(one: Kernels, other: Kernels, groups: np.ndarray) -> Sequence[np.ndarray]:
    """(one's sites, the other's): CKA and the ends of its 95% interval. It is NaN for a site that does not vary."""
    jack, totals = Jackknife(groups), []
    for _, lines in places_by_value(jack.group):
        a, b = one.values[lines], other.values[lines]
        # A group takes its rows and its columns with it, and a pair within it is in both.
        whole, within = _products(a, b), _products(a[..., lines], b[..., lines])
        totals.append((whole, [2 * each - twice for each, twice in zip(whole, within, strict=True)]))
    sums = []
    for kind in range(3):
        whole = np.sum([each[0][kind] for each in totals], axis=0)
        sums.append(np.stack([whole, *(whole - each[1][kind] for each in totals if jack.count > 1)]))
    scores = np.minimum(ratio(sums[0], np.sqrt(np.maximum(sums[1][:, :, None] * sums[2][:, None], 0))), 1)
    # Fisher's transformation, since it is skewed near 1.
    even = np.arctanh(np.clip(scores, -1 + 1e-7, 1 - 1e-7))
    half = jack.reach * np.sqrt(jack.variance(even))
    return (
        scores[0],
        np.minimum(np.tanh(even[0] - half), scores[0]),
        np.maximum(np.tanh(even[0] + half), scores[0]),
    )


def _products(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    own = (np.einsum("nsm,nsm->ns", each, each).sum(0, dtype=float) for each in (a, b))
    return [(a @ b.swapaxes(1, 2)).sum(0, dtype=float), *own]
