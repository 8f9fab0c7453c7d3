"""A shuffled stream of some sites' vectors, for training a sparse autoencoder or a transcoder."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice, starmap
from typing import Any

import numpy as np
import polars as pl
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..schemas.sites import VECTORS, Names, Numbers, Site, is_every_token, parse_marks, parse_names
from ..system.errors import InputError, require_at_least
from .added_sites import AddedSite, sample_keys
from .blocks import Blocks
from .disk.results import Saved
from .runs import KEY, Run
from .selecting import stored_tokens
from .stores import open_store

READERS, TOGETHER = 2, 16
"""The threads that read, and the blocks that each takes at once, where a block is one chunk."""
SINGLES = 256
"""Samples that come one at a time leave the buffer in batches of so many."""
Samples = dict[str, np.ndarray]


class ActivationDataset(IterableDataset[Any]):
    """Yields each sample once an epoch, whatever the number of DataLoader workers.

    For one site of one layer, a sample is its vector. For several, or with `tokens`, it is a dictionary: a vector
    under each name such as `mlp_out_8`, with the `token_id`, `example_id` and `position` that they all belong to.
    With `batch_size`, so many come stacked, which is far quicker; give the DataLoader `batch_size=None` then.

    A text's first position is often tens of times larger than any other, and would decide a squared error.
    Leave it out with `where="position > 0"`.

    Chunks from all over the run are dealt to the workers in a seeded random order, and each worker shuffles them
    through a buffer of `buffer_rows`. With `distinct`, a prefix that examples share comes once.
    Call `set_epoch` before each epoch for a new order.
    """

    def __init__(
        self,
        run: Run,
        site: Names,
        layer: Numbers | None = None,
        *,
        at: Names | None = None,
        where: str | None = None,
        distinct: bool = False,
        buffer_rows: int = 65_536,
        seed: int = 0,
        tokens: bool = False,
        batch_size: int | None = None,
    ) -> None:
        require_at_least(1, buffer_rows=buffer_rows, batch_size=batch_size)
        if not parse_names(site):
            raise InputError("Name a site, such as resid_post.")
        run.refresh()
        self.sites = run.sweep_all(site, run.choose_layers(layer), VECTORS)
        if layer is None and not all(each.is_added for each in self.sites):
            raise InputError('Name a layer too, as in ActivationDataset(run, "resid_post", 8).')
        self.added = {each: run.added_site(each.name).saved.record.id for each in self.sites if each.is_added}
        self.buffer_rows, self.seed, self.batch_size = buffer_rows, seed, batch_size
        run = run.sparing(self.sites)
        self.group, self.labelled = (
            "means" if "mean" in parse_marks(at) else "activations",
            tokens or len(self.sites) > 1,
        )
        self.labels = [*["token_id"] * run.kind.has_tokenizer, *KEY] if self.labelled else []
        if self.group == "means":
            self.labels = ["example_id"] * self.labelled
        _, self.part_rows, chunk_rows = run.manifest.layout.shape(self.group)
        # The Hub limits requests, and format 1 can only check a shard whole.
        self.by_chunk = not run.store.root.fetch and run.manifest.format > 1 and not self.added
        lines = _lines(run, at, where, list(dict.fromkeys([*self.labels, *KEY * bool(self.added)])))
        self.blocks = Blocks(lines, max(chunk_rows if self.by_chunk else self.part_rows, 1), distinct)
        run.announce(self.sites)
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers see it too
        # A worker opens the run for itself, and never uses polars, whose threads do not survive a fork.
        self.place = run.store.location if run.store.root.fetch else run.store.root.root, run.name, run.id
        self.results = run.store.results.root

    def __len__(self) -> int:
        return -(-int(self.blocks.bounds[-1]) // (self.batch_size or 1))

    def set_epoch(self, epoch: int) -> None:
        self.epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        place, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        run = open_store(self.place[0], results=self.results).run(self.place[1])
        run.require_id(self.place[2])
        spans = self._share(place, workers)
        read = _ahead(partial(self._read, run), spans, *((READERS, TOGETHER) if self.by_chunk else (1, 1)))
        batch = self.batch_size or min(SINGLES, self.buffer_rows)
        size = max(min(self.buffer_rows, int(self.blocks.bounds[-1])), batch)
        mixed = _shuffled(read, size, batch, np.random.default_rng([self.seed, int(self.epoch), place]))
        for samples in mixed if self.batch_size else _singly(mixed):
            own = {name: torch.from_numpy(each) if each.ndim else int(each) for name, each in samples.items()}
            yield own if self.labelled else own[str(self.sites[0])]

    def _share(self, place: int, workers: int) -> Iterator[tuple[int, int]]:
        """A worker's lines: its stretch of the blocks in this epoch's order. Only the last has a short batch."""
        bounds = self.blocks.bounds
        order = np.random.default_rng([self.seed, int(self.epoch)]).permutation(len(bounds) - 1)
        before = np.append(0, np.cumsum(np.diff(bounds)[order]))
        low, high = ((self.batch_size or 1) * (len(self) * each // workers) for each in (place, place + 1))
        starts = bounds[order] + np.maximum(low - before[:-1], 0)
        stops = bounds[order + 1] - np.maximum(before[1:] - high, 0)
        return zip(starts[starts < stops], stops[starts < stops], strict=True)

    def _read(self, run: Run, start: int, stop: int) -> Samples:
        lines = self.blocks.read(start, stop)
        rows, part = lines["row"], int(lines["row"][0]) // self.part_rows
        samples = {str(site): self._read_added(run, site, lines) for site in self.added}
        for site in (each for each in self.sites if not each.is_added):
            samples[str(site)] = run.read_part(site, self.group, part, rows)
        return samples | {name: lines[name].astype(np.int64) for name in self.labels}

    def _read_added(self, run: Run, site: Site, lines: np.ndarray) -> np.ndarray:
        added = AddedSite(Saved.open(run.store.analysis_folders()[name := self.added[site]], name))
        rows = lines["row"] if self.group == "activations" else np.full(len(lines), -1)
        return added.dense(rows if added.is_sparse else sample_keys(lines["example_id"], lines["position"]))


def _lines(run: Run, at: Names | None, where: str | None, labels: list[str]) -> Iterator[pl.DataFrame]:
    """Each sample's `row` and `labels`, by row."""
    if is_every_token(at):
        if not run.manifest.layout.n_rows:
            raise run.lacks(parse_marks(at))
        order = "row_id, example_id" if labels else "row_id"
        for batch in stored_tokens(run, where, ["row_id", *labels], order):
            yield batch.rename({"row_id": "row"}).filter(
                run.unruined("activations", batch["row_id"].to_numpy(), True)
            )
    else:
        index = run.samples(at=at, where=where).with_columns(pl.col("position").fill_null(-1))
        yield index.select(pl.Series("row", run.locate(index)[1]), *labels).sort("row", maintain_order=True)


def _ahead(
    read: Callable[[int, int], Samples], spans: Iterator[tuple[int, int]], threads: int, together: int
) -> Iterator[Samples]:
    waiting: deque[Future[list[Samples]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while some := list(islice(spans, together)):
            waiting.append(pool.submit(list, starmap(read, some)))
            if len(waiting) > threads:
                yield from waiting.popleft().result()
        for each in waiting:
            yield from each.result()


def _count(samples: Samples) -> int:
    return len(next(iter(samples.values())))


def _take(samples: Samples, lines: Any) -> Samples:
    return {name: values[lines] for name, values in samples.items()}


def _shuffled(
    blocks: Iterable[Samples], size: int, batch: int, rng: np.random.Generator
) -> Iterator[Samples]:
    """Whenever the buffer is full, a random batch leaves it, and the next samples take those places."""
    buffer: Samples = {}
    free = np.arange(size)
    for block in blocks:
        buffer = buffer or {
            name: np.empty((size, *each.shape[1:]), each.dtype) for name, each in block.items()
        }
        while count := _count(block):
            if not len(free):
                free = rng.choice(size, batch, replace=False)
                yield _take(buffer, free)
            slots, free = free[:count], free[count:]
            for name, values in block.items():
                buffer[name][slots] = values[: len(slots)]
            block = _take(block, slice(len(slots), None))
    left = rng.permutation(np.setdiff1d(np.arange(size), free))
    for start in range(0, len(left), batch):
        yield _take(buffer, left[start : start + batch])


def _singly(pieces: Iterable[Samples]) -> Iterator[Samples]:
    for piece in pieces:
        for line in range(_count(piece)):
            yield {name: values[line].copy() for name, values in piece.items()}
