"""Computing the parts of a run, while another thread writes them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from ..schemas.errors import ModelError
from ..schemas.examples import Verdict
from ..store.console import progress, say
from ..store.vocabulary import decode_after
from ..store.writing import PartWriter, RunWriter
from ..tasks.base import Task
from .batches import token_budget
from .capture import Capture
from .corpus import Corpus
from .devices import is_out_of_memory, launch_rank
from .hooks import visiting
from .plan import Plan
from .readouts import as_numpy
from .scoring import Prompts, best_choice, generate
from .subject import Subject

QUEUE_LENGTH = 2


class WriteQueue:
    """Runs calls in order on one thread. It holds few, so that memory stays flat; after a failure, none."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1)
        self.waiting: deque[Future[None]] = deque()
        self.failed = False

    def put(self, function: Callable[..., None], *args: Any) -> None:
        self.waiting.append(self.pool.submit(self._call, function, args))
        self.drain(QUEUE_LENGTH)

    def drain(self, length: int = 0) -> None:
        while len(self.waiting) > length:
            self.waiting.popleft().result()

    def _call(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        if not self.failed:
            self.failed = True
            function(*args)
            self.failed = False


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
        self.queue = WriteQueue()

    def run(self, todo: list[int]) -> None:
        """Compute this rank's share of the parts, then any that no one is writing, then wait for the rest."""
        rank, world = launch_rank()
        total = self.manifest.layout.n_parts
        share = len(todo[rank::world]) or 1
        with (
            progress(f"Extracting {self.manifest.name}", total, done=total - len(todo)) as advance,
            ExitStack() as stack,
        ):
            open_parts = stack.enter_context(ExitStack())
            stack.callback(self.queue.pool.shutdown)
            written: set[int] = set()
            for parts, wait in ((list(dict.fromkeys(todo[rank::world] + todo[::-1])), False), (todo, True)):
                for part in self.writer.claim([each for each in parts if each not in written], wait):
                    open_parts.callback(part.close)
                    self._compute_part(part, lambda amount: advance(amount * len(todo) / share))
                    written.add(part.part)
                self.queue.drain()

    def _compute_part(self, part: PartWriter, advance: Callable[[float], None]) -> None:
        ranks = self.plan.ranks(self.manifest.layout, part.part)
        outputs: list[Any] = []
        done = 0
        while done < len(ranks):
            count = self.plan.batch_length(ranks[done : done + self.budget], self.budget, self.shared)
            try:
                capture, new = self._compute_batch(part.part, ranks[done : done + count])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(count, int(self.plan.lengths[ranks[done]]))
                continue
            for group, values in (("activations", capture.rows), ("means", capture.means)):
                if values.shape[1]:
                    self.queue.put(part.append, group, as_numpy(values))
            outputs += new
            done += count
            advance(count / len(ranks))
        self.queue.put(part.finish, outputs)

    def _halve(self, count: int, length: int) -> None:
        if count == 1:
            raise ModelError(
                f"Out of memory on one prompt of {length:,} tokens. Try fewer --layers, a smaller --dtype, "
                "or --device-map auto; finished parts are kept."
            )
        self.budget = max(self.budget // 2, 1)
        say(f"Out of memory: halving batches to {self.budget:,} tokens.")

    def _compute_batch(self, part: int, ranks: np.ndarray) -> tuple[Capture, list[Any]]:
        corpus, plan, layout = self.corpus, self.plan, self.manifest.layout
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
        capture = Capture(self.subject, self.manifest.sites, np.concatenate(slots), spans, stop=not owned)
        where = f", in the batch that starts with {self.task.source(corpus.labels['example_id'][int(indices[0])])}"

        with visiting(self.subject, capture.layers, capture):
            if not owned:
                prompts.batch.run()
                capture.finish(where)
                return capture, []
            if self.subject.is_toy:
                logits, logprobs = prompts.batch.logits(np.arange(prompts.batch.size)), []
            else:
                logits, logprobs, _ = prompts.score(extendable=True)
        capture.finish(where)
        if not logits.amax(-1).isfinite().all():
            raise ModelError(f"The model gives non-finite outputs{where}. Try --dtype float32.")
        if self.subject.is_toy:
            values = logits[:, 0].float().cpu().numpy()
            return capture, [[int(indices[i]), values[prompts.batch.slots[i]].tolist()] for i in owned]
        answers = self._answer(prompts, lines, owned, logits, logprobs)
        return capture, [[int(indices[i]), *answers[i]] for i in owned]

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
