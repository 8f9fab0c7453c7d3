"""The answers of an experiment's examples: as tokens to score, and as what the model says."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ...schemas.spelling import Answer
from ...store.runs import Run
from ...system.atomic import digest_json
from ...system.errors import InputError
from ...system.inputs import remark
from ...tasks.registry import task_class
from .cases import Case

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Outcome, Variant

THINKING = "(thinking)"
"""What a model says that does not get past its thoughts."""


def right_answer(case: Case) -> Any:
    return case.labels.get(case.run.answers.right or "")


def spell(editor: "Editor", asked: Sequence[tuple[Case, Any]]) -> list[Answer]:
    """Each value as the answer to its case. Give all of an experiment's together, as they may choose a join."""
    texts = [(case.tokens, case.labels["prompt"], editor.run.answers.texts(value)) for case, value in asked]
    for text in editor.settle_joins(texts):
        remark(text)
    found = [editor.speller.spell(prompt, own) for _, prompt, own in texts]
    for (case, value), answer in zip(asked, found, strict=True):
        if not answer:
            reason = editor.speller.why_empty(case.labels["prompt"])
            raise InputError(f"The answer {str(value)[:60]!r} of {case} cannot be scored, since {reason}.")
    return found


def says(run: Run, text: str, value: Any) -> bool | None:
    """Whether an answer of the model's is this value, as the run's task judges. None if it gave no answer."""
    if text == THINKING:
        return None
    verdicts = (
        task_class(run.manifest.task.name).judge(each, text, True) for each in run.answers.texts(value)
    )
    return any(each and each.correct for each in verdicts)


def answers(
    editor: "Editor",
    cases: Sequence[Case],
    variants: Sequence["Variant"],
    title: str,
    first: Sequence["Outcome"] = (),
    expect: Mapping[int, Sequence[Any]] = MappingProxyType({}),
) -> list[str]:
    """What the model says under each variant: its best choice if the run has choices, or else its greedy answer.

    Generation goes on for long enough to tell whether it is the right answer, or one that `expect` has
    for the example.
    """
    from ...extract.engine.answering import AnswerReader, best_choice

    run, distinct = editor.run, {case.id: case for case in cases}
    turn = editor.speller.rules.turn
    reader = AnswerReader(run.tokenizer, task_class(run.manifest.task.name), turn)
    if choices := run.answers.choices:
        spelled = iter(spell(editor, [(case, choice) for case in distinct.values() for choice in choices]))
        own = {case: [next(spelled) for _ in choices] for case in distinct}
        asked = [
            replace(each, answers=own[case.id], baseline=None)
            for case, each in zip(cases, variants, strict=True)
        ]
        found = zip(asked, editor.outcomes(asked, title), strict=True)
        said = [
            THINKING
            if reader.opens_thoughts(outcome.top_token)
            else choices[best_choice(variant.answers, outcome.logprobs)]
            for variant, outcome in found
        ]
        return _unless_only_thoughts(run, said)

    wanted = {
        case.id: [
            text
            for each in (right_answer(case), *expect.get(case.id, ()))
            for text in run.answers.texts(each)
        ]
        for case in distinct.values()
    }

    @cache
    def judged(case: int, tokens: tuple[int, ...], ended: bool) -> str | None:
        verdict = reader.read(
            wanted[case], turn.is_thinking(distinct[case].labels["prompt"]), list(tokens), ended
        )
        return verdict and (THINKING if verdict.prediction is None else verdict.prediction)

    def read(i: int, tokens: list[int], ended: bool) -> str | None:
        return judged(cases[i].id, tuple(tokens), ended)

    said = editor.generate(variants, read, title, first, digest_json([wanted[case.id] for case in cases]))
    return _unless_only_thoughts(run, said)


def _unless_only_thoughts(run: Run, said: list[str]) -> list[str]:
    if said and all(each == THINKING for each in said) and not run.manifest.model.random_init:
        raise InputError(
            "The model starts by thinking, so it gives no answer for an edit to change. Extract the run with thinking "
            "turned off in --chat-kwargs, or edit while it writes by giving `steer` --max-new-tokens."
        )
    if THINKING in said:
        remark(f"Where the model starts by thinking, its answer is {THINKING}, and is not judged.")
    return said
