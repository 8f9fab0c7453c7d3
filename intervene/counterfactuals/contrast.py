"""Judging an edit by whether the counterfactual then leads the example's own answer.

A model can prefer the right verb almost always, and seldom say it next. Nothing here depends on what it says.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from scipy.special import bdtrc, expit

from ...analyze.common.sentences import LEVEL
from ...store.runs import Run
from ..common.effects import Condition, effects
from ..common.metrics import LOGIT_DIFF, OfAnswers, Wanted
from .rules import Line
from .scoring import DONORS, GOAL, UNCHANGED, Counterfactuals, Expected, TextScoring, as_one_text, overlap

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

BIASED = 0.97
ABLE = 0.6
"""A model does the task if it prefers the right answer this often, and more often than a coin would."""


class ContrastScoring(TextScoring):
    metric = "share counterfactual leads"
    outcomes = [GOAL, UNCHANGED]
    by_contrast = True

    def expected(self, run: Run, goal: Any, value: Any, mine: Line, theirs: Line) -> Expected:
        own = self.answer(run, mine)
        return Expected(
            *(as_one_text(run, each) for each in (goal, self.answer(run, theirs), value, own, own))
        )

    def grade(self, seen: Expected) -> int:
        return 0 if not seen.goal or not seen.right or overlap(seen.goal, seen.right) else 2

    def tells(self, seen: Expected) -> bool:
        return bool(seen.donors and seen.right) and super().tells(seen)

    def inability(self, asked: pl.DataFrame) -> str | None:
        return None

    def unedited(self, editor: "Editor", pairs: Counterfactuals) -> tuple[float | None, str | None]:
        leads = _leads(editor, pairs, [lambda pair: []], GOAL)
        right, count = int((leads < 0).sum()), len(pairs)
        winners = pl.Series(
            np.where(leads[:, 0] > 0, *(pairs.expected[each].to_list() for each in (GOAL, UNCHANGED)))
        )
        favourite, times = winners.value_counts().sort("count", winners.name).row(-1)
        unable = None
        if times >= BIASED * count:
            unable = f"it prefers {favourite} in {times} of {count} cases, whatever the label (try --shots)"
        elif right < ABLE * count or bdtrc(right - 1, count, 0.5) > LEVEL:
            unable = f"it prefers the right answer to the counterfactual in only {right} of {count} cases"
        return float(np.mean(leads > 0)), unable

    def chance(self, pairs: Counterfactuals) -> float:
        return 0.5

    def outputs(
        self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]
    ) -> list[pl.DataFrame]:
        outcomes = np.where(_leads(editor, pairs, edits, GOAL) > 0, GOAL, UNCHANGED)
        return [pairs.expected.with_columns(outcome=each) for each in outcomes.T]

    def merits(self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]) -> list[float]:
        """A case counts half for whether the counterfactual leads, and half for its share of the two's probability."""
        leads = _leads(editor, pairs, edits, GOAL)
        return (((leads > 0) + expit(leads)) / 2).mean(0).tolist()

    def donors_answers(
        self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]
    ) -> list[float]:
        """Among the cases in which it does not lead already."""
        conditions = [lambda pair: [], *edits]
        over_own, over_goal = (
            _leads(editor, pairs, conditions, DONORS, each) > 0 for each in (UNCHANGED, GOAL)
        )
        before, *after = (over_own & over_goal).mean(0)
        return [max(each - before, 0) / (1 - before) if before < 1 else 1.0 for each in after]


def _leads(
    editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition], outcome: str, over: str = UNCHANGED
) -> np.ndarray:
    """(pairs, edits): the log-probability of one outcome less that of another."""
    answers = (pairs.expected[name].to_list() for name in (outcome, over))
    metric = OfAnswers(
        LOGIT_DIFF, *(Wanted("an answer", lambda pair, own=own: own[pair.number]) for own in answers)
    )
    found = effects(editor, pairs, edits, metric)
    return found.before[:, None] + found.change
