"""transformers' cache of keys and values. Each is (batch, heads, tokens, head size)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def new_cache() -> Any:
    from transformers import DynamicCache

    return DynamicCache()  # with no config, it drops nothing outside a sliding window


def no_cache() -> Any:
    """An empty cache that stays empty."""
    cache = new_cache()
    cache.update = lambda keys, values, *args, **kwargs: (keys, values)
    return cache


def add_layers(cache: Any, source: Any, n_layers: int, choose: Callable[[Tensor], Tensor]) -> None:
    """Give `cache` what `choose` takes from each of the first layers of `source`."""
    for index, layer in enumerate(source.layers[:n_layers]):
        cache.update(choose(layer.keys), choose(layer.values), index)


def rearrange(cache: Any, change: Callable[[Tensor], Tensor]) -> None:
    for layer in cache.layers:
        layer.keys, layer.values = change(layer.keys), change(layer.values)
