"""From an answer's text to its tokens. Every command that scores an answer gets it from here."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from statistics import fmean
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from pydantic import BaseModel

from .joining import as_written, is_doubtful, is_parted, kind_of_join, usual_join
from .turns import Turn

if TYPE_CHECKING:
    from tokenizers import Tokenizer

K = TypeVar("K")
Answer = Sequence[Sequence[int]]
"""A set of token sequences, none of which begins another. Its probability is their sum. If empty, it has none."""
JOINS = {"space": " ", "none": ""}
TRIED_EXAMPLES, TRIED_TEXTS = 32, 16
"""For each kind of join, the model is asked about so many examples, and about so many texts of each."""
CLEAR = math.log(100)


class AnswerRules(BaseModel):
    """How a run's answers are spelled and scored."""

    join: str | None = None
    """The user's --join."""
    joins: dict[str, list[str]] = {}
    """What the model chose, for each `kind_of_join`."""
    turn: Turn = Turn()
    against: str | None = None
    """The label with the wrong answer."""

    def departures(self) -> list[object]:
        """All that can make an answer's tokens other than its text suggests."""
        chosen = {
            kind: own for kind, own in self.joins.items() if "?" in kind[-1:] or own != [" " * (" " in kind)]
        }
        return [each for each in (self.join, sorted(chosen.items()), self.turn.lead) if each]


class Question(NamedTuple):
    """What the model is asked after one prompt."""

    answers: Sequence[str]
    choices: Sequence[str]
    scored: Sequence[Answer]
    """The right answer, the wrong one, and then each choice."""
    thinking: bool
    """Whether the prompt ends among thoughts."""


def answer_of(sequences: Iterable[Sequence[int]]) -> Answer:
    """A text that goes on with `New York` also goes on with `New`, and must not count twice."""
    distinct = list(dict.fromkeys(map(tuple, sequences)))
    longer = extending(distinct, distinct)
    return [each for each in distinct if each not in longer]


def extending(short: Answer, long: Answer) -> Answer:
    """The sequences of one answer that go on from one of another's, as `12` does from `1`."""
    starts = set(map(tuple, short))
    return [each for each in long if any(tuple(each[:size]) in starts for size in range(1, len(each)))]


class Speller:
    def __init__(self, tokenizer: "Tokenizer", rules: AnswerRules) -> None:
        self.tokenizer, self.rules = tokenizer, rules.model_copy(deep=True)
        self._tokens = lru_cache(2**14)(self._tokens)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def spell(self, prompt: str, texts: Iterable[str]) -> Answer:
        """It is empty among open thoughts, and if a text would merge with white space that ends the prompt."""
        if self.rules.turn.is_thinking(prompt):
            return []
        texts = [as_written(prompt, text) for text in texts]
        return self._joined(prompt, [join + text for text in texts for join in self._joins(prompt, text)])

    def question(
        self, prompt: str, answers: Sequence[str], wrong: Sequence[str], choices: Sequence[str], room: float
    ) -> Question:
        """An answer of more than `room` tokens would pass the model's context, and is left empty."""
        spelled = [self.spell(prompt, texts) if texts else [] for texts in (answers, wrong, *zip(choices))]
        scored = [each if max(map(len, each), default=0) <= room else [] for each in spelled]
        return Question(answers, choices, scored, self.rules.turn.is_thinking(prompt))

    def why_empty(self, prompt: str) -> str:
        if self.rules.turn.is_thinking(prompt):
            return "the prompt ends among thoughts (use --generate, or turn thinking off with --chat-kwargs)"
        return "it merges with the white space that ends the prompt, or passes the model's context"

    def settle(
        self,
        asked: Iterable[tuple[K, str, Sequence[str]]],
        score: Callable[[list[tuple[K, list[Answer]]]], Sequence[Sequence[float]]],
    ) -> list[str]:
        """Have the model choose each kind of join that is still open, and return notes on what it chose.

        `asked` has keys, prompts and their texts, in random order. `score` gives the log-probabilities of some
        answers after each key's prompt.
        """
        trials: dict[str, list[_Trial[K]]] = defaultdict(list)
        for key, prompt, texts in asked:
            kinds: dict[str, list[str]] = defaultdict(list)
            for text in (as_written(prompt, each) for each in texts):
                if (
                    self._fixed(prompt, text) is None
                    and (kind := kind_of_join(prompt, text)) not in self.rules.joins
                ):
                    kinds[kind].append(text)
            for kind, own in kinds.items():
                if len(trials[kind]) < TRIED_EXAMPLES and not self.rules.turn.is_thinking(prompt):
                    own = own[:: 1 + (len(own) - 1) // TRIED_TEXTS]
                    both = [self._joined(prompt, [join + text for text in own]) for join in JOINS.values()]
                    trials[kind] += [_Trial(key, prompt, own[0], both)] * (all(both) and both[0] != both[1])
        notes = []
        for kind, own in trials.items():
            if own:
                self.rules.joins[kind], note = self._choose(
                    own, score([(each.key, each.both) for each in own])
                )
                notes += note
        return notes

    def _choose(
        self, trials: "list[_Trial[K]]", logprobs: Sequence[Sequence[float]]
    ) -> tuple[list[str], list[str]]:
        """Where the text leaves little doubt, only a spelling that is far above chance can overrule it.

        An untrained model would otherwise take whichever has fewer tokens.
        """
        joins, first, far = list(JOINS.values()), trials[0], -math.log(self.tokenizer.get_vocab_size()) / 2
        means = [fmean(each[side] for each in logprobs) for side in (0, 1)]
        per_token = [
            [
                (each[side] - math.log(len(trial.both[side]))) / min(map(len, trial.both[side]))
                for side in (0, 1)
            ]
            for trial, each in zip(trials, logprobs, strict=True)
        ]
        clear = [
            sum(
                each[side] - each[1 - side] > CLEAR and own[side] > far
                for each, own in zip(logprobs, per_token, strict=True)
            )
            for side in (0, 1)
        ]
        example = f"Answers such as {first.text[:40]!r} after {'…' * (len(first.prompt) > 40) + first.prompt[-40:]!r}"
        if all(clear):
            return joins, [
                f"{example} count both with a space and with none: of {len(trials)} examples, the model clearly "
                f"prefers a space in {clear[0]}, and none in {clear[1]}."
            ]
        usual, best = joins.index(usual_join(first.prompt, first.text, self.encode)), int(means[1] > means[0])
        overrules = best != usual and fmean(each[best] for each in per_token) > far
        if not (overrules or is_doubtful(first.prompt, first.text)):
            return [joins[usual]], []
        return [joins[best]], [
            f"{example} follow with {'no' if best else 'a'} space, which the model finds likelier (a mean "
            f"log-probability of {means[best]:z.1f} against {means[1 - best]:z.1f}). --join overrules that."
        ]

    def _fixed(self, prompt: str, text: str) -> str | None:
        """The join, if it is not the model's to choose."""
        if self.rules.turn.opens(prompt) and not self.rules.join:
            return self.rules.turn.lead
        if is_parted(prompt, text):
            return ""
        return JOINS.get(self.rules.join or "")

    def _joins(self, prompt: str, text: str) -> list[str]:
        if (fixed := self._fixed(prompt, text)) is not None:
            return [fixed]
        return self.rules.joins.get(kind_of_join(prompt, text)) or [usual_join(prompt, text, self.encode)]

    def _joined(self, prompt: str, texts: Sequence[str]) -> Answer:
        """Tokenizers merge nothing across a word, so a prompt's last two are context enough."""
        end = prompt[-256:]
        words = end.rsplit(None, 2)
        found = [self._tokens(end[len(words[0]) :] if len(words) == 3 else end, text) for text in texts]
        return answer_of(found) if all(found) else []

    def _tokens(self, before: str, text: str) -> list[int]:
        """Where a token would span the two, as ` 1865` does, the prompt keeps its tokens and the text has its own.

        Alone, some tokenizers would put a space before the text, so it follows another character.
        """
        for context in [before] if before[-1:].isspace() else [before, "\n", "a", "0"]:
            own, both = self.encode(context), self.encode(context + text)
            if both[: len(own)] == own and len(both) > len(own):
                return both[len(own) :]
        return []


class _Trial(NamedTuple, Generic[K]):
    key: K
    prompt: str
    text: str
    both: list[Answer]
    """With a space, and with none."""
