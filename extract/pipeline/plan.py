"""The plan: examples ordered so that shared prefixes meet, rows numbered, and cut into parts."""

import heapq
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from ...schemas.examples import common_prefix
from ...schemas.manifest import Layout, array_width
from ...schemas.sites import Site
from ...schemas.units import Inner
from ...store.projections import PROJECTED
from ...system.shelf import Shelf
from ..model.cpu import MAX_WORKERS
from .corpus import Corpus

SORTED_AT_ONCE = 2**22
PART_BYTES = 256 * 2**20
CHUNK_BYTES = 256 * 2**10
MAX_SHARDS = 50_000  # half of what a Hub repo should hold
MAX_PARTS = 5_000  # half of what one of its folders should
GPU_PART_BYTES = 4 * 2**30
BYTES_PER_VALUE = {"bfloat16": 1.7, "float16": 2.1, "float32": 3.8}
RAW_BYTES_PER_VALUE = {"bfloat16": 2, "float16": 2, "float32": 4}


class Widths(NamedTuple):
    """What a run's arrays hold."""

    model: int
    rows: list[int]
    """The width of each array that has a line for each row."""
    patterns: list[int]
    projected: int
    """The widths, summed, of those whose projection is kept."""

    @classmethod
    def of(cls, arrays: Sequence[Site], width: int, inner: Inner | None) -> "Widths":
        widths = [(site.name, array_width(site, width, inner)) for site in arrays]
        return cls(
            width,
            [own for name, own in widths if name != "pattern"],
            [own for name, own in widths if name == "pattern"],
            sum(own for name, own in widths if name in PROJECTED),
        )


@dataclass
class Plan:
    """Arrays are by rank: an example's place in the sorted order."""

    order: np.ndarray
    """The example at each rank."""
    shared: np.ndarray
    """How many first tokens an example has in common with the one before."""
    lengths: np.ndarray
    row_bounds: np.ndarray
    """The example at rank i is the first to hold the rows from `row_bounds[i]` up to `row_bounds[i + 1]`."""
    nodes: Shelf
    """For each rank, its tokens' nodes in the prefix tree, which are numbered depth first."""
    stored: np.ndarray | None
    """The nodes that have rows, in order, unless all do."""
    means: bool

    def rows(self, rank: int) -> np.ndarray:
        """The row of each of an example's tokens, or -1."""
        nodes = np.frombuffer(self.nodes.read(rank), np.int64)
        if self.stored is None:
            return nodes
        rows = np.searchsorted(self.stored, nodes)
        return np.where(rows < np.searchsorted(self.stored, nodes, "right"), rows, -1)

    def row_lengths(self) -> np.ndarray:
        """The length of each row's prefix."""
        ranks = range(len(self.order))
        return np.concatenate([np.flatnonzero(self.rows(i) >= self.row_bounds[i]) + 1 for i in ranks])

    @property
    def n_rows(self) -> int:
        return int(self.row_bounds[-1])

    def owners(self, layout: Layout) -> np.ndarray:
        """The part that predicts for each rank: the one with its last row."""
        if not self.n_rows:
            return np.arange(len(self.order)) // layout.part_means
        return np.maximum(self.row_bounds[1:] - 1, 0) // layout.part_rows

    def ranks(self, layout: Layout, part: int) -> np.ndarray:
        """The examples that a part has to run, for its rows, its means and its predictions."""
        low, high, count = part * layout.part_rows, (part + 1) * layout.part_rows, len(self.order)
        means = np.arange(part * layout.part_means, min((part + 1) * layout.part_means, count))
        if not self.n_rows:
            return means
        ends = self.row_bounds[1:]
        first = np.searchsorted(ends, low, "right") if part else 0
        near = np.arange(first, min(np.searchsorted(ends, high, "right") + 1, count))
        has_rows = self.row_bounds[near] < np.minimum(ends[near], high)
        return np.union1d(near[has_rows | (ends[near] <= high)], means)


def sorted_examples(corpus: Corpus) -> np.ndarray:
    """By their tokens. Stretches that fit in memory are sorted, and then merged."""

    def key(index: int) -> bytes:
        return corpus.sequence(index).view("u4").astype(">u4").tobytes()

    cuts = corpus.stretches(SORTED_AT_ONCE)
    stretches = [array("q", sorted(range(cut.start, cut.stop), key=key)) for cut in cuts]
    return np.fromiter(heapq.merge(*stretches, key=key), np.int64)


def make_plan(corpus: Corpus, at: list[str]) -> Plan:
    """Give each distinct prefix that is to be stored one row, in depth-first order of the prefix tree."""
    order, nodes = sorted_examples(corpus), Shelf()
    shared, node_bounds = np.zeros(len(order), np.int64), np.zeros(len(order) + 1, np.int64)
    chosen = corpus.marks.filter(pl.col("mark").is_in(at)).select("example_id", "position").sort("example_id")
    firsts = np.append(np.searchsorted(chosen["example_id"], corpus.labels["example_id"]), chosen.height)
    positions, marked = chosen["position"].to_numpy(), np.zeros(chosen.height, np.int64)
    before, own = corpus.sequence(0)[:0], shared[:0]
    for rank, index in enumerate(order):
        tokens, lines = corpus.sequence(index), slice(firsts[index], firsts[index + 1])
        same = shared[rank] = common_prefix(tokens, before)
        node_bounds[rank + 1] = node_bounds[rank] + len(tokens) - same
        before, own = (
            tokens,
            np.concatenate([own[:same], np.arange(node_bounds[rank], node_bounds[rank + 1])]),
        )
        nodes.append(own.tobytes())
        marked[lines] = own[positions[lines]]
    stored = None if "all" in at else np.unique(marked)
    row_bounds = node_bounds if stored is None else np.searchsorted(stored, node_bounds)
    return Plan(order, shared, np.diff(corpus.starts)[order], row_bounds, nodes, stored, "mean" in at)


def choose_part_rows(
    n_rows: int,
    n_computed: int,
    mean_length: float,
    n_arrays: int,
    width: int,
    on_cpu: bool = True,
    offload: bool = False,
) -> int:
    """A part is what a kill can cost, so it is short; but not so short as to repeat work or flood a folder."""
    row_bytes = 4 * n_arrays * width
    if on_cpu:
        tokens = min(max(PART_BYTES / row_bytes, 2048), 65536)
    else:  # a part must fill large batches, and outlast the syncing of its files
        tokens = min(max(GPU_PART_BYTES / row_bytes * n_computed / n_rows, 2**15), 2**18)
    if offload:  # the weights are read at least once for each part
        tokens = max(tokens, 2**14 if on_cpu else 2**18)
    tokens = max(tokens, 16 * mean_length)  # the example at each end is run by two parts
    most_parts = min(MAX_SHARDS // n_arrays, MAX_PARTS)
    n_parts = math.ceil(n_computed / tokens)
    step = min(2 ** math.ceil(math.log2(n_parts)), MAX_WORKERS)  # so that 2, 4 or 8 workers get equal shares
    return math.ceil(n_rows / max(min(math.ceil(n_parts / step) * step, most_parts), 1))


def make_layout(
    plan: Plan, widths: Widths, part_rows: int | None, on_cpu: bool, offload: bool = False
) -> Layout:
    n_examples, lines = len(plan.order), plan.n_rows or len(plan.order)
    new, keys = plan.lengths - plan.shared, plan.row_lengths() if widths.patterns else np.zeros(0, int)
    n_arrays = len(widths.rows) + len(widths.patterns)
    width = math.ceil((sum(widths.rows) + sum(widths.patterns) * int(keys.sum()) / lines) / n_arrays)
    part_rows = min(
        part_rows or choose_part_rows(lines, new.sum(), new.mean(), n_arrays, width, on_cpu, offload), lines
    )
    chunk_rows = min(
        2 ** max(3, int(math.log2(CHUNK_BYTES / 4 / max(widths.rows, default=width)))), part_rows
    )

    def whole_chunks(rows: int) -> int:
        return rows if rows <= chunk_rows else math.ceil(rows / chunk_rows) * chunk_rows

    part_rows = whole_chunks(part_rows)
    n_parts = math.ceil(lines / part_rows)
    return Layout(
        n_examples=n_examples,
        n_tokens=int(plan.lengths.sum()),
        n_rows=plan.n_rows,
        n_parts=n_parts,
        part_rows=part_rows,
        chunk_rows=chunk_rows,
        part_means=whole_chunks(math.ceil(n_examples / n_parts)) if plan.means else 0,
        part_keys=np.add.reduceat(keys, np.arange(0, len(keys), part_rows)).tolist() if len(keys) else [],
    )


def pattern_bytes(layout: Layout, widths: Widths, dtype: str, codec: str) -> int:
    sizes = RAW_BYTES_PER_VALUE if codec == "none" else BYTES_PER_VALUE
    return int(sum(layout.part_keys) * sum(widths.patterns) * sizes[dtype])


def estimate_bytes(layout: Layout, widths: Widths, dtype: str, codec: str, vocabulary: int) -> int:
    """A little over what a run takes: its arrays, readout, and tables with their copy in the catalog."""
    sizes = RAW_BYTES_PER_VALUE if codec == "none" else BYTES_PER_VALUE
    means = layout.n_examples * sizes["float32"] if layout.part_means else 0
    arrays = (layout.n_rows * sizes[dtype] + means) * sum(widths.rows) + pattern_bytes(
        layout, widths, dtype, codec
    )
    weights = (vocabulary + widths.projected) * widths.model * RAW_BYTES_PER_VALUE[dtype]
    return int(arrays + weights + 80 * vocabulary + 40 * layout.n_tokens)
