"""A run's model, checked against the run, and ready to be edited."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from ...schemas.sites import Site
from ...schemas.spelling import AnswerRules, Speller
from ...schemas.turns import Turn
from ...store.answers import answer_rules
from ...store.disk.identity import OTHER_BEHAVIOUR
from ...store.disk.journal import Journal
from ...store.runs import Run
from ...system.errors import InputError
from ...system.terminal import progress, say
from ...tasks.framing import Frame, Framer
from ..model.attention import ungrouped
from ..model.inner_checks import check_inside, layers_to_check
from ..model.precision import in_float32, spare_for_edits
from ..model.signatures import require_wide_weights, same_signature
from ..model.widened import Widened
from .answering import answer_logprobs
from .batcher import Batcher
from .gradients import site_gradients
from .jacobians import text_jacobians
from .run_model import model_of, not_the_runs, prepare_row_check
from .variants import (
    Outcome,
    Values,
    Variant,
    digest_variants,
    generate_variants,
    read_variants,
    run_variants,
    sizes_of,
)


class Editor:
    """Runs variants in float32. Use it in a `with` block, after which the model is as it was.

    Entering it refuses a model whose unedited pass is not that of the run. Without `wide`, only that check
    is in float32.
    """

    def __init__(
        self,
        run: Run,
        *,
        model: Any = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        journal: Journal | None = None,
        wide: bool = True,
        like: "Editor | None" = None,
    ) -> None:
        """A control spells answers `like` the editor of the run that it is a control for."""
        self.like = like
        self.run, self.journal, self.wide = run, journal, wide
        self.loaded = model_of(run, model, device, trust_remote_code)
        self.noise_floor = 0.0
        """How far an unedited result in a batch has been from that of a plain pass."""
        self._measured, self._opened = False, set[Site]()

    def __enter__(self) -> Self:
        manifest = self.run.manifest
        with ExitStack() as stack:
            adapter = stack.enter_context(self.loaded.running())
            require_wide_weights(adapter)
            rows = prepare_row_check(self.run, adapter, self.loaded.alterable)
            self.engine = rows.engine
            self._widened = stack.enter_context(ExitStack())
            self._copied = self._widened.enter_context(
                in_float32(adapter.model, spare_for_edits if self.wide else None)
            )
            if manifest.signature and not same_signature(adapter, manifest.signature):
                raise not_the_runs(self.run, self.loaded, OTHER_BEHAVIOUR)
            if problem := rows.problem(self.loaded.alterable):
                raise not_the_runs(self.run, self.loaded, problem)
            if not self.wide:
                self._widened.close()
                self._copied = False
            abilities = self.engine.abilities
            self.batcher = Batcher(adapter, abilities.packs, None, abilities.most_packed, self.make_room)
            # A backward pass takes far more memory, which is no reason for other batches to shrink.
            self._gradient_batcher = copy(self.batcher)
            self._gradient_batcher.make_room = partial(self.make_room, gradients=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @property
    def converts_weights(self) -> bool:
        """Whether it does so at each use, for want of room for a float32 copy."""
        return any(isinstance(weight, Widened) for weight in self.engine.adapter.model.parameters())

    @cached_property
    def speller(self) -> Speller:
        if self.like:
            return self.like.speller
        return Speller(self.run.tokenizer, answer_rules(self.run) or AnswerRules(turn=self.turn()))

    def turn(self) -> Turn:
        """From the model's chat template, for a run that did not record it."""
        task = self.run.manifest.task
        if not task.options.get("chat"):
            return Turn()
        if self.loaded.tokenizer is None:
            raise InputError(
                "A chat needs the model's tokenizer: model=load_model(model, tokenizer=tokenizer)"
            )
        frame = Frame(True, task.options.get("chat_kwargs"), task.options.get("system"))
        return Framer(
            frame, self.loaded.tokenizer, date.fromisoformat(task.date) if task.date else date.today()
        ).turn

    def settle_joins(self, asked: Sequence[tuple[np.ndarray, str, Sequence[str]]]) -> list[str]:
        """For some prompts' tokens and text, and their answers. Untrained weights have no say."""
        if self.run.manifest.model.random_init:
            return []
        return self.speller.settle(
            (asked[place] for place in np.random.default_rng(0).permutation(len(asked))),
            partial(answer_logprobs, self.engine, self.batcher, self.loaded.limits.context),
        )

    def make_room(self, gradients: bool = False) -> bool:
        """Trade time for the device's memory, if any way to is left. No result changes."""
        adapter = self.engine.adapter
        if self._copied:
            say("Out of memory: converting the weights to float32 as they are used, in place of a copy.")
            self._widened.close()
            self._copied = self._widened.enter_context(in_float32(adapter.model, lambda _: 0))
            return True
        if gradients and not self.engine.offloads and adapter.device.type != "cpu":
            say("Out of memory: keeping activations in the host's memory until the backward pass.")
            self.engine.offloads = True
            return True
        return False

    def open_up(self, sites: Collection[Site]) -> None:
        """Check any of these sites that lie inside attention or the MLP, and make them ready to be edited."""
        adapter, new = self.engine.adapter, set(sites) - self._opened
        check_inside(adapter, {site.name for site in new}, layers_to_check(adapter, new))
        if any(site.name in ("k", "v") for site in new) and not any(
            site.name in ("k", "v") for site in self._opened
        ):
            self._stack.enter_context(ungrouped(adapter))
        self._opened |= new

    def read(self, variants: Sequence[Variant], sites: Sequence[Site]) -> list[Values]:
        """Some sites at every token of each variant."""
        return self.batcher.run(
            sizes_of(variants), lambda span, packed: read_variants(self.engine, variants[span], sites, packed)
        )

    def read_at(
        self, sequences: Sequence[np.ndarray], places: Sequence[Sequence[int] | slice], sites: Sequence[Site]
    ) -> list[Values]:
        """Some sites at some positions of each sequence, with no edit. A slice stands for the mean over it."""
        variants = list(map(Variant, sequences))

        def compute(span: slice, packed: bool) -> list[Values]:
            found = read_variants(self.engine, variants[span], sites, packed)
            return [
                {
                    site: own[place].mean(0)[None] if isinstance(place, slice) else own[place]
                    for site, own in each.items()
                }
                for each, place in zip(found, places[span], strict=True)
            ]

        return self.batcher.run(sizes_of(variants), compute)

    def gradients(
        self,
        variants: Sequence[Variant],
        firsts: Sequence[int],
        sites: Sequence[Site],
        through: Sequence[Values] | None = None,
        cut: Collection[Site] = (),
    ) -> list[Values]:
        """See `site_gradients`."""

        def compute(span: slice, packed: bool) -> list[Values]:
            own = through[span] if through else None
            return site_gradients(self.engine, variants[span], firsts[span], sites, packed, own, cut)

        sizes = sizes_of(variants)
        return self._gradient_batcher.run(sizes._replace(new=sizes.new + sizes.lengths - firsts), compute)

    def jacobians(
        self, tokens: np.ndarray, positions: range, sites: Sequence[Site], advance: Callable[[float], None]
    ) -> np.ndarray:
        """See `text_jacobians`."""
        return text_jacobians(self.engine, self._gradient_batcher, tokens, positions, sites, advance)

    def outcomes(self, variants: Sequence[Variant], title: str | None) -> list[Outcome]:
        """With no `title`, the caller shows the progress."""
        with progress(title, len(variants)) as advance:

            def compute(span: slice, packed: bool) -> list[Outcome]:
                found = self._outcomes(variants[span], packed)
                advance(len(found))
                return found

            found = self.batcher.run(sizes_of(variants), compute)
        if variants and not self._measured and (variants[0].read or variants[0].answers):
            self._measured = True
            unedited = variants[0].baseline or replace(variants[0], edits=())
            (plain,), base = self._outcomes([unedited], packed=False), found[0].base
            gaps = np.subtract(plain.values + plain.logprobs, base.values + base.logprobs)
            resolution = np.spacing(np.float32(np.abs(base.values + base.logprobs).max()))
            self.noise_floor = float(max(np.abs(gaps).max(), resolution))
        return found

    def generate(
        self,
        variants: Sequence[Variant],
        read: Callable[[int, list[int], bool], str | None],
        title: str,
        first: Sequence[Outcome] = (),
        purpose: object = None,
    ) -> list[str]:
        """Decode greedily under each variant's edits, until `read` makes an answer of the new tokens.

        `read` is also told when no more can come, and `purpose` tells it from another in the journal. `first`
        has the variants' outcomes, if they are known: one token may be enough.
        """
        limits, answers = self.loaded.limits, {}
        for i, outcome in enumerate(first):
            answers[i] = limits.read(partial(read, i), [outcome.top_token], len(variants[i].tokens))
        left = [i for i in range(len(variants)) if answers.get(i) is None]
        bare = [Variant(variants[i].tokens, variants[i].edits) for i in left]
        with progress(title, len(left)) as advance:

            def compute(span: slice, packed: bool) -> list[str]:
                places = left[span]
                work = partial(
                    generate_variants,
                    self.engine,
                    bare[span],
                    packed,
                    limits,
                    lambda i, *rest: read(places[i], *rest),
                )
                found = self.recall_for(bare[span], ("generate", packed, purpose, places), work)
                advance(len(found))
                return found

            answers |= zip(left, self.batcher.run(sizes_of(bare), compute), strict=True)
        return [answers[i] for i in range(len(variants))]

    def recall(self, key: str, compute: Callable[[], Any]) -> Any:
        """The JSON that `compute` gives, or gave before a kill."""
        return self.journal.recall(key, compute) if self.journal else compute()

    def _outcomes(self, variants: Sequence[Variant], packed: bool) -> list[Outcome]:
        found = self.recall_for(variants, packed, partial(run_variants, self.engine, variants, packed))
        outcomes = [Outcome(**each) for each in found["outcomes"]]
        return [
            replace(own, base=outcomes[place]) for own, place in zip(outcomes, found["bases"], strict=False)
        ]

    def recall_for(self, variants: Sequence[Variant], purpose: object, compute: Callable[[], Any]) -> Any:
        """`recall`, for work that these variants decide."""
        if not self.journal or any(each.has_function for each in variants):
            return compute()
        return self.recall(digest_variants(variants, purpose), compute)
