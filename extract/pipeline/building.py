"""From a task's table to a corpus, a batch at a time."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from ...schemas.examples import Example
from ...schemas.tables import PREFERENCE
from ...schemas.turns import REPLY_PART, Parts
from ...system.errors import InputError, message_of
from ...system.shelf import Shelf
from ...system.terminal import progress
from ...tasks.base import Labels, Task
from ...tasks.tagging import mark_lines, note_on_sharing, sharing_a_token
from ..engine.decoding import stems
from .corpus import DOCUMENT, WINDOW, Corpus, with_free_names
from .encoder import Encoded
from .handlers import Handler

BATCH_EXAMPLES, BATCH_CHARACTERS = 1024, 2**20
SHOWN = 5
PROMPT_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("answers", "wrong", "choices"), pa.list_(pa.string())),
        "scored": pa.list_(pa.list_(pa.list_(pa.int32()))),
        "thinking": pa.bool_(),
        "stems": pa.int64(),
        **dict.fromkeys(("content", *Parts._fields), pa.list_(pa.int32())),
        "expected": pa.list_(pa.float64()),
    }
)


def build_corpus(table: pl.DataFrame, handler: Handler) -> Corpus:
    """Encode each line of `table`. Every bad one is found before anything is computed."""
    builder = _Builder(table, handler)
    with progress("Tokenising", table.height) as advance:
        for batch in builder.batches():
            builder.add(batch)
            advance(len(batch))
    return builder.finish()


class _Builder:
    def __init__(self, table: pl.DataFrame, handler: Handler) -> None:
        self.table, self.handler, self.cuts = table, handler, bool(handler.options.window)
        self.task: Task = handler.task
        self.state = xxhash.xxh3_128(json.dumps([self.task.name, table.columns]).encode())
        self.problems: dict[int, str] = {}
        self.counts: Counter[str] = Counter()
        self.replied = False
        self.unscored: Counter[str] = Counter()
        self.around: set[tuple[str, str] | None] = set()
        self.tokens, self.texts, self.highest = Shelf(), Shelf(), -np.inf
        self.sources, self.starts = array("q"), array("q", [0])
        self.prompts: list[pl.DataFrame] = []
        self.marks: list[pl.DataFrame] = []

    def batches(self) -> Iterator[list[tuple[Labels, Example]]]:
        batch, characters = [], 0
        for labels in self.table.iter_rows(named=True):
            try:
                batch.append((labels, example := self.handler.example(labels)))
            except InputError as error:
                self.problems[labels["example_id"]] = message_of(error)
                continue
            characters += len(example.prompt or "")
            if len(batch) == BATCH_EXAMPLES or characters > BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def add(self, batch: list[tuple[Labels, Example]]) -> None:
        encoded: dict[int, Encoded] = {}
        tokenised = self.handler.tokenise([example for _, example in batch])
        for (labels, example), own in zip(batch, tokenised, strict=True):
            try:
                items = self.handler.encode(example, own)
            except InputError as error:
                self.problems[labels["example_id"]] = message_of(error)
                continue
            for item in items:
                encoded[len(self.sources) if self.cuts else labels["example_id"]] = item
                self._keep(labels, item)
        if encoded:
            columns = zip(*map(_prompt_line, encoded.values()), strict=True)
            self.prompts.append(pl.DataFrame(pa.table(list(map(list, columns)), schema=PROMPT_SCHEMA)))
            self.marks.append(pl.DataFrame(list(_mark_lines(encoded)), infer_schema_length=None))

    def _keep(self, labels: Labels, item: Encoded) -> None:
        example, self.dtype = item.example, item.tokens.dtype
        self.tokens.append(item.tokens.tobytes())
        self.texts.append((example.prompt or "").encode())
        self.sources.append(labels["example_id"])
        self.starts.append(self.starts[-1] + len(item.tokens))
        self.highest = max(self.highest, item.tokens.max())

        marked = [(mark.name, position) for mark, position in zip(example.marks, item.marks, strict=True)]
        (first, *others), choices = (
            self.handler.named(example, example.answers) or [None],
            self.handler.named(example, example.choices),
        )
        facts = [labels, len(item.tokens), marked, item.content, first, choices]
        # Only where there are any, so that other runs keep their digests.
        facts += others
        facts += filter(None, (self.handler.options.against, self.handler.options.join))
        facts += [mark.labels for mark in example.marks if mark.one_of_many and mark.labels]
        facts += [WINDOW] * self.cuts
        self.state.update(item.tokens.tobytes())
        self.state.update(json.dumps(facts, default=str).encode())
        if len(self.around) < 2 and not item.truncated:
            self.around.add(_around(example))
        self.replied |= bool(item.parts)
        self.counts["truncated"] += item.truncated
        if item.unscored:
            self.unscored[item.unscored] += 1
        self.counts["shared"] += sharing_a_token(example.marks, item.marks)

    def finish(self) -> Corpus:
        notes = self._notes()
        labels = self.table[np.searchsorted(self.table["example_id"].to_numpy(), self.sources)]
        if self.cuts:
            labels = with_free_names(labels, (DOCUMENT, WINDOW), notes).rename({"example_id": DOCUMENT})
            count = pl.int_range(pl.len())
            labels = labels.select(
                example_id=count, document_id=DOCUMENT, window=count.over(DOCUMENT)
            ).hstack(labels.drop(DOCUMENT).get_columns())
        if self.handler.against:
            labels = with_free_names(labels, PREFERENCE, notes)
        if self.replied:
            labels = with_free_names(labels, [REPLY_PART], notes)
        return Corpus(
            labels=labels,
            prompts=pl.concat(self.prompts, rechunk=True),
            texts=self.texts,
            marks=pl.concat(self.marks, how="diagonal_relaxed"),
            tokens=self.tokens,
            dtype=self.dtype,
            starts=np.array(self.starts),
            highest=self.highest,
            digest=self.state.hexdigest(),
            notes=notes,
            around=self.around.pop() if len(self.around) == 1 else None,
            source_column=DOCUMENT if self.cuts else "example_id",
        )

    def _notes(self) -> list[str]:
        """Bad examples are an error, unless they may be left out."""
        task, counts, kept = self.task, self.counts, bool(self.sources)
        problems = sorted(self.problems.items())
        listed = "\n".join(f"{task.source(each)}: {why}" for each, why in problems[:SHOWN])
        if len(problems) > SHOWN:
            listed += f"\n… and {len(problems) - SHOWN:,} more"
        if problems and not (self.handler.options.skip_bad and kept):
            cure = "Mend them, or leave them out with --skip-bad." if kept else "No example is left."
            raise InputError(
                f"{len(problems):,} of {self.table.height:,} examples cannot be used. {cure}\n{listed}"
            )
        notes = [*task.notes, *self.handler.notes()]
        if problems:
            notes.append(f"Skipped {len(problems):,} bad examples:\n{listed}")
        if counts["truncated"]:
            notes.append(
                f"Truncated {counts['truncated']:,} prompts to the model's context; their answers are not judged."
            )
        notes += [
            f"In {count:,} examples an answer has no log-probability, since {reason}."
            for reason, count in self.unscored.items()
        ]
        return notes + note_on_sharing(counts["shared"])


def _around(example: Example) -> tuple[str, str] | None:
    if example.prompt is None or example.reply:
        return None
    start, end = example.content or (0, len(example.prompt))
    return example.prompt[:start], example.prompt[end:]


def _prompt_line(item: Encoded) -> list[Any]:
    example, question = item.example, item.question
    return [
        *map(list, (example.answers, example.wrong, example.choices)),
        question.scored,
        question.thinking,
        len(stems(question.scored)),
        list(item.content),
        *(list(item.parts.get(name, ())) for name in Parts._fields),
        example.expected,
    ]


def _mark_lines(encoded: dict[int, Encoded]) -> Iterator[dict[str, Any]]:
    for example_id, item in encoded.items():
        yield {"example_id": example_id, "mark": "last", "position": len(item.tokens) - 1}
        yield from mark_lines(example_id, item.example.marks, item.marks)
