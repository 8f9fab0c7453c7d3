"""The Jacobian of the last layer's stream with respect to earlier states of it, in one text."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...schemas.sites import Site
from ..model.devices import to_device
from .batcher import Batcher, Sizes
from .edits import SiteEdit
from .gradients import Probe
from .passes import Engine, Read


class _Graph:
    """One forward pass over copies of a text. Each backward pass gives a row of the Jacobian for each copy."""

    def __init__(
        self, engine: Engine, tokens: np.ndarray, positions: range, sites: Sequence[Site], copies: int
    ) -> None:
        probes = [(site, copy, Probe(False)) for site in sites for copy in range(copies)]
        edits = [SiteEdit(site, copy, positions, probe) for site, copy, probe in probes]
        batch, final = (
            engine.batch([tokens] * copies, edits),
            Site("resid_post", len(engine.adapter.blocks) - 1),
        )
        with torch.enable_grad():
            slots = np.concatenate([path[positions.start : positions.stop] for path in batch.slots])
            (found,) = engine.run(batch, [Read(final, slots)], edits, grad=True)
            self.sums = found.reshape(copies, len(positions), -1).sum(1)
        self.leaves: list[Tensor] = [probe.zeros for _, _, probe in probes if probe.zeros is not None]

    def rows(self, dimensions: range) -> np.ndarray:
        """(dimensions, sites, width)"""
        chosen = np.eye(*self.sums.shape, k=dimensions.start, dtype=np.float32)
        slopes = torch.autograd.grad(
            self.sums, self.leaves, to_device(chosen, self.sums.device), retain_graph=True
        )
        means = torch.stack([each.mean(0).to(self.sums.device) for each in slopes])
        return means.reshape(-1, *self.sums.shape).cpu().numpy().swapaxes(0, 1)[: len(dimensions)]


def text_jacobians(
    engine: Engine,
    batcher: Batcher,
    tokens: np.ndarray,
    positions: range,
    sites: Sequence[Site],
    advance: Callable[[float], None],
) -> np.ndarray:
    """(sites, width, width): the mean over `positions`, of a change there, of its effect summed over `positions`."""
    tokens, width, graphs = tokens[: positions.stop], engine.adapter.width, []

    def compute(span: slice, packed: bool) -> list[np.ndarray]:
        dimensions = range(width)[span]
        graph = graphs.pop() if graphs else None  # so that it is let go if memory runs out
        if not graph or len(graph.sums) < len(dimensions):
            graph = _Graph(engine, tokens, positions, sites, len(dimensions))
        rows = graph.rows(dimensions)
        graphs.append(graph)
        advance(len(rows) / width)
        return list(rows)

    lengths = np.full(width, len(tokens))
    return np.stack(batcher.run(Sizes(lengths, 0 * lengths, lengths, np.ones(width, int)), compute), 1)
