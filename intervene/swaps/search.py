"""The partial embedding swap on one prompt: each dimension's influence, then the top k together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schemas.edits import Edit
from ...schemas.examples import as_text
from ...schemas.spelling import Answer
from ...schemas.vocabulary import token_texts
from ..common.answers import right_answer, says, spell
from ..common.cases import Case
from ..common.effects import Condition, Effects, effects, said
from ..common.metrics import Metric
from ..common.pairs import Pair, Pairs

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Outcome

MAX_CANDIDATES = 100
MAX_REFINED = 128


def k_grid(width: int, points: int) -> list[int]:
    """Every k, or else about `points` of them: every small k, and large ones thinned out."""
    if width <= points:
        return list(range(1, width + 1))
    count = points
    while len(grid := np.unique(np.geomspace(1, width, count).round().astype(int))) < points:
        count += 1
    return grid.tolist()


class Curves(Metric):
    """Several answers at once, each by its log-probability and by the logit of its first token."""

    def __init__(self, answers: list[Answer]) -> None:
        self.answers = answers

    def asking(self, model: "Editor", pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        return [{"answers": self.answers, "read": [answer[0][0] for answer in self.answers]}] * len(pairs)


class Search:
    """`edit` is the swap of all dimensions, at the case's positions."""

    def __init__(self, editor: "Editor", case: Case, edit: Edit, target: str) -> None:
        self.editor, self.case, self.edit, self.label = editor, case, edit, target
        self.width, self.target = case.run.width, as_text(case.labels[target])
        exchanged = case.tokens.copy()
        exchanged[edit.positions] = exchanged[edit.positions][::-1]
        both = Pairs.of([case, replace(case, tokens=exchanged)], None, [0, 0])
        self.pairs, (self.before, self.exchanged) = both[:1], said(editor, both, [lambda pair: []]).values()
        answer = right_answer(case)
        self.answer = self.before if answer is None else as_text(answer)
        self.watched = {"target": self.target, "answer": self.answer, "exchanged": self.exchanged}
        self.watched = {
            name: text for name, text in self.watched.items() if name == "target" or self._can_spell(text)
        }
        self.by_logit = all(map(_is_one_token, self._spell(list(self.watched.values()))))

    def swapping(self, subsets: Sequence[Sequence[int]]) -> list[Condition]:
        return [
            lambda pair, some=some: [replace(self.edit, dimensions=some)] * bool(some) for some in subsets
        ]

    def run(self, conditions: list[Condition], texts: Sequence[str], title: str) -> Effects:
        return effects(self.editor, self.pairs, conditions, Curves(self._spell(texts)), title)

    def measure(self, outcome: "Outcome") -> np.ndarray:
        """Logits, as in the paper; where an answer takes several tokens, whole log-probabilities."""
        return np.array(outcome.values if self.by_logit else outcome.logprobs)

    def decoys(self, count: int) -> list[str]:
        """Unrelated answers that start about as likely as the target."""
        labels, examples = self.case.labels, self.case.run.examples
        if self.target.isdecimal():
            middle, digits = int(self.target), len(self.target)
            near = range(max(middle - MAX_CANDIDATES // 2, 0), middle + MAX_CANDIDATES // 2)
            pool = [str(number) for number in near if len(str(number)) == digits]
        else:
            pool = [
                as_text(value) for value in examples[self.label].drop_nulls().unique().sort()[:MAX_CANDIDATES]
            ]
        own = (
            self.case.run.own_table("examples").filter(example_id=self.case.id).drop("example_id").to_dicts()
        )
        related = {as_text(value) for value in (own[0] if own else labels).values()} | {
            self.target,
            self.before,
            self.exchanged,
        }
        pool = [text for text in pool if text not in related and self._can_spell(text)]
        pool = [
            text
            for text, each in zip(pool, self._spell(pool), strict=True)
            if not self.by_logit or _is_one_token(each)
        ]
        if not pool or not count:
            return []
        start = self.measure(
            self.run(self.swapping([[]]), [self.target, *pool], "Choosing decoys").outcomes[0, 0]
        )
        return [pool[i] for i in np.argsort(np.abs(start[1:] - start[0]), kind="stable")[:count]]

    def influence(self, goals: list[str]) -> np.ndarray:
        """(width, goals): the change in each goal's measure when one dimension is swapped alone."""
        singles = self.swapping([[dimension] for dimension in range(self.width)])
        found = self.run(singles, goals, f"Influence on {self.case}").outcomes.values()
        return np.array([self.measure(each) - self.measure(each.base) for each in found])

    def curve(self, order: np.ndarray, goal: str, grid: list[int]) -> tuple[list[dict[str, Any]], int | None]:
        """The measures as the first k of `order` are swapped, and the least k at which the model says `goal`."""
        watched = self.watched | {"target": goal}
        lines: dict[int, dict[str, Any]] = {}

        def least(ks: list[int]) -> int | None:
            conditions = self.swapping([order[:k].tolist() for k in ks])
            swapped = self.run(conditions, list(watched.values()), f"Top k for {goal}")
            found = list(swapped.outcomes.values())
            tops = token_texts(self.case.run.tokenizer, [each.top_token for each in found])
            for k, each, top in zip(ks, found, tops, strict=True):
                values = dict.fromkeys(("target", "answer", "exchanged")) | dict(
                    zip(watched, self.measure(each).tolist(), strict=True)
                )
                lines[k] = {
                    "k": k,
                    **values,
                    "top": each.top_logit if self.by_logit else each.top_logprob,
                    "top_token": top,
                }
            # Leading tokens are not enough, since the answer must also end there.
            choices = self.case.run.manifest.task.options.get("choices")
            hopeful = [i for i, each in enumerate(found) if each.greedy[0] or choices]
            for start in range(0, len(hopeful), 8):
                cells = [(0, each) for each in hopeful[start : start + 8]]
                texts = said(self.editor, self.pairs, conditions, {self.case.id: [goal]}, cells, swapped)
                if hits := [ks[each] for (_, each), text in texts.items() if says(self.case.run, text, goal)]:
                    return hits[0]
            return None

        k = least([0, *grid])
        if k and (skipped := list(range(max(each for each in lines if each < k) + 1, k))):
            k = least(skipped[:: 1 + len(skipped) // MAX_REFINED]) or k
        return [lines[each] for each in sorted(lines)], k

    def _spell(self, texts: Sequence[str]) -> list[Answer]:
        return spell(self.editor, [(self.case, text) for text in texts])

    def _can_spell(self, text: str) -> bool:
        return bool(self.editor.speller.spell(self.case.labels["prompt"], self.case.run.answers.texts(text)))


def _is_one_token(answer: Answer) -> bool:
    return len(answer) == len(answer[0]) == 1
