"""Whether the differences of pairs point one way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...analyze.common.statistics import rank_p_value

FLIPS = 999
FEWEST = 6
"""With fewer pairs, no flip of signs is as rare as 5%."""


def agreement(differences: Sequence[np.ndarray], seed: int) -> list[dict[str, Any]]:
    """A line for each layer's (pairs, width).

    If a pair's two sides are exchangeable, so are its signs. `p_value` is the share of random signs that give as
    high a mean cosine at any layer.
    """
    count = len(differences[0])
    if count < FEWEST:
        return [dict.fromkeys(("cosine", "held_out", "p_value")) for _ in differences]
    signs = np.vstack([np.ones(count), np.random.default_rng([seed, 9]).choice([-1.0, 1.0], (FLIPS, count))])
    cosines, held_out = [], []
    for values in differences:
        lengths = np.linalg.norm(values, axis=1, keepdims=True)
        units = values / np.where(lengths, lengths, 1)
        cosines.append((((signs @ units) ** 2).sum(1) - np.count_nonzero(lengths)) / (count * (count - 1)))
        along = (values * (values.sum(0) - values)).sum(1)
        held_out.append(float(np.mean(np.sign(along)) + 1) / 2)
    highest = np.max(cosines, axis=0)
    return [
        {"cosine": float(own[0]), "held_out": share, "p_value": rank_p_value(highest, own[0])}
        for own, share in zip(cosines, held_out, strict=True)
    ]
