"""Changes to how a model attends, which alter no result, and last for a `with` block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...schemas.units import Inner
from .adapters import Adapter
from .devices import fuses_grouped_queries, to_device
from .families import HeadInput, ungrouped_settings


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def showing_patterns(adapter: Adapter) -> Iterator[None]:
    """The fused kernels never form the pattern."""
    with ExitStack() as stack:
        _set(stack, adapter.config, "_attn_implementation", "eager")
        yield


class _RepeatedKeys(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention or not kwargs.get("enable_gqa") or len(args) < 3:
            return func(*args, **kwargs)
        query, *shared = args[:3]
        repeated = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in shared)
        return func(query, *repeated, *args[3:], **kwargs | {"enable_gqa": False})


def staying_fused(adapter: Adapter) -> AbstractContextManager[Any]:
    """Where no fused kernel takes grouped queries, torch would hold heads × length² scores. Repeat the keys."""
    fused = adapter.key_value_heads == adapter.inner.heads or fuses_grouped_queries(
        adapter.device, adapter.dtype
    )
    return nullcontext() if fused else _RepeatedKeys()


@contextmanager
def ungrouped(adapter: Adapter) -> Iterator[None]:
    """Give each head its own copy of its group's keys and values, so that an edit can reach one head alone."""
    with ExitStack() as stack:
        for inside in map(adapter.inside, range(len(adapter.blocks))):
            for source in set(inside.inputs.values()):
                names = [name for name, each in inside.inputs.items() if each == source]
                widen = partial(_for_each_head, source, names, adapter.inner)
                stack.enter_context(source.module.register_forward_hook(widen))
            if inside.attention:
                for name, value in ungrouped_settings(inside.attention, adapter.inner.heads).items():
                    _set(stack, inside.attention, name, value)
        yield


def _for_each_head(
    source: HeadInput, names: list[str], inner: Inner, _: Any, args: Any, output: Tensor
) -> Tensor:
    width = len(names) * inner.width("q")
    if output.shape[-1] == width:
        return output
    taken = torch.zeros(width, dtype=torch.long)
    for name in names:
        taken[source.columns(name, inner, width)] = source.columns(name, inner, output.shape[-1])
    return output[..., to_device(taken, output.device)]
