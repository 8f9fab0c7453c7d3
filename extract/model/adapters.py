"""A loaded model, with the places where midstream attaches to it."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from ...system.errors import ModelError
from .families import Layout, find_stack, layouts


@dataclass
class Subject:
    model: Any
    family: str
    config: Any
    """The text model's config. A toy model has none."""
    blocks: list[nn.Module]
    norm: nn.Module | None
    head: Any
    candidates: list[Layout]
    """The self-checks keep the one that is right."""
    _thread: threading.local = field(default_factory=threading.local)
    _gathering: bool = False

    @classmethod
    def of(cls, model: Any) -> "Subject":
        config = model.config.get_text_config() if hasattr(model, "config") else None
        family = config.model_type if config else "toy"
        blocks, norm = find_stack(model)
        if not (candidates := list(layouts(family, config, blocks[0]))):
            raise ModelError(f"The family {family} is not supported: its MLP is not under any usual name.")
        head = model.get_output_embeddings() if config else model.head
        if head is None:
            raise ModelError(f"{type(model).__name__} has no output head. Load it with AutoModelForCausalLM.")
        return cls(model, family, config, blocks, norm, head, candidates)

    @property
    def layout(self) -> Layout:
        return self.candidates[0]

    @property
    def is_toy(self) -> bool:
        return self.config is None

    @property
    def width(self) -> int:
        return self.head.weight.shape[1]

    @property
    def _embedding(self) -> Tensor:
        return (self.model.embed if self.is_toy else self.model.get_input_embeddings()).weight

    @property
    def dtype(self) -> torch.dtype:
        return self._embedding.dtype

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self._embedding.is_meta else self._embedding.device

    @cached_property
    def cache_argument(self) -> str:
        return "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    def __call__(self, tokens_bt: Tensor, slots: Tensor, **options: Any) -> Tensor:
        """The logits at some slots of the flattened batch.

        A toy's tokens are the bits of float32 numbers, and its one logit is its output.
        """
        tokens_bt, self._thread.slots = tokens_bt.to(self.device), slots
        with self.gathering():
            if self.is_toy:
                return self.model(tokens_bt.view(torch.float32).to(self.dtype))[0, :, None]
            return self.model(input_ids=tokens_bt.long(), **{"use_cache": False, **options}).logits[0]

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Give the head only the slots that are wanted. Hold this while several threads run the model."""
        if self._gathering:
            yield
            return
        with self.head.register_forward_pre_hook(
            lambda _, args: args[0].flatten(0, 1)[self._thread.slots][None]
        ):
            self._gathering = True
            try:
                yield
            finally:
                self._gathering = False

    def digest(self) -> str:
        """A checksum of the weights as loaded. Names are left out, since versions rename them."""
        sums = []
        for weight in self.model.parameters():
            if weight.is_meta:
                raise ModelError("Part of the model is offloaded. It must fit in the memory of its devices.")
            data = weight.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy()
            sums.append(xxhash.xxh3_128_digest(data))
        return xxhash.xxh3_128_hexdigest(b"".join(sums))
