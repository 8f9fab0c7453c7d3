"""Computing in float32, whatever the weights are kept in."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .devices import free_bytes
from .offloading import OnDisk
from .widened import Widened

SPARE_BYTES = 2e9
PIECES, LEAST_PIECE, MOST_PIECE = 512, 2**14, 2**22
"""Weights that are not copied are converted so many values at a time: a 512th of them, within these bounds."""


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


def spare_for_edits(device: torch.device) -> float:
    return 0.7 * free_bytes(device)


def _spare_for_checks(device: torch.device) -> float:
    """A check takes none of a GPU's memory for a copy. On a CPU, a small one saves it time."""
    return min(SPARE_BYTES, free_bytes(device) / 4) if device.type == "cpu" else 0


def users_hooks(model: nn.Module) -> list[str]:
    """The modules that have hooks, other than those that transformers adds for itself."""
    return [
        name
        for name, module in model.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not str(getattr(hook, "__module__", "")).startswith("transformers.")
    ]


@contextmanager
def in_float32(model: nn.Module, spare: Callable[[torch.device], float] | None = None) -> Iterator[bool]:
    """Each device holds a float32 copy of its weights, if it has the bytes to `spare`. It gives whether any does.

    The other devices convert their matrices as they use them, which gives the same numbers and takes longer. By
    default nearly all do, unless the model has a user's hook: a weight that it holds changes only with a copy.
    """
    spare = spare or (spare_for_edits if users_hooks(model) else _spare_for_checks)
    narrow = [each for each in model.parameters() if each.is_floating_point() and each.dtype != torch.float32]
    counts = Counter[torch.device]()
    for weight in narrow:
        counts[weight.device] += weight.numel()
    copying = {device for device, count in counts.items() if 4 * count <= spare(device)}
    piece = min(max(counts.total() // PIECES, LEAST_PIECE), MOST_PIECE)
    with ExitStack() as stack:
        stand_ins: dict[int, Tensor] = {}
        for weight in narrow:
            copied = weight.device in copying or weight.ndim < 2 or type(weight) is not nn.Parameter
            if copied and not isinstance(weight, OnDisk):
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.float()
            else:
                stand_ins[id(weight)] = Widened(weight.data, piece)
        for own in (module._parameters for module in model.modules()):
            stack.callback(own.update, dict(own))
            own.update({name: stand_ins.get(id(weight), weight) for name, weight in own.items()})  # type: ignore
        yield bool(copying)
