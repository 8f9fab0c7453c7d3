"""A model as a graph: what writes to the residual stream, what reads from it, and the edges between them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .sites import HEAD_INPUTS

EMBED, LOGITS = "embed", "logits"


class Stage(NamedTuple):
    """Destinations that read the stream at one point: a layer's heads, its MLP, or the logits."""

    destinations: int
    sources: int
    """How many of the graph's first sources come before it."""


@dataclass(frozen=True)
class Graph:
    """A circuit is a mask over its units: its `edges`, or with `of_nodes` its `sources`."""

    n_layers: int
    n_heads: int
    parallel: bool = False
    """Whether a layer's MLP runs beside its attention, and so cannot read its heads."""
    of_nodes: bool = False
    """Whether a source is kept or cut for all destinations at once."""

    @cached_property
    def sources(self) -> list[str]:
        names = [EMBED]
        for layer in range(self.n_layers):
            names += [*(f"{layer}.{head}" for head in range(self.n_heads)), f"mlp{layer}"]
        return names

    @cached_property
    def destinations(self) -> list[str]:
        names = []
        for layer in range(self.n_layers):
            names += [f"{layer}.{head}:{name}" for name in HEAD_INPUTS for head in range(self.n_heads)]
            names.append(f"mlp{layer}")
        return [*names, LOGITS]

    @cached_property
    def stages(self) -> list[Stage]:
        stages = []
        for layer in range(self.n_layers):
            earlier = 1 + layer * (self.n_heads + 1)
            stages.append(Stage(1 if self.of_nodes else 3 * self.n_heads, earlier))
            stages.append(Stage(1, earlier + self.n_heads * (not self.parallel)))
        return [*stages, Stage(1, len(self.sources))]

    @cached_property
    def spans(self) -> list[slice]:
        """For each stage, its units: those of its first destination, then of its second, and so on."""
        sizes = [stage.destinations * stage.sources for stage in self.stages]
        ends = sizes if self.of_nodes else np.cumsum(sizes).tolist()
        return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]

    @property
    def size(self) -> int:
        return self.spans[-1].stop

    @property
    def n_fixed(self) -> int:
        """The first units, which every circuit has and none counts: among nodes, the embedding."""
        return int(self.of_nodes)

    @property
    def n_free(self) -> int:
        return self.size - self.n_fixed

    @property
    def units(self) -> str:
        return "heads and MLPs" if self.of_nodes else "edges"

    def top(self, values: np.ndarray, count: int) -> np.ndarray:
        """The circuit of the `count` units with the highest values, as a mask."""
        mask = np.arange(self.size) < self.n_fixed
        if count:
            mask[self.n_fixed + np.argpartition(values[self.n_fixed :], -count)[-count:]] = True
        return mask

    @cached_property
    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each edge's place among the sources, and among the destinations."""
        counts = [stage.sources for stage in self.stages for _ in range(stage.destinations)]
        return np.concatenate(list(map(np.arange, counts))), np.repeat(np.arange(len(counts)), counts)

    @cached_property
    def readers(self) -> np.ndarray:
        """For each destination, its node's place among the sources. The logits come after them all."""
        places = {name: place for place, name in enumerate([*self.sources, LOGITS])}
        return np.array([places[node_of(name)] for name in self.destinations])

    def connected(self, kept: np.ndarray) -> np.ndarray:
        """For each unit, whether it is kept and lies on a path of such units from the embedding to the logits."""
        if self.of_nodes:
            return kept
        fed, read = np.zeros((2, len(self.sources) + 1), bool)
        fed[0] = read[-1] = True
        starts, ends = self.edges[0], self.readers[self.edges[1]]
        for span in self.spans:
            fed[ends[span][kept[span] & fed[starts[span]]]] = True
        for span in reversed(self.spans):
            read[starts[span][kept[span] & read[ends[span]]]] = True
        return kept & fed[starts] & read[ends]

    def idle(self, weights: np.ndarray) -> set[int]:
        """The stages whose heads or MLP can only give their corrupted output, or are read by nothing."""
        if not self.of_nodes:
            return {stage for stage, span in enumerate(self.spans[:-1]) if not weights[span].any()}
        layers = weights[1:].reshape(self.n_layers, -1)
        return set(np.flatnonzero(~np.stack([layers[:, :-1].any(1), layers[:, -1] != 0], 1)).tolist())


def node_of(destination: str) -> str:
    return destination.partition(":")[0]
