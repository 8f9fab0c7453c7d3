"""What a model says after a batch of prompts: given continuations scored, and its own generated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..model.adapters import Subject
from .batches import Batch, Fork, make_batch

T = TypeVar("T")
Continuations = Sequence[Sequence[int]]


class Scores(NamedTuple):
    logits: Tensor
    """After each prompt: (prompts, vocabulary)."""
    logprobs: list[Any]
    """For each prompt, the log-probability of each of its whole continuations."""
    greedy: list[Any]
    """Likewise, whether greedy decoding would begin with that continuation."""


class Prompts:
    """A batch that starts with the prompts, and also holds each prompt's continuations of several tokens."""

    def __init__(
        self,
        subject: Subject,
        prompts: Sequence[np.ndarray],
        continuations: Sequence[Continuations],
        shared: bool,
        forks: Sequence[Fork | None] | None = None,
    ) -> None:
        self.count, self.continuations = len(prompts), continuations
        sequences, self.owners = list(prompts), list(range(len(prompts)))
        """For each sequence of the batch, its prompt."""
        self._carriers: list[int] = []
        for index, (prompt, options) in enumerate(zip(prompts, continuations, strict=True)):
            for tokens in options:
                self._carriers.append(index if len(tokens) == 1 else len(sequences))
                if len(tokens) > 1:
                    sequences.append(np.append(prompt, np.array(tokens[:-1], np.int32)))
                    self.owners.append(index)
        self.batch = make_batch(subject, sequences, shared, forks and [forks[owner] for owner in self.owners])

    def score(self, *, extendable: bool = False) -> Scores:
        flat = [tokens for options in self.continuations for tokens in options]
        slots = self.batch.slots
        wanted = [path[-1:] for path in slots[: self.count]]
        wanted += [
            slots[carrier][-len(tokens) :] for carrier, tokens in zip(self._carriers, flat, strict=True)
        ]
        distinct, lines = np.unique(np.concatenate(wanted), return_inverse=True)
        logits = self.batch.logits(distinct, extendable=extendable)
        sums, leads = iter([]), iter([])
        if flat:
            totals = torch.cat([block.float().logsumexp(-1) for block in logits.split(32)]).double().cpu()
            scored = torch.from_numpy(lines[self.count :])
            ids, sizes = torch.tensor([token for tokens in flat for token in tokens]), list(map(len, flat))
            chosen = logits[scored, ids]
            leads = (bool(each.all()) for each in (chosen >= logits.amax(-1)[scored]).cpu().split(sizes))
            logprobs = chosen.cpu().double() - totals[scored]
            sums = (float(each.sum()) for each in logprobs.split(sizes))
        last = logits[torch.from_numpy(lines[: self.count])]
        return Scores(
            last,
            *([[next(each) for _ in options] for options in self.continuations] for each in (sums, leads)),
        )


def generate(
    batch: Batch, indices: Sequence[int], logits: Tensor, read: Callable[[int, list[int]], T | None]
) -> dict[int, T]:
    """Decode greedily from some sequences, given their logits, until `read` makes something of each."""
    generated: dict[int, list[int]] = {index: [] for index in indices}
    results: dict[int, T] = {}
    while generated:
        for index, token in zip(list(generated), logits.argmax(-1).tolist(), strict=True):
            generated[index].append(token)
            if (result := read(index, generated[index])) is not None:
                results[index] = result
                del generated[index]
        if generated:
            logits = batch.extend(list(generated), [tokens[-1] for tokens in generated.values()])
    return results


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
