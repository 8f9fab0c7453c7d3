"""A model with its weights, and the places where midstream attaches to it.

Language models and toys each have an adapter, and the two answer the same questions.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...schemas.kinds import NUMBERS, TEXT, ModelKind
from ...schemas.sites import Site
from ...schemas.units import Inner
from ...system.errors import ModelError
from .families import BlockLayout, Inside, find_stack, inner_shape, listed_layout
from .offloading import layers_of

T = TypeVar("T")


class Adapter(ABC):
    kind: ClassVar[ModelKind]
    is_tiny: ClassVar[bool] = False
    """Whether it is too small to gain from threads or other kernels."""

    def __init__(self, model: Any, family: str, config: Any, embedding: Any, head: Any) -> None:
        self.model, self.family, self.config, self.embedding, self.head = (
            model,
            family,
            config,
            embedding,
            head,
        )
        self.blocks, self.norm = find_stack(model, getattr(config, "num_hidden_layers", None))
        listed = listed_layout(family, config, self.blocks[0])
        self.watched = listed is None
        self.layouts: list[BlockLayout] = [listed] * len(self.blocks) if listed else []
        """For each block. Those of a family that is not listed are filled in by `survey`."""
        self.stateless = not self.watched
        """Whether no module keeps anything from one pass to the next."""
        self.logit_scale: float | None = None
        """What a watched model multiplies its head's output by."""
        self.offloaded = layers_of(model)
        """With --offload, what loads its layers."""
        self._insides: dict[int, Inside] = {}

    def together(
        self, calls: Sequence[Callable[[], T]], reached: Callable[[float], None] = lambda _: None
    ) -> list[T]:
        """Make some calls of the model. If it is offloaded, they share each loading of a layer."""
        if self.offloaded and (self.stateless or len(calls) == 1):
            return self.offloaded.together(calls, reached)
        return [call() for call in calls]

    @property
    def width(self) -> int:
        return self.head.weight.shape[1]

    @cached_property
    def inner(self) -> Inner:
        return inner_shape(self.config.to_dict() if self.config else {}, self.width)

    @property
    def key_value_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.inner.heads

    def inside(self, layer: int) -> Inside:
        if layer not in self._insides:
            self._insides[layer] = Inside.of(self.blocks[layer], self.layouts[layer], self.inner)
        return self._insides[layer]

    def require_editable(self, sites: Iterable[Site]) -> None:
        if any(site.name == "mlp_out" and not self.layouts[site.layer].whole_mlp for site in sites):
            raise ModelError(
                f"mlp_out cannot be edited in this {self.family} model: after its MLP, a layer also scales the stream "
                "or adds an input of its own, and the edit would change that too. Edit resid_post or neurons."
            )

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.embedding.weight.is_meta else self.embedding.weight.device

    @property
    def devices(self) -> set[torch.device]:
        """Several, for a model that is spread."""
        return {self.device, *(weight.device for weight in self.model.parameters() if not weight.is_meta)}

    @property
    def convolves(self) -> bool:
        return any(isinstance(each, torch.nn.Conv1d) for each in self.model.modules())

    @property
    def has_fp8_weights(self) -> bool:
        return any(each.is_floating_point() and each.element_size() == 1 for each in self.model.parameters())

    @abstractmethod
    def forward(self, inputs_bt: Tensor, **options: Any) -> Tensor:
        """The output for each row that the head was given: logits, or a toy's one number."""

    @abstractmethod
    def can_take(self, inputs: np.ndarray) -> bool: ...

    @abstractmethod
    def fixed_inputs(self, length: int) -> np.ndarray:
        """The same arbitrary inputs for any model of this shape, on any machine."""

    @abstractmethod
    def n_readable(self, inputs: np.ndarray) -> int:
        """How many outputs a prompt has to choose from: tokens, or a toy's positions."""


class TextAdapter(Adapter):
    kind = TEXT

    def __init__(self, model: Any) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        if head is None:
            raise ModelError(f"{type(model).__name__} has no output head. Load it with AutoModelForCausalLM.")
        if not all(
            isinstance(getattr(each, "weight", None), Tensor) for each in (head, model.get_input_embeddings())
        ):
            raise ModelError(
                f"{type(model).__name__} is not supported: its embedding or its head is not one matrix."
            )
        super().__init__(model, config.model_type, config, model.get_input_embeddings(), head)

    @cached_property
    def _cache_argument(self) -> str:
        return "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    def forward(self, inputs_bt: Tensor, cache: Any = None, **options: Any) -> Tensor:
        if cache is not None:
            options[self._cache_argument] = cache
        return self.model(input_ids=inputs_bt.long(), use_cache=cache is not None, **options).logits[0]

    def can_take(self, inputs: np.ndarray) -> bool:
        return inputs.min() >= 0 and inputs.max() < len(self.embedding.weight)

    def fixed_inputs(self, length: int) -> np.ndarray:
        """From the first half of the vocabulary, since the end can hold tokens that stand for images."""
        return np.random.RandomState(0).randint(
            max(len(self.embedding.weight) // 2, 1), size=length, dtype=np.int32
        )

    def n_readable(self, inputs: np.ndarray) -> int:
        return len(self.head.weight)


class NumberAdapter(Adapter):
    kind = NUMBERS
    is_tiny = True

    def __init__(self, model: Any) -> None:
        super().__init__(model, "toy", None, model.embed, model.head)

    def forward(self, inputs_bt: Tensor, **options: Any) -> Tensor:
        return self.model(inputs_bt.to(self.dtype))[0, :, None]

    def can_take(self, inputs: np.ndarray) -> bool:
        return len(inputs) <= len(self.model.positions)

    def fixed_inputs(self, length: int) -> np.ndarray:
        return np.random.RandomState(0).uniform(-0.75, 0.75, length).astype(np.float32)

    def n_readable(self, inputs: np.ndarray) -> int:
        return len(inputs)
