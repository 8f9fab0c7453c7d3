"""Cutting work into batches, and what to do when one does not fit in memory."""

import gc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ...system.errors import OutOfMemory
from ...system.terminal import say
from ..model.adapters import Adapter
from ..model.devices import free_bytes, is_out_of_memory, runs_ahead
from ..model.tree_masks import BLOCK, MOST_KEYS

T = TypeVar("T")
MOST_BATCHES = 64
"""In a slice, where each has a thread."""
MASKED_COST = 3
"""On a GPU, roughly what attention under a dense mask costs, against as many sums in a matrix product."""


class Sizes(NamedTuple):
    """What each item, in order, would take in a batch."""

    lengths: np.ndarray
    shared: np.ndarray
    """In a tree, how many first tokens it has in common with the item before."""
    new: np.ndarray
    """In a tree, the slots that it adds."""
    copies: np.ndarray
    """In a plain batch, the lines that it takes."""


class Cut(NamedTuple):
    """A batch."""

    items: slice
    packed: bool
    slots: int


def fitting_tokens(adapter: Adapter, further_bytes: int = 0) -> int:
    """What half of the fullest device's free memory holds, as a power of two so that it seldom varies."""
    cache_and_block = adapter.width * (2 * len(adapter.blocks) * adapter.dtype.itemsize + 32 * 4)
    free = min(map(free_bytes, adapter.devices))
    return 2 ** int(np.log2(max(free / 2 / (cache_and_block + further_bytes), 64)))


def default_batch_tokens(adapter: Adapter) -> int:
    """A CPU wants few."""
    fitting = fitting_tokens(adapter)
    if adapter.device.type == "cpu":
        return min(fitting, max(1024, adapter.width, 2**19 // max(adapter.width, 16)))
    return min(fitting, 32_768)


def slice_tokens(adapter: Adapter, generates: bool) -> int:
    """So many can wait between two layers in half of the free memory, with their keys and values if they generate."""
    if not (adapter.offloaded and adapter.stateless):
        return 0
    mask = 4096 if runs_ahead(adapter.device) else 1024
    cache = 2 * len(adapter.blocks) * adapter.key_value_heads * adapter.inner.head_size * generates
    return free_bytes(adapter.device) // 2 // ((4 * adapter.width + mask + cache) * adapter.dtype.itemsize)


class Batcher:
    """A batch has up to `tokens` slots, beyond any start that its prompts share, and at least one prompt.

    When one prompt does not fit, `make_room` may free some memory, and says whether it has.
    """

    def __init__(
        self,
        adapter: Adapter,
        packs: bool,
        tokens: int | None = None,
        most_packed: int | None = None,
        make_room: Callable[[], bool] = lambda: False,
        generates: bool = True,
    ) -> None:
        self.adapter, self.make_room, self.slice_tokens = adapter, make_room, slice_tokens(adapter, generates)
        self.packs, self.tokens = packs, tokens or default_batch_tokens(adapter)
        self._first_tokens = self.tokens
        self.most_packed = most_packed or np.inf
        self.on_cpu, self.width = adapter.device.type == "cpu", max(adapter.width, 256)
        self.fused = getattr(adapter.config, "_attn_implementation", None) == "sdpa"

    def run(
        self,
        sizes: Sizes,
        compute: Callable[[slice, bool], list[T]],
        restart: Callable[[], None] | None = None,
        reached: Callable[[float], None] = lambda _: None,
    ) -> list[T]:
        """Call `compute` with each batch's items and whether to pack them, and join what it returns.

        If memory runs out, slices or batches are halved and that one is tried again. With `restart`, all are.
        `reached` is told how many items are done.
        """
        results: list[T] = []
        done = 0
        while done < len(sizes.lengths):
            cuts = self._slice(sizes, done)
            count, slots = cuts[-1].items.stop - done, sum(cut.slots for cut in cuts)
            try:
                for found in self.adapter.together(
                    [partial(compute, cut.items, cut.packed) for cut in cuts],
                    lambda share, done=done, count=count: reached(done + share * count),
                ):
                    results += found
                reached(done := done + count)
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.adapter.offloaded:
                gc.collect()  # a failed pass and its error refer to each other
            if len(cuts) > 1:
                self.slice_tokens = slots // 2
                say(f"Out of memory: halving slices to {self.slice_tokens:,} tokens.")
            elif count > 1:
                self.tokens = max(min(self.tokens, slots) // 2, 1)
                say(f"Out of memory: halving batches to {self.tokens:,} tokens.")
            elif self.make_room():
                self.tokens = self._first_tokens
            else:
                raise OutOfMemory(
                    f"Out of memory on one prompt of {sizes.lengths[done]:,} tokens. Finished work is kept. Try "
                    "--device cpu; or to extract, a smaller --dtype, --no-predict, --offload or --device-map auto."
                )
            if restart:
                restart()
                results, done = [], 0
        return results

    def _slice(self, sizes: Sizes, start: int) -> list[Cut]:
        """The next batch; or for an offloaded model, those that go through each layer together."""
        cuts, total = list[Cut](), 0
        while start < len(sizes.lengths) and len(cuts) < MOST_BATCHES and total <= self.slice_tokens:
            cut = self.cut(sizes, start)
            if (total := total + cut.slots) > self.slice_tokens and cuts:
                break
            cuts.append(cut)
            start = cut.items.stop
        return cuts

    def cut(self, sizes: Sizes, start: int) -> Cut:
        """The batch that begins with the item `start`.

        A tree saves shared tokens and padding, but attention over n of its slots costs about n / (6 * width) of
        the linear layers. It is packed only where that leaves less work for each token. That n is all of them,
        except for short prompts on a CPU, where a `TreeMask` leaves most out.
        """
        sizes = Sizes(*(each[start : start + self.tokens] for each in sizes))
        longest = np.maximum.accumulate(sizes.lengths)
        padded = longest * np.cumsum(sizes.copies)
        plain = _leading(padded <= self.tokens)
        unpacked = Cut(slice(start, start + plain), False, int(padded[plain - 1]))
        if not self.packs or sizes.shared[0] + sizes.new[0] > self.most_packed:
            return unpacked

        blocks = self.on_cpu and self.fused and longest[plain - 1] + BLOCK <= MOST_KEYS
        pack = min(max(self.width // 2, 640 if blocks else 256), 1024) if self.on_cpu else 4096
        slots = sizes.shared[0] + np.cumsum(np.maximum(sizes.new, 1))
        # A preamble is computed once a batch, so a long one earns a larger batch.
        limit = np.maximum(pack, np.minimum(10 * sizes.shared, sizes.shared + 4 * pack))
        packed = _leading(slots <= np.minimum(limit, sizes.shared + self.tokens).clip(max=self.most_packed))

        tokens, size = np.cumsum(sizes.lengths), slots[packed - 1]
        keys = min(size, longest[packed - 1] + BLOCK) if blocks else size
        attention = keys / (6 * self.width) * (1 if self.on_cpu else MASKED_COST)
        packed_cost = size * (1 + attention) / tokens[packed - 1]
        plain_cost = padded[plain - 1] * (1 + longest[plain - 1] / (12 * self.width)) / tokens[plain - 1]
        return Cut(slice(start, start + packed), True, int(size)) if packed_cost < plain_cost else unpacked


def _leading(fits: np.ndarray) -> int:
    """How many first items fit. The first always does."""
    return 1 + int(np.logical_and.accumulate(fits[1:]).sum())
