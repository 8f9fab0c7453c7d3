"""Computing in float32, whatever the weights are kept in."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .adapters import Adapter

Buffers = dict[tuple[int, torch.Size, torch.device], Tensor]
SPARE_BYTES = 2e9
"""The most that a check takes for a float32 copy of the weights."""


@contextmanager
def replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Give one module an attribute of its own for a while, such as another `forward`."""
    own = module.__dict__.get(name)
    setattr(module, name, value)
    try:
        yield
    finally:
        delattr(module, name)
        if own is not None:
            setattr(module, name, own)


@contextmanager
def upcast(weights: Iterable[Tensor], buffers: Buffers | None = None) -> Iterator[None]:
    """Hold weights in float32 for a while. `buffers` lets the next block reuse the memory."""
    originals = [(w, w.data) for w in weights if w.is_floating_point() and w.dtype != torch.float32]
    try:
        for index, (weight, data) in enumerate(originals):
            if buffers is None:
                weight.data = data.float()
                continue
            key = index, data.shape, data.device
            if key not in buffers:
                buffers[key] = torch.empty_like(data, dtype=torch.float32)
            weight.data = buffers[key].copy_(data)
        yield
    finally:
        for weight, data in originals:
            weight.data = data


@contextmanager
def in_float32(adapter: Adapter, spare_bytes: float) -> Iterator[None]:
    """Compute in float32. If a copy of the weights would pass `spare_bytes`, one block is held at a time."""
    weights = list(adapter.model.parameters())
    buffers: Buffers = {}

    def run_block(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with upcast(block.parameters(), buffers):
            return forward(*args, **kwargs)

    with ExitStack() as stack:
        if 4 * sum(weight.numel() for weight in weights if weight.dtype != torch.float32) > spare_bytes:
            inner = {id(weight) for block in adapter.blocks for weight in block.parameters()}
            weights = [weight for weight in weights if id(weight) not in inner]
            for block in adapter.blocks:
                stack.enter_context(replaced(block, "forward", partial(run_block, block, block.forward)))
            adapter.widened_by_block = True
            stack.callback(setattr, adapter, "widened_by_block", False)
        stack.enter_context(upcast(weights))
        yield
