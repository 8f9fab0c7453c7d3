"""A model's blocks taken apart, so that each head's q, k and v and each MLP can be given an input of its own.

Attention itself, with its rotations, masks and caps, stays the model's own code.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...schemas.graphs import Graph
from ...schemas.sites import HEAD_INPUTS, Site
from ...store.disk.floats import as_float32
from ..model.adapters import Adapter
from ..model.devices import to_device
from ..model.families import BlockLayout, attention_norm
from ..model.precision import replaced
from ..model.readouts import copy_projection
from .flows import Flow
from .passes import Engine


class _Attended(Exception):
    """It carries the heads' `z` out of the block, whose remaining work is not needed."""


def _stop(z: Tensor) -> None:
    raise _Attended(z)


class _HeadInputs:
    """One module that gives q, k or v, or all three, with a key and a value for each head."""

    def __init__(self, adapter: Adapter, layer: int, module: nn.Module, device: torch.device) -> None:
        inside, inner = adapter.inside(layer), adapter.inner
        names = [name for name, each in inside.inputs.items() if each.module is module]
        first = HEAD_INPUTS.index(names[0]) * inner.heads
        self.module, self.span = module, slice(first, first + len(names) * inner.heads)
        width = len(names) * inner.width("q")
        columns = torch.cat([inside.inputs[name].columns(name, inner, width) for name in names])
        self.order, self.columns = to_device(columns.argsort(), device), to_device(columns, device)
        self.columns = self.columns.view(-1, 1, inner.head_size)
        projection = getattr(inside.attention, f"{names[0]}_proj", module)
        self.projection = None if projection is module else projection
        """If the module is a norm across all heads: the one before it."""
        if not self.projection:
            # Its matrix is told from what it does, however it keeps or adapts its weights.
            bias = module(torch.zeros(1, adapter.width, device=device))
            weight = module(torch.eye(adapter.width, device=device)) - bias
            self.weight, self.bias = (
                each[:, self.columns[:, 0]].transpose(0, 1).contiguous() for each in (weight, bias)
            )

    def __call__(self, inputs: Tensor) -> Tensor:
        """The module's output (rows, width), in which each head has read its own input."""
        own = inputs[self.span] if self.span.stop - self.span.start < len(inputs) else inputs
        if self.projection:
            values = self.module(self.projection(own)).take_along_dim(self.columns, -1)
        else:
            values = torch.baddbmm(self.bias, own, self.weight)
        return values.transpose(0, 1).flatten(1).index_select(1, self.order)


class _Block:
    def __init__(self, adapter: Adapter, layer: int, layout: BlockLayout, split: bool) -> None:
        self.block, self.layout, inside = adapter.blocks[layer], layout, adapter.inside(layer)
        self.norm, self.projection = attention_norm(self.block), inside.projections["z"]
        self.device, self.n_heads = next(self.projection.parameters()).device, adapter.inner.heads
        modules = dict.fromkeys(each.module for each in inside.inputs.values() if split)
        self.inputs = [_HeadInputs(adapter, layer, each, self.device) for each in modules]
        found = copy_projection(adapter, Site("z", layer))
        self.weight, self.bias, self.gain = (
            to_device(np.array(as_float32(each)), self.device)
            for each in (found.weight, found.bias, found.gain)
        )
        self.eps = None if found.eps is None else float(found.eps[0])
        if self.eps is None:
            self.weight, self.bias = self.weight * self.gain, self.bias * self.gain

    def attend(self, inputs: Tensor, call: Callable[[Tensor], Any]) -> Tensor:
        """`z` (rows, heads × head size). `call` runs the block on a stream."""
        inputs, given = inputs.to(self.device), []
        if len(inputs) > 1:
            normed = self.norm(inputs) if self.norm else inputs
            given = [(each.module, each(normed)) for each in self.inputs]
            inputs = inputs.detach()
        with ExitStack() as stack:
            for module, values in given:
                stack.enter_context(replaced(module, "forward", partial(_in_shape_of, values)))
            stack.enter_context(replaced(self.projection, "forward", _stop))
            try:
                call(inputs[0])
            except _Attended as attended:
                return attended.args[0].reshape(inputs.shape[1], -1)
        raise LookupError("no module is given the heads' outputs")

    def heads(self, z: Tensor, apart: bool) -> Tensor:
        """What each head adds to the stream, or all together. They share the bias, and the scale of a later norm."""
        count = self.n_heads if apart else 1
        weight = self.weight.unflatten(0, (count, -1))
        parts = torch.baddbmm(self.bias / count, z.unflatten(1, (count, -1)).transpose(0, 1), weight)
        if self.eps is None:
            return parts
        return parts * (self.gain * (parts.sum(0).square().mean(-1, keepdim=True) + self.eps).rsqrt())

    def mlp(self, inputs: Tensor) -> Tensor:
        return self.layout.mlp_out(self.block, inputs.to(self.device))


def _in_shape_of(values_nd: Tensor, given: Tensor) -> Tensor:
    return values_nd.view(*given.shape[:-1], -1)


class Wiring:
    """The model must compute in float32, and be `ungrouped`."""

    def __init__(self, engine: Engine, graph: Graph, layout: BlockLayout) -> None:
        self.engine, self.graph = engine, graph
        self.blocks = [
            _Block(engine.adapter, layer, layout, not graph.of_nodes) for layer in range(graph.n_layers)
        ]

    @property
    def shares_scales(self) -> bool:
        """Whether a head that nothing reads can still matter, by the norm that follows its layer's attention."""
        return any(each.eps is not None for each in self.blocks)

    @contextmanager
    def carrying(self, flow: Flow) -> Iterator[None]:
        """The engine's passes then take every destination's input from `flow`, and give it every source's output."""
        with ExitStack() as stack:
            for layer, each in enumerate(self.blocks):
                forward = partial(self._forward, flow, layer, each.block.forward)
                stack.enter_context(replaced(each.block, "forward", forward))
            yield

    def _forward(self, flow: Flow, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        block, stream = self.blocks[layer], args[0] if args else kwargs.pop("hidden_states")
        if not layer:
            flow.start(stream.flatten(0, -2))
        if 2 * layer in flow.idle:
            flow.pass_over(self.graph.n_heads)
        else:
            z = block.attend(
                flow.read(2 * layer), lambda own: forward(own.view_as(stream), *args[1:], **kwargs)
            )
            flow.write(block.heads(z, flow.by_head))
        if 2 * layer + 1 in flow.idle:
            flow.pass_over(1)
        else:
            flow.write(block.mlp(flow.read(2 * layer + 1)))
        if layer == len(self.blocks) - 1:  # no other block reads what it is given
            stream = flow.read(2 * layer + 2).view_as(stream).to(block.device)
        extras = self.engine.hooks.extra_outputs
        return stream if extras is None else (stream, *[None] * extras)
