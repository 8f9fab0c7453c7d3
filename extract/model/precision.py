"""Computing in float32, whatever the weights are kept in, and doing so quickly on a CPU."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .adapters import Subject
from .devices import has_bfloat16

PRODUCTS = (nn.functional.linear, nn.functional.scaled_dot_product_attention, torch.addmm, torch.matmul)
HALVES = (torch.bfloat16, torch.float16)
MIN_ROWS = 16
"""With fewer, a product waits on memory and not on arithmetic."""
WEIGHTS_AT_ONCE = 2**22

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


def _rows(inputs: Tensor) -> int:
    return inputs.numel() // inputs.shape[-1]


class _WideProducts(TorchFunctionMode):
    """Matrix products of 16-bit floats, summed in float32 and then rounded, as torch defines them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in PRODUCTS or not args or args[0].dtype not in HALVES or "out" in kwargs:
            return func(*args, **kwargs)

        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value

        if func is not nn.functional.linear:
            return func(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()}).to(args[0])
        if kwargs or _rows(args[0]) < MIN_ROWS:
            return func(*args, **kwargs)
        # In blocks of output features, so that a float32 copy of a whole unembedding is never made.
        inputs, step = args[0].float(), max(WEIGHTS_AT_ONCE // args[0].shape[-1], 1)
        blocks = zip(*(each.split(step) for each in args[1:] if each is not None), strict=True)
        outputs = [func(inputs, *map(wide, block)).to(args[0]) for block in blocks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


def quick_halves(subject: Subject) -> AbstractContextManager[Any]:
    """On a CPU with no 16-bit arithmetic, torch's own products are several times slower than its float32 ones."""
    native = subject.dtype == torch.float32 or (
        subject.dtype == torch.bfloat16 and has_bfloat16(subject.device)
    )
    return nullcontext() if native or subject.device.type != "cpu" else _WideProducts()


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.dtype == module.weight.dtype == torch.float32 and _rows(inputs) >= MIN_ROWS:
        return torch.ops.mkldnn._linear_pointwise(inputs, module.weight, module.bias, "none", [], "")  # type: ignore
    return nn.functional.linear(inputs, module.weight, module.bias)


@contextmanager
def inference(subject: Subject) -> Iterator[None]:
    """No gradients and no dropout, with the model left as it was afterwards.

    With AVX-512, float32 linear layers go through oneDNN. torch's default, MKL, leaves those instructions
    unused on AMD processors, and runs at under half the speed.
    """
    modules = list(subject.model.modules())
    modes = [module.training for module in modules]
    one_dnn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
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
