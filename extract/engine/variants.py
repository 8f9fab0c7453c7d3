"""Running many differently edited variants of prompts in one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...schemas.edits import Edit
from ...schemas.examples import common_prefix
from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.sites import Site
from ...schemas.spelling import Answer
from ...system.errors import ModelError
from .batcher import Sizes
from .decoding import Decoder, Limits, log_totals, pick, stems
from .edits import SiteEdit, compile_edit
from .passes import OUTPUT, Engine, Read

Values = dict[Site, np.ndarray]
"""For each of some sites, (tokens, width)."""


class Output(NamedTuple):
    """What a measure is given. Where a gradient is wanted, the first two have theirs."""

    scores: Tensor
    """The log-probability of each of the variant's answers; for a toy model, the outputs that it reads."""
    logits: Tensor
    """After the prompt."""
    unedited: Tensor
    """The baseline's logits."""


class Measure(NamedTuple):
    function: Callable[[Output], Tensor]
    """It gives one number."""
    name: str | None
    """What tells it from others in a journal. With none, what it gives is not kept."""


@dataclass(frozen=True)
class Variant:
    """A prompt, its edits (already placed), and what to read afterwards."""

    tokens: np.ndarray
    edits: Sequence[Edit] = ()
    answers: Sequence[Answer] = ()
    read: Sequence[int] = ()
    """The tokens whose logits to return; for a toy model, the positions whose outputs."""
    measure: Measure | None = None
    baseline: "Variant | None" = None
    """What it is compared with, in the same batch. By default that is itself with no edits."""

    @property
    def first_edited(self) -> int:
        return min((position for edit in self.edits for position in edit.positions), default=len(self.tokens))

    @cached_property
    def digest(self) -> str:
        """Of all but its baseline."""
        answers = [list(map(tuple, each)) for each in self.answers]
        asked = answers, tuple(self.read), self.measure and self.measure.name
        state = xxhash.xxh3_128(self.tokens.tobytes() + repr(asked).encode())
        for edit in self.edits:
            state.update(repr((edit.site, edit.layer, edit.at, edit.operation)).encode())
            for values in (edit.values, edit.dimensions):
                state.update(b"none" if values is None else np.ascontiguousarray(values).tobytes())
        return state.hexdigest()

    @property
    def has_function(self) -> bool:
        """A function has no digest that holds from one process to the next."""
        return any(edit.function for edit in self.edits) or bool(self.measure and not self.measure.name)


@dataclass(frozen=True)
class Outcome:
    """What a variant gave, and in `base` what its baseline gave in the same batch."""

    values: list[float]
    logprobs: list[float] = field(default_factory=list)
    greedy: list[bool] = field(default_factory=list)
    top_token: int = -1
    top_logit: float = np.nan
    top_logprob: float = np.nan
    measured: float | None = None
    base: Any = None


def sizes_of(variants: Sequence[Variant]) -> Sizes:
    """A variant shares the slots of its baseline up to its first edit, and has its own from there on."""
    lines, previous = [], np.zeros(0)
    for variant in variants:
        length, common = len(variant.tokens), common_prefix(variant.tokens, previous)
        extra = list(map(len, stems(variant.answers)))
        own, baseline = max(length - variant.first_edited, 1) + sum(extra), length - common
        copies = (1 + len(extra)) * (2 if baseline else 1)
        lines.append((length + max(extra, default=0), common, own + baseline, copies))
        previous = variant.tokens
    return Sizes(*np.array(lines, int).reshape(-1, 4).T)


def digest_variants(variants: Sequence[Variant], purpose: object) -> str:
    digests = [(each.digest, each.baseline and each.baseline.digest) for each in variants]
    return xxhash.xxh3_128_hexdigest(repr([purpose, digests]).encode())


def run_variants(engine: Engine, variants: Sequence[Variant], packed: bool) -> dict[str, Any]:
    """JSON: `outcomes` for the variants and then their baselines, and in `bases` the place of each one's."""
    every, places, bases = list(variants), dict[object, int](), []
    for variant in variants:
        baseline = variant.baseline or replace(variant, edits=())
        key = id(baseline) if variant.baseline else baseline.digest
        bases.append(places.setdefault(key, len(every)))
        every += [baseline] * (bases[-1] == len(every))
    outcomes, logits = OUTCOMES[engine.adapter.kind](engine, every, packed)
    measured = {
        place: variant.measure.function(Output(_scores(outcome), logits[place], logits[base]))
        for place, (variant, outcome, base) in enumerate(
            zip(every, outcomes, [*bases, *places.values()], strict=True)
        )
        if variant.measure
    }
    numbers = _finite(torch.stack(list(measured.values())).cpu()).tolist() if measured else []
    found = dict(zip(measured, numbers, strict=True))
    return {
        "outcomes": [vars(each) | {"measured": found.get(place)} for place, each in enumerate(outcomes)],
        "bases": bases,
    }


def _scores(outcome: Outcome) -> Tensor:
    return torch.tensor(outcome.logprobs or outcome.values, dtype=torch.float64)


def read_variants(
    engine: Engine, variants: Sequence[Variant], sites: Sequence[Site], packed: bool
) -> list[Values]:
    batch = engine.batch([each.tokens for each in variants], edits := site_edits(variants), packed=packed)
    slots, ends = np.concatenate(batch.slots), np.cumsum(list(map(len, batch.slots)))[:-1]
    found = engine.run(batch, [Read(site, slots) for site in sites], edits)
    pieces = [np.split(_finite(values.cpu().float()).numpy(), ends) for values in found]
    return [dict(zip(sites, own, strict=True)) for own in zip(*pieces, strict=True)]


def generate_variants(
    engine: Engine,
    variants: Sequence[Variant],
    packed: bool,
    limits: Limits,
    read: Callable[[int, list[int], bool], str | None],
) -> list[str]:
    prompts = [each.tokens for each in variants]
    decoder = Decoder(
        engine, prompts, [()] * len(prompts), site_edits(variants), packed=packed, generates=True
    )
    _finite(decoder.score().logits.amax(-1))
    found = decoder.generate(range(len(prompts)), limits, read)
    return [found[index] for index in range(len(prompts))]


def site_edits(variants: Sequence[Variant]) -> list[SiteEdit]:
    return [compile_edit(edit, index) for index, variant in enumerate(variants) for edit in variant.edits]


def _number_outcomes(
    engine: Engine, variants: Sequence[Variant], packed: bool
) -> tuple[list[Outcome], Sequence[Tensor] | Tensor]:
    batch = engine.batch([each.tokens for each in variants], edits := site_edits(variants), packed=packed)
    slots = [path[list(each.read)] for path, each in zip(batch.slots, variants, strict=True)]
    (outputs,) = engine.run(batch, [Read(OUTPUT, np.concatenate(slots))], edits)
    own = _finite(outputs.cpu())[:, 0].split(list(map(len, slots)))
    return [Outcome(each.tolist()) for each in own], own


def _text_outcomes(
    engine: Engine, variants: Sequence[Variant], packed: bool
) -> tuple[list[Outcome], Sequence[Tensor] | Tensor]:
    prompts, answers = [each.tokens for each in variants], [each.answers for each in variants]
    scores = Decoder(engine, prompts, answers, site_edits(variants), packed=packed).score()
    logits, wanted = scores.logits, [each.read for each in variants]
    sizes, (tops, tokens) = list(map(len, wanted)), logits.max(-1)
    values = pick(logits, np.repeat(np.arange(len(sizes)), sizes), wanted).cpu().split(sizes)
    tops, totals = torch.stack([tops.float(), log_totals(logits)]).cpu()
    tokens, totals = tokens.cpu(), _finite(totals)
    return [
        Outcome(
            values=values[i].tolist(),
            logprobs=scores.logprobs[i],
            greedy=scores.greedy[i],
            top_token=int(tokens[i]),
            top_logit=float(tops[i]),
            top_logprob=float(tops[i] - totals[i]),
        )
        for i in range(len(variants))
    ], logits


OUTCOMES = {TEXT: _text_outcomes, NUMBERS: _number_outcomes}


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ModelError("An edit made the model's output non-finite. Use smaller values or strengths.")
    return values
