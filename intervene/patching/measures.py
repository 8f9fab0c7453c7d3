"""What patching moves: a language model's logit difference between two answers, or a toy's last prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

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
    def of(self, outcome: "Outcome") -> float: ...

    @abstractmethod
    def right_sign(self, gap: pl.Expr) -> pl.Expr:
        """The sign that the source's measure less the target's should have."""


class LogitDifference(Measure):
    def tells_apart(self, answers: Sequence[Any]) -> bool:
        return None not in answers and len(set(answers)) == 2

    def asking(self, case: Case, answers: Sequence[Any]) -> dict[str, Any]:
        return {"continuations": [case.spell(each) for each in answers]}

    def of(self, outcome: "Outcome") -> float:
        return outcome.logprobs[0] - outcome.logprobs[1]

    def right_sign(self, gap: pl.Expr) -> pl.Expr:
        return pl.lit(1.0)


class LastPrediction(Measure):
    def tells_apart(self, answers: Sequence[Any]) -> bool:
        return True

    def asking(self, case: Case, answers: Sequence[Any]) -> dict[str, Any]:
        return {"read": [case.run.tokens.filter(example_id=case.id).drop_nulls("expected")["position"][-1]]}

    def of(self, outcome: "Outcome") -> float:
        return outcome.values[0]

    def right_sign(self, gap: pl.Expr) -> pl.Expr:
        return gap.sign()


MEASURES = {TEXT: LogitDifference(), NUMBERS: LastPrediction()}
