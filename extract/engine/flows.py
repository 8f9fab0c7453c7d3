"""What passes along a graph's edges in one call of the model. Values are (sources or destinations, rows, width)."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...schemas.graphs import Graph


class Flow:
    """The model as it is: every destination reads the sum of the sources before it."""

    by_head = False
    """Whether it needs each head's output, and not just their sum."""
    idle: Container[int] = ()
    """The stages that need not be run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def start(self, embedding_nd: Tensor) -> None:
        self.streams = [embedding_nd[None]]
        """After the embedding, and after each stage."""

    def read(self, stage: int) -> Tensor:
        """The input of each of a stage's destinations, or one for them all."""
        return self.streams[stage - stage % 2 * self.graph.parallel]

    def write(self, outputs: Tensor) -> None:
        self.streams.append(self.streams[-1] + outputs.to(self.streams[-1].device).sum(0))

    def pass_over(self, count: int) -> None:
        """In place of `write`, for the sources of an idle stage."""
        raise NotImplementedError


class Recording(Flow):
    """It keeps each source's output."""

    by_head = True

    def start(self, embedding_nd: Tensor) -> None:
        super().start(embedding_nd)
        self.outputs = embedding_nd.new_empty(len(self.graph.sources), *embedding_nd.shape)
        self.outputs[0], self.count = embedding_nd, 1

    def write(self, outputs: Tensor) -> None:
        super().write(outputs)
        self.outputs[self.count : self.count + len(outputs)] = outputs
        self.count += len(outputs)


class Differentiating(Flow):
    """In the backward pass, it gives `take` the gradient at each destination's input, a stage at a time."""

    def __init__(self, graph: Graph, take: Callable[[int, Tensor], None]) -> None:
        self.graph, self.take = graph, take

    def start(self, embedding_nd: Tensor) -> None:
        self.leaf = embedding_nd.detach().requires_grad_()
        super().start(self.leaf)

    def read(self, stage: int) -> Tensor:
        inputs = super().read(stage).expand(self.graph.stages[stage].destinations, -1, -1)
        inputs.register_hook(partial(self.take, stage))
        return inputs


class Masked(Flow):
    """An edge of weight 1 carries its source's output, and one of weight 0 that source's corrupted output."""

    by_head = True

    def __init__(self, corrupted: Recording, weights: Tensor, idle: Container[int] = ()) -> None:
        """`weights` has one for each unit of the graph."""
        self.corrupted, self.graph, self.idle = corrupted, corrupted.graph, idle
        self.weights = (
            [weights[span] for span in self.graph.spans]
            if self.graph.of_nodes
            else weights.split([span.stop - span.start for span in self.graph.spans])
        )

    def start(self, embedding_nd: Tensor) -> None:
        self.changes = torch.empty_like(self.corrupted.outputs).flatten(1)
        self.link = self.changes[:0]
        self.write(embedding_nd[None])

    def read(self, stage: int) -> Tensor:
        weights = self.weights[stage].view(self.graph.stages[stage])
        stream = self.corrupted.read(stage)
        mixed, self.link = _Mix.apply(self.link, weights, stream.flatten(1), self.changes)  # type: ignore
        return mixed.view(-1, *stream.shape[1:])

    def write(self, outputs: Tensor) -> None:
        corrupted = self.corrupted.outputs[len(self.link) : len(self.link) + len(outputs)]
        outputs = outputs.to(corrupted.device).flatten(1)
        self.link = _Append.apply(self.link, outputs, corrupted.flatten(1), self.changes)  # type: ignore

    def pass_over(self, count: int) -> None:
        self.write(self.corrupted.outputs[len(self.link) : len(self.link) + count])


# Every stage reads all earlier changes. Joining them anew for each would cost more than the model does, so they
# are written into one array. A `link` has that array's shape so far and none of its memory, and takes its gradient.


def _link(changes: Tensor, count: int) -> Tensor:
    return changes.new_empty(()).expand(count, changes.shape[1])


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, outputs: Tensor, corrupted: Tensor, changes: Tensor) -> Tensor:
        ctx.count = len(link)
        torch.sub(outputs, corrupted, out=changes[len(link) : len(link) + len(outputs)])
        return _link(changes, len(link) + len(outputs))

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        return slopes[0][: ctx.count], slopes[0][ctx.count :], None, None


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, weights: Tensor, stream: Tensor, changes: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.weights, ctx.changes = weights.detach(), changes[: weights.shape[1]]
        return torch.addmm(stream, weights, ctx.changes), _link(changes, len(link))

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        of_mixed, of_link = slopes
        of_link[: len(ctx.changes)].addmm_(ctx.weights.T, of_mixed)
        return of_link, of_mixed @ ctx.changes.T, None, None
