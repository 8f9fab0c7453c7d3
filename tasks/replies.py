"""What a user asks of a model's reply, generated or in a chat: marks, its mean, and the answer in it."""

import re
from collections.abc import Sequence
from decimal import Decimal

from ..schemas.examples import Mark, Span, as_text
from ..system.errors import InputError, require_choice
from .base import Task
from .marking import REPLY, MarkRule, compile_pattern, matches

NUMBER = re.compile(r"-?(0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*)(\.\d+)?")
ANSWER = "answer"


class ReplyRules:
    def __init__(
        self, task: Task, marks: Sequence[str], pattern: str | None, mean_over: str | None, generated: bool
    ) -> None:
        """`marks` are those that start with `reply:`."""
        if pattern is not None and not generated:
            raise InputError("--answer-pattern reads the model's own text, so it needs --generate.")
        if generated and task.options.get("choices"):
            raise InputError(
                "--choices scores the words right after the prompt. With --generate, read them from the text: "
                f"--answer-pattern '({'|'.join(task.options['choices'])})'."
            )
        mean_over = mean_over or ("reply" if generated else "prompt")
        require_choice("--mean-over", mean_over, ("prompt", "reply"))
        self.task, self.averaged = task, mean_over == "reply"
        self.rules = [MarkRule.parse(text.removeprefix(REPLY)) for text in marks]
        self.columns = {rule.name: task.column(rule.column) for rule in self.rules if rule.column}
        self.pattern = None if pattern is None else compile_pattern(pattern, "the answer")
        self.names = [rule.name for rule in self.rules] + [ANSWER] * (pattern is not None)

    def marks(self, example_id: int, reply: str, offset: int = 0) -> list[Mark]:
        found = []
        for rule in self.rules:
            value = self.task.cell(example_id, self.columns[rule.name]) if rule.column else None
            spans = rule.find_all(reply, None if value is None else as_text(value))
            found += [Mark(rule.name, (start + offset, end + offset)) for start, end in spans]
        return found

    def answer(
        self, right: Sequence[str], reply: str, ended: bool
    ) -> tuple[str | None, bool | None, Span | None]:
        """The prediction, whether it is right, and where a pattern found it. One that was cut short is none."""
        nothing = None, False if right else None, None
        if self.pattern is None:
            verdicts = [self.task.judge(each, reply, ended) for each in right or [None]]
            verdict = next((each for each in verdicts if each and each.correct), verdicts[0])
            return (verdict.prediction, verdict.correct, None) if verdict else nothing
        spans = matches(self.pattern, reply, "the answer")
        if not spans or (not ended and _could_go_on(reply, spans[-1][1])):
            return nothing
        said = reply[slice(*spans[-1])].strip()
        return said, any(self._agree(each, said) for each in right) if right else None, spans[-1]

    def _agree(self, right: str, said: str) -> bool:
        verdict = self.task.judge(right, said, True)
        return bool(verdict and verdict.correct) or _same_number(said, right.strip())


def _could_go_on(text: str, end: int) -> bool:
    return end == len(text) or (text[end - 1].isdigit() and text[end:] in (".", ",", "/"))


def _same_number(*texts: str) -> bool:
    """As 1,000 and 1000.0 are."""
    return all(map(NUMBER.fullmatch, texts)) and len({Decimal(each.replace(",", "")) for each in texts}) == 1
