"""`effects`: each pair under each condition, measured. It does the batching, the resuming and the progress."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schemas.edits import Edit
from ...schemas.sites import EDITABLE, Site, require_site
from ...system.errors import InputError, require_choice
from ...system.terminal import progress
from .answers import answers
from .cases import Case
from .featurizers import Featurizer, require_first
from .metrics import Metric
from .pairs import Pair, Pairs

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Outcome, Values, Variant

Condition = Callable[[Pair], Sequence[Edit] | None]
"""The edits to make in a pair's base, or None to leave that pair out."""
Cell = tuple[int, int]
"""The place of a pair, and that of a condition."""
STEP, HELD_BYTES = 512, 2**28
"""Variants are made ready until there are so many, or their edits hold so much."""


@dataclass(frozen=True)
class Effects:
    """Its arrays have NaN where a pair was left out, or the metric does not fit it."""

    outcomes: Mapping[Cell, "Outcome"]
    shape: tuple[int, int]

    @cached_property
    def before(self) -> np.ndarray:
        """(pairs,): the metric with no edit."""
        before = np.full(self.shape[0], np.nan)
        for (pair, _), outcome in reversed(list(self.outcomes.items())):
            before[pair] = outcome.base.measured
        return before

    @cached_property
    def change(self) -> np.ndarray:
        """(pairs, conditions): the metric less that of the unedited prompt in the same batch."""
        change = np.full(self.shape, np.nan)
        for cell, outcome in self.outcomes.items():
            if outcome.measured is not None:
                change[cell] = outcome.measured - outcome.base.measured
        return change


def effects(
    model: "Editor",
    pairs: Sequence[Pair],
    conditions: Sequence[Condition],
    metric: Metric,
    title: str | None = "Editing",
) -> Effects:
    """Run each pair's base under each condition. With no `title`, the caller shows the progress.

    A pair's conditions run together, and share the work on its tokens before their edits, and on the layers below.
    """
    baselines, outcomes = unedited(model, pairs, metric), {}
    cells = product(range(len(pairs)), range(len(conditions)))
    with progress(title, len(pairs) * len(conditions)) as advance:
        for step, count in _steps(model, pairs, conditions, baselines, cells):
            outcomes.update(zip(step, model.outcomes(list(step.values()), None), strict=True))
            advance(count)
    return Effects(outcomes, (len(pairs), len(conditions)))


def gaps(model: "Editor", pairs: Pairs, metric: Metric) -> Effects:
    """The effect of giving the model each source in the place of its base, as one condition."""
    both = unedited(model, [*pairs, *pairs.reversed()], metric)
    variants = [
        replace(source, baseline=base) for base, source in zip(both, both[len(pairs) :], strict=False)
    ]
    found = model.outcomes(variants, "Baselines")
    return Effects({(place, 0): outcome for place, outcome in enumerate(found)}, (len(pairs), 1))


def said(
    model: "Editor",
    pairs: Sequence[Pair],
    conditions: Sequence[Condition],
    expect: Mapping[int, Sequence[Any]] = MappingProxyType({}),
    cells: Sequence[Cell] | None = None,
    first: Effects | None = None,
) -> dict[Cell, str]:
    """The model's whole answer in some cells, by default all. See `answers`. `first` can spare it generating."""
    cells = list(product(range(len(pairs)), range(len(conditions)))) if cells is None else cells
    plain = [_plain(model, pair.base) for pair in pairs]
    variants = {
        cell: each
        for step, _ in _steps(model, pairs, conditions, plain, cells)
        for cell, each in step.items()
    }
    bases, known = (
        [pairs[pair].base for pair, _ in variants],
        [first.outcomes[cell] for cell in variants] if first else [],
    )
    return dict(
        zip(variants, answers(model, bases, list(variants.values()), "Answering", known, expect), strict=True)
    )


def activations(model: "Editor", cases: Sequence[Case], sites: Sequence[tuple[str, int]]) -> list["Values"]:
    """For each prompt, the model's values (tokens, width) at each (site, layer). The run need not store them.

    A site of features is encoded from the model's values too.
    """
    chosen, run = [Site(*each) for each in sites], model.run
    for name, layer in chosen:
        require_site(name, [*EDITABLE, *run.additions.sites])
        require_choice("layer", layer, range(run.manifest.model.n_layers))
    added = {site: Featurizer.of(run, site.name) for site in chosen if site.is_added}
    model.open_up(own := list(dict.fromkeys(added[site].reads if site.is_added else site for site in chosen)))
    found = model.read([_plain(model, case) for case in cases], own)
    return [each | {site: made.features(each[made.reads]) for site, made in added.items()} for each in found]


def unedited(model: "Editor", pairs: Sequence[Pair], metric: Metric) -> list["Variant"]:
    """Each base, with what the metric reads after it."""
    fits = list(map(metric.fits, pairs))
    asking = iter(metric.asking(model, [pair for pair, fit in zip(pairs, fits, strict=True) if fit]))
    return [
        _plain(model, pair.base, **next(asking) if fit else {}) for pair, fit in zip(pairs, fits, strict=True)
    ]


def edited(baseline: "Variant", case: Case, edits: Sequence[Edit]) -> "Variant":
    return replace(baseline, edits=[*baseline.edits, *map(case.place, edits)], baseline=baseline)


def _plain(model: "Editor", case: Case, **asking: Any) -> "Variant":
    from ...extract.engine.variants import Variant

    if (context := model.loaded.limits.context) and len(case.tokens) > context:
        raise InputError(
            f"A prompt of {case} has {len(case.tokens):,} tokens, and the model takes {context:,}."
        )
    return Variant(case.tokens, case.edits, **asking)


def _steps(
    model: "Editor",
    pairs: Sequence[Pair],
    conditions: Sequence[Condition],
    baselines: Sequence["Variant"],
    cells: Iterable[Cell],
) -> Iterator[tuple[dict[Cell, "Variant"], int]]:
    """Some variants at a time, each time with the number of cells that are then dealt with."""
    step, count, held = {}, 0, 0

    @lru_cache(1)
    def featurized(pair: int, site: Site) -> tuple[Featurizer, np.ndarray, np.ndarray]:
        featurizer, (found,) = (
            Featurizer.of(model.run, site.name),
            activations(model, [pairs[pair].base], [site]),
        )
        return featurizer, found[featurizer.reads], found[site]

    def lowered(pair: int, edit: Edit, among: Sequence[Edit]) -> Edit:
        if edit.site not in model.run.additions.sites:
            return edit
        featurizer, *arrays = featurized(pair, model.run.added_site(edit.site).site)
        require_first(among, featurizer, edit.site)
        base, (length, width) = pairs[pair].base, arrays[1].shape
        placed = replace(edit, site="resid_post", layer=0).placed(base.marks, length, 1, width)
        return featurizer.lowered(replace(placed, site=edit.site), *arrays)

    for pair, condition in cells:
        count += 1
        if (edits := conditions[condition](pairs[pair])) is None:
            continue
        if not isinstance(edits, Sequence) or not all(isinstance(each, Edit) for each in edits):
            raise InputError(f"A condition must return a list of Edits, or None, and not {edits!r:.80}.")
        edits = [lowered(pair, each, edits) for each in edits]
        step[pair, condition] = variant = edited(baselines[pair], pairs[pair].base, edits)
        model.open_up([Site(each.site, each.layer) for each in edits])
        held += sum(getattr(each.values, "nbytes", 0) for each in variant.edits)
        if len(step) == STEP or held > HELD_BYTES:
            yield step, count
            step, count, held = {}, 0, 0
    yield step, count
