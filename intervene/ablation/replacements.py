"""What an ablated head or neuron is given in the place of its own values."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...schemas.sites import Site
from ..cases import Case

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

AT_ONCE = 8
Spots = list[tuple[str, int]]
"""Positions, each with the name of the mean that it takes."""


def spots_of(case: Case, marks: Sequence[str]) -> Spots:
    """A first token is unlike all others, so among `all` it has a mean of its own."""
    if list(marks) == ["all"]:
        return [("later" if position else "first", position) for position in range(len(case.tokens))]
    named = {position: mark for mark in reversed(marks) for position in case.marks.get(mark, [])}
    return [
        (named[position], position) for mark in marks for position in sorted(named) if named[position] == mark
    ]


def read_spots(
    editor: "Editor", case: Case, marks: Sequence[str], sites: Sequence[Site]
) -> dict[Site, np.ndarray]:
    from ...extract.engine.variants import Variant

    positions = [position for _, position in spots_of(case, marks)]
    return {site: values[positions] for site, values in editor.read([Variant(case.tokens)], sites)[0].items()}


def mean_values(
    editor: "Editor", cases: Sequence[Case], marks: Sequence[str], sites: Sequence[Site]
) -> dict[tuple[Site, str], np.ndarray]:
    """Each site's mean over the spots of each name."""
    from ...extract.engine.variants import Variant

    sums, counts = defaultdict(float), defaultdict(int)
    for start in range(0, len(cases), AT_ONCE):
        some = cases[start : start + AT_ONCE]
        for case, found in zip(
            some, editor.read([Variant(each.tokens) for each in some], sites), strict=True
        ):
            for name, position in spots_of(case, marks):
                counts[name] += 1
                for site in sites:
                    sums[site, name] += found[site][position].astype(float)
    return {
        (site, name): np.asarray(total / counts[name], np.float32) for (site, name), total in sums.items()
    }
