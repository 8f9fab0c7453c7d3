"""What patching moves: a language model's log-probabilities of one or two answers, or a toy's last prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...schemas.examples import as_text
from ...schemas.kinds import NUMBERS, TEXT
from ..cases import Case

if TYPE_CHECKING:
    from ...extract.engine.variants import Outcome


class Measure(ABC):
    @abstractmethod
    def tells_apart(self, answers: Sequence[Any]) -> bool:
        """Whether a pair with these answers can be measured."""

    @abstractmethod
    def asking(self, case: Case, answers: Sequence[Any]) -> dict[str, Any]:
        """What a variant of `case` has to read."""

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
    def tells_apart(self, answers: Sequence[Any]) -> bool:
        return None not in answers and len(set(map(as_text, answers))) == len(answers)

    def asking(self, case: Case, answers: Sequence[Any]) -> dict[str, Any]:
        return {"continuations": [case.spell(each) for each in answers]}

    def signs(self, answers: Sequence[Any]) -> list[float]:
        return [1.0, -1.0][: len(answers)]

    def right_sign(self, gap: pl.Expr, restoring: bool) -> pl.Expr:
        return pl.lit(1.0 if restoring else -1.0)


class LastPrediction(Measure):
    def tells_apart(self, answers: Sequence[Any]) -> bool:
        return True

    def asking(self, case: Case, answers: Sequence[Any]) -> dict[str, Any]:
        return {"read": [case.run.tokens.filter(example_id=case.id).drop_nulls("expected")["position"][-1]]}

    def signs(self, answers: Sequence[Any]) -> list[float]:
        return [1.0]

    def right_sign(self, gap: pl.Expr, restoring: bool) -> pl.Expr:
        return gap.sign()


MEASURES = {TEXT: LogitDifference(), NUMBERS: LastPrediction()}
