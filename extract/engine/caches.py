"""transformers' cache of keys and values. Each is (batch, heads, tokens, head size)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.devices import to_device


def new_cache() -> Any:
    from transformers import DynamicCache

    return DynamicCache()  # with no config, it drops nothing outside a sliding window


def no_cache() -> Any:
    """An empty cache that stays empty."""
    cache = new_cache()
    cache.update = lambda keys, values, *args, **kwargs: (keys, values)
    return cache


def taking(*index: np.ndarray | slice) -> Callable[[Tensor], Tensor]:
    """A function that indexes a layer's keys or values. The index is sent to each device once."""
    sent: dict[torch.device, tuple[Tensor | slice, ...]] = {}

    def take(states: Tensor) -> Tensor:
        if (device := states.device) not in sent:
            sent[device] = tuple(
                each if isinstance(each, slice) else to_device(each, device) for each in index
            )
        return states[sent[device]]

    return take


def add_layers(cache: Any, source: Any, n_layers: int, choose: Callable[[Tensor], Tensor]) -> None:
    """Give `cache` what `choose` takes from each of the first layers of `source`."""
    for index, layer in enumerate(source.layers[:n_layers]):
        cache.update(choose(layer.keys), choose(layer.values), index)


def rearrange(cache: Any, change: Callable[[Tensor], Tensor]) -> None:
    for layer in cache.layers:
        layer.keys, layer.values = change(layer.keys), change(layer.values)
