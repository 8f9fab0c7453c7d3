"""What a model says after a batch of prompts: given continuations scored, and its own generated."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from ...schemas.examples import Verdict
from ...schemas.vocabulary import decode_after
from ..model.devices import to_device
from .edits import SiteEdit
from .passes import OUTPUT, Engine, Read

T = TypeVar("T")
Continuations = Sequence[Sequence[int]]
Judge = Callable[[str | None, str, bool], Verdict | None]


class Scores(NamedTuple):
    logits: Tensor
    """After each prompt: (prompts, vocabulary)."""
    logprobs: list[list[float]]
    """For each prompt, the log-probability of each of its whole continuations."""
    greedy: list[list[bool]]
    """Likewise, whether greedy decoding would begin with that continuation."""


class Limits(NamedTuple):
    """Where a model's text ends."""

    end_tokens: Collection[int]
    context: int | None

    def read(self, read: Callable[[list[int], bool], T | None], new: list[int], length: int) -> T | None:
        """Call `read` with the tokens generated after a prompt of `length`, and whether no more can come."""
        if new[-1] in self.end_tokens:
            return read(new[:-1], True)
        return read(new, self.context is not None and length + len(new) > self.context)

    def stopped(self, new: Sequence[int], length: int, most: int) -> str | None:
        """Why a text that has these tokens after a prompt of `length` goes no further, if it does not."""
        if new[-1] in self.end_tokens:
            return "end"
        if len(new) >= most:
            return "limit"
        return "context" if self.context is not None and length + len(new) >= self.context else None


def stop_notes(counts: Mapping[Any, int], total: int, most: int, limits: Limits) -> list[str]:
    """`counts` has how often `Limits.stopped` gave each reason."""
    causes = {
        "limit": f"the limit of {most:,} new tokens",
        "context": f"the model's context of {limits.context} tokens",
    }
    return [
        f"{counts[reason]:,} of {total:,} texts were cut at {cause}."
        for reason, cause in causes.items()
        if counts.get(reason)
    ]


class Decoder:
    """A batch of prompts under some edits, with each prompt's continuations of several tokens."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[np.ndarray],
        continuations: Sequence[Continuations],
        edits: Sequence[SiteEdit] = (),
        *,
        packed: bool,
        generates: bool = False,
    ) -> None:
        self.engine, self.prompts, self.continuations, self.edits = engine, prompts, continuations, edits
        sequences, owners = list(prompts), list(range(len(prompts)))
        self._carriers: list[int] = []
        """For each continuation, the sequence whose last slots predict it."""
        for index, (prompt, options) in enumerate(zip(prompts, continuations, strict=True)):
            for tokens in options:
                self._carriers.append(index if len(tokens) == 1 else len(sequences))
                if len(tokens) > 1:
                    sequences.append(np.append(prompt, np.array(tokens[:-1], np.int32)))
                    owners.append(index)
        self._flat = [tokens for options in continuations for tokens in options]
        self.batch = engine.batch(sequences, edits, packed=packed, owners=owners, extendable=generates)

    def _logits(self, reads: Sequence[Read], grad: bool) -> tuple[Tensor, np.ndarray]:
        """Distinct logits, and the line of those after each prompt, and then before each token of a continuation."""
        slots = self.batch.slots
        wanted = [path[-1:] for path in slots[: len(self.prompts)]]
        wanted += [
            slots[carrier][-len(tokens) :] for carrier, tokens in zip(self._carriers, self._flat, strict=True)
        ]
        distinct, lines = np.unique(np.concatenate(wanted), return_inverse=True)
        return self.engine.run(self.batch, [*reads, Read(OUTPUT, distinct)], self.edits, grad)[0], lines

    def logprobs(self) -> Tensor:
        """Those of all the continuations in turn, with their gradients. Call it with gradients enabled."""
        logits, lines = self._logits((), grad=True)
        chosen = pick(logits.log_softmax(-1), lines[len(self.prompts) :], self._flat)
        return torch.stack([each.sum() for each in chosen.split(list(map(len, self._flat)))])

    def score(self, reads: Sequence[Read] = ()) -> Scores:
        """Run the prompts. Any further `reads` have sinks."""
        count, (logits, lines) = len(self.prompts), self._logits(reads, grad=False)
        sums, leads = score_tokens(logits, lines[count:], self._flat)
        bounds = np.cumsum([0, *map(len, self.continuations)]).tolist()
        spans = [slice(*pair) for pair in itertools.pairwise(bounds)]
        return Scores(
            logits[to_device(lines[:count], logits.device)],
            [sums[span] for span in spans],
            [leads[span] for span in spans],
        )

    def generate(
        self,
        indices: Sequence[int],
        logits: Tensor,
        limits: Limits,
        read: Callable[[int, list[int], bool], T | None],
    ) -> dict[int, T]:
        """After `score`, decode greedily from some prompts, given their logits, until `read` answers each."""
        generated: dict[int, list[int]] = {index: [] for index in indices}
        results: dict[int, T] = {}
        while generated:
            for index, token in zip(list(generated), logits.argmax(-1).tolist(), strict=True):
                generated[index].append(token)
                result = limits.read(partial(read, index), generated[index], len(self.prompts[index]))
                if result is not None:
                    results[index] = result
                    del generated[index]
            if generated:
                slots = self.batch.extend(list(generated), [tokens[-1] for tokens in generated.values()])
                (logits,) = self.engine.run(self.batch, [Read(OUTPUT, slots)], self.edits)
        return results


def pick(logits: Tensor, lines: np.ndarray, tokens: Continuations) -> Tensor:
    """For each of the tokens in turn, its logit in its line."""
    flat = [token for each in tokens for token in each]
    return logits[to_device(lines, logits.device), to_device(flat, logits.device)]


def log_totals(logits: Tensor) -> Tensor:
    """For each line, what a logit exceeds its log-probability by."""
    return torch.cat([block.float().logsumexp(-1) for block in logits.split(32)])


def score_tokens(
    logits: Tensor, lines: np.ndarray, continuations: Continuations
) -> tuple[list[float], list[bool]]:
    """Each continuation's log-probability, and whether all its tokens lead. `lines` has the logits for each token."""
    sizes = list(map(len, continuations))
    if not sizes:
        return [], []
    of_lines = torch.stack([log_totals(logits), logits.amax(-1).float()])[:, to_device(lines, logits.device)]
    chosen, totals, tops = (
        torch.cat([pick(logits, lines, continuations).float()[None], of_lines]).cpu().double()
    )
    logprobs, leading = chosen - totals, chosen >= tops
    return [float(each.sum()) for each in logprobs.split(sizes)], [
        bool(each.all()) for each in leading.split(sizes)
    ]


class AnswerReader:
    """Reads generated tokens as a task judges them."""

    def __init__(self, tokenizer: Tokenizer, judge: Judge, max_new_tokens: int) -> None:
        self.tokenizer, self.judge, self.max_new_tokens = tokenizer, judge, max_new_tokens
        self._texts: dict[tuple[int, ...], str] = {}

    def read(self, wanted: Sequence[str], tokens: list[int], ended: bool) -> Verdict | None:
        """The answer, or None until it is long enough to tell whether it is one of `wanted`."""
        allowed = self.max_new_tokens + max((len(each.encode()) for each in wanted), default=0)
        if (key := tuple(tokens)) not in self._texts:
            self._texts[key] = decode_after(self.tokenizer, [key])[0]
        verdicts = [
            self.judge(each, self._texts[key], ended or len(tokens) >= allowed) for each in wanted or [None]
        ]
        if None in verdicts:
            return None
        return max(
            filter(None, verdicts), key=lambda verdict: (bool(verdict.correct), len(verdict.prediction))
        )


def best_choice(options: Continuations, logprobs: Sequence[float]) -> int:
    """The likeliest answer. One that begins another, as 1 does 10, keeps only the chance that is its own."""
    chances = np.exp(np.array(logprobs) - max(logprobs))
    for short in sorted(range(len(options)), key=lambda i: -len(options[i])):
        start = list(options[short])
        chances[short] -= sum(
            chances[i]
            for i, tokens in enumerate(options)
            if len(tokens) > len(start) and list(tokens[: len(start)]) == start
        )
    return int(chances.argmax())
