"""A model whose layers stay in their checkpoint, and are loaded one at a time."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...system.errors import ModelError
from .devices import COPY_IN_BACKGROUND, pinned, to_device
from .families import stack_path
from .turns import take_turns, wait_for

T = TypeVar("T")
ATTRIBUTE = "_midstream_layers"


class Place(NamedTuple):
    """Where a weight is kept."""

    file: str
    name: str
    dtype: torch.dtype
    """What it is loaded as."""

    def shape(self) -> torch.Size:
        with safe_open(self.file, "pt", backend="pread") as file:
            return torch.Size(file.get_slice(self.name).get_shape())

    def read(self, device: torch.device) -> Tensor:
        """Into the host's memory, on its way to `device`."""
        # On Windows, a mapped file is charged to the memory.
        with safe_open(self.file, "pt", backend="pread" if sys.platform == "win32" else "mmap") as file:
            kept = file.get_tensor(self.name)
            if device.type in COPY_IN_BACKGROUND:
                return pinned(kept.to(self.dtype), device)
            # NumPy asks for huge pages, which take a third of the time to fill.
            room = torch.from_numpy(np.empty(kept.numel() * self.dtype.itemsize, np.uint8))
            return room.view(self.dtype).view(kept.shape).copy_(kept)


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        found = os.stat(file)
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns


class Layers:
    """The one layer that is on the device. The next is read meanwhile."""

    def __init__(self, count: int, device: torch.device, scratch: TemporaryDirectory[str]) -> None:
        self.places, self.device, self._scratch = [list[Place]() for _ in range(count)], device, scratch
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._reader = ThreadPoolExecutor(1, "midstream-layers")
        self._coming: dict[int, Future[list[Tensor]]] = {}
        self._loaded: dict[int, list[Tensor]] = {}

    def add(self, layer: int, place: Place) -> Callable[[], Tensor]:
        """It gives the function that fetches the weight."""
        self._stamps.setdefault(place.file, _stamp(place.file))
        self.places[layer].append(place)
        return partial(self._take, layer, len(self.places[layer]) - 1)

    def _take(self, layer: int, number: int) -> Tensor:
        if layer not in self._loaded and not wait_for(layer):
            self._load(layer)
        return self._loaded[layer][number]

    def together(
        self, calls: Sequence[Callable[[], T]], reached: Callable[[float], None] = lambda _: None
    ) -> list[T]:
        """Make calls of the model, with each layer loaded once for all. `reached` gets the share of the layers done."""

        def load(layer: int) -> None:
            reached(layer / len(self.places))
            self._load(layer)

        return take_turns(calls, load, self.device.type == "cpu")

    def _load(self, layer: int) -> None:
        self._loaded.clear()
        for other in self._coming.keys() - {layer}:
            self._coming.pop(other).exception()
        read = self._coming.pop(layer).result() if self._coming else self._read(layer)
        self._loaded[layer] = [to_device(each, self.device) for each in read]
        following = (layer + 1) % len(self.places)
        self._coming[following] = self._reader.submit(self._read, following)

    def _read(self, layer: int) -> list[Tensor]:
        try:
            return [place.read(self.device) for place in self.places[layer]]
        finally:
            for file in {place.file for place in self.places[layer]}:
                if _stamp(file) != self._stamps[file]:
                    raise ModelError(f"The model's file {file} has changed since the run began.")


class OnDisk(Tensor):
    """Stands for a weight. Any operation on it has its layer loaded first."""

    fetch: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, fetch: Callable[[], Tensor]) -> Self:  # type: ignore
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)  # type: ignore
        self.fetch = fetch
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        if func is torch.ops.aten.detach.default:
            return OnDisk(args[0], args[0].device, args[0].fetch)
        args, kwargs = tree_map_only(OnDisk, lambda each: each.fetch(), (args, kwargs or {}))
        return func(*args, **kwargs)


def layers_of(model: nn.Module) -> Layers | None:
    return getattr(model, ATTRIBUTE, None)


def load_offloaded(
    skeleton: Any, dtype: torch.dtype, device: torch.device, converts: bool, load: Callable[..., Any]
) -> Any:
    """`load` takes options of `from_pretrained`, which says where each layer's weights are kept.

    It rewrites those that it has to convert, such as a mixture's experts, into a temporary folder.
    """
    path = stack_path(skeleton, skeleton.config.get_text_config().num_hidden_layers)
    scratch = TemporaryDirectory(prefix="midstream-layers-")
    with _passing_through(converts):
        model = load(device_map=_device_map(skeleton, path, device), offload_folder=scratch.name)
    index, blocks, wider = _take_index(model), model.get_submodule(path), model._get_dtype_plan(dtype)
    layers, made = Layers(len(blocks), device, scratch), dict[Place, nn.Parameter]()
    for layer, block in enumerate(blocks):
        for name, weight in list(block.named_parameters(f"{path}.{layer}", remove_duplicate=False)):
            own = next((wide for part, wide in wider.items() if fnmatchcase(name, f"*{part}*")), None)
            kept = index[name]
            place = Place(kept["safetensors_file"], kept["weight_name"], own or getattr(torch, kept["dtype"]))
            if (shape := place.shape()) != weight.shape:
                raise ModelError(
                    f"The checkpoint's {name} has the shape {list(shape)}, and its config needs {list(weight.shape)}."
                )
            if place not in made:  # two layers can share one
                if weight.ndim < 2:
                    values = place.read(device).to(device)
                else:
                    values = OnDisk(weight.to(place.dtype), device, layers.add(layer, place))
                made[place] = nn.Parameter(values, requires_grad=False)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[place])
    setattr(model, ATTRIBUTE, layers)
    return model


@contextmanager
def _passing_through(converts: bool) -> Iterator[None]:
    """If transformers `converts` the dtype it reads every weight, and would keep all mapped. accelerate would warn."""
    from transformers import modeling_utils

    def unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | {"backend": "pread"})

    with (
        patch.object(modeling_utils, "safe_open", unmapped if converts else safe_open),
        patch.object(logging.getLogger("accelerate.big_modeling"), "disabled", True),
    ):
        yield


def _device_map(skeleton: nn.Module, path: str, device: torch.device) -> dict[str, Any]:
    """accelerate takes no entry that lies within another, so all that is beside the layers is named."""
    places: dict[str, Any] = {}
    steps = path.split(".")
    for depth, step in enumerate(steps):
        owner = skeleton.get_submodule(".".join(steps[:depth]))
        for name in {*owner._modules, *owner._parameters, *owner._buffers} - {step}:
            places[".".join([*steps[:depth], name])] = device
    return places | {path: "disk"}


def _take_index(model: Any) -> dict[str, dict[str, str]]:
    """From accelerate's hooks, which are removed: they would load each weight for each batch."""
    from accelerate.hooks import remove_hook_from_module

    hooked = [module for module in model.modules() if hasattr(module, "_hf_hook")]
    index = next(each._hf_hook.weights_map.dataset.index for each in hooked if each._hf_hook.offload)
    for module in hooked:
        module._hf_hook.offload = False  # or it would put the buffers back where they began
        del remove_hook_from_module(module).forward
    return index
