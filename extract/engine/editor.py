"""A run's model, reloaded in order to be edited."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import xxhash

from ...schemas.examples import common_prefix
from ...store.disk.journal import Journal
from ...store.disk.layout import LOCAL
from ...store.disk.writers import changed_keys
from ...system.errors import MidstreamError, ModelError
from ...system.terminal import progress
from ..model.adapters import Subject
from ..model.devices import DTYPES, choose_device, free_bytes, is_out_of_memory
from ..model.loading import HUB_NAME, Source, open_sources
from ..model.precision import in_float32, inference
from ..model.self_checks import check_model
from .batches import token_budget
from .variants import Variant, run_batch

if TYPE_CHECKING:
    from ...store.runs import Run

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """What a variant gave, and in `base` what its unedited prompt gave in the same batch."""

    values: list[float]
    logprobs: list[float] = field(default_factory=list)
    greedy: list[bool] = field(default_factory=list)
    top_token: int = -1
    top_logit: float = np.nan
    top_logprob: float = np.nan
    base: Any = None


def find_source(run: "Run", model: Any, trust_remote_code: bool) -> Source:
    """The run's model, from where it came or from `model`. A store never causes remote code to run."""
    info, cure = run.manifest.model, "Say where it is with --model."
    if model is None and info.origin == "hub":
        if not re.fullmatch(HUB_NAME, info.name):
            raise ModelError(f"The run's model, {info.name!r}, is not a name on the Hub. {cure}")
        model = info.name
    elif model is None:
        places = run.folder.sealed(LOCAL).get("model", []) if run.folder.path(LOCAL).exists() else []
        model = next((path for place in places if (path := Path(run.store.root.root, place)).is_dir()), None)
        if model is None:
            where = (
                "was given in memory"
                if info.origin == "memory"
                else "is no longer in its folder, or is on another machine"
            )
            raise ModelError(f"The model of the run {run.name!r}, {info.name}, {where}. {cure}")
    revision = info.revision if str(model) == info.name else None
    try:
        sources = open_sources(model, revision=revision, trust_remote_code=trust_remote_code)
    except MidstreamError as error:
        raise ModelError(f"The model of the run {run.name!r} cannot be loaded. {error}") from None
    return next((source for source in sources if source.name == info.name), sources[0])


def load_subject(run: "Run", source: Source, device: str | None) -> Subject:
    """Load as the run did, and refuse other weights."""
    manifest = run.manifest
    seed = manifest.task.seed if manifest.model.random_init else None
    chosen = choose_device(device)
    device_map = "auto" if manifest.model.spread and device is None and chosen.type == "cuda" else None
    subject = source.load(DTYPES[manifest.settings.dtype], chosen, device_map=device_map, random_seed=seed)
    changed = changed_keys(manifest.model.config, source.settings())
    if changed or subject.digest() != manifest.settings.weights:
        what = f"another {changed[0]} in its config" if changed else "other weights"
        raise ModelError(
            f"{source.name} has {what} than the model of the run {run.name!r}. Give that one with --model."
        )
    return subject


class Editor:
    """Runs variants in float32. Use it in a `with` block, after which the model is as it was."""

    def __init__(
        self,
        run: "Run",
        *,
        model: Any = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        journal: Journal | None = None,
    ) -> None:
        self.run, self.journal, self.shared = run, journal, run.manifest.shared
        self.source = find_source(run, model, trust_remote_code)
        self.subject = load_subject(run, self.source, device)
        self.stack = ExitStack()
        self.noise_floor = 0.0
        """How far an unedited result in a batch has been from that of a plain pass."""
        self._measured = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(inference(self.subject))
            if len(self.subject.candidates) > 1:
                first = self.run.tokens.filter(example_id=self.run.examples["example_id"][0])["token_id"]
                check_model(self.subject, None, [first.to_numpy().astype(np.int32)])
            stack.enter_context(in_float32(self.subject, 0.7 * free_bytes(self.subject.device)))
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    @cached_property
    def end_tokens(self) -> set[int]:
        return self.source.end_tokens(self.subject)

    def outcomes(self, variants: Sequence[Variant], title: str) -> list[Outcome]:
        found: list[Outcome] = []
        with progress(title, len(variants)) as advance:
            for batch in self._batches(variants):
                found += self._batch(batch, self.shared)
                advance(len(batch))
        if variants and not self._measured and (variants[0].read or variants[0].continuations):
            self._measured = True
            (plain,), base = self._batch([replace(variants[0], edits=())], shared=False), found[0].base
            gaps = np.subtract(plain.values + plain.logprobs, base.values + base.logprobs)
            resolution = np.spacing(np.float32(np.abs(base.values + base.logprobs).max()))
            self.noise_floor = float(max(np.abs(gaps).max(), resolution))
        return found

    def generate(
        self,
        variants: Sequence[Variant],
        read: Callable[[int, list[int], bool], T | None],
        title: str,
        first: Sequence[Outcome] = (),
    ) -> list[T]:
        """Decode greedily under each variant's edits, until `read` makes something of the new tokens.

        `read` is also told when no more can come. `first` has the variants' outcomes, if they are known.
        """
        new: list[list[int]] = [[] for _ in variants]
        results: dict[int, T] = {}
        while active := [i for i in range(len(variants)) if i not in results]:
            longer = [
                Variant(np.append(variants[i].tokens, np.array(new[i], np.int32)), variants[i].edits)
                for i in active
            ]
            for i, variant, outcome in zip(
                active, longer, first or self.outcomes(longer, title), strict=True
            ):
                stopped = outcome.top_token in self.end_tokens
                new[i] += [] if stopped else [outcome.top_token]
                full = len(variant.tokens) >= (self.source.shape[2] or np.inf)
                if (result := read(i, new[i], stopped or full)) is not None:
                    results[i] = result
            first = ()
        return [results[i] for i in range(len(variants))]

    def _batches(self, variants: Sequence[Variant]) -> Iterator[list[Variant]]:
        budget = token_budget(self.subject, self.shared)
        batch: list[Variant] = []
        size, previous = 0, np.zeros(0, np.int32)
        for variant in variants:
            length, extra = len(variant.tokens), [len(tokens) - 1 for tokens in variant.continuations]
            if self.shared:
                common = common_prefix(variant.tokens, previous)
                cost = max(length - variant.first_edited, 1) + sum(extra) + length - common
            else:
                common, cost = 0, length * (1 + np.count_nonzero(extra))
            if batch and size + cost > budget + min(2 * common, 4 * budget):
                yield batch
                batch, size = [], common
            batch.append(variant)
            size, previous = size + cost, variant.tokens
        if batch:
            yield batch

    def _batch(self, variants: list[Variant], shared: bool) -> list[Outcome]:
        compute = partial(run_batch, self.subject, variants, shared)
        try:
            found = self.journal.recall(_key(variants, shared), compute) if self.journal else compute()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(variants) == 1:
                raise ModelError("Out of memory on one edited prompt. Try --device cpu.") from None
            found = None
        if found is None:
            half = len(variants) // 2
            return self._batch(variants[:half], shared) + self._batch(variants[half:], shared)
        bases = {place: Outcome(**found["outcomes"][place]) for place in set(found["bases"])}
        return [
            Outcome(**own, base=bases[place])
            for own, place in zip(found["outcomes"], found["bases"], strict=False)
        ]


def _key(variants: Sequence[Variant], shared: bool) -> str:
    state = xxhash.xxh3_128(bytes([shared]))
    for variant in variants:
        state.update(repr(variant.unedited).encode())
        for edit in variant.edits:
            state.update(repr((edit.site, edit.layer, edit.at, edit.operation)).encode())
            for values in (edit.values, edit.dimensions):
                state.update(b"none" if values is None else np.ascontiguousarray(values).tobytes())
    return state.hexdigest()
