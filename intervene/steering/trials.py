"""Trying changes on examples, and tabulating what the model says before and after."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ...extract.engine.editor import Editor
from ...extract.engine.variants import Variant
from ...schemas.edits import Edit
from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.sites import Site
from ...system.errors import InputError
from ..answers import answers, right_answer, says, spell
from ..cases import Case, load_cases
from .changes import Change

Trial = tuple[Site, Change]
Expected = Mapping[int, Sequence[Any]]
"""For each example, answers that generating must go on long enough to recognise."""


def try_changes(
    editor: Editor,
    index: pl.DataFrame,
    trials: Sequence[Trial],
    watch: str | None = None,
    expect: Expected | None = None,
    answered: Container[int] | None = None,
) -> pl.DataFrame:
    """Apply each trial to all of each example's samples at once.

    Gives a line for each `trial` and example; for a toy model, for each of its predictions from the first
    edited position on. `index` is sorted by example. If every example has an answer to watch, only the trials in
    `answered` generate their own.
    """
    run = editor.run
    ids, starts = np.unique(index["example_id"].to_numpy(), return_index=True)
    cases, positions = load_cases(run, ids.tolist()), index["position"].to_numpy()
    edits = [
        [
            case.place(
                Edit(
                    site=site.name,
                    layer=site.layer,
                    at=positions[lines].tolist(),
                    operation=change.operation,
                    values=change.values[lines],
                )
            )
            for site, change in trials
        ]
        for case, lines in zip(cases, np.split(np.arange(index.height), starts[1:]), strict=True)
    ]
    return TABULATE[run.kind](editor, cases, edits, watch, expect, answered)


def _try_text(
    editor: Editor,
    cases: list[Case],
    edits: list[list[Edit]],
    watch: str | None,
    expect: Expected | None,
    answered: Container[int] | None,
) -> pl.DataFrame:
    run, owners, variants = editor.run, [], []
    watched = [(case, right_answer(case) if watch is None else watch) for case in cases]
    watched = [each for each in watched if run.answers.texts(each[1])]
    tokens = {case.id: [answer] for (case, _), answer in zip(watched, spell(editor, watched), strict=True)}
    for case, own in zip(cases, edits, strict=True):
        spelled = tokens.get(case.id, [])
        owners += [case] * (1 + len(own))
        variants += [Variant(case.tokens, each, spelled) for each in [[], *([edit] for edit in own)]]
    found = editor.outcomes(variants, "Editing")
    step, watching = 1 + len(edits[0]), all(each.answers for each in variants)
    asked = [
        i
        for i in range(len(variants))
        if answered is None or not watching or not i % step or i % step - 1 in answered
    ]
    texts = answers(
        editor,
        [owners[i] for i in asked],
        [variants[i] for i in asked],
        "Answering",
        [found[i] for i in asked],
        expect or {case.id: [watch] for case in cases},
    )
    said = dict(zip(asked, texts, strict=True))
    lines: list[dict[str, Any]] = []
    for i, (case, outcome) in enumerate(zip(owners, found, strict=True)):
        if trial := i % step:
            answer, before, after = right_answer(case), said[i - trial], said.get(i)
            lines.append(
                {"trial": trial - 1, "example_id": case.id, "before": before, "after": after}
                | {"correct_before": None if answer is None else says(run, before, answer)}
                | {"correct_after": None if answer is None or after is None else says(run, after, answer)}
                | {
                    "logprob_before": next(iter(outcome.base.logprobs), None),
                    "logprob_after": next(iter(outcome.logprobs), None),
                }
            )
    types: dict[str, Any] = dict.fromkeys(("correct_before", "correct_after"), pl.Boolean)
    types |= {"logprob_before": pl.Float64, "logprob_after": pl.Float64}
    return pl.DataFrame(lines, schema_overrides=types)


def _try_numbers(editor: Editor, cases: list[Case], edits: list[list[Edit]], *_: object) -> pl.DataFrame:
    firsts = pl.DataFrame(
        {"example_id": [case.id for case in cases], "_first": [min(own[0].positions) for own in edits]}
    )
    asked = editor.run.tokens.drop_nulls("expected").join(firsts, on="example_id", maintain_order="left")
    asked = asked.filter(pl.col("position") >= pl.col("_first")).select(
        "example_id", "position", "input", "expected"
    )
    if asked.is_empty():
        raise InputError("No prediction follows the edited position. Choose an earlier mark, such as --at x.")
    reads = dict(asked.group_by("example_id").agg("position").rows())
    variants = [
        Variant(case.tokens, [edit], read=reads.get(case.id, []))
        for case, own in zip(cases, edits, strict=True)
        for edit in own
    ]
    found, count = editor.outcomes(variants, "Editing"), len(edits[0])
    return pl.concat(
        asked.with_columns(
            trial=pl.lit(trial, pl.Int64),
            output_before=np.concatenate([each.base.values for each in found[trial::count]]),
            output_after=np.concatenate([each.values for each in found[trial::count]]),
        )
        for trial in range(count)
    )


TABULATE = {TEXT: _try_text, NUMBERS: _try_numbers}
