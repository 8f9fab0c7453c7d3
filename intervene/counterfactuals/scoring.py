"""How near an edit brings a model to the counterfactual, for a language model and for a toy."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from ...analyze.common.intervals import Jackknife, number, ratio
from ...schemas.kinds import NUMBERS, TEXT
from ...store.answers import answer_label
from ...store.runs import Run
from ...tasks.readers.fields import unpacked
from ..common.answers import says, spell
from ..common.effects import Condition, effects, said
from ..common.metrics import LOGPROB, OfAnswers, Predictions, Wanted
from ..common.outputs import predicted
from ..common.pairs import Pair, Pairs
from .rules import Line

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

OUTCOMES = ["counterfactual", "donor's answer", "new value itself", "unchanged", "other"]
GOAL, DONORS, VALUE, UNCHANGED, OTHER = OUTCOMES
NEAR = 0.05
MARGIN = 0.1
"""How far an edit's interval must lie above its controls."""


class Expected(NamedTuple):
    """What the first four outcomes would look like, and the example's right answer."""

    goal: Any
    donors: Any
    value: Any
    unchanged: Any
    right: Any

    def columns(self) -> dict[str, Any]:
        return dict(zip(OUTCOMES[:4], self, strict=False))


class Counterfactuals(Pairs):
    """Pairs in which the source's value of a label would change the base's answer."""

    def __init__(self, pairs: Iterable[Pair], expected: pl.DataFrame) -> None:
        super().__init__(pairs)
        self.expected = expected
        """For each `pair` and each `position` at which the model answers, what each outcome would look like."""

    def first(self, count: int) -> "Counterfactuals":
        return Counterfactuals(self[:count], self.expected.filter(pl.col("pair") < count))


class Scoring(ABC):
    metric: str
    outcomes = OUTCOMES
    default_sites: str
    default_marks: str
    can_move_answers: bool
    """Whether an edit that knows the value alone could write the answer itself."""
    by_contrast = False
    """Whether two answers are set against each other, whatever the model would say."""

    @abstractmethod
    def asked(self, run: Run, index: pl.DataFrame) -> pl.DataFrame:
        """The samples whose answers are scored when those of `index` are edited."""

    @abstractmethod
    def answer_label(self, run: Run) -> str | None: ...

    def answer(self, run: Run, line: Line) -> Any:
        return line[run.answers.whole(self.answer_label(run) or "prediction")]

    @abstractmethod
    def expected(self, run: Run, goal: Any, value: Any, mine: Line, theirs: Line) -> Expected: ...

    @abstractmethod
    def grade(self, seen: Expected) -> int:
        """0 if the counterfactual is unknown or no change; 2 if no outcomes can be mistaken; otherwise 1."""

    @abstractmethod
    def tells(self, seen: Expected) -> bool:
        """Whether the donor's answer would show that a site holds the answer."""

    @abstractmethod
    def inability(self, asked: pl.DataFrame) -> str | None:
        """How the store shows that the model cannot do the task."""

    def unedited(self, editor: "Editor", pairs: Counterfactuals) -> tuple[float | None, str | None]:
        """The score with no edit, unless that is 0 by design; and how it shows that the model cannot do the task."""
        return None, None

    def donors_answers(
        self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]
    ) -> list[float]:
        """For each edit, the share of `Pairing.telling` pairs in which it makes the model give the donor's answer."""
        return [share_of(DONORS, pairs, each)["score"] or 0 for each in self.outputs(editor, pairs, edits)]

    @abstractmethod
    def chance(self, pairs: Counterfactuals) -> float:
        """The score of an edit that only confuses the model."""

    @abstractmethod
    def lessons(
        self, editor: "Editor", pairs: Counterfactuals
    ) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """To train on each pair: the input, the positions at which to read, and what should be there."""

    @abstractmethod
    def outputs(
        self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]
    ) -> list[pl.DataFrame]:
        """For each edit, the `outcome` of each line of `pairs.expected`, and what `score` needs."""

    @abstractmethod
    def score(self, pairs: Counterfactuals, outputs: pl.DataFrame) -> dict[str, Any]:
        """`score` and its interval."""

    @abstractmethod
    def merits(self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]) -> list[float]:
        """A smooth score for each edit, by which to choose among them."""


def share_of(outcome: str, pairs: Counterfactuals, outputs: pl.DataFrame) -> dict[str, Any]:
    """Its interval takes each group as one unit."""
    if (outputs := outputs.drop_nulls("outcome")).is_empty():
        return dict.fromkeys(("score", "ci_low", "ci_high"))
    jack = Jackknife(pairs.groups[outputs["pair"].to_numpy()])
    shares = jack.mean((outputs["outcome"] == outcome).to_numpy())
    low, high = jack.share_bounds(shares[0], float(jack.variance(shares)))
    return {"score": float(shares[0]), "ci_low": number(low), "ci_high": number(high)}


class TextScoring(Scoring):
    metric = "share counterfactual"
    default_sites = "resid_post"
    default_marks = "last"
    can_move_answers = True

    def asked(self, run: Run, index: pl.DataFrame) -> pl.DataFrame:
        return index.unique("example_id", keep="last", maintain_order=True)

    def answer_label(self, run: Run) -> str | None:
        return answer_label(run)

    def expected(self, run: Run, goal: Any, value: Any, mine: Line, theirs: Line) -> Expected:
        def its_answer(line: Line) -> Any:
            right = self.answer(run, line)
            among = line["correct"] and len(run.answers.texts(right)) > 1
            return line["prediction"] if among or line["correct"] is False else right

        seen = goal, its_answer(theirs), value, its_answer(mine), self.answer(run, mine)
        return Expected(*(as_one_text(run, each) for each in seen))

    def grade(self, seen: Expected) -> int:
        if seen.goal is None or overlap(seen.goal, seen.unchanged) or overlap(seen.goal, seen.right):
            return 0
        return 2 - any(overlap(*pair) for pair in combinations(seen[:4], 2))

    def tells(self, seen: Expected) -> bool:
        return None not in seen[:2] and not (
            overlap(seen.donors, seen.goal) or overlap(seen.donors, seen.unchanged)
        )

    def inability(self, asked: pl.DataFrame) -> str | None:
        judged = asked.drop_nulls("correct")
        if judged.is_empty():
            return None
        right = judged["correct"].sum() / judged.height
        # As good as the commonest of its right answers, given every time.
        guess = (
            np.max(judged.filter("correct")["prediction"].unique_counts().to_numpy(), initial=0)
            / judged.height
        )
        if right - guess >= 0.2 * (1 - guess):
            return None
        return f"it gets {right:.0%} right, and one answer accounts for {guess:.0%}"

    def chance(self, pairs: Counterfactuals) -> float:
        return 1 / max(pairs.expected[GOAL].n_unique(), 2)

    def lessons(
        self, editor: "Editor", pairs: Counterfactuals
    ) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Of several right answers, the first is taught."""
        spelled = spell(
            editor, [(pair.base, goal) for pair, goal in zip(pairs, pairs.expected[GOAL], strict=True)]
        )
        goals = [np.array(each[0], np.int32) for each in spelled]
        return [
            (np.append(pair.base.tokens, goal[:-1]), len(pair.base.tokens) - 1 + np.arange(len(goal)), goal)
            for pair, goal in zip(pairs, goals, strict=True)
        ]

    def outputs(
        self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]
    ) -> list[pl.DataFrame]:
        expect = {
            pair.base.id: row
            for pair, row in zip(pairs, pairs.expected.select(OUTCOMES[:4]).rows(), strict=True)
        }
        expected, texts = pairs.expected.to_dicts(), said(editor, pairs, edits, expect)

        def outcome(text: str, line: Line) -> str:
            if text == line[UNCHANGED]:
                return UNCHANGED
            return next(
                (name for name in (GOAL, UNCHANGED, DONORS, VALUE) if says(editor.run, text, line[name])),
                OTHER,
            )

        return [
            pairs.expected.with_columns(
                outcome=pl.Series(outcome(texts[pair, edit], row) for pair, row in enumerate(expected))
            )
            for edit in range(len(edits))
        ]

    def score(self, pairs: Counterfactuals, outputs: pl.DataFrame) -> dict[str, Any]:
        return share_of(GOAL, pairs, outputs)

    def merits(self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]) -> list[float]:
        """A case counts 1 if the counterfactual leads, and otherwise its probability."""
        goal = OfAnswers(LOGPROB, Wanted(GOAL, lambda pair: pairs.expected[GOAL][pair.number]))
        found = effects(editor, pairs, edits, goal, "Choosing a site").outcomes.values()
        merits = [1.0 if each.greedy[0] else np.exp(each.logprobs[0]) for each in found]
        return np.reshape(merits, (len(pairs), -1)).mean(0).tolist()


def as_one_text(run: Run, value: Any) -> str | None:
    texts = [each.strip(" ") for each in run.answers.texts(value)]
    return (
        json.dumps(texts, ensure_ascii=False)
        if len(texts) > 1
        else next(iter(texts), None if value is None else "")
    )


@lru_cache(2**12)
def _members(value: str | None) -> frozenset[str | None]:
    found = unpacked(value)
    several = isinstance(found, list) and len(found) > 1 and all(isinstance(each, str) for each in found)
    return frozenset(each and each.strip().casefold() for each in (found if several else [value]))


def overlap(one: str | None, other: str | None) -> bool:
    """Whether one output could be taken for both."""
    return not _members(one).isdisjoint(_members(other))


class NumberScoring(Scoring):
    metric = "progress"
    default_sites = "attn_out,resid_post"
    default_marks = "x,y"
    can_move_answers = False
    """What the answer must change by depends on x, and the edit does not."""

    def asked(self, run: Run, index: pl.DataFrame) -> pl.DataFrame:
        """The first prediction is left out, as nothing could inform it."""
        spans = index.group_by("example_id").agg(_first=pl.min("position"), _last=pl.max("position") + 1)
        asked = run.samples(at="x", where="context > 0").join(spans, on="example_id", maintain_order="left")
        return asked.filter(pl.col("position").is_between("_first", "_last")).drop_nulls("expected")

    def answer_label(self, run: Run) -> str | None:
        return "expected"

    def expected(self, run: Run, goal: Any, value: Any, mine: Line, theirs: Line) -> Expected:
        return Expected(goal, theirs["expected"], value, mine["output"], mine["expected"])

    def grade(self, seen: Expected) -> int:
        return 0 if seen.goal is None else 2

    def tells(self, seen: Expected) -> bool:
        return False

    def inability(self, asked: pl.DataFrame) -> str | None:
        error, zero = asked.select(pl.col("error", "expected").pow(2).mean()).row(0)
        if error is None or error <= zero / 2:
            return None
        return f"its squared error, {error:.3g}, is over half that of predicting zero, {zero:.3g}"

    def chance(self, pairs: Counterfactuals) -> float:
        """That of predicting zero, when the old and new answers are unrelated."""
        return 1 - 0.5**0.5

    def lessons(
        self, editor: "Editor", pairs: Counterfactuals
    ) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        parts = pairs.expected.partition_by("pair")
        return [
            (pair.base.tokens, part["position"].to_numpy(), part[GOAL].to_numpy())
            for pair, part in zip(pairs, parts, strict=True)
        ]

    def outputs(
        self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]
    ) -> list[pl.DataFrame]:
        """An outcome is the one within `NEAR` of the output. There is none where two could be."""
        found = effects(
            editor, pairs, edits, Predictions(dict(pairs.expected.group_by("pair").agg("position").rows()))
        )
        expected = pairs.expected.with_columns(pl.Series(UNCHANGED, predicted(found, 0)[0]))
        apart = [
            (pl.col(one) - pl.col(other)).abs() > 2 * NEAR for one, other in combinations(OUTCOMES[:4], 2)
        ]
        near = [
            pl.when((pl.col("after") - pl.col(name)).abs() < NEAR).then(pl.lit(name)) for name in OUTCOMES[:4]
        ]
        return [
            expected.with_columns(after=predicted(found, edit)[1]).with_columns(
                outcome=pl.when(*apart).then(pl.coalesce(*near, pl.lit(OTHER)))
            )
            for edit in range(len(edits))
        ]

    def score(self, pairs: Counterfactuals, outputs: pl.DataFrame) -> dict[str, Any]:
        """The share by which the edit cuts the outputs' root-mean-square distance from the counterfactual."""
        jack = Jackknife(pairs.groups[outputs["pair"].to_numpy()])
        after, before = jack.total(
            outputs.select((pl.col("after", UNCHANGED) - pl.col(GOAL)) ** 2).to_numpy()
        ).T
        progress = 1 - np.sqrt(ratio(after, before))
        return {"score": number(progress[0]), **jack.interval(progress)}

    def merits(self, editor: "Editor", pairs: Counterfactuals, edits: Sequence[Condition]) -> list[float]:
        return [self.score(pairs, each)["score"] or 0.0 for each in self.outputs(editor, pairs, edits)]


SCORING = {TEXT: TextScoring(), NUMBERS: NumberScoring()}
