"""What an example's answer would be with another value of a label."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import polars as pl

from ...schemas.examples import as_text
from ...schemas.tables import PREFERENCE, RESERVED
from ...store.answers import answer_label, wrong_label
from ...store.labels.added import ALL_LABELS
from ...store.runs import Run
from ...system.errors import InputError
from ...tasks.registry import task_class

MAX_LABELS = 12
TEMPLATE = "_template"
MOST_ANSWERS = 8
"""Of one value, such as is, was and has for a singular."""
ODD = 0.05
CURE = (
    "For a label with two values, name the answer under the other with --against. Or name each example's donor with "
    "--donor, and its answer under the donor's value with --counterfactual."
)

Line = dict[str, Any]


class NoCounterfactual(InputError):
    """The labels do not tell what the answer would be."""


class Rule(NamedTuple):
    answer: Callable[[Line, Any], Any]
    """For a sample and a value; None if it is unknown."""
    notes: Sequence[str] = ()
    general: bool = True
    """False if it holds only for the value of the example's own donor."""
    alone: bool = False
    """Whether the label alone decides the answer, so that the counterfactual is a donor's own answer."""
    two_sided: bool = False
    """Whether it gives a wrong answer that is meant to be set against the right one."""


def find_rule(
    run: Run,
    lines: pl.DataFrame,
    target: str,
    given: Sequence[str],
    counterfactual: str | None = None,
    against: str | None = None,
) -> Rule:
    """The user's label; or the task's rule; or the answers of examples that differ in `target` alone."""
    task, answer = task_class(run.manifest.task.name), answer_label(run) if run.kind.has_tokenizer else None
    answered = lines.drop_nulls(answer) if answer else lines.clear()
    decides = answer is not None and _decide(answered, [target], answer) and answered[answer].n_unique() > 1
    owned = _owned(answered, target, answer) if answer else None
    # A label with more values than the answers would pass for any other that gives them.
    exact = answer is not None and decides and _decide(answered, [answer], target)
    parts = exact or owned is not None

    def known(line: Line, value: Any) -> Any:
        return task.counterfactual(target, line, value)

    if counterfactual:
        return Rule(lambda line, value: line[run.answers.whole(counterfactual)], general=False, alone=parts)
    if not against and any(
        known(line, line[target]) is not None for line in lines.head(50).iter_rows(named=True)
    ):
        return Rule(known, alone=exact)
    if answer is None:
        raise NoCounterfactual(
            f"No counterfactual is known for {target}: the task has no rule for it, and no label holds the answer. "
            "Extract with --answer-column."
        )
    whole, two = run.answers.whole(answer), lines[target].n_unique() == 2

    def opposite(wrong: str) -> Rule:
        note = f"The counterfactual is the answer in {wrong}."
        return Rule(
            lambda line, value: line[whole if value == line[target] else wrong], [note], True, parts, True
        )

    if against:
        if not two:
            raise InputError(
                f"--against is the answer under the other value, and {target} does not have just two."
            )
        return opposite(against)
    if not decides:
        templated = answered.with_columns(
            pl.Series(TEMPLATE, map(_template, answered["prompt"], answered[target]), pl.String)
        )
        for key in _keys(run, templated, target, answer, given):
            keyed = templated.drop_nulls(key)
            has_twin = keyed.select(pl.col(answer).n_unique().over(key) > 1).to_series()
            if 4 * has_twin.sum() >= answered.height and _decide(keyed, [*key, target], answer):
                return _twins(keyed, key, target, whole)
    if parts:
        return _by_value(run, answered if owned is None else owned, answered.height, target, whole)
    if decides:
        raise NoCounterfactual(
            f"No counterfactual is known for {target}: several of its values give each answer, so an edit could "
            "not tell it from any other label that gives the answer. Test the values in sets, as with --target "
            f"'{target} > 3', or add prompts that ask something else about it."
        )
    if two and (wrong := wrong_label(run)):
        return opposite(wrong)
    raise NoCounterfactual(
        f"No counterfactual is known for {target}: no examples were found that differ in it alone. {CURE}"
    )


def _owned(lines: pl.DataFrame, target: str, answer: str) -> pl.DataFrame | None:
    """If each value has a few answers of its own: the examples, without the odd one that has another value's.

    Answers that seldom repeat would each have one value by chance.
    """
    owned = lines.filter(pl.col(target) == pl.col(target).mode().sort().first().over(answer))
    counts = owned.group_by(target).agg(_answers=pl.n_unique(answer))["_answers"]
    few = bool((counts <= MOST_ANSWERS).all()) and counts.sum() <= lines.height / 4
    whole = 1 < len(counts) == lines[target].n_unique() and owned.height >= (1 - ODD) * lines.height
    return owned if few and whole else None


def _by_value(run: Run, lines: pl.DataFrame, count: int, target: str, answer: str) -> Rule:
    sets = {
        value: sorted({text for each in answers for text in run.answers.texts(each)})
        for value, answers in lines.group_by(target).agg(pl.col(answer).unique().alias("_answers")).rows()
    }
    answers = {
        value: json.dumps(texts) if len(texts) > 1 else texts[0] for value, texts in sets.items() if texts
    }
    note = f"{target} alone decides the answer, so the counterfactual is any answer that goes with the new value."
    if odd := count - lines.height:
        note += (
            f" {odd:,} of {count:,} examples have another value's answer, and are scored by their {target}."
        )
    return Rule(lambda line, value: answers.get(value), [note], alone=True)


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
        if name
        not in (*RESERVED, *PREFERENCE, *run.derived, target, answer, run.answers.right, wrong_label(run))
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
