"""What a model says after a batch of prompts: given answers scored, and its own generated."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...schemas.spelling import Answer
from ..model.devices import to_device
from .edits import SiteEdit
from .passes import OUTPUT, Engine, Read

T = TypeVar("T")


class Scores(NamedTuple):
    logits: Tensor
    """After each prompt: (prompts, vocabulary)."""
    logprobs: list[list[float]]
    """For each prompt, the log-probability of each of its answers."""
    greedy: list[list[bool]]
    """Likewise, whether greedy decoding would begin with that answer."""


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
    """A batch of prompts under some edits, with each prompt's answers, none of which is empty."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[np.ndarray],
        answers: Sequence[Sequence[Answer]],
        edits: Sequence[SiteEdit] = (),
        *,
        packed: bool,
        generates: bool = False,
    ) -> None:
        self.engine, self.prompts, self.answers, self.edits = engine, prompts, answers, edits
        sequences, owners = list(prompts), list(range(len(prompts)))
        self._generates, self._likeliest = generates, dict[int, int]()
        """The token that greedy decoding takes after each slot that was scored."""
        self._stems: list[dict[tuple[int, ...], int]] = []
        """For each prompt, the sequences in the batch that go on from it, by what they add."""
        self._carriers: list[int] = []
        """For each sequence of each answer, the one in the batch whose last slots predict it."""
        for index, (prompt, own) in enumerate(zip(prompts, answers, strict=True)):
            places: dict[tuple[int, ...], int] = {(): index}
            for stem in stems(own):
                places[stem] = len(sequences)
                sequences.append(np.append(prompt, np.array(stem, np.int32)))
                owners.append(index)
            self._stems.append(places)
            self._carriers += [places[tuple(tokens[:-1])] for answer in own for tokens in answer]
        self._sizes = [len(answer) for own in answers for answer in own]
        self._flat = [tokens for own in answers for answer in own for tokens in answer]
        self.batch = engine.batch(sequences, edits, packed=packed, owners=owners, extendable=generates)

    def _logits(self, reads: Sequence[Read], grad: bool) -> tuple[Tensor, np.ndarray]:
        """Distinct logits, and the line of those after each prompt, and then before each token of an answer."""
        slots = self.batch.slots
        wanted = [path[-1:] for path in slots[: len(self.prompts)]]
        wanted += [
            slots[carrier][-len(tokens) :] for carrier, tokens in zip(self._carriers, self._flat, strict=True)
        ]
        distinct, lines = np.unique(np.concatenate(wanted), return_inverse=True)
        (logits,) = self.engine.run(self.batch, [*reads, Read(OUTPUT, distinct)], self.edits, grad)
        if self._generates:
            self._likeliest = dict(zip(distinct.tolist(), logits.argmax(-1).tolist(), strict=True))
        return logits, lines

    def logprobs(self) -> tuple[Tensor, Sequence[Tensor]]:
        """The logits after each prompt, and its answers' log-probabilities. Call it with gradients enabled."""
        count, (logits, lines) = len(self.prompts), self._logits((), grad=True)
        totals = logits.new_zeros(0)
        if self._flat:
            chosen = pick(logits.log_softmax(-1), lines[count:], self._flat)
            sums = torch.stack([each.sum() for each in chosen.split(list(map(len, self._flat)))])
            totals = torch.stack([each.logsumexp(0) for each in sums.split(self._sizes)])
        return logits[to_device(lines[:count], logits.device)], totals.split(list(map(len, self.answers)))

    def score(self, reads: Sequence[Read] = ()) -> Scores:
        """Run the prompts. Any further `reads` have sinks."""
        count, (logits, lines) = len(self.prompts), self._logits(reads, grad=False)
        sums, leads = score_tokens(logits, lines[count:], self._flat)
        of_answers, of_prompts = _spans(self._sizes), _spans(map(len, self.answers))
        logprobs = [float(np.logaddexp.reduce(sums[span])) for span in of_answers]
        greedy = [any(leads[span]) for span in of_answers]
        return Scores(
            logits[to_device(lines[:count], logits.device)],
            [logprobs[span] for span in of_prompts],
            [greedy[span] for span in of_prompts],
        )

    def generate(
        self, indices: Sequence[int], limits: Limits, read: Callable[[int, list[int], bool], T | None]
    ) -> dict[int, T]:
        """After `score`, decode greedily from some prompts, until `read` answers each.

        As long as a text follows one of its prompt's answers, `score` has already computed its tokens.
        """
        results: dict[int, T] = {}

        def goes_on(index: int, new: list[int]) -> bool:
            if (result := limits.read(partial(read, index), new, len(self.prompts[index]))) is not None:
                results[index] = result
            return result is None

        going: dict[int, tuple[int, list[int]]] = {}  # by the sequence of the batch
        for index in indices:
            new, follower = list[int](), index
            while follower is not None:
                carrier, length = follower, len(self.prompts[index]) + len(new)
                new.append(self._likeliest[self.batch.slots[carrier][length - 1]])
                if not goes_on(index, new):
                    break
                stems = self._stems[index].items()
                follower = next((place for stem, place in stems if list(stem[: len(new)]) == new), None)
                if follower is None:
                    self.batch.cut(carrier, length)
                    going[carrier] = index, new
        while going:
            slots = self.batch.extend(list(going), [new[-1] for _, new in going.values()])
            tokens = self.engine.run(self.batch, [Read(OUTPUT, slots)], self.edits)[0].argmax(-1).tolist()
            for (carrier, (index, new)), token in zip(list(going.items()), tokens, strict=True):
                new.append(token)
                if not goes_on(index, new):
                    del going[carrier]
        return results


def stems(answers: Sequence[Answer]) -> list[tuple[int, ...]]:
    """What must follow a prompt through the model for its answers to be scored: all but their last tokens."""
    return list(dict.fromkeys(tuple(tokens[:-1]) for each in answers for tokens in each if len(tokens) > 1))


def _spans(sizes: Iterable[int]) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def pick(logits: Tensor, lines: np.ndarray, tokens: Sequence[Sequence[int]]) -> Tensor:
    """For each of the tokens in turn, its logit in its line."""
    flat = [token for each in tokens for token in each]
    return logits[to_device(lines, logits.device), to_device(flat, logits.device)]


def log_totals(logits: Tensor) -> Tensor:
    """For each line, what a logit exceeds its log-probability by."""
    return torch.cat([block.float().logsumexp(-1) for block in logits.split(32)])


def divergence(logits: Tensor, others: Tensor) -> Tensor:
    """For each line, Σ p log p/q, with p from the first. A token that is ruled out adds nothing."""
    p, q = logits.float().log_softmax(-1), others.float().log_softmax(-1)
    return (p.exp() * (p - q)).nansum(-1)


def score_tokens(
    logits: Tensor, lines: np.ndarray, continuations: Sequence[Sequence[int]]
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
