"""Permutations of labels that respect the groups."""

import numpy as np

MIN_STRATUM, SIZE_RATIO = 8, 1.25


def _numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each line's set, from 0; its place in that set; and each set's size."""
    _, sets, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return sets, np.argsort(np.argsort(sets, kind="stable")) - (np.cumsum(sizes) - sizes)[sets], sizes


def _strata(sizes: np.ndarray) -> np.ndarray:
    """Number the groups by sets of like size, each large enough to permute."""
    order, strata, first = np.argsort(sizes, kind="stable"), np.zeros(len(sizes), int), 0
    ascending = sizes[order]
    while True:
        first = max(first + MIN_STRATUM, np.searchsorted(ascending, SIZE_RATIO * ascending[first], "right"))
        if first > len(sizes) - MIN_STRATUM:
            return strata
        strata[order[first:]] += 1


def donors(
    group: np.ndarray, example: np.ndarray, count: int, rng: np.random.Generator, by_size: bool = False
) -> np.ndarray:
    """(count, n): in each draw, the line whose label each line takes.

    A group takes all its labels from one other, so labels cluster as the real ones do. Within a group examples
    are shuffled, and within an example labels are rotated, so that neighbouring tokens stay neighbours.
    A smaller group's labels repeat in a larger. Where labels vary within groups that would make them cluster
    more, so with `by_size` only groups of like size trade.
    """
    group, place, sizes = _numbered(group)
    example, token, lengths = _numbered(group * (example.max() + 1) + example)
    strata = _strata(sizes) if by_size else np.zeros(len(sizes), int)
    starts, by_stratum = np.cumsum(sizes) - sizes, np.argsort(strata, kind="stable")
    out, partner = np.empty((count, len(group)), np.int32), np.empty(len(sizes), int)
    for draw in out:
        rotated = (token + rng.integers(lengths)[example]) % lengths[example]
        shuffled = np.lexsort((rotated, rng.permutation(len(lengths))[example], group))
        partner[by_stratum] = np.argsort(strata + rng.random(len(sizes)))
        draw[:] = shuffled[starts[partner[group]] + place % sizes[partner[group]]]
    return out


def varies_within(group: np.ndarray, labels: np.ndarray) -> bool:
    return len(np.unique(np.column_stack([group, labels]), axis=0)) > len(np.unique(group))
