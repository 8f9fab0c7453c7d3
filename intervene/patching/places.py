"""The pairs of a patch: a clean prompt, a corrupted one, and how their positions line up."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...analyze.common.samples import find_examples
from ...schemas.edits import Edit
from ...schemas.sites import Site, parse_names
from ...store.runs import Run
from ...system.errors import InputError, listed, require_choice
from ...system.inputs import remark
from ..common.cases import load_cases, matching_ids, require_in_prompt
from ..common.pairs import Pair, Pairs, draw_pairs, require_having
from ..common.sources import Named, named_sources
from .options import PatchOptions

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

Places = dict[str, tuple[list[int], list[int]]]
"""For each column of the heat map, the source's positions and the base's."""


def choose(run: Run, options: PatchOptions) -> Pairs:
    """The base of each is its corrupted prompt, and the source its clean one, which has the answers."""
    noise, marks = parse_names(options.noise), parse_names(options.at)
    require_in_prompt(run, run.marks.filter(pl.col("mark").is_in(marks + noise)))
    given = {
        name for name in ("source", "target", "pairs", "corrupted") if getattr(options, name) is not None
    }
    if noise and given - {"source"}:
        raise InputError(
            "--noise corrupts each example itself, so it takes no --target, --pairs or --corrupted."
        )
    if given == ({"source"} if noise else {"source", "target"}):
        clean = _find(run, options.source)
        cases = load_cases(run, [clean if noise else _find(run, options.target), clean])
        if noise and not set(noise) & cases[0].marks.keys():
            raise InputError(
                f"There is no mark {','.join(noise)} in {cases[0]}. It has {listed(cases[0].marks)}."
            )
        return Pairs.of(cases[1:], cases[:1], [0]).reversed()
    if noise:
        for mark in noise:
            require_choice("mark", mark, run.marks["mark"].unique(maintain_order=True))
        named: Named = {each: each for each in run.marks.filter(pl.col("mark").is_in(noise))["example_id"]}
        having = f"the mark {','.join(noise)}"
    elif given in ({"pairs"}, {"corrupted"}):
        label = str(options.pairs or options.corrupted)
        named, having = named_sources(run, label), f"a second prompt, named by `{label}`"
    else:
        raise InputError(
            "Give a label for --corrupted or for --pairs, a --source and a --target, or marks for --noise."
        )
    # A clean prompt's answers are in its own row if it has one, and else in the example's. Those are never mixed.
    if options.pairs and (stored := {base: each for base, each in named.items() if isinstance(each, int)}):
        named, having = Named(stored), f"{having}, in the run"
    ids = require_having(matching_ids(run, options.where), named, having)
    pairs = draw_pairs(run, ids, named, options.sample, options.group, options.seed)
    if marks == ["all"]:
        even = [len(pair.base.tokens) == len(pair.source.tokens) for pair in pairs]
        if 0 < sum(even) < len(pairs):
            remark(f"Left out {len(pairs) - sum(even)} pairs whose two prompts differ in length.")
            pairs = pairs.where(even)
    return (
        pairs.reversed() if options.corrupted else Pairs(pair._replace(example=pair.source) for pair in pairs)
    )


def _find(run: Run, example: int | str | None) -> int:
    text = isinstance(example, str) and not example.isdecimal()
    return find_examples(run, None if text else int(example or 0), str(example) if text else None)[0]


def with_noise(model: "Editor", pairs: Pairs, options: PatchOptions) -> Pairs:
    """Each base gets normal noise on its marks' embeddings, in units of their standard deviation across tokens."""
    from ...extract.engine.variants import Variant

    start, inputs = Site("resid_pre", 0), model.engine.adapter.fixed_inputs(256)
    embeddings = np.concatenate(
        [each[start] for each in model.read(list(map(Variant, inputs[:, None])), [start])]
    )
    scale, noisy = options.noise_scale * float(np.sqrt(embeddings.var(0).mean())), Pairs()
    for pair in pairs:
        at = sorted(pair.base.positions(options.noise or ()))
        drawn = np.random.default_rng([options.seed, pair.base.id]).normal(size=(len(at), model.run.width))
        noise = Edit(site=start.name, layer=0, at=at, operation="add", values=np.float32(scale * drawn))
        noisy.append(pair._replace(base=replace(pair.base, edits=[noise])))
    return noisy


def align(pairs: Pairs, marks: list[str]) -> list[Places]:
    """By position if all prompts have one length and no marks are named, and otherwise by mark."""
    first = pairs[0].base
    if marks or len({len(case.tokens) for pair in pairs for case in (pair.base, pair.source)}) > 1:
        return [_by_mark(pair, marks) for pair in pairs]
    texts = first.texts if len(pairs) == 1 else [""] * len(first.tokens)
    return [{f"{p} {text!r}" if text else str(p): ([p], [p]) for p, text in enumerate(texts)}] * len(pairs)


def _by_mark(pair: Pair, marks: list[str]) -> Places:
    source, base = pair.source, pair.base
    if marks == ["all"] and len(source.tokens) == len(base.tokens):
        return {"all": (source.positions("all"), base.positions("all"))}
    shared = sorted((mark for mark in base.marks if mark in source.marks), key=base.marks.__getitem__)
    if marks == ["all"] or (not marks and shared == ["last"] and len(source.tokens) != len(base.tokens)):
        raise InputError(
            f"The examples differ in length ({source} has {len(source.tokens)} tokens, {base} {len(base.tokens)}), "
            "and have no marks to align them. Extract with --mark, or patch --at last."
        )
    if not marks and shared == ["last"]:
        raise InputError(
            "The pairs are of several lengths, and have no marks to align them. Extract with --mark, keep one length "
            "with --where, or patch --at last or --at all."
        )
    for mark in marks:
        require_choice(f"mark of both {source} and {base}", mark, shared)
    for mark in marks or shared:
        if len(source.marks[mark]) != len(base.marks[mark]):
            raise InputError(f"The mark {mark!r} does not occur equally often in {source} and {base}.")
    return {mark: (source.marks[mark], base.marks[mark]) for mark in marks or shared}


def position_names(pairs: Pairs, places: Places) -> dict[str, str]:
    """For places that are bare positions: the mark that every source has there, or the commonest token."""
    names = {}
    for place, ((position, *_), _) in places.items():
        if place != str(position):
            continue
        marks = [[mark for mark, found in pair.source.marks.items() if position in found] for pair in pairs]
        texts = Counter(pair.source.texts[position] for pair in pairs).most_common()
        if all(marks):
            names[place] = f"{place} {'/'.join(sorted({each[0] for each in marks})[:3])}"
        elif texts[0][0]:
            names[place] = f"{place} {texts[0][0]!r}" + (", …" if len(texts) > 1 else "")
    return names
