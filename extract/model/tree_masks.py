"""Attention over a packed tree on a CPU, without the sums that its mask would throw away."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

BLOCK = 32
"""Queries that attend together. Neighbours in a tree have nearly the same ancestors."""
MOST_KEYS = 128
"""If a block sees more, copying them out costs more than it saves."""


class TreeMask(Tensor):
    """An additive mask (1, 1, queries, keys) under which each block of queries attends only to the keys that it sees.

    To any function but torch's attention it is a plain tensor.
    """

    seen_bk: Tensor
    """For each block, the keys that it sees, and then others to fill the line."""
    within_b1qk: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


def additive_mask(visible_qk: Tensor, dtype: torch.dtype) -> Tensor:
    mask = _additive(visible_qk, dtype)[None, None]
    if not mask.is_cpu or len(visible_qk) < 2 * BLOCK:
        return mask
    blocks_bqk = pad(visible_qk, (0, 0, 0, -len(visible_qk) % BLOCK)).unflatten(0, (-1, BLOCK))
    wanted_bk = blocks_bqk.any(1)
    n_keys = int(wanted_bk.sum(1).max())
    if n_keys > min(MOST_KEYS, visible_qk.shape[1] // 2):
        return mask
    tree = mask.as_subclass(TreeMask)
    tree.seen_bk = wanted_bk.argsort(dim=1, descending=True, stable=True)[:, :n_keys]
    tree.within_b1qk = _additive(blocks_bqk.take_along_dim(tree.seen_bk[:, None], 2), dtype)[:, None]
    return tree


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: TreeMask, *args: Any, **kwargs: Any
) -> Tensor:
    """Each is (1, heads, tokens, size). The blocks become the lines of a batch."""
    n_queries, n_blocks = query.shape[-2], len(attn_mask.seen_bk)
    if query.ndim != 4 or (len(query), 1, n_queries, key.shape[-2]) != attn_mask.shape:
        return scaled_dot_product_attention(query, key, value, attn_mask.to(query.dtype), *args, **kwargs)

    def in_blocks(states: Tensor, tokens: Tensor) -> Tensor:
        return states[0].transpose(0, 1).index_select(0, tokens).unflatten(0, (n_blocks, -1)).transpose(1, 2)

    asking, seen = torch.arange(n_blocks * BLOCK).clamp(max=n_queries - 1), attn_mask.seen_bk.flatten()
    states = in_blocks(query, asking), in_blocks(key, seen), in_blocks(value, seen)
    found = scaled_dot_product_attention(*states, attn_mask.within_b1qk.to(query.dtype), *args, **kwargs)
    return found.transpose(1, 2).flatten(0, 1)[:n_queries].transpose(0, 1)[None]
