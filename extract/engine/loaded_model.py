"""A model that stays loaded across calls."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import xxhash

from ...system.errors import InputError, OutOfMemory, first_line
from ..model.adapters import Adapter
from ..model.cpu import quick_linears
from ..model.devices import choose_device, choose_dtype, dtype_name, is_out_of_memory
from ..model.loading import Placement, Source, open_sources
from ..model.numerics import fixed_numerics
from ..model.surroundings import no_hub_kernels, uncompiled_calls
from ..model.survey import survey
from ..model.untrained import Draw
from .decoding import Limits

BEING_EDITED = "_midstream_is_editing"


class LoadedModel:
    """A model to give as `model` to any number of calls. Get one from `load_model`.

    Its weights are loaded and hashed at its first use. Each call checks what it computes.
    """

    def __init__(
        self,
        source: Source,
        dtype: str | None = None,
        device: str | None = None,
        device_map: str | None = None,
        random_seed: int | None = None,
        offload: bool = False,
    ) -> None:
        if offload:
            source.require_offloadable()
        self.source, self.device_map, self.offload = source, device_map, offload
        self._draw = None if random_seed is None else Draw(random_seed)
        self._device = choose_device(device)
        self._dtype = choose_dtype(dtype, source.dtype, self._device)
        self.alterable = source.origin == "memory" or source.trust_remote_code
        """Whether anything but its files can decide what it computes."""
        self._digest: str | None = None
        if source.origin == "memory" and random_seed is None:
            self._module = source.model
            self.require(dtype, device)

    def __repr__(self) -> str:
        return f"<LoadedModel {self.source.name!r}: {self.dtype} on {self.device}>"

    @property
    def model(self) -> Any:
        """The PyTorch module. You can change it, so from now on its weights are hashed at every call."""
        self.alterable = True
        self.source.follow(self._module)
        return self._module

    @property
    def tokenizer(self) -> Any:
        return self.source.tokenizer

    @cached_property
    def _module(self) -> Any:
        return self.source.load(
            Placement(self._dtype, self._device, self.device_map, self.offload), self._draw
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.source.adapt(self._module).dtype if "_module" in vars(self) else self._dtype

    @property
    def device(self) -> torch.device:
        return self.source.adapt(self._module).device if "_module" in vars(self) else self._device

    @property
    def limits(self) -> Limits:
        ends = getattr(getattr(self._module, "generation_config", None), "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), getattr(self.tokenizer, "eos_token_id", None)]
        return Limits({token for token in ends if token is not None}, self.source.shape.context)

    @property
    def is_spread(self) -> bool:
        return self.device_map is not None or len(self.source.adapt(self._module).devices) > 1

    def untrained(
        self, seed: int, dtype: str | None, device: str | None, device_map: str | None
    ) -> "LoadedModel":
        """Placed as this one is, unless a place is named."""
        if not (device or device_map):
            spread = "_module" in vars(self) and self.is_spread
            device_map = self.device_map or ("auto" if spread else None)
        return LoadedModel(
            self.source, dtype or dtype_name(self.dtype), device or str(self.device), device_map, seed
        )

    def has_weights(self, digests: Collection[str]) -> bool:
        """Whether its weights are those of a stored run. An untrained one may be from torch's own kernels."""
        if self._draw and self.weights_digest() not in digests:
            self._draw, self._digest = self._draw._replace(portable=False), None
            del self._module
            gc.collect()  # a spread model refers to itself
        return self.weights_digest() in digests

    def require(
        self, dtype: str | None, device: str | None, tokenizer: Any = None, revision: str | None = None
    ) -> None:
        """Refuse an option that it is too late for."""
        if revision not in (None, self.source.revision) or (
            tokenizer is not None and tokenizer is not self.tokenizer
        ):
            raise InputError(
                "A loaded model is used as it is. Give its revision and tokenizer to load_model."
            )
        other_dtype = dtype is not None and choose_dtype(dtype, None, self.device) != self.dtype
        if other_dtype or (device is not None and choose_device(device).type != self.device.type):
            raise InputError("A model in memory is used as it is. Set its dtype and device yourself.")

    def weights_digest(self) -> str:
        """A checksum of the weights as loaded. Names are left out, since versions rename them."""
        weights = list(self._module.parameters())
        if any(weight.is_meta for weight in weights):
            raise OutOfMemory(
                "Part of the model does not fit in the memory of its devices. To extract, name its checkpoint, "
                "with --offload and no --device-map."
            )
        if self.alterable or not self._digest:
            bits = (
                weight.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy() for weight in weights
            )
            self._digest = xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, bits)))
        return self._digest

    @contextmanager
    def running(self) -> Iterator[Adapter]:
        """No dropout, no gradients for the weights, and fixed numerics. Afterwards all is as it was."""
        model, adapter = self._module, self.source.adapt(self._module)  # its modules may have been replaced
        if hasattr(model, BEING_EDITED):
            raise InputError(
                "The model is inside an `editing` block, and this has to run it without those edits. Do it after "
                "the block; or for more edits, give them all to one block."
            )
        modes = {module: module.training for module in model.modules()}
        trainable = [
            weight for weight in model.parameters() if weight.requires_grad and not weight.is_inference()
        ]
        try:
            model.eval()
            for weight in trainable:
                weight.requires_grad_(False)
            with (
                torch.no_grad(),
                fixed_numerics(adapter.devices, adapter.convolves),
                uncompiled_calls(),
                no_hub_kernels(),
                quick_linears(adapter),
            ):
                if adapter.watched:
                    survey(adapter)
                yield adapter
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(
                f"Out of memory on {adapter.device}: {first_line(error)} Finished work is kept. Try shorter prompts, "
                "as with --window; or a smaller --dtype, another --device, or to extract, --offload."
            ) from None
        finally:
            for module, mode in modes.items():
                module.training = mode
            for weight in trainable:
                weight.requires_grad_(True)


def load_model(
    model: Any,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    dtype: str | None = None,
    device: str | None = None,
    device_map: str | None = None,
) -> LoadedModel:
    """One model, named as for `extract`, that is loaded once however many calls are given it as `model`."""
    if isinstance(model, LoadedModel):
        model.require(dtype, device, tokenizer, revision)
        return model
    sources = open_sources(model, tokenizer=tokenizer, revision=revision, trust_remote_code=trust_remote_code)
    if len(sources) > 1:
        raise InputError(
            f"{model} holds {len(sources)} models. Name the folder of one, such as {sources[0].path}."
        )
    return LoadedModel(sources[0], dtype, device, device_map)
