"""The engine: one function that runs a batch, with reads, edits and gradients."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...schemas.edits import ONWARD
from ...schemas.sites import Site
from ..model.adapters import Adapter
from ..model.attention import staying_fused
from ..model.cpu import quick_halves
from ..model.devices import to_device
from ..model.precision import replaced
from .batches import Batch, PlainBatch, Step, TreeBatch
from .caches import add_layers, new_cache
from .edits import SiteEdit
from .hooks import Hooks

OUTPUT = Site("output", -1)
"""Read like a site: the logits, or a toy's one number. Only the slots that are read are unembedded."""


class Read(NamedTuple):
    site: Site
    slots: np.ndarray
    """From `Batch.slots`."""
    sink: Callable[[Tensor], None] | None = None
    """If given, it takes the values as soon as they exist, and they are not returned."""


@dataclass(frozen=True)
class Abilities:
    """What the self-checks have found that a model allows."""

    packs: bool = False
    caches: bool = False
    """Whether a plain batch can generate from a cache."""
    exact: bool = False
    """Whether `attn_out` and `mlp_out` can be taken from modules' outputs."""
    skips: bool = True
    """Whether a layer needs nothing from those below it but the stream."""
    most_packed: int | None = None
    """The slots in a tree for which packing has been shown right, where that is limited."""


class Engine:
    def __init__(self, adapter: Adapter, abilities: Abilities) -> None:
        self.adapter, self.abilities, self.hooks = adapter, abilities, Hooks(adapter, abilities.exact)
        self.offloads = False
        """Whether the activations that a backward pass will need wait in the host's memory."""

    def batch(
        self,
        sequences: Sequence[np.ndarray],
        edits: Sequence[SiteEdit] = (),
        *,
        packed: bool = False,
        owners: Sequence[int] | None = None,
        extendable: bool = False,
    ) -> Batch:
        """Lay out sequences so that these edits, or others that start no earlier, reach only their own."""
        forks: dict[int, int] = {}
        for edit in edits:
            forks[edit.prompt] = min(edit.first, forks.get(edit.prompt, ONWARD))
        if packed:
            tree = TreeBatch(self.adapter, sequences, forks, owners, extendable)
            if tree.size <= (self.abilities.most_packed or tree.size):
                return tree
        return PlainBatch(self.adapter, sequences, forks, owners, extendable and self.abilities.caches)

    def run(
        self, batch: Batch, reads: Sequence[Read], edits: Sequence[SiteEdit] = (), grad: bool = False
    ) -> list[Tensor]:
        """The values (slots, width) of each read that has no sink, on the model's device.

        A pattern has a line (heads) for each token that each slot can see, and is read in a batch's first call.
        A site is read after its edits, and the model stops after the last read. Layers below the first edit
        or read run once for each distinct prompt. With `grad`, those layers, and in a tree the tokens before
        each edit, are kept with the batch, so that training on it repeats only what an edit can change.
        """
        self.adapter.require_editable(edit.site for edit in edits)
        if any(edit.first < batch.forks.get(edit.prompt, ONWARD) for edit in edits):
            raise ValueError("An edit starts before those for which its batch was laid out.")
        with self.hooks.attached():
            step = (self._forked_step(batch, reads) if grad else None) or batch.step()
            visitor = _Pass(batch, step, reads, edits)
            with self._skipping_lower_layers(batch, step, visitor, grad), torch.set_grad_enabled(grad):
                self._call(step, visitor)
        if visitor.unread:
            raise LookupError(f"no module of the model gives {visitor.unread.pop().name}")
        return [visitor.found[index] for index, read in enumerate(reads) if not read.sink]

    def _call(self, step: Step, visitor: "_Pass") -> None:
        adapter, inputs = self.adapter, to_device(step.inputs_bt, self.adapter.device)
        saving = saved_tensors_hooks(_offload, _fetch) if self.offloads else nullcontext()
        with (
            self.hooks.visiting(visitor),
            quick_halves(adapter),
            staying_fused(adapter),
            saving,
            suppress(_Stop),
        ):
            visitor.take_output(adapter.forward(inputs, **step.options))

    def _forked_step(self, batch: Batch, reads: Sequence[Read]) -> Step | None:
        """The call for only those slots that an edit can change, if no other is read."""
        if not isinstance(batch, TreeBatch) or batch.cached:
            return None
        forked = batch.forked()
        if forked.all() or not all(forked[read.slots].all() for read in reads):
            return None
        fixed, n_layers = np.flatnonzero(~forked), len(self.adapter.blocks)
        if "past" not in batch.kept:
            step = batch.some(fixed, fixed[:0], past := new_cache())
            with torch.no_grad():
                self._call(step, _Pass(batch, step, [Read(Site("resid_post", n_layers - 1), fixed[:0])], ()))
            batch.kept["past"] = past
        add_layers(cache := new_cache(), batch.kept["past"], n_layers, lambda states: states)
        return batch.some(np.flatnonzero(forked), fixed, cache)

    @contextmanager
    def _skipping_lower_layers(
        self, batch: Batch, step: Step, visitor: "_Pass", keep: bool
    ) -> Iterator[None]:
        layer = min((site.layer for site in visitor.sites), default=0)
        if not (layer and batch.forks and self.abilities.skips) or batch.extended is not None:
            yield
            return
        start = Site("resid_pre", layer)
        if not (known := batch.kept.get(start)):
            base, sources = batch.unedited()
            if not keep and 1.5 * base.size > batch.size:
                yield
                return
            known = self.run(base, [Read(start, sources)])[0], base.cache, sources
            if keep:
                batch.kept[start] = known
        stream, cache, sources = known
        visitor.given[start] = stream[to_device(np.maximum(step.slots, 0), stream.device)]

        def skip(*args: Any, **kwargs: Any) -> Any:
            given, extras = args[0] if args else kwargs["hidden_states"], self.hooks.extra_outputs
            return given if extras is None else (given, *[None] * extras)

        with ExitStack() as stack:
            for block in self.adapter.blocks[:layer]:
                stack.enter_context(replaced(block, "forward", skip))
            yield
        if batch.cached:
            batch.borrow_layers(cache, sources, layer)


def _offload(values: Tensor) -> tuple[Tensor, torch.device]:
    """Weights need no gradient, and stay where they are. torch's own `save_on_cpu` would copy them too."""
    return values.detach().cpu() if values.requires_grad else values, values.device


def _fetch(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1])


class _Stop(Exception):
    """No later layer is needed."""


class _Pass:
    """The reads and edits of one call of the model, by the rows that it computes."""

    def __init__(self, batch: Batch, step: Step, reads: Sequence[Read], edits: Sequence[SiteEdit]) -> None:
        self.row_of = np.full(batch.size + 1, -1)  # padding, as slot -1, takes the last place
        self.row_of[step.slots] = np.arange(len(step.slots))
        self.reads: dict[Site, list[tuple[int, Read]]] = defaultdict(list)
        for index, read in enumerate(reads):
            self.reads[read.site].append((index, read))
        self.outputs = self.reads.pop(OUTPUT, [])
        self.unread, self.batch, self.n_rows = set(self.reads), batch, len(step.slots)

        self.edited: dict[Site, list[tuple[np.ndarray, SiteEdit]]] = defaultdict(list)
        for edit in edits:
            done: set[int] = set()  # in a tree, a prompt's continuations share its rows
            for member in batch.members[edit.prompt]:
                path = batch.slots[member]
                computed = self.row_of[path[edit.within(len(path))]]
                if rows := [row for row in computed[computed >= 0].tolist() if row not in done]:
                    self.edited[edit.site].append((np.array(rows), edit))
                    done.update(rows)
        self.sites = {*self.reads, *self.edited}
        self.given: dict[Site, Tensor] = {}
        """The values of a site whose layers were skipped."""
        self.found: dict[int, Tensor] = {}
        self._indices: dict[tuple[int, int, torch.device], Tensor] = {}

    def __call__(self, site: Site, values_nd: Tensor) -> Tensor:
        values_nd = self.given.get(site, values_nd)
        if edits := self.edited.get(site):
            values_nd = values_nd.clone()
            every = to_device(np.concatenate([rows for rows, _ in edits]), values_nd.device)
            for rows, (_, edit) in zip(every.split([len(rows) for rows, _ in edits]), edits, strict=True):
                values_nd[rows] = edit.function(values_nd[rows])
        for index, read in self.reads.get(site, ()):
            n_keys = len(values_nd) // self.n_rows if site.name == "pattern" else 0
            key = id(read.slots), n_keys, values_nd.device  # most reads of a pass have the same slots
            if key not in self._indices:
                lines = self._pattern_lines(read.slots, n_keys) if n_keys else self._rows(read.slots)
                self._indices[key] = to_device(lines, values_nd.device)
            self._deliver(index, read, values_nd.index_select(0, self._indices[key]))
        self.unread.discard(site)
        if not self.unread and not self.outputs:
            raise _Stop
        return values_nd

    def for_head(self, final_nd: Tensor) -> Tensor:
        rows = self._rows(np.concatenate([read.slots for _, read in self.outputs]))
        return final_nd[to_device(rows, final_nd.device)]

    def take_output(self, outputs: Tensor) -> None:
        pieces = outputs.split([len(read.slots) for _, read in self.outputs])
        for (index, read), piece in zip(self.outputs, pieces, strict=True):
            self._deliver(index, read, piece)

    def _rows(self, slots: np.ndarray) -> np.ndarray:
        if ((rows := self.row_of[slots]) < 0).any():
            raise ValueError("A read names a slot that this pass does not compute.")
        return rows

    def _pattern_lines(self, slots: np.ndarray, n_keys: int) -> np.ndarray:
        """In a plain batch each line has its own keys, and a tree is one line."""
        seen = zip(self._rows(slots), self.batch.ancestors(slots), strict=True)
        return np.concatenate([row * n_keys + path % n_keys for row, path in seen])

    def _deliver(self, index: int, read: Read, values: Tensor) -> None:
        if read.sink:
            read.sink(values)
        else:
            self.found[index] = values
