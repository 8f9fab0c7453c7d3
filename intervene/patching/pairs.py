"""The pairs of a patch: a clean prompt, a corrupted one, and how their positions line up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from ...analyze.common.samples import find_examples
from ...schemas.examples import common_prefix
from ...schemas.sites import parse_names
from ...store.answers import answer_label
from ...store.runs import Run
from ...system.errors import InputError, listed, require_choice
from ..cases import Case, draw, load_cases, matching_ids, partners, require_in_prompt
from .measures import MEASURES

Places = dict[str, tuple[list[int], list[int]]]
"""For each column of the heat map, the clean prompt's positions and the corrupted one's."""


@dataclass(frozen=True)
class Pair:
    clean: Case
    corrupted: Case
    """With `noisy`, the clean example again."""
    noisy: list[int]
    places: Places
    answers: list[Any]
    """The right one, and any wrong one."""

    @property
    def common(self) -> int:
        """How many first positions are the same in both."""
        return min(self.noisy) if self.noisy else common_prefix(self.clean.tokens, self.corrupted.tokens)


def choose_ids(
    run: Run, source: int | str | None, target: int | str | None, options: dict[str, Any], notes: list[str]
) -> tuple[list[tuple[int, int]], dict[str, Any]]:
    """Each pair's clean and corrupted example, and the parameters that chose them."""
    pairs, noise = options["pairs"], options["noise"]
    drawing = {name: options[name] for name in ("where", "sample", "seed")}
    if noise and pairs is None and target is None:
        if source is not None:
            found = _find(run, source)
            return [(found, found)], {"source": found, "seed": options["seed"]}
        for mark in parse_names(noise):
            require_choice("mark", mark, run.marks["mark"].unique(maintain_order=True))
        marked = set(run.marks.filter(pl.col("mark").is_in(parse_names(noise)))["example_id"])
        named, lacking = {each: each for each in marked}, f"the mark {noise}"
    elif not noise and pairs is not None and source is None and target is None:
        named, lacking, drawing = (
            partners(run, pairs),
            f"a source named by {pairs}",
            drawing | {"pairs": pairs},
        )
    elif not noise and pairs is None and source is not None and target is not None:
        ids = _find(run, source), _find(run, target)
        return [ids], {"source": ids[0], "target": ids[1]}
    elif noise:
        raise InputError("--noise corrupts each example itself, so it takes no --target or --pairs.")
    else:
        raise InputError("Give a --source and a --target, a label of --pairs, or marks for --noise.")
    chosen = matching_ids(run, options["where"])
    if not (having := [each for each in chosen if each in named]):
        raise InputError(f"No chosen example has {lacking}.")
    if len(having) < len(chosen):
        notes.append(f"{len(having):,} of {len(chosen):,} examples have {lacking}.")
    return [(named[each], each) for each in draw(having, options["sample"], options["seed"])], drawing


def _find(run: Run, example: int | str) -> int:
    text = isinstance(example, str) and not example.isdecimal()
    return find_examples(run, None if text else int(example), str(example) if text else None)[0]


def make_pairs(
    run: Run, ids: Sequence[tuple[int, int]], params: dict[str, Any], notes: list[str]
) -> list[Pair]:
    label, against = params["answer"] or answer_label(run) or "prediction", params["against"]
    if against:
        run.tokenizer  # noqa: B018 - a toy run has none, and says so
    run.look_for(label)
    for name in filter(None, (label, against)):
        require_choice("label", name, run.examples.columns)
    marks, noise = parse_names(params["at"]), parse_names(params["noise"])
    require_in_prompt(run, run.marks.filter(pl.col("mark").is_in(marks + noise)))
    cases = list(zip(*(load_cases(run, side) for side in zip(*ids, strict=True)), strict=True))
    even = [(one, other) for one, other in cases if len(one.tokens) == len(other.tokens)]
    if marks == ["all"] and 0 < len(even) < len(cases):
        notes.append(f"Left out {len(cases) - len(even)} pairs whose two prompts differ in length.")
        cases = even
    by_position = not marks and len({len(case.tokens) for pair in cases for case in pair}) == 1
    built, whole = [], run.answers.whole
    for clean, corrupted in cases:
        answers = [clean.labels[whole(label)]]
        if against or not noise:
            answers.append(clean.labels[whole(against)] if against else corrupted.labels[whole(label)])
        noisy = sorted({position for mark in noise for position in clean.marks.get(mark, [])})
        if noise and not noisy:
            raise InputError(f"There is no mark {params['noise']} in {clean}. It has {listed(clean.marks)}.")
        built.append(
            Pair(
                clean,
                corrupted,
                noisy,
                _align(clean, corrupted, marks, by_position, len(cases) == 1),
                answers,
            )
        )
    usable = [each for each in built if MEASURES[run.kind].tells_apart(run, each.answers)]
    if not usable and (against or noise):
        wanted = f"different values of {label!r} and {against!r}" if against else f"a value of {label!r}"
        raise InputError(f"The source, which is the clean example, needs {wanted}.")
    if not usable:
        raise InputError(
            f"The source and the target need different values of {label!r}. Choose others, or name the wrong "
            "answer with --against."
        )
    if len(usable) < len(built):
        same = f"the same as its {against}" if against else "the same"
        notes.append(f"Left out {len(built) - len(usable)} pairs whose {label} is missing or {same}.")
    return usable


def _align(source: Case, target: Case, marks: list[str], by_position: bool, alone: bool) -> Places:
    run, lengths = source.run, (len(source.tokens), len(target.tokens))
    if by_position:
        texts = run.tokens.filter(example_id=target.id)["token"]
        return {f"{p} {texts[p]!r}" if alone and texts[p] else str(p): ([p], [p]) for p in range(lengths[0])}
    if marks == ["all"] and lengths[0] == lengths[1]:
        return {"all": (list(range(lengths[0])), list(range(lengths[0])))}
    shared = sorted((mark for mark in target.marks if mark in source.marks), key=target.marks.__getitem__)
    if marks == ["all"] or (not marks and shared == ["last"]):
        raise InputError(
            f"The examples differ in length ({source} has {lengths[0]} tokens, {target} {lengths[1]}), and have "
            "no marks to align them. Extract with --mark, or patch --at last."
        )
    for mark in marks:
        require_choice(f"mark of both {source} and {target}", mark, shared)
    for mark in marks or shared:
        if len(source.marks[mark]) != len(target.marks[mark]):
            raise InputError(f"The mark {mark!r} does not occur equally often in {source} and {target}.")
    return {mark: (source.marks[mark], target.marks[mark]) for mark in marks or shared}


def position_names(pairs: Sequence[Pair]) -> dict[str, str]:
    """For places that are bare positions: the mark that every clean prompt has there, or the commonest token."""
    run, names = pairs[0].clean.run, {}
    tokens = run.tokens.filter(pl.col("example_id").is_in([pair.clean.id for pair in pairs])).drop_nulls(
        "token"
    )
    for place, (own, _) in pairs[0].places.items():
        if place != str(own[0]):
            continue
        marks = [[mark for mark, found in pair.clean.marks.items() if own[0] in found] for pair in pairs]
        texts = Counter(tokens.filter(position=own[0])["token"]).most_common()
        if all(marks):
            names[place] = f"{place} {'/'.join(sorted({each[0] for each in marks})[:3])}"
        elif texts:
            names[place] = f"{place} {texts[0][0]!r}" + (", …" if len(texts) > 1 else "")
    return names
