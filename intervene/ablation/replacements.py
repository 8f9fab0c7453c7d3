"""What an ablated unit is given in the place of its own values."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...schemas.sites import Names, Site
from ..common.cases import Case, width_of
from ..common.effects import activations
from ..common.pairs import Pair

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Values

AT_ONCE = 8


def replacements(
    model: "Editor", mode: str, references: Sequence[Case], at: Names, sites: Sequence[Site]
) -> Callable[[Pair], "Values"]:
    """For a pair, each site's values at the base's positions. The last pair's are kept, as all its sets take them."""
    means, last = _means(model, references, at, sites) if mode == "mean" else {}, {}

    def values(pair: Pair) -> "Values":
        if mode == "zero":
            return {site: np.zeros(width_of(model.run, site.name), np.float32) for site in sites}
        if mode == "mean":
            return {site: np.stack([means[site, name] for name in pair.base.shape(at)]) for site in sites}
        (found,) = activations(model, [pair.source], sites)
        return {site: each[pair.source.positions(at)] for site, each in found.items()}

    def kept(pair: Pair) -> "Values":
        if pair.number not in last:
            last.clear()
            last[pair.number] = values(pair)
        return last[pair.number]

    return kept


def _means(
    model: "Editor", cases: Sequence[Case], at: Names, sites: Sequence[Site]
) -> dict[tuple[Site, str], np.ndarray]:
    """Each site's mean over the positions of each name."""
    sums, counts = defaultdict(float), defaultdict(int)
    for start in range(0, len(cases), AT_ONCE):
        some = cases[start : start + AT_ONCE]
        for case, found in zip(some, activations(model, some, sites), strict=True):
            for name, position in zip(case.shape(at), case.positions(at), strict=True):
                counts[name] += 1
                for site in sites:
                    sums[site, name] += found[site][position].astype(float)
    return {
        (site, name): np.asarray(total / counts[name], np.float32) for (site, name), total in sums.items()
    }
