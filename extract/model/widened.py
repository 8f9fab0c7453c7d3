"""A 16-bit weight that acts as a float32 one, with no float32 copy of it."""

from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .offloading import OnDisk

VIEWS = {
    "t",
    "transpose",
    "permute",
    "select",
    "slice",
    "detach",
    "alias",
    "view",
    "expand",
    "squeeze",
    "unsqueeze",
}
COLUMNS = 16
"""A piece has a multiple of this many, since kernels are quicker on aligned rows."""


class Product(NamedTuple):
    """Where an operation has its arguments."""

    weight: int
    outputs: int
    """The weight's dimension that becomes the result's last."""
    bias: int | None = None


PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "matmul"), Product(1, -1)),
    **dict.fromkeys(("linear", "_linear_pointwise"), Product(1, 0, bias=2)),
    "addmm": Product(2, -1, bias=0),
}


class Widened(Tensor):
    """A product converts about `piece` of its values at a time, and an embedding only the rows that it takes.

    Any other operation converts all of it, for as long as that lasts. A backward pass does the same, since
    what autograd keeps is this and not a copy.
    """

    stored: Tensor
    piece: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore

    @staticmethod
    def __new__(cls: Any, stored: Tensor, piece: int) -> Self:  # type: ignore
        self = Tensor._make_wrapper_subclass(  # type: ignore
            cls,
            stored.shape,
            stored.stride(),
            stored.storage_offset(),
            dtype=torch.float32,
            device=stored.device,
        )
        self.stored, self.piece = stored, piece
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in VIEWS and func is not torch.ops.aten.view.dtype:
            return Widened(func(args[0].stored, *args[1:], **kwargs), args[0].piece)
        if name == "embedding":
            return func(args[0].stored, *args[1:], **kwargs).float()
        if name == "_grouped_mm" and isinstance(args[1], Widened) and (args[0].ndim, args[1].ndim) == (2, 3):
            return _by_expert(*args[:3])
        if (product := PRODUCTS.get(name)) and isinstance(args[product.weight], Widened):
            return _in_pieces(func, product, args, kwargs)
        args, kwargs = tree_map_only(Widened, lambda each: each.stored.float(), (args, kwargs))
        return func(*args, **kwargs)


def _in_pieces(func: Any, product: Product, args: Any, kwargs: dict[str, Any]) -> Tensor:
    weight, own = args[product.weight], list(args)
    count = weight.shape[product.outputs]
    step = max(weight.piece * count // weight.numel() // COLUMNS, 1) * COLUMNS
    result = torch.empty(0)
    for start in range(0, count, step):
        size = min(step, count - start)
        own[product.weight] = weight.stored.narrow(product.outputs, start, size).float()
        if product.bias is not None and product.bias < len(args) and args[product.bias] is not None:
            own[product.bias] = args[product.bias].narrow(-1, start, size)
        part = func(*own, **kwargs)
        if size == count:
            return part
        result = result if start else part.new_empty(*part.shape[:-1], count)
        result[..., start : start + size] = part
    return result


def _by_expert(inputs_nd: Tensor, weights_edo: Widened, ends_e: Tensor) -> Tensor:
    """Each expert has the inputs up to its end. Those that have none are not converted."""
    result = inputs_nd.new_zeros(len(inputs_nd), weights_edo.shape[-1])
    for expert, (start, end) in enumerate(pairwise([0, *ends_e.tolist()])):
        if end > start:
            result[start:end] = inputs_nd[start:end] @ weights_edo.stored[expert].float()
    return result


def as_stored(weight: Tensor) -> Tensor:
    stored = weight.stored if isinstance(weight, Widened) else weight
    return stored.fetch() if isinstance(stored, OnDisk) else stored
