"""What patching moves: a language model's log-probabilities of one or two answers, or a toy's last prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...schemas.kinds import NUMBERS, TEXT
from ...store.runs import Run
from ..answers import spell
from ..cases import Case

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Outcome

Asked = Sequence[tuple[Case, Sequence[Any]]]
"""Cases, each with its right answer and any wrong one."""


class Measure(ABC):
    @abstractmethod
    def tells_apart(self, run: Run, answers: Sequence[Any]) -> bool:
        """Whether a pair with these answers can be measured."""

    @abstractmethod
    def asking(self, editor: "Editor", asked: Asked) -> list[dict[str, Any]]:
        """What a variant of each case has to read."""

    @abstractmethod
    def signs(self, answers: Sequence[Any]) -> list[float]:
        """The measure is the sum of what is read, with these signs."""

    def of(self, outcome: "Outcome") -> float:
        read = outcome.logprobs or outcome.values
        return float(np.dot(read, self.signs(read)))

    @abstractmethod
    def right_sign(self, gap: pl.Expr, restoring: bool) -> pl.Expr:
        """The sign that the giver's measure less the taker's should have."""


class LogitDifference(Measure):
    def tells_apart(self, run: Run, answers: Sequence[Any]) -> bool:
        return all(map(run.answers.texts, answers)) and not any(
            run.answers.same(answers[0], each) for each in answers[1:]
        )

    def asking(self, editor: "Editor", asked: Asked) -> list[dict[str, Any]]:
        spelled = iter(spell(editor, [(case, each) for case, answers in asked for each in answers]))
        return [{"answers": [next(spelled) for _ in answers]} for _, answers in asked]

    def signs(self, answers: Sequence[Any]) -> list[float]:
        return [1.0, -1.0][: len(answers)]

    def right_sign(self, gap: pl.Expr, restoring: bool) -> pl.Expr:
        return pl.lit(1.0 if restoring else -1.0)


class LastPrediction(Measure):
    def tells_apart(self, run: Run, answers: Sequence[Any]) -> bool:
        return True

    def asking(self, editor: "Editor", asked: Asked) -> list[dict[str, Any]]:
        predicting = editor.run.tokens.drop_nulls("expected")
        return [{"read": [predicting.filter(example_id=case.id)["position"][-1]]} for case, _ in asked]

    def signs(self, answers: Sequence[Any]) -> list[float]:
        return [1.0]

    def right_sign(self, gap: pl.Expr, restoring: bool) -> pl.Expr:
        return gap.sign()


MEASURES = {TEXT: LogitDifference(), NUMBERS: LastPrediction()}
