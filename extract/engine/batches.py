"""Two ways to run many sequences at once. In both, each token has a slot in one flat list."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.adapters import Subject
from ..model.families import sliding_window
from ..model.precision import quick_halves
from .hooks import Stop

Fork = tuple[int, int]
"""(position, tag): from this position on, a sequence shares slots only with those of the same tag."""


class Batch(ABC):
    slots: list[np.ndarray]
    """For each sequence, the slot of each of its tokens."""
    size: int

    def __init__(self, subject: Subject, sequences: Sequence[np.ndarray]) -> None:
        self.subject, self.sequences = subject, list(sequences)

    @abstractmethod
    def logits(self, slots: np.ndarray, *, extendable: bool = False) -> Tensor:
        """Run the model, and unembed these slots only: (slots, vocabulary)."""

    @abstractmethod
    def extend(self, indices: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """Append a token to each of some sequences, and return the logits after it."""

    def run(self) -> None:
        """Run the model for its hooks alone, which may stop it early."""
        with suppress(Stop):
            self.logits(np.zeros(1, int))

    def _call(self, tokens_bt: np.ndarray, slots: np.ndarray, **options: Any) -> Tensor:
        with quick_halves(self.subject):
            return self.subject(torch.from_numpy(tokens_bt), torch.from_numpy(slots), **options)

    def _append(self, indices: Sequence[int], tokens: Sequence[int]) -> None:
        for index, token in zip(indices, tokens, strict=True):
            self.sequences[index] = np.append(self.sequences[index], np.int32(token))


class PlainBatch(Batch):
    """Sequences side by side, padded on the right, where no earlier token of a causal model can see it."""

    def __init__(self, subject: Subject, sequences: Sequence[np.ndarray]) -> None:
        super().__init__(subject, sequences)
        self.tokens = np.zeros((len(sequences), max(map(len, sequences))), np.int32)
        for line, sequence in zip(self.tokens, sequences, strict=True):
            line[: len(sequence)] = sequence
        self.slots = [i * self.tokens.shape[1] + np.arange(len(each)) for i, each in enumerate(sequences)]
        self.size = self.tokens.size

    def logits(self, slots: np.ndarray, *, extendable: bool = False) -> Tensor:
        return self._call(self.tokens, slots, attention_mask=self._all_ones())

    def extend(self, indices: Sequence[int], tokens: Sequence[int]) -> Tensor:
        self._append(indices, tokens)
        again = PlainBatch(self.subject, [self.sequences[index] for index in indices])
        return again.logits(np.array([slots[-1] for slots in again.slots]))

    def _all_ones(self) -> Tensor:
        return torch.ones(self.tokens.shape, dtype=torch.long, device=self.subject.device)


class TreeBatch(Batch):
    """A prefix tree packed into one sequence: a slot for each distinct prefix, which sees its ancestors."""

    def __init__(
        self, subject: Subject, sequences: Sequence[np.ndarray], forks: Sequence[Fork | None] | None = None
    ) -> None:
        super().__init__(subject, sequences)
        nodes: dict[tuple[int, int, int | None], int] = {}  # (parent, token, tag) to slot
        self.slots = []
        for sequence, fork in zip(sequences, forks or [None] * len(sequences), strict=True):
            path, slot = [], -1
            for position, token in enumerate(sequence.tolist()):
                tag = fork[1] if fork and position == fork[0] else None
                path.append(slot := nodes.setdefault((slot, token, tag), len(nodes)))
            self.slots.append(np.array(path))
        self.size = len(nodes)
        self.parents = [parent for parent, _, _ in nodes]
        self.tokens = np.array([token for _, token, _ in nodes], np.int32)
        self.positions = np.zeros(self.size, np.int64)
        for path in self.slots:
            self.positions[path] = np.arange(len(path))
        self.cache: Any = None

    def logits(self, slots: np.ndarray, *, extendable: bool = False) -> Tensor:
        if extendable:
            from transformers import DynamicCache

            self.cache = DynamicCache()  # with no config, it drops nothing outside a sliding window
        if self.positions[-1] == self.size - 1:  # one chain: the model's own causal mask is faster
            return self._forward(self.tokens, slots, None)
        sees = np.eye(self.size, dtype=bool)
        for slot, parent in enumerate(self.parents):
            if parent >= 0:
                sees[slot, : parent + 1] = sees[parent, : parent + 1]
        return self._forward(self.tokens, slots, sees)

    def extend(self, indices: Sequence[int], tokens: Sequence[int]) -> Tensor:
        self._append(indices, tokens)
        sees = np.zeros((len(indices), self.size + len(indices)), bool)
        for line, index in enumerate(indices):
            self.slots[index] = np.append(self.slots[index], self.size + line)
            sees[line, self.slots[index]] = True
        self.positions = np.append(self.positions, [len(self.slots[index]) - 1 for index in indices])
        self.size += len(indices)
        return self._forward(np.array(tokens, np.int32), np.arange(len(indices)), sees)

    def _forward(self, tokens: np.ndarray, slots: np.ndarray, sees: np.ndarray | None) -> Tensor:
        positions = self.positions[-len(tokens) :]
        options = (
            {"use_cache": True, self.subject.cache_argument: self.cache} if self.cache is not None else {}
        )
        if sees is not None:
            options["attention_mask"] = self._mask(sees, positions)
            options["position_ids"] = torch.from_numpy(positions)[None].to(self.subject.device)
        return self._call(tokens[None], slots, **options)

    def _mask(self, sees: np.ndarray, positions: np.ndarray) -> Tensor | dict[str, Tensor]:
        """The mask is additive, as eager attention needs, and applies any sliding window itself."""
        subject = self.subject

        def additive(visible: np.ndarray) -> Tensor:
            mask = torch.zeros(visible.shape, dtype=subject.dtype, device=subject.device)
            hidden = torch.from_numpy(~visible).to(subject.device)
            return mask.masked_fill_(hidden, torch.finfo(subject.dtype).min)[None, None]

        window = sliding_window(subject.config)
        if not window or positions.max() < window:
            return additive(sees)
        near = additive(sees & (positions[:, None] - self.positions < window))
        if getattr(subject.config, "layer_types", None):
            return {"full_attention": additive(sees), "sliding_attention": near}
        return near


def make_batch(
    subject: Subject,
    sequences: Sequence[np.ndarray],
    shared: bool,
    forks: Sequence[Fork | None] | None = None,
) -> Batch:
    return TreeBatch(subject, sequences, forks) if shared else PlainBatch(subject, sequences)


def token_budget(subject: Subject, shared: bool) -> int:
    """How many slots a batch should have.

    Attention over a packed tree is dense, and costs about slots / (6 * width) of the linear layers.
    """
    if not shared:
        return max(2048, 2**19 // max(subject.width, 16))
    return min(max(subject.width // 2, 256), 1024) if subject.device.type == "cpu" else 4096
