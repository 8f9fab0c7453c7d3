"""Pairs of prompts on a model's graph: the scores of its edges, and the output when only some of them are clean."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...schemas.examples import common_prefix
from ...schemas.graphs import Graph
from ...schemas.sites import Site
from ...system.errors import ModelError, first_line
from ...system.memory import require_memory
from ..model.adapters import Adapter
from ..model.devices import free_bytes, is_out_of_memory, to_device
from ..model.families import FAMILIES
from ..model.inner_checks import TOLERANCE
from ..model.self_checks import SHORT
from ..model.traces import relative_error
from .batcher import Batcher, Sizes
from .batches import TreeBatch
from .decoding import Decoder, divergence, stems
from .editor import Editor
from .edits import SiteEdit
from .flows import Differentiating, Flow, Masked, Recording
from .passes import Read
from .variants import Output, Variant
from .wiring import Wiring

T = TypeVar("T")
EMBEDDING = Site("resid_pre", 0)
BATCH_BYTES, KEPT_BYTES = 2**30, 2**29
"""On a CPU, what a batch may take, and what is kept of batches that will be run again."""
ENOUGH_TOKENS = 128
"""Both grow until a batch has so many. With fewer, a large model's passes mostly wait for its weights."""
CHEAPER = 8
"""So many tokens before a pair's first difference count as one, since only their keys and values are held."""


class Couple(NamedTuple):
    """A clean prompt, with what to measure after it, and a corrupted one of the same length."""

    clean: Variant
    corrupted: np.ndarray

    @property
    def fork(self) -> int:
        """Before this position the two have the same activations, and no edge matters."""
        return common_prefix(self.clean.tokens, self.corrupted)


def bytes_per_token(graph: Graph, width: int) -> int:
    """Of a backward pass: three copies of each source's output, and three of each destination's input."""
    destinations = sum(stage.destinations for stage in graph.stages)
    return 4 * width * (3 * len(graph.sources) + 3 * destinations + 40 * graph.n_layers)


class _Passes:
    """One batch. Every pass has the clean prompts' layout and answers, and only its embeddings are corrupted."""

    def __init__(self, wiring: Wiring, couples: Sequence[Couple], packed: bool) -> None:
        self.wiring, self.couples, engine = wiring, couples, wiring.engine
        batch = engine.batch([each.corrupted for each in couples])
        slots = [path[each.fork :] for path, each in zip(batch.slots, couples, strict=True)]
        (embeddings,) = engine.run(batch, [Read(EMBEDDING, np.concatenate(slots))])
        self.embeddings = embeddings.split(list(map(len, slots)))
        prompts, answers = [each.clean.tokens for each in couples], [each.clean.answers for each in couples]
        self.decoder = Decoder(engine, prompts, answers, self._edits(0), packed=packed)
        self.corrupted = Recording(wiring.graph)
        self.run(self.corrupted, 0)

    def _edits(self, share: float) -> list[SiteEdit]:
        return [
            SiteEdit(EMBEDDING, i, range(each.fork, len(each.corrupted)), partial(own.lerp, weight=share))
            for i, (each, own) in enumerate(zip(self.couples, self.embeddings, strict=True))
        ]

    def run(self, flow: Flow, share: float = 1) -> tuple[Tensor, Sequence[Tensor]]:
        """`Decoder.logprobs`, with embeddings that are `share` of the way from the corrupted to the clean."""
        self.decoder.edits = self._edits(share) if share < 1 else ()
        with self.wiring.carrying(flow):
            return self.decoder.logprobs()

    @cached_property
    def unedited(self) -> Tensor:
        return self.run(Flow(self.wiring.graph))[0]

    def measured(self, logits: Tensor, scores: Sequence[Tensor]) -> Tensor:
        measures = [each.clean.measure.function for each in self.couples if each.clean.measure]
        outputs = map(Output, scores, logits, self.unedited)
        return torch.stack([each(own).to(logits) for each, own in zip(measures, outputs, strict=True)])

    @property
    def nbytes(self) -> int:
        """About what it holds: the corrupted run, and the keys and values of the tokens before each fork."""
        outputs = self.corrupted.outputs
        cached = 8 * self.wiring.graph.n_layers * outputs.shape[-1] * self.decoder.batch.size
        return cached + sum(each.nbytes for each in (outputs, *self.corrupted.streams))

    def owners(self) -> np.ndarray:
        """For each row of a pass, its couple. A row that none has to itself does not change."""
        batch = self.decoder.batch
        owners = np.zeros(batch.size, int)
        for path, owner in zip(batch.slots, batch.owners, strict=True):
            owners[path] = owner
        return owners[batch.forked()] if isinstance(batch, TreeBatch) else owners

    def add_scores(self, totals: Tensor, lines: np.ndarray, shares: Sequence[float]) -> None:
        """To each couple's line of `totals` (lines, units): each unit's change, times the mean gradient."""
        graph, clean = self.wiring.graph, Recording(self.wiring.graph)
        self.unedited = self.run(clean)[0]
        changes = clean.outputs.sub_(self.corrupted.outputs).permute(1, 2, 0)
        of_rows = to_device(lines[self.owners()], totals.device)

        def take(stage: int, slopes: Tensor) -> None:
            products = slopes.transpose(0, 1) @ changes[..., : graph.stages[stage].sources]
            totals[:, graph.spans[stage]].index_add_(0, of_rows, products.flatten(1), alpha=1 / len(shares))

        for share in shares:
            flow = Differentiating(graph, take)
            with torch.enable_grad():
                torch.autograd.grad(self.measured(*self.run(flow, share)).sum(), flow.leaf)


class Circuits:
    """An editor's model as a graph. A model that does not add up as one is refused."""

    def __init__(self, editor: Editor, of_nodes: bool, couples: Sequence[Couple], unit_bytes: int) -> None:
        """So is one that has no room for the longest of the `couples`, and for `unit_bytes` for each unit."""
        adapter = editor.engine.adapter
        _require_room(adapter, of_nodes, couples, unit_bytes)
        self.editor, self.device, self.wiring = editor, adapter.device, _checked_wiring(editor, of_nodes)
        self.graph, abilities = self.wiring.graph, editor.engine.abilities
        free, each = free_bytes(self.device), bytes_per_token(self.graph, adapter.width)
        growth = max(ENOUGH_TOKENS * each / BATCH_BYTES, 1) if self.device.type == "cpu" else math.inf
        tokens = 2 ** int(math.log2(max(min(free / 2, growth * BATCH_BYTES) / each, 1)))
        make_room = partial(editor.make_room, gradients=True)
        self.batcher = Batcher(adapter, abilities.packs, min(tokens, 2048), abilities.most_packed, make_room)
        self._kept: dict[object, _Passes] = {}
        self._room = min(free / 4, growth * KEPT_BYTES)

    def scores(
        self,
        couples: Sequence[Couple],
        lines: np.ndarray,
        shares: Sequence[float],
        advance: Callable[[float], None],
    ) -> np.ndarray:
        """(lines, units): the sums of the couples' scores, each in its line. Gradients are taken at `shares`."""
        totals = np.zeros((lines.max() + 1, self.graph.size), np.float32)

        def compute(span: slice, passes: Callable[[], _Passes]) -> list[None]:
            distinct, places = np.unique(lines[span], return_inverse=True)
            own = torch.zeros(len(distinct), self.graph.size, device=self.device)
            passes().add_scores(own, places, shares)
            totals[distinct] += _finite(own)
            advance(len(places))
            return []

        self._over(couples, compute)
        return totals

    def outputs(
        self, couples: Sequence[Couple], circuits: Sequence[np.ndarray], advance: Callable[[float], None]
    ) -> np.ndarray:
        """(2, couples, circuits): the measure, and the KL divergence from the model. A circuit is a mask of units."""

        def compute(span: slice, passes: Callable[[], _Passes]) -> list[list[list[float]]]:
            def work() -> list[list[list[float]]]:
                own, found = passes(), []
                for mask in circuits:
                    weights = to_device(mask, self.device).float()
                    logits, scores = own.run(Masked(own.corrupted, weights, self.graph.idle(mask)))
                    found.append(
                        torch.stack([own.measured(logits, scores), divergence(own.unedited, logits)], 1)
                    )
                return _finite(torch.stack(found, 1)).tolist()

            variants = [
                variant for each in couples[span] for variant in (each.clean, Variant(each.corrupted))
            ]
            found = self.editor.recall_for(variants, masks, work)
            advance(len(found) * len(circuits))
            return found

        masks = xxhash.xxh3_128_hexdigest(np.packbits(circuits).tobytes())
        return np.array(self._over(couples, compute)).transpose(2, 0, 1)

    def slopes(self, couples: Sequence[Couple], weights: np.ndarray) -> np.ndarray:
        """The gradient of the mean KL divergence by the units' weights."""

        def compute(span: slice, passes: Callable[[], _Passes]) -> list[np.ndarray]:
            own, leaf = passes(), to_device(weights, self.device).requires_grad_()
            with torch.enable_grad():
                loss = divergence(own.unedited, own.run(Masked(own.corrupted, leaf))[0]).sum() / len(couples)
                return [_finite(torch.autograd.grad(loss, leaf)[0])]

        return np.sum(self._over(couples, compute), 0)

    def simplified(self, mask: np.ndarray) -> np.ndarray:
        """A circuit with the same output and fewer units, if there is one. It runs sooner, and may have been run."""
        return mask if self.wiring.shares_scales else self.graph.connected(mask)

    def forget(self) -> None:
        """Make room for other batches to be kept."""
        self._kept.clear()

    def _over(
        self, couples: Sequence[Couple], compute: Callable[[slice, Callable[[], _Passes]], list[T]]
    ) -> list[T]:
        def passes(some: Sequence[Couple], packed: bool) -> _Passes:
            key = packed, *map(id, some)
            found = self._kept.get(key) or _Passes(self.wiring, some, packed)
            if sum(each.nbytes for each in {found, *self._kept.values()}) <= self._room:
                self._kept[key] = found
            return found

        def attempt(span: slice, packed: bool) -> list[T]:
            try:
                return compute(span, partial(passes, couples[span], packed))
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    self._kept, self._room = {}, 0
                raise

        return self.batcher.run(_sizes(couples), attempt)


def _require_room(adapter: Adapter, of_nodes: bool, couples: Sequence[Couple], unit_bytes: int) -> None:
    """The host holds the scores. The device holds a pair's passes, and its own copy of attention's weights."""
    graph, sizes = Graph(len(adapter.blocks), adapter.inner.heads, of_nodes=of_nodes), _sizes(couples)
    tokens = int(sizes.new.max())
    weights = 4 * graph.n_layers * adapter.width * adapter.inner.width("z") * (1 if of_nodes else 4)
    passes, scores = weights + tokens * bytes_per_token(graph, adapter.width), graph.size * unit_bytes
    what = f"A graph of {graph.n_free:,} {graph.units}, on prompts of up to {sizes.lengths.max():,} tokens,"
    cure = "Use shorter prompts, or ones that differ later" + ", or give --nodes" * (not of_nodes) + "."
    require_memory(scores + passes * (adapter.device.type == "cpu"), what, cure)
    if adapter.device.type != "cpu":
        require_memory(passes, what, cure, sum(map(free_bytes, adapter.devices)))


def _sizes(couples: Sequence[Couple]) -> Sizes:
    lines, previous = [], np.zeros(0)
    for each in couples:
        start, extra = each.corrupted[: each.fork], list(map(len, stems(each.clean.answers)))
        before = math.ceil((len(start) - common_prefix(start, previous)) / CHEAPER)
        own, previous = len(each.corrupted) - len(start) + sum(extra), start
        lines.append((len(each.corrupted) + max(extra, default=0), 0, before + own, 1 + len(extra)))
    return Sizes(*np.array(lines).T)


def _finite(values: Tensor) -> np.ndarray:
    if not np.isfinite(found := values.cpu().numpy()).all():
        raise ModelError("The model's output or its gradient is not finite when only some edges are clean.")
    return found


def _checked_wiring(editor: Editor, of_nodes: bool) -> Wiring:
    """The blocks of a family that is not listed are tried as those of each that is."""
    adapter, problem = (
        editor.engine.adapter,
        "its layers are not a norm and attention, then a norm and an MLP",
    )
    layouts = dict.fromkeys(FAMILIES.values() if adapter.watched else adapter.layouts)
    try:
        names = "z" if of_nodes else "zqkv"
        editor.open_up([Site(name, layer) for name in names for layer in range(len(adapter.blocks))])
    except ModelError as error:
        problem, layouts = str(error).partition(" model: ")[2].partition(". Choose")[0] or str(error), {}
    for layout in (each for each in layouts if all(map(each.fits, adapter.blocks))):
        try:
            graph = Graph(len(adapter.blocks), adapter.inner.heads, layout.parallel, of_nodes)
            if (error := _error(wiring := Wiring(editor.engine, graph, layout))) <= TOLERANCE:
                return wiring
            problem = f"its heads and MLPs, run apart, do not give its output (relative error {error:.2g})"
        except (TypeError, ValueError, RuntimeError, LookupError, AttributeError) as failure:
            if is_out_of_memory(failure):
                raise
            problem = f"its heads and MLPs cannot be run apart ({first_line(failure)})"
    raise ModelError(f"Circuits are not supported for this {adapter.family} model: {problem}. `patch` is.")


def _error(wiring: Wiring) -> float:
    """How far the graph is from the model with all its edges clean, and from the corrupted run with none."""
    tokens = wiring.engine.adapter.fixed_inputs(2 * SHORT).reshape(2, -1)
    expected = Decoder(wiring.engine, list(tokens), [(), ()], packed=False).score().logits
    passes = _Passes(wiring, [Couple(Variant(tokens[0]), tokens[1])], packed=False)
    ones = torch.ones(wiring.graph.size, device=wiring.engine.adapter.device)
    found = torch.cat([passes.run(Masked(passes.corrupted, weights))[0] for weights in (ones, 0 * ones)])
    return relative_error(*(each.log_softmax(-1).cpu() for each in (found, expected)))
