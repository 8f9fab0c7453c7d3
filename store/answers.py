"""A run's answers as its labels hold them, and the rules by which they are spelled."""

from typing import Any

import polars as pl

from ..schemas.spelling import AnswerRules
from ..tasks.answers import ACCEPTED, answer_texts, is_list, look_like_lists
from ..tasks.registry import task_class
from .labels.added import RESCORED, rules_in
from .labels.tables import LabelledRun


def answer_label(run: LabelledRun) -> str | None:
    """The label that holds the right answer, or the first of several."""
    name = task_class(run.manifest.task.name).answer_label(run.manifest.task.options)
    run.look_for(name)
    return name if name in run.columns("examples") else None


def answer_rules(run: LabelledRun) -> AnswerRules | None:
    run.look_for(RESCORED)
    return rules_in(run.labels_of, run.additions)


class AnswerLabels:
    """A label that holds lists holds sets of answers, unless the run's right answers are lists as text."""

    def __init__(self, run: LabelledRun) -> None:
        self.choices = run.manifest.task.options.get("choices") or ()
        self._first, lines = answer_label(run), next(run.pieces("examples"))
        accepted = lines.get_column(f"{self._first}{ACCEPTED}", default=pl.Series())
        self.right = accepted.name if self._first and any(map(is_list, accepted[:100])) else self._first
        """The label with all the right answers."""
        self.lists = self.right != self._first or not (self._first and look_like_lists(lines[self._first]))

    def whole(self, label: str) -> str:
        """The label to read where a user names this one."""
        return self.right if self.right and label == self._first else label

    def texts(self, value: Any) -> list[str]:
        return answer_texts(value, self.lists, self.choices)

    def same(self, one: Any, other: Any) -> bool:
        return {each.strip() for each in self.texts(one)} == {each.strip() for each in self.texts(other)}
