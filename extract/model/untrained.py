"""Untrained weights that are the same on any processor.

torch's generator gives the same bits everywhere, but turns them into normal and uniform values with whichever
vector instructions there are, and those round differently. Here that step uses only exactly rounded arithmetic.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

LEVELS, GROUP, AT_ONCE = 2**16, 16, 2**22
THROUGH_FLOAT64 = {"log", "log1p", "exp", "expm1", "erfinv", "softplus", "pow", "sin", "cos"}
"""What initialisers do with their draws. Processors differ in the last bit, which rounding from float64 drops."""


class Draw(NamedTuple):
    seed: int
    portable: bool = True
    """False for torch's own kernels, from which some stored runs have their weights."""


@contextmanager
def drawing(draw: Draw) -> Iterator[None]:
    """Models that are built meanwhile get their weights from it, on the CPU. No generator is left changed."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        _Portable() if draw.portable else nullcontext(),
    ):
        torch.default_generator.manual_seed(draw.seed)  # torch.manual_seed would reseed every GPU too
        yield


class _Portable(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "randn":
            return _fill(func(*args, **kwargs | {"device": "meta"}), _normal)
        if name in ("normal_", "uniform_") and not args[0].is_meta:
            first, second = (*args[1:], *(0.0, 1.0)[len(args) - 1 :])
            if name == "normal_":
                return _fill(args[0], lambda count: _normal(count) * second + first)
            return _fill(args[0], lambda count: _uniform(count) * (second - first) + first)
        if (
            name.rstrip("_") in THROUGH_FLOAT64
            and isinstance(args[0], Tensor)
            and args[0].is_floating_point()
        ):
            found = func(args[0].double(), *args[1:], **kwargs)
            return args[0].copy_(found) if name.endswith("_") else found.to(args[0].dtype)
        return func(*args, **kwargs)


def _fill(target: Tensor, draw: Callable[[int], np.ndarray]) -> Tensor:
    flat = torch.empty(target.numel(), dtype=target.dtype)
    for part in flat.split(AT_ONCE):
        part.copy_(torch.from_numpy(draw(len(part))))
    return flat.view(target.shape) if target.is_meta else target.copy_(flat.view(target.shape))


def _uniform(count: int) -> np.ndarray:
    return torch.rand(count, dtype=torch.float32).numpy()


def _normal(count: int) -> np.ndarray:
    """Box and Muller's, from tables. It takes its bits as torch does, and so gives nearly torch's values."""
    whole = count - count % GROUP
    values = _in_groups(_uniform(count)[:whole])
    if whole == count:
        return values
    return np.append(values[: max(count - GROUP, 0)], _in_groups(_uniform(GROUP)))[:count]


def _in_groups(uniform: np.ndarray) -> np.ndarray:
    radii, cosines, sines = _tables()
    levels = (uniform * LEVELS).astype(np.uint16).reshape(-1, 2, GROUP // 2)
    radius, angle = radii.take(levels[:, 0]), levels[:, 1]
    return np.stack([radius * cosines.take(angle), radius * sines.take(angle)], 1).ravel()


@cache
def _tables() -> np.ndarray:
    middles = (np.arange(LEVELS) + 0.5) / LEVELS
    angles = 2 * np.pi * middles
    return np.array([np.sqrt(-2 * np.log1p(-middles)), np.cos(angles), np.sin(angles)], np.float32)
