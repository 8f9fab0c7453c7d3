"""The tokens at which to try edits, where the user has named none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ...intervene.common.cases import Case, draw, load_cases
from ...intervene.counterfactuals.scoring import SCORING
from ...intervene.counterfactuals.untrained import stores
from ...schemas.examples import common_prefix
from ...schemas.sites import parse_names
from ...store.runs import KEY, Run
from ...system.inputs import remark
from ...tasks.marking import OURS

MAX_MARKS, MAX_EXAMPLES = 8, 5000
ALIKE = 0.9
"""A mark that is on another's token in so many examples adds nothing."""
CHANGES = {
    "last_change": "the last token at which contrasting prompts differ",
    "after_change": "the first token of the end that contrasting prompts share",
    "first_change": "the end of the first word at which contrasting prompts differ",
}


def usual_marks(run: Run, described: pl.DataFrame, where: str | None, probed: str) -> list[str]:
    """The stored marks that all of these examples have, in their order; of very many, the last."""
    names = (
        run.prompt_marks["mark"].unique()
        if run.kind.has_tokenizer
        else parse_names(SCORING[run.kind].default_marks)
    )
    if not (stored := [name for name in names if stores(run, name)]):
        return [probed]
    samples = run.samples(at=stored, where=where).join(described, on="example_id", how="semi")
    found = samples.group_by("mark").agg(pl.n_unique("example_id"), pl.mean("position"))
    common = found.filter(example_id=described["example_id"].n_unique()).sort("position", "mark")["mark"]
    return common.tail(MAX_MARKS).to_list()


def with_changes(
    run: Run, index: pl.DataFrame, marks: list[str], target: str, seed: int
) -> tuple[pl.DataFrame, list[str]]:
    """In a run with no marks of the user's, the index and the marks with those of `CHANGES` too."""
    if not (set(marks) <= set(OURS) and "all" in run.manifest.settings.at and target in run.examples.columns):
        return index, marks
    ids = draw(index["example_id"].unique().sort().to_list(), MAX_EXAMPLES, seed)
    cases, index = load_cases(run, ids), index.filter(pl.col("example_id").is_in(ids))
    values, ends = [case.labels[target] for case in cases], np.array([len(case.tokens) - 1 for case in cases])
    last = np.maximum(ends - _shared([case.tokens[::-1] for case in cases], values), 0)
    first = [
        _end_of_word(case, start)
        for case, start in zip(cases, _shared([case.tokens for case in cases], values), strict=True)
    ]
    taken = [np.array([case.marks[mark][-1] for case in cases]) for mark in marks]
    places = []
    for name, positions in zip(CHANGES, (last, np.minimum(last + 1, ends), np.array(first)), strict=True):
        if all(np.mean(positions == each) < ALIKE for each in taken):
            taken.append(positions)
            places.append(pl.DataFrame({"example_id": ids, "position": positions, "mark": name}))
            example = f"{cases[0].texts[positions[0]]!r} in {cases[0]}"
            remark(f"`{name}` is {CHANGES[name]}, such as {example}.")
    if not places:
        return index, marks
    found = pl.concat(places)
    added = run.samples_at(found[KEY]).join(found, on=KEY)
    index = pl.concat([index, added], how="diagonal_relaxed").sort(*KEY, "mark")
    return index, index.group_by("mark").agg(pl.mean("position")).sort("position", "mark")["mark"].to_list()


def _shared(sequences: Sequence[np.ndarray], values: Sequence[Any]) -> np.ndarray:
    """For each, the longest start that it shares with one of another value. Once sorted, that is the nearest."""
    order, longest = (
        sorted(range(len(sequences)), key=lambda each: sequences[each].tolist()),
        np.zeros(len(values), int),
    )
    for way in (order, order[::-1]):
        other = None
        for before, own in zip(way, way[1:], strict=False):
            other = before if values[before] != values[own] else other
            if other is not None:
                longest[own] = max(longest[own], common_prefix(sequences[own], sequences[other]))
    return longest


def _end_of_word(case: Case, start: int) -> int:
    texts, end = case.texts, min(start, len(case.tokens) - 1)
    while end + 1 < len(texts) and texts[end + 1][:1].isascii() and texts[end + 1][:1].isalnum():
        end += 1
    return end


def answering_marks(run: Run, index: pl.DataFrame) -> set[str]:
    """Those that are on the token that answers, in more than a few examples."""
    lasts = run.marks.filter(mark="last").select("example_id", _last="position")
    shares = (
        index.join(lasts, on="example_id")
        .group_by("mark")
        .agg((pl.col("position") == pl.col("_last")).mean())
    )
    return set(shares.filter(pl.col("position") > 0.05)["mark"])
