"""A model's answer to each of a batch of prompts, judged, and the probability that it gives the right one."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import polars as pl
from tokenizers import Tokenizer

from ...schemas.examples import Verdict
from ...schemas.spelling import Answer, Question, extending
from ...schemas.tables import SCORED
from ...schemas.turns import Turn
from ...schemas.vocabulary import decode_after
from ...system.errors import ModelError
from ...tasks.base import Task
from .batcher import Batcher, Sizes
from .batches import Batch
from .decoding import Decoder, Limits, stems
from .passes import Engine, Read

TYPES = {
    "prediction": pl.String,
    "correct": pl.Boolean,
    "answer_logprob": pl.Float64,
    "against_logprob": pl.Float64,
    "preferred": pl.Boolean,
}
MARKER_TOKENS = 8
"""How many more tokens a reply may take that starts with markers, as empty thoughts do."""
UNLIKELY = -15


class NonFiniteOutput(ModelError):
    def __init__(self, where: str) -> None:
        super().__init__(f"The model gives non-finite outputs{where}. Try --dtype float32.")


class Scored(NamedTuple):
    prediction: str | None = None
    correct: bool | None = None
    answer_logprob: float | None = None
    against_logprob: float | None = None
    preferred: bool | None = None


class AnswerReader:
    """Reads generated tokens as a task judges them."""

    def __init__(self, tokenizer: Tokenizer, task: Task | type[Task], turn: Turn) -> None:
        self.tokenizer, self.task, self.turn = tokenizer, task, turn
        self._texts: dict[tuple[int, ...], str] = {}

    def read(self, wanted: Sequence[str], thinking: bool, tokens: list[int], ended: bool) -> Verdict | None:
        """The answer, or None until it is long enough to tell whether it is one of `wanted`."""
        allowed = self.task.max_new_tokens + max((len(each.encode()) for each in wanted), default=0)
        text = self._text(tokens)
        if not (response := self.turn.parts(text, thinking).response):
            return Verdict(None, None) if ended or len(tokens) >= MARKER_TOKENS else None
        if text[: response[0]].strip():
            ended = ended or len(tokens) >= allowed + MARKER_TOKENS
            waits = not ended and self.turn.could_be_marker(text[response[0] :])
            return None if waits else self._judge(wanted, text[response[0] :], ended)
        ended = ended or len(tokens) >= allowed
        if not ended and text.strip() and self.turn.could_be_marker(text):
            return None
        for start in takewhile(
            self.turn.could_be_marker, (self._text(tokens[:n]) for n in range(1, len(tokens)))
        ):
            if verdict := self._judge(wanted, start, False):  # it was no marker after all
                return verdict
        return self._judge(wanted, text, ended)

    def opens_thoughts(self, token: int) -> bool:
        """Whether a first token shows that no choice was about to come, unless the template's lead skips thoughts."""
        return not self.turn.lead.strip() and not self.turn.parts(self._text([token])).response

    def _text(self, tokens: list[int]) -> str:
        if (key := tuple(tokens)) not in self._texts:
            self._texts[key] = decode_after(self.tokenizer, [key])[0]
        return self._texts[key]

    def _judge(self, wanted: Sequence[str], text: str, ended: bool) -> Verdict | None:
        verdicts = [self.task.judge(each, text, ended) for each in wanted or [None]]
        if None in verdicts:
            return None
        return max(filter(None, verdicts), key=lambda each: (bool(each.correct), len(each.prediction or "")))


def answer_batch(
    engine: Engine,
    limits: Limits,
    reader: AnswerReader,
    prompts: Sequence[np.ndarray],
    questions: Sequence[Question | None],
    packed: bool,
    reads: Callable[[Batch], list[Read]] = lambda batch: [],
    where: str = "",
) -> list[Scored]:
    """A line for each prompt that has a question. The same pass serves any further `reads`."""
    asked = {place: each for place, each in enumerate(questions) if each}
    free = [place for place, each in asked.items() if not each.choices]
    scored = {
        place: [*each.scored, extending(*each.scored[:2]), extending(*each.scored[1::-1])]
        for place, each in asked.items()
    }
    answers = [list(filter(None, scored.get(place, ()))) for place in range(len(prompts))]
    decoder = Decoder(engine, prompts, answers, packed=packed, generates=bool(free))
    logits, logprobs, _ = decoder.score(reads(decoder.batch))
    if not logits.amax(-1).isfinite().all():
        raise NonFiniteOutput(where)
    lines, tops = [], logits.argmax(-1).tolist() if len(free) < len(asked) else []
    del logits  # every batch of a slice would hold its own
    verdicts = decoder.generate(
        free,
        limits,
        lambda place, *text: reader.read(asked[place].answers, asked[place].thinking, *text),
    )
    for place, question in asked.items():
        found = iter(logprobs[place])
        right, wrong, *choices, past_right, past_wrong = (
            next(found) if each else -np.inf for each in scored[place]
        )
        if not question.choices:
            verdict = verdicts[place]
        elif reader.opens_thoughts(tops[place]):
            verdict = Verdict(None, None)
        else:
            best = question.choices[best_choice(question.scored[2:], choices)]
            verdict = Verdict(best.strip(), best in question.answers if question.answers else None)
        # An answer that begins the other keeps only the chance that is its own.
        preferred = bool(np.logaddexp(right, past_wrong) > np.logaddexp(wrong, past_right))
        compared = all(question.scored[:2]) and (
            verdict.prediction is not None or bool(reader.turn.lead.strip())
        )
        known = [
            value if answer else None for value, answer in zip((right, wrong), question.scored, strict=False)
        ]
        lines.append(
            Scored(verdict.prediction, verdict.correct, known[0], known[1], preferred if compared else None)
        )
    return lines


def best_choice(choices: Sequence[Answer], logprobs: Sequence[float]) -> int:
    """The likeliest. One that begins another, as 1 does 10, keeps only the chance that is its own."""
    chances = np.exp(np.array(logprobs) - max(logprobs))
    for short in sorted(range(len(choices)), key=lambda i: -len(choices[i][0])):
        chances[short] -= sum(chances[i] for i, each in enumerate(choices) if extending(choices[short], each))
    return int(chances.argmax())


def sizes_with(prompts: Sequence[np.ndarray], answers: Sequence[Sequence[Answer]]) -> Sizes:
    lengths, extra = np.array(list(map(len, prompts))), [list(map(len, stems(each))) for each in answers]
    longest, total, count = np.array([(max(each, default=0), sum(each), len(each)) for each in extra]).T
    return Sizes(lengths + longest, 0 * lengths, lengths + total, 1 + count)


def answer_logprobs(
    engine: Engine,
    batcher: Batcher,
    context: int | None,
    asked: Sequence[tuple[np.ndarray, Sequence[Answer]]],
) -> list[list[float]]:
    """Of some answers after each of some prompts, as `Speller.settle` needs them. What passes the context is cut."""
    prompts = [prompt for prompt, _ in asked]
    answers = [
        [[tokens[: context and context - len(prompt) + 1] for tokens in each] for each in own]
        for prompt, own in asked
    ]
    with engine.hooks.attached():
        return batcher.run(
            sizes_with(prompts, answers),
            lambda span, packed: (
                Decoder(engine, prompts[span], answers[span], packed=packed).score().logprobs
            ),
        )


def answer_table(lines: Sequence[Sequence[object]], against: bool) -> pl.DataFrame:
    """The columns of `examples`, from each one's `Scored`."""
    table = pl.DataFrame(
        [tuple(each) + (None,) * (len(TYPES) - len(each)) for each in lines], TYPES, orient="row"
    )
    return table if against else table.select(SCORED)


def accuracy(answers: pl.DataFrame, against: str | None) -> str:
    """As the end of a sentence."""
    judged = answers["correct"].drop_nulls()
    scores = [f"{judged.sum():,} of {len(judged):,} correct"] if len(judged) else []
    if against and len(compared := answers["preferred"].drop_nulls()):
        scores.append(
            f"the right answer is preferred to {against} in {compared.sum():,} of {len(compared):,}"
        )
    return f": {'; '.join(scores)}" if scores else ""


def answer_notes(answers: pl.DataFrame, turn: Turn) -> list[str]:
    """On a table from `answer_table` in which every example was asked."""
    notes, logprobs = [], answers["answer_logprob"].drop_nulls()
    if thinking := answers["prediction"].null_count():
        notes.append(
            f"In {thinking:,} of {answers.height:,} examples the model starts by thinking, so it has no prediction and "
            "is not judged. Let it finish with --generate, or turn thinking off, as --chat-kwargs "
            "'{\"enable_thinking\": false}' does in many templates."
        )
    if turn.lead.strip() and len(logprobs):
        notes.append(
            f"The chat template writes {turn.lead!r} before an answer, so answer_logprob includes that."
        )
    elif turn.opening and not thinking and len(logprobs) and float(np.median(logprobs)) < UNLIKELY:
        notes.append(
            f"The model hardly ever starts its reply with the answer (a median log-probability of "
            f"{np.median(logprobs):.0f}). It may think or explain first: see what it writes with --generate."
        )
    return notes
