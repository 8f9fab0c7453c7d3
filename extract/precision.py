"""Computing in float32, whatever the weights are kept in, and doing so quickly on a CPU."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .subject import Subject

Buffers = dict[tuple[int, torch.Size, torch.device], Tensor]


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = module.__dict__.get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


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
def in_float32(subject: Subject, spare_bytes: float) -> Iterator[None]:
    """Compute in float32. If a copy of the weights would pass `spare_bytes`, one block is held at a time."""
    weights = list(subject.model.parameters())
    buffers: Buffers = {}

    def run_block(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with upcast(block.parameters(), buffers):
            return forward(*args, **kwargs)

    with ExitStack() as stack:
        if 4 * sum(weight.numel() for weight in weights) > spare_bytes:
            inner = {id(weight) for block in subject.blocks for weight in block.parameters()}
            weights = [weight for weight in weights if id(weight) not in inner]
            for block in subject.blocks:
                stack.enter_context(replaced_forward(block, partial(run_block, block, block.forward)))
        stack.enter_context(upcast(weights))
        yield


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.dtype == module.weight.dtype == torch.float32 and inputs.numel() >= 16 * inputs.shape[-1]:
        return torch.ops.mkldnn._linear_pointwise(inputs, module.weight, module.bias, "none", [], "")  # type: ignore
    return nn.functional.linear(inputs, module.weight, module.bias)


@contextmanager
def inference(subject: Subject) -> Iterator[None]:
    """No gradients and no dropout, with the model left as it was afterwards.

    On x86, float32 linear layers go through oneDNN. torch's default, MKL, runs at under half that
    speed on AMD processors.
    """
    modules = list(subject.model.modules())
    modes = [module.training for module in modules]
    one_dnn = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    with torch.no_grad(), ExitStack() as stack:
        for module in modules:
            plain = type(module) is nn.Linear and "forward" not in module.__dict__
            if one_dnn and plain and module.weight.is_cpu and not subject.is_toy:
                stack.enter_context(replaced_forward(module, partial(_linear, module)))
        try:
            subject.model.eval()
            yield
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
