"""The first half of `extract --generate`: the texts, a block at a time, kept until the run is complete."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import polars as pl

from ...schemas.manifest import FORMAT, Generation, Manifest, Settings
from ...schemas.sampling import Sampling
from ...schemas.turns import Parts
from ...store.disk.identity import Identity
from ...store.disk.journal import Journal
from ...store.disk.layout import create_store, locked, run_folder, run_manifests, run_names
from ...store.disk.writers import choose_id
from ...system.atomic import digest, digest_json
from ...system.errors import DamageError
from ...system.terminal import progress, say
from ...tasks.marking import listed_marks
from ..engine.batcher import fitting_tokens
from ..engine.generation import Generator, Request, default_batch_size
from ..engine.passes import Engine
from ..model.cpu import Cancelled, count_workers, packed_linears, share_out
from ..model.devices import launch_rank
from .continuations import with_continuations
from .exact_reads import coarse_sites
from .handlers import TextHandler
from .job import Job
from .spool import Spool, SpoolWriter


class Generating:
    def __init__(self, job: Job, sampling: Sampling, identity: Identity) -> None:
        """`identity` is that of the job's prompts alone."""
        self.job, self.sampling, self.identity, self.prompts = job, sampling, identity, job.corpus
        prompts, options = job.corpus, job.options
        tokens = prompts.sequence(0, len(prompts))
        text = digest_json([digest(tokens.data), digest(prompts.starts.data), sampling.model_dump()])
        settings = Settings(
            weights=identity.settings.weights,
            examples=text,
            dtype=identity.settings.dtype,
            layers=[],
            at=[],
            predict=False,
        )
        asked = [prompts.digest, listed_marks(options.mark), options.answer_pattern, job.replies.averaged]
        asked += [job.replies.mean_over] * (job.replies.mean_over in Parts._fields)
        source = replace(identity, settings=settings).digest()
        self.record = Generation(sampling=sampling, source=source, request=digest_json([source, asked]))
        self.journal, self.cancel = Journal(job.root, f"generate-{source}"), Event()
        self.spool: Spool | None = None
        seeds = sampling.seeds(map(prompts.sequence, range(len(prompts))))
        self.requests = [Request(prompts.sequence(i), seed) for i, own in enumerate(seeds) for seed in own]

    def run(self, make_engine: Callable[[], Engine]) -> None:
        """Arrange the job anew, with the texts."""
        job = self.job
        self._require_free_name()
        texts = self._earlier_texts() or self._generate(make_engine())
        assert isinstance(job.handler, TextHandler)
        job.generation, known = self.record, len(self.prompts.notes)
        job.arrange(
            with_continuations(
                self.prompts,
                texts,
                self.sampling,
                job.model.limits,
                job.replies,
                job.handler.tokenizer,
                job.handler.speller.rules.turn,
                self.record.request,
            )
        )
        for note in [*job.corpus.notes[known:], job.describe()]:
            say(note)

    def _require_free_name(self) -> None:
        """Refuse now what would be refused after the long work. A damaged manifest can only be judged then."""
        job, identity = self.job, self.identity
        earlier = list(run_manifests(job.root, job.name).values())
        for each in filter(None, earlier):
            if each.task.generation == self.record:
                settings = identity.settings.model_copy(update={"examples": each.settings.examples})
                identity = replace(identity, settings=settings)
        if all(earlier):
            choose_id(job.root, job.name, identity, job.options.overwrite)

    def _earlier_texts(self) -> list[list[int]] | None:
        """Those of a finished run that generated the same. A user's hook may have changed since, unseen."""
        job = self.job
        names = run_names(job.root)
        if job.model.alterable:
            names = [] if job.options.overwrite else [job.name]
        for manifest in (each for name in names for each in run_manifests(job.root, name).values()):
            made = manifest and manifest.complete and manifest.task.generation
            if manifest and made and made.source == self.record.source:
                with suppress(DamageError):
                    return self._texts_of(manifest)
        return None

    def _texts_of(self, manifest: Manifest) -> list[list[int]]:
        name = "tables/tokens.parquet"
        content = run_folder(self.job.root, manifest.name, manifest.id).read(name, manifest.files[name])
        tokens = pl.read_parquet(content, columns=["example_id", "token_id", "generated"]).filter("generated")
        return tokens.group_by("example_id", maintain_order=True).agg("token_id")["token_id"].to_list()

    def _generate(self, engine: Engine) -> list[list[int]]:
        job, count, (rank, world) = self.job, len(self.requests), launch_rank()
        create_store(job.out, FORMAT)
        # Bits can depend on the shapes of batches, so these stay as the first process chose them.
        with locked(job.root, f"generate-{self.record.source}"):
            shapes = self.journal.recall("shapes", partial(self._choose_shapes, engine))
        if shapes["spooled"] and self._can_spool():
            self.spool = Spool(dict(zip(job.arrays, job.widths.rows, strict=True)), engine.adapter.dtype)
        order = (job.plan.order[:, None] * self.sampling.samples + np.arange(self.sampling.samples)).ravel()
        blocks = [order[start : start + shapes["size"]].tolist() for start in range(0, count, shapes["size"])]
        texts: dict[int, list[int]] = {}
        with (
            progress(f"Generating {job.name}", count) as advance,
            packed_linears(engine.adapter),
            engine.hooks.attached(),
        ):

            def step(amount: float) -> None:
                if self.cancel.is_set():
                    raise Cancelled
                advance(amount * world)

            def work(number: int) -> None:
                generator = Generator(engine, job.model.limits, self.sampling, shapes["tokens"], step)
                texts.update(zip(blocks[number], self._block(generator, number, blocks[number]), strict=True))

            numbers = range(len(blocks))
            own = numbers[rank::world]
            share_out(work, own, shapes["workers"], self.cancel)
            share_out(work, [each for each in reversed(numbers) if each not in own], 1, self.cancel)
        return [texts[index] for index in range(count)]

    def _can_spool(self) -> bool:
        """On a GPU, a pass over finished text costs little beside generating it."""
        job = self.job
        more = job.widths.patterns or coarse_sites(job.dtype, job.layers, job.sites)  # than a spool holds
        return job.model.device.type == "cpu" and "all" in job.at and not more

    def _choose_shapes(self, engine: Engine) -> dict[str, Any]:
        job, adapter, count = self.job, engine.adapter, len(self.requests)
        lengths = [len(each.tokens) + self.sampling.max_new_tokens for each in self.requests]
        line = 4 * sum(job.widths.rows)
        spooled = (
            self._can_spool() and 2 * line * sum(lengths) + job.size < shutil.disk_usage(job.root.root).free
        )
        size = job.options.batch_size or default_batch_size(adapter)
        n_blocks = -(-count // size)
        workers = count_workers(adapter, n_blocks, max(lengths))
        tokens = job.options.batch_tokens or fitting_tokens(adapter, 2 * line * spooled) // workers
        return {"size": -(-count // n_blocks), "tokens": tokens, "workers": workers, "spooled": spooled}

    def _block(self, generator: Generator, number: int, indices: list[int]) -> list[list[int]]:
        """One process generates it, and any other waits and reads that."""
        requests, name, folder = (
            [self.requests[index] for index in indices],
            f"{number}.bin",
            self.journal.folder,
        )
        made = False

        def compute() -> dict[str, Any]:
            nonlocal made
            made = True
            if not self.spool:
                return {"texts": generator.run(requests)}
            folder.path().mkdir(parents=True, exist_ok=True)
            with folder.path(name).open("wb") as file:
                writer = SpoolWriter(file, self.job.arrays, len(requests))
                return {"texts": generator.run(requests, writer)} | writer.record()

        with locked(self.job.root, f"generate-{self.record.source}.{number}"):
            found = self.journal.recall(f"{number}.json", compute)
        if not made:
            generator.advance(len(indices))
        fits = found.get("sites") == list(map(str, self.job.arrays))
        if self.spool and fits and (made or folder.is_whole(name, found["checksum"])):
            path = folder.path(name)
            self.spool.places |= {
                i: (path, np.array(own)) for i, own in zip(indices, found["lines"], strict=True)
            }
        return found["texts"]
