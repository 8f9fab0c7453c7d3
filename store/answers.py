"""A run's answers as its labels hold them, and the rules by which they are spelled."""

import polars as pl

from ..schemas.spelling import AnswerRules
from ..tasks.answers import AnswerStyle, accepted_label
from ..tasks.registry import task_class
from .labels.added import JOINS, rules_in
from .labels.tables import LabelledRun


def answer_label(run: LabelledRun) -> str | None:
    """The label that holds the right answer, or the first of several."""
    name = task_class(run.manifest.task.name).answer_label(run.manifest.task.options)
    run.look_for(name)
    return name if name in run.columns("examples") else None


def answer_rules(run: LabelledRun) -> AnswerRules | None:
    run.look_for(JOINS)
    return rules_in(run.labels_of, run.additions)


def wrong_label(run: LabelledRun) -> str | None:
    """The label with the wrong answer that the run was scored against."""
    return rules.against if (rules := answer_rules(run)) else None


class AnswerLabels(AnswerStyle):
    def __init__(self, run: LabelledRun) -> None:
        self._first = answer_label(run)
        lines = next(run.pieces("examples"))
        accepted = accepted_label(lines, self._first)
        self.right = accepted or self._first
        """The label with all the right answers."""
        first = lines.get_column(self._first or "", default=pl.Series())
        super().__init__(first, bool(accepted), run.manifest.task.options.get("choices") or ())

    def whole(self, label: str) -> str:
        """The label to read where a user names this one."""
        return self.right if self.right and label == self._first else label
