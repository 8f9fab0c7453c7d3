"""What differs between a run of a language model and one of a toy: inputs, predictions and columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ...schemas.examples import Example
from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.vocabulary import token_texts
from ...store.disk.layout import TOKENIZER
from ...system.errors import InputError, ModelError
from ...tasks.base import Labels
from ...tasks.framing import Frame
from ..engine.batches import Batch
from ..engine.decoding import AnswerReader, Decoder, Limits, best_choice
from ..engine.passes import OUTPUT, Engine, Read
from ..model.devices import to_device
from ..model.loading import Source
from ..options import Options
from .asked import Asked
from .corpus import ANSWER_COLUMNS, Corpus
from .encoder import Encoded, Encoder

Outputs = dict[int, list[Any]]
"""What the parts recorded for each example, by its index in the corpus."""


class NonFiniteOutput(ModelError):
    def __init__(self, where: str) -> None:
        super().__init__(f"The model gives non-finite outputs{where}. Try --dtype float32.")


class Work(NamedTuple):
    """One batch of a part."""

    sequences: list[np.ndarray]
    lines: list[dict[str, Any]]
    """Of `Corpus.prompts`."""
    predicted: list[int]
    """The places of the examples that this part predicts for."""
    packed: bool
    reads: Callable[[Batch], list[Read]]
    where: str


class Answer(NamedTuple):
    prediction: str | None = None
    correct: bool | None = None
    answer_logprob: float | None = None


class Handler(ABC):
    def __init__(self, source: Source, asked: Asked, options: Options, today: date) -> None:
        self.source, self.options, self.today = source, options, today
        self.task, self.frame, self.replies, self.sampling = asked

    def example(self, labels: Labels) -> Example:
        return self.task.example(labels, None)

    def tokenise(self, examples: Sequence[Example]) -> Sequence[Any]:
        """What `encode` can be given for each, so that it has less to do."""
        return [None] * len(examples)

    @abstractmethod
    def encode(self, example: Example, tokenised: Any) -> list[Encoded]:
        """One, or with --window several."""

    @abstractmethod
    def show(self, inputs: np.ndarray) -> list[str]: ...

    @abstractmethod
    def predict(self, engine: Engine, limits: Limits, work: Work) -> list[Sequence[Any]]:
        """Run a batch with its reads, and return what to record for each example that is predicted for."""

    @abstractmethod
    def answers(self, corpus: Corpus, outputs: Outputs) -> pl.DataFrame:
        """`ANSWER_COLUMNS` for each example."""

    @abstractmethod
    def describe_tokens(
        self, table: pl.DataFrame, corpus: Corpus, outputs: Outputs, examples: slice
    ) -> pl.DataFrame:
        """Fill in the lines of `tokens` for some examples."""

    def task_facts(self, corpus: Corpus) -> dict[str, Any]:
        """Fields of the manifest's `task`."""
        return {}

    def run_columns(self, tokens: Callable[[], pl.DataFrame]) -> dict[str, Any]:
        """Further columns of `runs`."""
        return {}

    def files(self) -> dict[str, Callable[[Path], object]]:
        """Further files of the run, each with the function that writes it."""
        return {}


class TextHandler(Handler):
    def __init__(self, source: Source, asked: Asked, options: Options, today: date) -> None:
        super().__init__(source, asked, options, today)
        self.encoder = Encoder(
            source.tokenizer, options.bos, source.shape.context, options.truncate, options.generate or 0
        )
        self.tokenizer = self.encoder.tokenizer
        if (options.window or 0) > (source.shape.context or np.inf):
            raise InputError(
                f"--window can be at most the model's context of {source.shape.context:,} tokens."
            )

    def example(self, labels: Labels) -> Example:
        example = self.task.example(labels, self.source.tokenizer)
        in_chat = not self.sampling and bool(self.replies.rules or self.replies.averaged)
        example = self.frame.apply(example, self.source.tokenizer, self.today, with_reply=in_chat)
        if span := example.reply:
            if span[0] == span[1]:
                raise InputError("the assistant's turn is empty")
            marks = self.replies.marks(labels["example_id"], str(example.prompt)[slice(*span)], span[0])
            content = span if self.replies.averaged else example.content
            example = replace(example, marks=[*example.marks, *marks], content=content)
        return example

    def tokenise(self, examples: Sequence[Example]) -> Sequence[Any]:
        return self.encoder.tokenise(examples)

    def encode(self, example: Example, tokenised: Any) -> list[Encoded]:
        if self.options.window:
            return self.encoder.windows(example, tokenised, self.options.window)
        return [self.encoder.encode(example, tokenised)]

    def show(self, inputs: np.ndarray) -> list[str]:
        return list(map(repr, token_texts(self.tokenizer, inputs.tolist())))

    def predict(self, engine: Engine, limits: Limits, work: Work) -> list[Sequence[Any]]:
        lines = work.lines
        free = [i for i in work.predicted if not lines[i]["choices"]]
        continuations: list[Any] = [[] for _ in lines]
        for i in work.predicted:
            continuations[i] = lines[i]["continuations"]
        decoder = Decoder(engine, work.sequences, continuations, packed=work.packed, generates=bool(free))
        logits, logprobs, _ = decoder.score(work.reads(decoder.batch))
        if not logits.amax(-1).isfinite().all():
            raise NonFiniteOutput(work.where)

        reader = AnswerReader(self.tokenizer, self.task.judge, self.task.max_new_tokens)
        verdicts = decoder.generate(
            free,
            logits[to_device(free, logits.device)],
            limits,
            lambda i, *text: reader.read(lines[i]["answers"], *text),
        )
        answers: list[Sequence[Any]] = []
        for i in work.predicted:
            choices, right = lines[i]["choices"], lines[i]["answers"]
            if not choices:
                answers.append(
                    Answer(verdicts[i].prediction, verdicts[i].correct, max(logprobs[i], default=None))
                )
                continue
            best = choices[best_choice(continuations[i], logprobs[i])]
            logprob = max((logprobs[i][choices.index(each)] for each in right), default=None)
            answers.append(Answer(best.strip(), best in right if right else None, logprob))
        return answers

    def answers(self, corpus: Corpus, outputs: Outputs) -> pl.DataFrame:
        if corpus.answers is not None and self.options.predict:
            return corpus.answers
        if not outputs:
            return pl.DataFrame(schema=ANSWER_COLUMNS).clear(len(corpus))
        lines = [tuple(Answer(*outputs.get(index, ()))) for index in range(len(corpus))]
        return pl.DataFrame(lines, ANSWER_COLUMNS, orient="row")

    def describe_tokens(
        self, table: pl.DataFrame, corpus: Corpus, outputs: Outputs, examples: slice
    ) -> pl.DataFrame:
        tokens = corpus.sequence(examples.start, examples.stop)
        distinct, places = np.unique(tokens, return_inverse=True)
        texts = pl.Series(token_texts(self.tokenizer, distinct.tolist()))
        table = table.with_columns(token_id=tokens.astype(np.int64), token=texts[places])
        if corpus.prompt_lengths is None:
            return table
        firsts = np.repeat(corpus.prompt_lengths[examples], np.diff(corpus.starts)[examples])
        return table.with_columns(generated=table["position"] >= pl.Series(firsts))

    def task_facts(self, corpus: Corpus) -> dict[str, Any]:
        bos = bool(corpus.sequence(0)[0] in (self.encoder.own_start[:1] or [self.encoder.bos_id]))
        return {
            "bos": bos,
            "date": self.today.isoformat() if self.frame.uses_date(self.source.tokenizer) else None,
        }

    def files(self) -> dict[str, Callable[[Path], object]]:
        return {TOKENIZER: lambda path: path.write_bytes(self.tokenizer.to_str().encode())}


class NumberHandler(Handler):
    def __init__(self, source: Source, asked: Asked, options: Options, today: date) -> None:
        super().__init__(source, asked, options, today)
        if self.frame != Frame():
            raise InputError("A toy model takes numbers, so --chat, --system and --prefix do not apply.")
        if self.sampling or self.replies.rules or self.replies.averaged:
            raise InputError("A toy model takes numbers, so it has no reply to generate, mark or average.")

    def encode(self, example: Example, tokenised: Any) -> list[Encoded]:
        inputs, context = np.asarray(example.inputs, np.float32), self.source.shape.context
        if context and len(inputs) > context:
            raise InputError(f"it has {len(inputs):,} inputs, and the model takes {context:,}")
        return [Encoded(example, inputs, [mark.span[1] - 1 for mark in example.marks], (0, len(inputs)))]

    def show(self, inputs: np.ndarray) -> list[str]:
        return [f"{value:.2f}" for value in inputs]

    def predict(self, engine: Engine, limits: Limits, work: Work) -> list[Sequence[Any]]:
        batch = engine.batch(work.sequences, packed=work.packed)
        slots = [batch.slots[i] for i in work.predicted]
        (outputs,) = engine.run(batch, [*work.reads(batch), Read(OUTPUT, np.concatenate(slots))])
        if not outputs.isfinite().all():
            raise NonFiniteOutput(work.where)
        return [[each.tolist()] for each in outputs[:, 0].float().cpu().split(list(map(len, slots)))]

    def answers(self, corpus: Corpus, outputs: Outputs) -> pl.DataFrame:
        return pl.DataFrame(schema=ANSWER_COLUMNS).clear(len(corpus))

    def describe_tokens(
        self, table: pl.DataFrame, corpus: Corpus, outputs: Outputs, examples: slice
    ) -> pl.DataFrame:
        output = pl.lit(None, pl.Float64)
        if outputs:
            output = pl.Series(
                [value for index in range(examples.start, examples.stop) for value in outputs[index][0]]
            )
        return table.with_columns(
            input=corpus.sequence(examples.start, examples.stop).astype(float),
            output=output,
            expected=corpus.prompts["expected"][examples].explode(),
        ).with_columns(error=pl.col("output") - pl.col("expected"))

    def run_columns(self, tokens: Callable[[], pl.DataFrame]) -> dict[str, Any]:
        """The mean squared error leaves out each sequence's first prediction."""
        later = tokens().drop_nulls("expected").filter(pl.int_range(pl.len()).over("example_id") > 0)
        return {"mse": later.select((pl.col("error") ** 2).mean()).item()}


HANDLERS = {TEXT: TextHandler, NUMBERS: NumberHandler}
