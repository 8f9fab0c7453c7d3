"""Computing the parts of a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from ...schemas.examples import Verdict
from ...schemas.sites import Site
from ...store.disk.writers import PartWriter, RunWriter
from ...store.vocabulary import decode_after
from ...system.errors import ModelError
from ...system.terminal import progress, say
from ...tasks.base import Task
from ..engine.batches import token_budget
from ..engine.capture import Capture
from ..engine.decoding import Prompts, best_choice, generate
from ..engine.hooks import visiting
from ..model.adapters import Subject
from ..model.cpu import Cancelled, count_workers, share_out
from ..model.devices import is_out_of_memory, launch_rank
from .corpus import Corpus
from .plan import Plan

POLL_SECONDS = 0.2


@dataclass
class Computation:
    subject: Subject
    task: Task
    corpus: Corpus
    plan: Plan
    writer: RunWriter
    shared: bool
    tokenizer: Tokenizer | None
    end_tokens: set[int]
    context: int | None

    def __post_init__(self) -> None:
        self.manifest = self.writer.manifest
        self.owners = self.plan.owners(self.manifest.layout)
        self.budget = token_budget(self.subject, self.shared)
        self.capture, self.cancel = Capture(self.manifest.sites), Event()
        self.finished: set[int] = set()
        rows, part_rows, _ = self.manifest.layout.shape(self.manifest.groups[0])
        n_long = int(rows / part_rows + 0.25)  # the last part can be short
        self.workers = count_workers(self.subject, n_long, int(self.plan.lengths.max()))
        # On a CPU, parts that would leave workers idle get all the threads. Bits can depend on their
        # number, so this follows from the plan, and not from what is left to do.
        on_cpu = self.subject.device.type == "cpu"
        self.n_even = n_long - n_long % self.workers if on_cpu else self.manifest.layout.n_parts

    def run(self, todo: list[int]) -> None:
        """Compute this rank's share of the parts, then any that no one is writing, then wait for the rest."""
        rank, world = launch_rank()
        total, own = self.manifest.layout.n_parts, todo[rank::world]
        left = list(dict.fromkeys(own + todo[::-1]))
        with (
            progress(f"Extracting {self.manifest.name}", total, done=total - len(todo)) as advance,
            visiting(self.subject, self.capture.layers, self.capture),
            self.subject.gathering(),
        ):
            work = partial(self._attempt, lambda amount: advance(amount * len(todo) / (len(own) or 1)))
            while left:
                for even, workers in ((True, self.workers), (False, 1)):
                    parts = [part for part in left if (part < self.n_even) == even]
                    share_out(partial(work, workers), parts, workers, self.cancel)
                left = [part for part in left if part not in self.finished]
                time.sleep(POLL_SECONDS if left else 0)

    def _attempt(self, advance: Callable[[float], None], workers: int, number: int) -> None:
        """Finish a part, unless another process holds it, or it has to wait for the other workers' memory."""
        with self.writer.claim(number) as part:
            while part and workers <= self.workers:
                if self.writer.is_done(number) or self._compute_part(part, advance, workers):
                    return self.finished.add(number)

    def _compute_part(self, part: PartWriter, advance: Callable[[float], None], workers: int) -> bool:
        """False if memory ran out, after which the part starts again with less."""
        ranks = self.plan.ranks(self.manifest.layout, part.part)
        outputs: list[Any] = []
        done = 0
        while done < len(ranks):
            count = self.plan.batch_length(ranks[done : done + self.budget], self.budget, self.shared)
            try:
                outputs += self._compute_batch(part, ranks[done : done + count])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                part.discard()
                advance(-done / len(ranks))
                self._use_less(workers, count, int(self.plan.lengths[ranks[done]]))
                return False
            done += count
            advance(count / len(ranks))
        part.finish(outputs)
        return True

    def _use_less(self, workers: int, count: int, length: int) -> None:
        if workers > 1:
            if self.workers >= workers:
                self.workers = max(each for each in range(1, workers) if workers % each == 0)
                say(f"Out of memory: going from {workers} parts at a time to {self.workers}.")
        elif count > 1:
            self.budget = max(self.budget // 2, 1)
            say(f"Out of memory: halving batches to {self.budget:,} tokens.")
        else:
            raise ModelError(
                f"Out of memory on one prompt of {length:,} tokens. Try a smaller --dtype, --no-predict or "
                "--device-map auto; finished parts are kept."
            )

    def _compute_batch(self, writer: PartWriter, ranks: np.ndarray) -> list[Any]:
        """Write the rows that these examples add to a part, and return their outputs."""
        corpus, plan, layout, part = self.corpus, self.plan, self.manifest.layout, writer.part
        indices = plan.order[ranks]
        lines = corpus.prompts[indices].to_dicts()
        owned = [
            i for i, rank in enumerate(ranks) if self.manifest.settings.predict and self.owners[rank] == part
        ]
        continuations: list[Any] = [[] for _ in lines]
        for i in owned:
            continuations[i] = lines[i]["continuations"]
        prompts = Prompts(
            self.subject, [corpus.sequence(index) for index in indices], continuations, self.shared
        )

        slots, spans = [], []
        for rank, index, line, path in zip(ranks, indices, lines, prompts.batch.slots, strict=False):
            rows = plan.token_rows[corpus.starts[index] : corpus.starts[index + 1]]
            first = max(plan.row_bounds[rank], part * layout.part_rows)
            slots.append(path[(rows >= first) & (rows < (part + 1) * layout.part_rows)])
            if layout.part_means and rank // layout.part_means == part:
                spans.append(path[slice(*line["content"])])

        def write(group: str, site: Site, values: np.ndarray) -> None:
            if self.cancel.is_set():
                raise Cancelled
            writer.append(group, site, values)

        where = f", in the batch that starts with {self.task.source(corpus.labels['example_id'][int(indices[0])])}"
        with self.capture.taking(np.concatenate(slots), spans, write, stop=not owned, where=where):
            if not owned:
                prompts.batch.run()
                return []
            if self.subject.is_toy:
                logits, logprobs = prompts.batch.logits(np.arange(prompts.batch.size)), []
            else:
                logits, logprobs, _ = prompts.score(extendable=True)
        if not logits.amax(-1).isfinite().all():
            raise ModelError(f"The model gives non-finite outputs{where}. Try --dtype float32.")
        if self.subject.is_toy:
            values = logits[:, 0].float().cpu().numpy()
            return [[int(indices[i]), values[prompts.batch.slots[i]].tolist()] for i in owned]
        answers = self._answer(prompts, lines, owned, logits, logprobs)
        return [[int(indices[i]), *answers[i]] for i in owned]

    def _answer(
        self,
        prompts: Prompts,
        lines: list[dict[str, Any]],
        owned: list[int],
        logits: torch.Tensor,
        logprobs: list[list[float]],
    ) -> dict[int, list[Any]]:
        """For each prompt: its prediction, whether that is correct, and the answer's log-probability."""
        free = [i for i in owned if not lines[i]["choices"]]
        texts: dict[tuple[int, ...], str] = {}

        def read(i: int, tokens: list[int]) -> Verdict | None:
            assert self.tokenizer
            answer, stopped = lines[i]["answer"], tokens[-1] in self.end_tokens
            allowed = self.task.max_new_tokens + len((answer or "").encode())
            full = len(prompts.batch.sequences[i]) >= (self.context or np.inf)
            if (key := tuple(tokens[:-1] if stopped else tokens)) not in texts:
                texts[key] = decode_after(self.tokenizer, [key])[0]
            return self.task.judge(answer, texts[key], stopped or full or len(tokens) >= allowed)

        answers = {
            i: [verdict.prediction, verdict.correct, next(iter(logprobs[i]), None)]
            for i, verdict in generate(prompts.batch, free, logits[free], read).items()
        }
        for i in set(owned) - set(free):
            choices, answer = lines[i]["choices"], lines[i]["answer"]
            best = choices[best_choice(lines[i]["continuations"], logprobs[i])]
            judged = [None, None] if answer is None else [best == answer, logprobs[i][choices.index(answer)]]
            answers[i] = [best.strip(), *judged]
        return answers
