"""Computing the parts of a run."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from threading import Event
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...schemas.sites import Site
from ...store.disk.exact import ExactPart
from ...store.disk.vouchers import Vouchers
from ...store.disk.writers import RunWriter
from ...system.errors import OutOfMemory
from ...system.terminal import progress, say
from ..engine.answering import NonFiniteOutput
from ..engine.batcher import Batcher, Sizes
from ..engine.batches import Batch
from ..engine.passes import Engine, Read
from ..model.cpu import Cancelled, count_workers, packed_linears, share_out
from ..model.devices import launch_rank, to_device
from .exact_reads import coarse_sites, flagged_reads
from .handlers import Work
from .job import Job
from .spool import Spool
from .writer_pool import Delivery, PoolSize, WriterPool

POLL_SECONDS = 0.2


class Computation:
    def __init__(
        self, job: Job, engine: Engine, writer: RunWriter, vouchers: Vouchers, spool: Spool | None
    ) -> None:
        self.spool, self.predicts = spool, job.options.predict and not job.sampling
        self.job, self.engine, self.writer, self.vouchers = job, engine, writer, vouchers
        self.corpus, self.plan, self.limits = job.corpus, job.plan, job.model.limits
        self.manifest, self.layout = writer.manifest, writer.manifest.layout
        self.arrays = self.layout.arrays(self.manifest.sites)
        self.coarse = coarse_sites(job.dtype, job.layers, job.sites) if engine.abilities.exact else []
        self.owners = self.plan.owners(self.layout)
        # Bits can depend on the shapes of batches, so a resumed run keeps the size that it began with.
        tokens = job.options.batch_tokens or self.manifest.batch_tokens
        self.batcher = Batcher(
            engine.adapter,
            engine.abilities.packs,
            tokens,
            engine.abilities.most_packed,
            generates=self.predicts,
        )
        self.cancel, self.finished = Event(), set[int]()
        rows, part_rows, _ = self.layout.shape(self.layout.groups[0])
        n_long = int(rows / part_rows + 0.25)  # the last part can be short
        self.workers = count_workers(engine.adapter, n_long, int(self.plan.lengths.max()))
        # Parts that would leave workers idle get all the threads. Bits can depend on their number too, so
        # this follows from the plan, and not from what is left to do.
        self.n_side_by_side = n_long - n_long % self.workers
        device = engine.adapter.device
        self.pool = WriterPool(device, PoolSize.of(device, self.workers, job.model.offload))

    def run(self) -> None:
        """Do this rank's share of the parts, then any that no one is doing, then wait for the rest.

        A part that has a receipt is only checked, unless it proves damaged.
        """
        (rank, world), total = launch_rank(), self.layout.n_parts
        written = [part for part in range(total) if self.writer.receipt(part)]
        todo = sorted(set(range(total)) - set(written))
        if written:
            say(f"Resuming: {len(written)} of {total} parts are done.")
        own = todo[rank::world]
        left = list(dict.fromkeys(written[rank::world] + own + todo[::-1] + written[::-1]))
        title = f"Extracting {self.manifest.name}"
        packing = packed_linears(self.engine.adapter) if self.predicts and todo else nullcontext()
        with (
            progress(title, total, done=len(written)) as advance,
            self.engine.hooks.attached(),
            packing,
            self.pool,
        ):
            work = partial(self._attempt, lambda amount: advance(amount * len(todo) / (len(own) or 1)))
            while left:
                self._side_by_side(work, [part for part in left if part < self.n_side_by_side])
                share_out(work, [part for part in left if part >= self.n_side_by_side], 1, self.cancel)
                self.pool.drain()
                left = [part for part in left if part not in self.finished]
                time.sleep(POLL_SECONDS if left else 0)

    def _side_by_side(self, work: Callable[[int], None], parts: list[int]) -> None:
        try:
            share_out(work, parts, self.workers, self.cancel)
        except OutOfMemory:
            if self.workers == 1:
                raise
            say(f"Out of memory: going from {self.workers} parts at a time to 1.")
            self.workers = 1
            self.cancel.clear()

    def _attempt(self, advance: Callable[[float], None], number: int) -> None:
        """Compute a part and hand it to the writers, unless it is done or another process holds it."""
        if number in self.finished or not (part := self.writer.claim(number)):
            return
        delivery, part.exact = Delivery(self.pool, part), ExactPart() if self.coarse else None
        try:
            vouched = self.vouchers.has(self.manifest.id, number) and self.writer.receipt(number)
            if not (vouched or self.writer.is_done(number)):
                return delivery.finish(
                    self._compute_part(delivery, advance), partial(self._note_done, number)
                )
            self._note_done(number)
        except BaseException:
            delivery.abandon()
            raise
        part.close()

    def _note_done(self, number: int) -> None:
        self.vouchers.give(self.manifest.id, number)
        self.finished.add(number)

    def _compute_part(self, delivery: Delivery, advance: Callable[[float], None]) -> list[Any]:
        """If memory runs out, the part starts again: a batch's sites must all come from one pass."""
        plan, ranks = self.plan, self.plan.ranks(self.layout, delivery.part.part)
        lengths = plan.lengths[ranks]
        shared = np.where(np.diff(ranks, prepend=-2) == 1, plan.shared[ranks], 0)
        copies = np.ones(len(ranks), int)
        if self.predicts:
            copies += self.corpus.prompts["stems"][plan.order[ranks]].to_numpy()
        spool = self.spool if self.spool and self.spool.has(plan.order[ranks].tolist()) else None
        shown = 0.0

        def reached(count: float) -> None:
            nonlocal shown
            advance(max(count - shown, 0) / len(ranks))
            shown = max(count, shown)

        return self.batcher.run(
            Sizes(lengths, shared, lengths - shared, copies),
            lambda span, packed: self._compute_batch(delivery, ranks[span], packed, spool),
            delivery.restart,
            reached,
        )

    def _compute_batch(
        self, delivery: Delivery, ranks: np.ndarray, packed: bool, spool: Spool | None
    ) -> list[Any]:
        """Deliver the rows that these examples add to a part, and return their outputs."""
        corpus, indices = self.corpus, self.plan.order[ranks]
        lines, sequences = corpus.prompts[indices].to_dicts(), list(map(corpus.sequence, indices))
        where = f", in the batch that starts with {self.job.task.source(corpus.prompt_id(int(indices[0])))}"
        reads = partial(self._reads, delivery, ranks, lines, where)
        predicted = np.flatnonzero(self.owners[ranks] == delivery.part.part).tolist()
        if not (self.predicts and predicted):
            batch = self.engine.batch(sequences, packed=packed)
            if spool:
                spool.serve(indices.tolist(), batch, reads(batch))
            elif wanted := reads(batch):
                self.engine.run(batch, wanted)
            return []
        try:
            found = self.job.handler.predict(
                self.engine, self.limits, Work(sequences, lines, predicted, packed, reads, where)
            )
        except NonFiniteOutput:
            delivery.settle()  # a stored site may say where it began
            raise
        return [[int(indices[i]), *output] for i, output in zip(predicted, found, strict=True)]

    def _reads(
        self, delivery: Delivery, ranks: np.ndarray, lines: list[dict[str, Any]], where: str, batch: Batch
    ) -> list[Read]:
        plan, layout, part = self.plan, self.layout, delivery.part.part
        new, spans = [], []
        for rank, line, path in zip(ranks, lines, batch.slots, strict=False):
            rows, first = plan.rows(rank), max(plan.row_bounds[rank], part * layout.part_rows)
            new.append(path[(rows >= first) & (rows < (part + 1) * layout.part_rows)])
            if layout.part_means and rank // layout.part_means == part:
                spans.append(path[slice(*line["content"])])

        def deliver(group: str, site: Site, values: Tensor) -> None:
            if self.cancel.is_set():
                raise Cancelled
            delivery.require_order(group, site, int(ranks[0]))
            delivery.add(group, site, values, where)

        def reads_of(
            groups: tuple[str, ...], slots: np.ndarray, reduce: Callable[[Tensor], Tensor]
        ) -> list[Read]:
            def send(group: str, site: Site, values: Tensor) -> None:
                deliver(group, site, reduce(values))

            reads = [
                Read(site, slots, partial(send, group, site))
                for group, site in self.arrays
                if group in groups
            ]
            for site in self.coarse:
                reads += flagged_reads(site, self.job.dtype, slots, reduce, partial(deliver, groups[0], site))
            return reads

        reads = []
        if len(slots := np.concatenate(new)):
            reads += reads_of(("activations", "patterns"), slots, lambda values: values)
        if spans:
            distinct, members = np.unique(np.concatenate(spans), return_inverse=True)
            starts = np.cumsum([0, *map(len, spans[:-1])])

            def average(values: Tensor) -> Tensor:
                bags = to_device(members, values.device), values.float(), to_device(starts, values.device)
                return embedding_bag(*bags, mode="mean")

            reads += reads_of(("means",), distinct, average)
        return reads
