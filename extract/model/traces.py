"""What the self-checks compare: a few positions of a few sequences, at every site."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...schemas.sites import STREAM, Site
from ..engine.batches import Batch
from ..engine.passes import OUTPUT, Abilities, Engine, Read
from .adapters import Adapter

POSITIONS = 16
DOUBT, MARGIN = 2, 4
"""Two passes in 16 bits differ by about as much as each does from float32. So many times that is doubtful, or wrong."""
Errors = Mapping[Site, Tensor]
"""For each site, each vector's error relative to its length."""


@dataclass
class Trace:
    """The stream at every site, and the logits, for some positions of some sequences."""

    streams: dict[Site, Tensor]
    logits: Tensor
    depth: int | None = None
    """How many first layers it has, if not all. Then it has no logits."""


class Difference(NamedTuple):
    """At the site where each is largest. In float32 both are the largest error of any vector."""

    typical: float
    """In 16 bits, of the median vector. One rounding can send a token to another expert, so only this can refuse."""
    worst: float
    """In 16 bits, a reason to look again in float32."""


def _vector_errors(found: Tensor, expected: Tensor, scale: Tensor | None = None) -> Tensor:
    lengths = expected.norm(dim=-1) if scale is None else scale
    return ((found - expected).norm(dim=-1) / lengths.clamp_min(1e-12)).nan_to_num(nan=1e30, posinf=1e30)


def relative_error(found: Tensor, expected: Tensor, scale: Tensor | None = None) -> float:
    """The largest error of any vector, relative to its length."""
    return float(_vector_errors(found, expected, scale).max())


def site_errors(found: Trace, expected: Trace) -> Errors:
    return {site: _vector_errors(found.streams[site], values) for site, values in expected.streams.items()}


def difference(found: Trace, expected: Trace, rounding: Errors | None = None) -> Difference:
    """With the `rounding` of a 16-bit dtype, only what that does not explain, at the sites where it is known."""
    errors = site_errors(found, expected)
    if rounding is None:
        worst = max(float(each.max()) for each in errors.values())
        return Difference(worst, worst)
    sites = errors.keys() & rounding.keys()

    def beyond(summary: Callable[[Tensor], Tensor], times: int) -> float:
        return max([0.0, *(float(summary(errors[site]) - times * summary(rounding[site])) for site in sites)])

    return Difference(
        beyond(torch.median, MARGIN), max(beyond(torch.median, DOUBT), beyond(torch.max, MARGIN))
    )


def checked_positions(length: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, POSITIONS).round().astype(int))


def checked_slots(paths: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([path[checked_positions(len(path))] for path in paths])


def trace(
    engine: Engine, batch: Batch, slots: np.ndarray, names: Sequence[str] = STREAM, depth: int | None = None
) -> Trace:
    """With a `depth`, the model stops after so many layers. Nothing is left on its device."""
    sites = [Site(name, layer) for layer in range(depth or len(engine.adapter.blocks)) for name in names]
    found = {OUTPUT: torch.zeros(len(slots), 0)}

    def keep(site: Site, values: Tensor) -> None:
        found[site] = values.cpu().float()

    engine.run(
        batch, [Read(site, slots, partial(keep, site)) for site in (sites if depth else [*sites, OUTPUT])]
    )
    return Trace({site: found[site] for site in sites}, found[OUTPUT], depth)


def join(traces: Sequence[Trace], lines: slice = slice(None)) -> Trace:
    streams = {site: torch.cat([each.streams[site][lines] for each in traces]) for site in traces[0].streams}
    return Trace(streams, torch.cat([each.logits[lines] for each in traces]), traces[0].depth)


def batch_trace(adapter: Adapter, sequences: Sequence[np.ndarray], depth: int | None = None) -> Trace:
    """Side by side, in one plain batch."""
    engine = Engine(adapter, Abilities())
    batch = engine.batch(sequences)
    return trace(engine, batch, checked_slots(batch.slots), depth=depth)


def plain_traces(adapter: Adapter, sequences: Sequence[np.ndarray], depth: int | None = None) -> Trace:
    """Each in a pass of its own."""
    return join(adapter.together([partial(batch_trace, adapter, [each], depth) for each in sequences]))
