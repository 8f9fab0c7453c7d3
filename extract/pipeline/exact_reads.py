"""Reading `attn_out` and `mlp_out` beside a 16-bit stream, to keep the few that its differences would ruin."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...schemas.sites import SITE_KINDS, SITES, Site, stored_sites
from ...store.rounding import UNIT, is_ruined
from ..engine.passes import Read


def coarse_sites(dtype: str, layers: Sequence[int], sites: Sequence[str]) -> list[Site]:
    """Those that a run with these settings has only as a difference of 16-bit arrays."""
    arrays = set(stored_sites(layers, sites))
    every = (Site(name, layer) for layer in layers for name in SITES)
    return [site for site in every if dtype in UNIT and len(site.terms(arrays)) == 2]


def flagged_reads(
    site: Site,
    dtype: str,
    slots: np.ndarray,
    reduce: Callable[[Tensor], Tensor],
    sink: Callable[[Tensor], None],
) -> list[Read]:
    """The sink gets every vector with its verdict as a last value, since choosing among them would wait for a GPU."""
    found: dict[str, Tensor] = {}
    state = next(iter(SITE_KINDS[site.name].difference or ()))

    def take(name: str, values: Tensor) -> None:
        found[name] = reduce(values)
        if len(found) == 2:
            added = found.pop(site.name)
            after = found.pop(state).to(added.device)
            length, size = (vector_norm(each, dim=1, dtype=torch.float32) for each in (after, added))
            ruined = is_ruined(length, after.abs().amax(1), size, dtype)
            sink(torch.cat([added, ruined[:, None].to(added.dtype)], 1))

    return [Read(Site(name, site.layer), slots, partial(take, name)) for name in (site.name, state)]
