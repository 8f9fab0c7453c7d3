"""Free text after a batch of prompts, greedy or sampled, under any edits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...schemas.edits import Edit
from ...schemas.examples import common_prefix
from ...schemas.sampling import Sampling
from ...schemas.sites import Site
from ...system.errors import ModelError
from ..model.adapters import Adapter
from ..model.devices import to_device
from .batcher import Batcher, Sizes
from .batches import Batch, TreeBatch
from .decoding import Limits, score_tokens
from .edits import SiteEdit, compile_edit
from .passes import OUTPUT, Engine, Read

MOST_PACKED = 4096


class Request(NamedTuple):
    tokens: np.ndarray
    seed: int
    edits: Sequence[Edit] = ()
    """Already placed."""


class Keeper(Protocol):
    """Takes some sites of every token, as it goes through the model."""

    sites: Sequence[Site]

    def add(self, values: list[Tensor], requests: Sequence[int], lines: Sequence[np.ndarray]) -> None:
        """`values` (n, width) for each site. Each of `requests` goes on with those `lines` of them."""
        ...

    def forget(self, requests: Sequence[int]) -> None:
        """These start again."""
        ...


def default_batch_size(adapter: Adapter) -> int:
    return 64 if adapter.device.type == "cpu" else 256


@dataclass
class Generator:
    engine: Engine
    limits: Limits
    sampling: Sampling
    batch_tokens: int
    """The most that a batch may hold once its texts are finished."""
    advance: Callable[[float], None]
    """Called with the share of a text that each step has done, summed."""
    make_room: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        self.batcher = Batcher(
            self.engine.adapter, packs=False, tokens=self.batch_tokens, make_room=self.make_room
        )

    def run(self, requests: Sequence[Request], keeper: Keeper | None = None) -> list[list[int]]:
        """Each request's new tokens, with any that ends it. All go in one batch, if memory allows."""
        lengths = np.array([len(each.tokens) for each in requests]) + self.sampling.max_new_tokens
        lengths = np.minimum(lengths, self.limits.context or lengths)
        numbers = range(len(requests))
        with self.engine.hooks.attached():
            return self.batcher.run(
                Sizes(lengths, 0 * lengths, lengths, np.ones_like(lengths)),
                lambda span, _: self._batch(requests[span], numbers[span], keeper),
            )

    def _batch(
        self, requests: Sequence[Request], numbers: Sequence[int], keeper: Keeper | None
    ) -> list[list[int]]:
        engine, most = self.engine, self.sampling.max_new_tokens
        edits = [compile_edit(edit, index) for index, each in enumerate(requests) for edit in each.edits]
        batch = self._lay_out([each.tokens for each in requests], edits)

        def step(fed: list[int], paths: Sequence[np.ndarray]) -> Tensor:
            """The logits after each of `fed`, whose new tokens have the slots `paths`."""
            slots = np.unique(np.concatenate(paths))
            reads = [Read(site, slots) for site in (keeper.sites if keeper else ())]
            *kept, logits = engine.run(
                batch, [*reads, Read(OUTPUT, np.array([path[-1] for path in paths]))], edits
            )
            if keeper:
                keeper.add(kept, [numbers[i] for i in fed], [np.searchsorted(slots, path) for path in paths])
            return logits

        if keeper:
            keeper.forget(numbers)
        going, new = list(range(len(requests))), [list[int]() for _ in requests]
        logits = step(going, batch.slots)
        batch = batch.side_by_side() if isinstance(batch, TreeBatch) else batch
        dice = [torch.Generator(logits.device).manual_seed(each.seed) for each in requests]
        while going:
            for i, token in zip(going, choose(logits, self.sampling, [dice[i] for i in going]), strict=True):
                new[i].append(token)
            fed = going
            going = [i for i in fed if not self.limits.stopped(new[i], len(requests[i].tokens), most)]
            self.advance((len(fed) + (len(fed) - len(going)) * (most - len(new[fed[0]]))) / most)
            if fed := fed if keeper else going:  # a last token has activations too
                logits = step(fed, list(batch.extend(fed, [new[i][-1] for i in fed])[:, None]))
                logits = (
                    logits
                    if fed == going
                    else logits[to_device([fed.index(i) for i in going], logits.device)]
                )
        return new

    def _lay_out(self, prompts: list[np.ndarray], edits: list[SiteEdit]) -> Batch:
        """The prompts are packed where that is less work, as for the samples of one."""
        engine, plain = self.engine, self.engine.batch(prompts, edits, extendable=True)
        if not (engine.abilities.packs and engine.abilities.caches):
            return plain
        tree = engine.batch(prompts, edits, packed=True, extendable=True)
        cost = tree.size * (1 + tree.size / (6 * max(engine.adapter.width, 256)))
        return tree if cost < plain.size and tree.size <= MOST_PACKED else plain


def choose(logits: Tensor, sampling: Sampling, dice: Sequence[torch.Generator]) -> list[int]:
    """A token for each line.

    A draw is the largest logit after Gumbel noise from the line's own generator. So rounding seldom changes it,
    and texts with one seed part only where an edit moves their chances.
    """
    scores = logits.float()
    if not (tops := scores.amax(-1, keepdim=True)).isfinite().all():
        raise ModelError("The model's output is not finite. Use smaller strengths, or --dtype float32.")
    if not sampling.temperature:
        return scores.argmax(-1).tolist()
    scores = (scores - tops) / max(sampling.temperature, 1e-30)
    if sampling.top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(-1).cumsum(-1) < sampling.top_p).sum(-1, keepdim=True)
        least = ranked.gather(1, last.clamp_max(ranked.shape[1] - 1))
        scores = scores.masked_fill(scores < least, -torch.inf)
    even = torch.stack([torch.rand(scores.shape[1], generator=each, device=scores.device) for each in dice])
    return (scores - even.log_().neg_().log_()).argmax(-1).tolist()


def perplexities(
    engine: Engine, batcher: Batcher, prompts: Sequence[np.ndarray], continuations: Sequence[Sequence[int]]
) -> list[float]:
    """Of each continuation after its prompt, with no edit."""
    texts = [
        np.append(each, new[:-1]).astype(np.int32) for each, new in zip(prompts, continuations, strict=True)
    ]
    lengths = np.array(list(map(len, texts)))
    shared = np.array([0, *map(common_prefix, texts, texts[1:])])

    def compute(span: slice, packed: bool) -> list[float]:
        batch, own = engine.batch(texts[span], packed=packed), continuations[span]
        wanted = np.concatenate([path[-len(new) :] for path, new in zip(batch.slots, own, strict=True)])
        slots, lines = np.unique(wanted, return_inverse=True)
        (logits,) = engine.run(batch, [Read(OUTPUT, slots)])
        sums, _ = score_tokens(logits, lines, own)
        return np.exp(-np.array(sums) / list(map(len, own))).tolist()

    return batcher.run(Sizes(lengths, shared, lengths - shared, np.ones_like(lengths)), compute)
