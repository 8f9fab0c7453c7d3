"""What an example's answer would be with another value of a label."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import polars as pl

from ...schemas.examples import as_text
from ...schemas.tables import PREFERENCE, RESERVED
from ...store.answers import answer_label
from ...store.labels.added import ALL_LABELS
from ...store.runs import Run
from ...system.errors import InputError
from ...tasks.registry import task_class

MAX_LABELS = 12
TEMPLATE = "_template"
CURE = "Name each example's donor with --donor, and its answer under the donor's value with --counterfactual."

Line = dict[str, Any]


class NoCounterfactual(InputError):
    """The labels do not tell what the answer would be."""


class Rule(NamedTuple):
    answer: Callable[[Line, Any], Any]
    """For a sample and a value; None if it is unknown."""
    notes: Sequence[str] = ()
    general: bool = True
    """False if it holds only for the value of the example's own donor."""


def find_rule(run: Run, lines: pl.DataFrame, target: str, given: Sequence[str]) -> Rule:
    """The task's own rule, or else the answer of an example that differs in `target` alone."""
    task = task_class(run.manifest.task.name)

    def known(line: Line, value: Any) -> Any:
        return task.counterfactual(target, line, value)

    if any(known(line, line[target]) is not None for line in lines.head(50).iter_rows(named=True)):
        return Rule(known)
    if (answer := answer_label(run)) is None:
        raise NoCounterfactual(
            f"No counterfactual is known for {target}: the task has no rule for it, and no label holds the answer. "
            + CURE
        )
    lines = lines.drop_nulls(answer)
    if _decide(lines, [target], answer):
        raise NoCounterfactual(
            f"No counterfactual is known for {target}: it alone decides the answer, so an edit of it cannot be "
            f"told from an edit of the answer. Add prompts that ask something else about it. Or: {CURE}"
        )
    lines = lines.with_columns(pl.Series(TEMPLATE, map(_template, lines["prompt"], lines[target]), pl.String))
    for key in _keys(run, lines, target, answer, given):
        keyed = lines.drop_nulls(key)
        has_twin = keyed.select(pl.col(answer).n_unique().over(key) > 1).to_series()
        if 4 * has_twin.sum() >= lines.height and _decide(keyed, [*key, target], answer):
            return _twins(keyed, key, target, run.answers.whole(answer))
    raise NoCounterfactual(
        f"No counterfactual is known for {target}: no examples were found that differ in it alone. {CURE}"
    )


def _decide(lines: pl.DataFrame, labels: list[str], answer: str) -> bool:
    return lines.n_unique(list(dict.fromkeys([*labels, answer]))) == lines.n_unique(labels)


def _template(prompt: str, value: Any) -> str | None:
    text = as_text(value).strip()
    return prompt.replace(text, "\0") if text and prompt.count(text) == 1 else None


def _keys(
    run: Run, lines: pl.DataFrame, target: str, answer: str, given: Sequence[str]
) -> Iterator[list[str]]:
    """What may stand for the rest of the question, the most trusted first."""
    if stated := [name for name in given if name not in (target, answer)]:
        yield stated
    yield [TEMPLATE]
    run.look_for(ALL_LABELS)
    labels = [
        name
        for name, dtype in run.examples.schema.items()
        if name not in (*RESERVED, *PREFERENCE, *run.derived, target, answer, run.answers.right)
        and not dtype.is_nested()
    ]
    labels = sorted(labels, key=lambda name: lines[name].n_unique())[:MAX_LABELS]
    keys = [list(key) for size in (1, 2) for key in combinations(labels, size)]
    for key in sorted(keys, key=lines.n_unique):
        # Labels that tell all prompts apart would decide the answer whatever they meant.
        if lines.n_unique([*key, target]) <= 0.75 * lines["prompt"].n_unique():
            yield key


def _twins(lines: pl.DataFrame, key: list[str], target: str, answer: str) -> Rule:
    keys = dict(zip(lines["example_id"], lines.select(key).rows(), strict=True))
    answers = dict(zip(zip(keys.values(), lines[target], strict=True), lines[answer], strict=True))
    same = "template" if key == [TEMPLATE] else " and ".join(key)
    return Rule(
        lambda line, value: answers.get((keys.get(line["example_id"], ()), value)),
        [f"The counterfactual is the answer of an example with the same {same}, and the new {target}."],
    )
