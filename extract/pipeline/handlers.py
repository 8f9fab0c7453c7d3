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
from ...schemas.joining import usual_join
from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.spelling import AnswerRules, Question, Speller
from ...schemas.turns import REPLY_PART, Parts
from ...schemas.vocabulary import token_texts
from ...store.disk.layout import TOKENIZER
from ...system.errors import InputError
from ...tasks.answers import AnswerStyle, accepted_label
from ...tasks.base import Labels
from ...tasks.framing import Frame, Framer
from ..engine.answering import AnswerReader, NonFiniteOutput, answer_batch, answer_table
from ..engine.batches import Batch
from ..engine.decoding import Limits
from ..engine.passes import OUTPUT, Engine, Read
from ..model.loading import Source
from ..options import Options
from .asked import Asked
from .corpus import Corpus
from .encoder import Encoded, Encoder

Outputs = dict[int, list[Any]]
"""What the parts recorded for each example, by its index in the corpus."""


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


class Handler(ABC):
    def __init__(self, source: Source, asked: Asked, options: Options, today: date) -> None:
        self.source, self.options, self.today = source, options, today
        self.task, self.frame, self.replies, self.sampling = asked
        self.against: str | None = None
        """The label with the wrong answer, if one is scored."""

    def example(self, labels: Labels) -> Example:
        return self.task.example(labels, None)

    def named(self, example: Example, texts: Sequence[str]) -> list[str]:
        """Some of an example's answers as a run's digest has them. That cannot wait for the model to join them."""
        return list(texts)

    def notes(self) -> list[str]:
        """On the examples so far."""
        return []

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
        """`prediction` and the columns that follow it, for each example."""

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
        answer = self.task.answer_label(self.task.options)
        first, choices = (
            self.task.table.get_column(answer or "", default=pl.Series()),
            self.task.options.get("choices"),
        )
        self.style = AnswerStyle(first, bool(accepted_label(self.task.table, answer)), choices or ())
        against = (
            self.task.against_label(self.task.options) if options.predict and not self.sampling else None
        )
        turn = Framer(self.frame, source.tokenizer, today).turn
        self.start(AnswerRules(join=options.join, turn=turn, against=against))

    def start(self, rules: AnswerRules) -> None:
        """Call it before a corpus is built."""
        self.framer, self.speller = (
            Framer(self.frame, self.source.tokenizer, self.today),
            Speller(self.tokenizer, rules),
        )
        self.against = rules.against

    def example(self, labels: Labels) -> Example:
        example = self.task.example(labels, self.source.tokenizer)
        if self.against:
            example = replace(example, wrong=self.style.wrong(labels[self.against], example.answers))
        in_chat = not self.sampling and bool(self.replies.rules or self.replies.averaged)
        example = self.framer.apply(example, with_reply=in_chat)
        if example.reply:
            spans = {"prompt": example.content, "reply": example.reply, **example.parts}
            marks = self.replies.marks(labels["example_id"], str(example.prompt), spans)
            content = spans.get(self.replies.mean_over, example.reply)
            example = replace(example, marks=[*example.marks, *marks], content=content)
        return example

    def named(self, example: Example, texts: Sequence[str]) -> list[str]:
        encode = None if example.templated else self.speller.encode
        return [usual_join(str(example.prompt), text, encode) + text for text in texts]

    def notes(self) -> list[str]:
        return self.framer.notes()

    def tokenise(self, examples: Sequence[Example]) -> Sequence[Any]:
        return self.encoder.tokenise(examples)

    def encode(self, example: Example, tokenised: Any) -> list[Encoded]:
        if self.options.window:
            return self.encoder.windows(example, tokenised, self.options.window)
        item = self.encoder.encode(example, tokenised)
        example, prompt = item.example, str(item.example.prompt)
        texts = [(), (), ()] if self.sampling else [example.answers, example.wrong, example.choices]
        room = (self.encoder.context or np.inf) - len(item.tokens) + 1
        item.question = self.speller.question(prompt, texts[0], texts[1], texts[2], room)
        right, wrong, *choices = item.question.scored
        if not all(choices):
            raise InputError(f"a choice cannot be scored, since {self.speller.why_empty(prompt)}")
        if (texts[0] and not right) or (texts[1] and not wrong):
            item.unscored = self.speller.why_empty(prompt)
        return [item]

    def show(self, inputs: np.ndarray) -> list[str]:
        return list(map(repr, token_texts(self.tokenizer, inputs.tolist())))

    def predict(self, engine: Engine, limits: Limits, work: Work) -> list[Sequence[Any]]:
        questions: list[Question | None] = [None] * len(work.lines)
        for place in work.predicted:
            questions[place] = Question(*(work.lines[place][name] for name in Question._fields))
        reader = AnswerReader(self.tokenizer, self.task, self.speller.rules.turn)
        return list(
            answer_batch(
                engine, limits, reader, work.sequences, questions, work.packed, work.reads, work.where
            )
        )

    def answers(self, corpus: Corpus, outputs: Outputs) -> pl.DataFrame:
        if corpus.answers is not None and self.options.predict:
            return corpus.answers
        if not outputs:
            return answer_table([], False).clear(len(corpus))
        return answer_table([outputs.get(index, ()) for index in range(len(corpus))], bool(self.against))

    def describe_tokens(
        self, table: pl.DataFrame, corpus: Corpus, outputs: Outputs, examples: slice
    ) -> pl.DataFrame:
        tokens = corpus.sequence(examples.start, examples.stop)
        distinct, places = np.unique(tokens, return_inverse=True)
        texts = pl.Series(token_texts(self.tokenizer, distinct.tolist()))
        table = table.with_columns(token_id=tokens.astype(np.int64), token=texts[places])
        lengths = np.diff(corpus.starts)[examples]
        if corpus.prompt_lengths is not None:
            firsts = np.repeat(corpus.prompt_lengths[examples], lengths)
            table = table.with_columns(generated=table["position"] >= pl.Series(firsts))
        if not corpus.has_replies:
            return table
        part = pl.lit(None, pl.String)
        for name in Parts._fields:
            spans = corpus.prompts[name][examples].list
            first, end = (
                spans.get(side, null_on_oob=True)[np.repeat(range(len(lengths)), lengths)] for side in (0, 1)
            )
            part = (
                pl.when(pl.col("position").is_between(first, end, "left")).then(pl.lit(name)).otherwise(part)
            )
        return table.with_columns(part.alias(REPLY_PART))

    def task_facts(self, corpus: Corpus) -> dict[str, Any]:
        bos = bool(corpus.sequence(0)[0] in (self.encoder.own_start[:1] or [self.encoder.bos_id]))
        return {
            "bos": bos,
            "answers": self.speller.rules,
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
        return answer_table([], False).clear(len(corpus))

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
