"""What a user asks of a model's reply, generated or in a chat: marks, its mean, and the answer in it."""

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from ..schemas.examples import Mark, Span, Verdict, as_text
from ..schemas.turns import Parts
from ..system.errors import InputError, require_choice
from .base import Task
from .marking import MarkRule, compile_pattern, matches

NUMBER = re.compile(r"-?(0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*)(\.\d+)?")
ANSWER = "answer"


class ReplyRules:
    def __init__(
        self, task: Task, marks: Sequence[str], pattern: str | None, mean_over: str | None, generated: bool
    ) -> None:
        """`marks` are those that start with `reply:`, `thoughts:` or `response:`."""
        if pattern is not None and not generated:
            raise InputError("--answer-pattern reads the model's own text, so it needs --generate.")
        if generated and task.options.get("choices"):
            raise InputError(
                "--choices scores the words right after the prompt. With --generate, read them from the text: "
                f"--answer-pattern '({'|'.join(task.options['choices'])})'."
            )
        self.task, self.mean_over = task, mean_over or ("reply" if generated else "prompt")
        require_choice("--mean-over", self.mean_over, ("prompt", "reply", *Parts._fields))
        self.averaged = self.mean_over != "prompt"
        self.rules = [
            (part, MarkRule.parse(rule)) for part, _, rule in (each.partition(":") for each in marks)
        ]
        self.columns = {rule.name: task.column(rule.column) for _, rule in self.rules if rule.column}
        self.pattern = None if pattern is None else compile_pattern(pattern, "the answer")
        self.names = [rule.name for _, rule in self.rules] + [ANSWER] * (pattern is not None)

    def marks(self, example_id: int, text: str, spans: Mapping[str, Span | None]) -> list[Mark]:
        """`spans` has those of the `reply` and of its parts in the text."""
        found = []
        for part, rule in self.rules:
            value = self.task.cell(example_id, self.columns[rule.name]) if rule.column else None
            start, end = spans.get(part) or (0, 0)
            places = rule.find_all(text[start:end], None if value is None else as_text(value))
            found += [Mark(rule.name, span).moved(start) for span in places]
        return found


def read_answer(
    judge: Callable[[str | None, str, bool], Verdict | None],
    pattern: Any,
    right: Sequence[str],
    reply: str,
    parts: Parts,
    ended: bool,
) -> tuple[str | None, bool | None, Span | None]:
    """The prediction in a generated reply, whether it is right, and where a pattern found it.

    It is in the response. One that was cut short is none, as is anything in the thoughts.
    """
    nothing = None, False if right else None, None
    if not parts.response:
        return nothing
    start = (
        parts.response[0] if reply[: parts.response[0]].strip() else 0
    )  # a task judges its own white space
    if pattern is None:
        verdicts = [judge(each, reply[start:], ended) for each in right or [None]]
        verdict = next((each for each in verdicts if each and each.correct), verdicts[0])
        return (verdict.prediction, verdict.correct, None) if verdict else nothing
    spans = [(start + first, start + last) for first, last in matches(pattern, reply[start:], "the answer")]
    # A pattern may itself name what comes before the response.
    spans = spans or [
        each
        for each in matches(pattern, reply, "the answer")
        if each[1] > start and not reply[each[0] : start].strip()
    ]
    if not spans or (not ended and _could_go_on(reply, spans[-1][1])):
        return nothing
    said = reply[slice(*spans[-1])].strip()

    def agrees(answer: str) -> bool:
        verdict = judge(answer, said, True)
        return bool(verdict and verdict.correct) or _same_number(said, answer.strip())

    return said, any(map(agrees, right)) if right else None, spans[-1]


def _could_go_on(text: str, end: int) -> bool:
    return end == len(text) or (text[end - 1].isdigit() and text[end:] in (".", ",", "/"))


def _same_number(*texts: str) -> bool:
    """As 1,000 and 1000.0 are."""
    return all(map(NUMBER.fullmatch, texts)) and len({Decimal(each.replace(",", "")) for each in texts}) == 1
