"""Two ways to lay out many sequences for the model. In both, each token has a slot in one flat list."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..model.adapters import Adapter
from ..model.devices import runs_ahead, to_device
from ..model.families import sliding_window
from ..model.tree_masks import additive_mask
from .caches import add_layers, new_cache, no_cache, rearrange, taking


class Step(NamedTuple):
    """One call of the model."""

    inputs_bt: np.ndarray
    options: dict[str, Any]
    slots: np.ndarray
    """The slot of each input, flattened, or -1 for padding."""


class Batch(ABC):
    """The first sequences are the prompts. Any others continue a prompt, their owner, and take its edits.

    `forks` has, for each prompt that will be edited, the first position at which it may be. With `cached`,
    keys and values are kept, for the tokens that `extend` adds.
    """

    slots: list[np.ndarray]
    """For each sequence, the slot of each of its tokens."""
    size: int

    def __init__(
        self,
        adapter: Adapter,
        sequences: Sequence[np.ndarray],
        forks: Mapping[int, int] | None = None,
        owners: Sequence[int] | None = None,
        cached: bool = False,
    ) -> None:
        self.adapter, self.sequences, self.forks, self.cached = adapter, list(sequences), forks or {}, cached
        self.owners = owners or range(len(sequences))
        self.members: dict[int, list[int]] = defaultdict(list)
        """Each prompt's sequences."""
        for index, owner in enumerate(self.owners):
            self.members[owner].append(index)
        self.cache: Any = None
        self.extended: list[int] | None = None
        """The sequences that have just had a token added."""
        self.kept: dict[Any, Any] = {}
        """What the engine has computed once for all of the batch's runs."""
        self._lay_out()

    def step(self) -> Step:
        """The call that computes the tokens just added; or if none has been, all."""
        if self.extended is not None:
            return self._next_step(self.extended)
        self.cache = new_cache() if self.cached else None
        return self._first_step()

    def cut(self, index: int, length: int) -> None:
        """Keep only the start of a sequence. Call it before any is extended."""
        self.sequences[index], self.slots[index] = self.sequences[index][:length], self.slots[index][:length]

    def extend(self, indices: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """Add a token to each of some sequences, and return their slots. One left out cannot go on later."""
        added = self.size + np.arange(len(indices))
        for index, token, slot in zip(indices, tokens, added, strict=True):
            self.sequences[index] = np.append(self.sequences[index], np.int32(token))
            self.slots[index] = np.append(self.slots[index], slot)
        self.size, self.extended = self.size + len(indices), list(indices)
        return added

    def unedited(self) -> tuple[Self, np.ndarray]:
        """A batch with each distinct sequence once, and for each slot of this one, its slot there."""
        distinct = {sequence.tobytes(): sequence for sequence in self.sequences}
        base = type(self)(self.adapter, list(distinct.values()), cached=self.cached)
        paths, sources = dict(zip(distinct, base.slots, strict=True)), np.zeros(self.size, int)
        for sequence, slots in zip(self.sequences, self.slots, strict=True):
            sources[slots] = paths[sequence.tobytes()]
        return base, sources

    def ancestors(self, slots: np.ndarray) -> list[np.ndarray]:
        """For each of some slots, those of its sequence up to it."""
        holders, ends = np.zeros((2, self.size), int)
        for index, path in enumerate(self.slots):
            holders[path], ends[path] = index, np.arange(len(path)) + 1
        return [self.slots[holders[slot]][: ends[slot]] for slot in slots]

    @abstractmethod
    def borrow_layers(self, cache: Any, sources: np.ndarray, n_layers: int) -> None:
        """Fill the cache's first layers, which were skipped, from that of the `unedited` batch."""

    @abstractmethod
    def _lay_out(self) -> None: ...

    @abstractmethod
    def _first_step(self) -> Step: ...

    @abstractmethod
    def _next_step(self, indices: list[int]) -> Step: ...

    def _unmasked(self, inputs_bt: np.ndarray, slots: np.ndarray) -> Step:
        """Given a mask, or no cache, transformers reads the device to learn whether it needs a mask."""
        waits = self.cache is None and runs_ahead(self.adapter.device)
        return Step(inputs_bt, {"cache": no_cache() if waits else self.cache}, slots)

    def _on_device(self, values: np.ndarray) -> Tensor:
        return to_device(values, self.adapter.device)


def _padded(rows: Sequence[np.ndarray], filler: int) -> np.ndarray:
    out = np.full((len(rows), max(map(len, rows))), filler, rows[0].dtype)
    for line, row in zip(out, rows, strict=True):
        line[: len(row)] = row
    return out


class PlainBatch(Batch):
    """Sequences side by side, padded on the right, where no earlier token of a causal model can see it.

    That needs no mask, and so runs on the fused kernels.
    """

    def _lay_out(self) -> None:
        self.length = max(map(len, self.sequences))
        self.slots = [i * self.length + np.arange(len(each)) for i, each in enumerate(self.sequences)]
        self.size = len(self.sequences) * self.length
        self._in_cache: list[int] | None = None

    def borrow_layers(self, cache: Any, sources: np.ndarray, n_layers: int) -> None:
        add_layers(self.cache, cache, n_layers, taking(sources[:: self.length] // self.length))

    def _first_step(self) -> Step:
        return self._whole(range(len(self.sequences)))

    def _whole(self, indices: Sequence[int]) -> Step:
        inputs = _padded([self.sequences[i] for i in indices], 0)
        slots = _padded([self.slots[i] for i in indices], -1).ravel()
        if self.adapter.layouts[0].packs and runs_ahead(self.adapter.device):
            return self._unmasked(inputs, slots)
        ones = torch.ones(inputs.shape, dtype=torch.long, device=self.adapter.device)
        return Step(inputs, {"attention_mask": ones, "cache": self.cache}, slots)

    def _next_step(self, indices: list[int]) -> Step:
        """The cache is moved to the right, as transformers pads when it generates. A gap would shift windows."""
        if not self.cached:
            return self._whole(indices)
        lengths = np.array([len(self.sequences[i]) for i in indices])
        if self._in_cache is None:
            columns = np.maximum(np.arange(self.length) - (self.length - lengths[:, None] + 1), 0)
            take = taking(np.array(indices)[:, None], slice(None), columns)
            rearrange(self.cache, lambda states: take(states).transpose(1, 2))
        elif indices != self._in_cache:
            rearrange(self.cache, taking(np.array([self._in_cache.index(i) for i in indices])))
        self._in_cache, self.length = indices, self.length + 1
        options = {
            "attention_mask": self._on_device(
                np.arange(self.length) >= self.length - lengths[:, None]
            ).long(),
            "position_ids": self._on_device(lengths[:, None] - 1),
            "cache": self.cache,
        }
        inputs = np.array([self.sequences[i][-1:] for i in indices])
        return Step(inputs, options, np.array([self.slots[i][-1] for i in indices]))


class TreeBatch(Batch):
    """A prefix tree packed into one sequence: a slot for each distinct prefix, which sees its ancestors.

    From its fork on, a prompt shares slots only with its own continuations.
    """

    def _lay_out(self) -> None:
        nodes: dict[tuple[int, int, int | None], int] = {}  # (parent, token, owner at a fork) to slot
        self.slots = []
        for sequence, owner in zip(self.sequences, self.owners, strict=True):
            path, slot, fork = [], -1, self.forks.get(owner)
            for position, token in enumerate(sequence.tolist()):
                slot = nodes.setdefault((slot, token, owner if position == fork else None), len(nodes))
                path.append(slot)
            self.slots.append(np.array(path))
        self.size = len(nodes)
        self.tokens = np.array([token for _, token, _ in nodes], np.int32)
        self.positions, self.holders = np.zeros((2, self.size), np.int64)
        """For each slot, its position, and a sequence that holds it."""
        for index, path in enumerate(self.slots):
            self.positions[path], self.holders[path] = np.arange(len(path)), index

    def extend(self, indices: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        self.tokens = np.append(self.tokens, np.array(tokens, np.int32))
        self.positions = np.append(self.positions, [len(self.slots[index]) for index in indices])
        self.holders = np.append(self.holders, indices)
        return super().extend(indices, tokens)

    def borrow_layers(self, cache: Any, sources: np.ndarray, n_layers: int) -> None:
        add_layers(self.cache, cache, n_layers, taking(slice(None), slice(None), sources))

    def side_by_side(self) -> PlainBatch:
        """After its first call: the same sequences and cache, where each new token attends to one line only."""
        plain = PlainBatch(self.adapter, self.sequences, self.forks, self.owners, cached=True)
        take, plain.cache = taking(slice(None), _padded(self.slots, 0)), self.cache
        rearrange(plain.cache, lambda states: take(states[0]).transpose(0, 1))
        return plain

    def forked(self) -> np.ndarray:
        """For each slot, whether an edit can change it."""
        forks = np.array([self.forks.get(owner, self.size) for owner in self.owners])
        return self.positions >= forks[self.holders]

    def some(self, slots: np.ndarray, earlier: np.ndarray, cache: Any) -> Step:
        """The call that computes `slots`, given a cache that holds the slots `earlier`, in that order."""
        options = {
            "attention_mask": self._mask(slots, np.concatenate([earlier, slots])),
            "position_ids": self._on_device(self.positions[slots])[None],
            "cache": cache,
        }
        return Step(self.tokens[slots][None], options, slots)

    def _first_step(self) -> Step:
        slots = np.arange(self.size)
        if self.positions[-1] == self.size - 1:  # one chain: the model's own causal mask is faster
            return self._unmasked(self.tokens[None], slots)
        return self.some(slots, slots[:0], self.cache)

    def _next_step(self, indices: list[int]) -> Step:
        earlier, added = np.split(np.arange(self.size), [self.size - len(indices)])
        return self.some(added, earlier, self.cache)

    def _mask(self, queries: np.ndarray, keys: np.ndarray) -> Tensor | dict[str, Tensor]:
        """The mask is additive, as eager attention needs, and applies any sliding window itself."""
        adapter = self.adapter
        holders, lines = np.unique(self.holders[queries], return_inverse=True)
        paths = _padded([self.slots[index] for index in holders], -1)
        on_path = paths[:, np.minimum(self.positions[keys], paths.shape[1] - 1)] == keys
        asking, asked = (
            self._on_device(self.positions[queries])[:, None],
            self._on_device(self.positions[keys]),
        )
        sees = self._on_device(on_path)[self._on_device(lines)] & (asked <= asking)

        window = sliding_window(adapter.config)
        if not window or self.positions[queries].max() < window:
            return additive_mask(sees, adapter.dtype)
        near = additive_mask(sees & (asked > asking - window), adapter.dtype)
        if getattr(adapter.config, "layer_types", None):
            return {"full_attention": additive_mask(sees, adapter.dtype), "sliding_attention": near}
        return near
