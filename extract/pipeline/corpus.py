"""All of a run's examples, tokenised and held compactly."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from ...schemas.examples import Example, common_prefix
from ...system.errors import InputError
from ...tasks.base import Labels, Task
from ...tasks.tagging import mark_lines, note_on_sharing, sharing_a_token
from .encoder import Encoded

BLOCK = 1024
SHOWN = 5
CHECKED_APART = 64
"""How far the self-checks follow a prompt once it has parted from the longest."""
ANSWER_COLUMNS = {"prediction": pl.String, "correct": pl.Boolean, "answer_logprob": pl.Float64}
PROMPT_SCHEMA = pa.schema(
    {
        "prompt": pa.large_string(),
        "answers": pa.list_(pa.string()),
        "choices": pa.list_(pa.string()),
        "continuations": pa.list_(pa.list_(pa.int32())),
        "content": pa.list_(pa.int32()),
        "expected": pa.list_(pa.float64()),
    }
)


@dataclass
class Corpus:
    labels: pl.DataFrame
    prompts: pl.DataFrame
    """A line for each of `labels`, with the columns of `PROMPT_SCHEMA`."""
    marks: pl.DataFrame
    tokens: np.ndarray
    """Every example's tokens, or a toy model's numbers, end to end."""
    starts: np.ndarray
    digest: str
    notes: list[str]
    around: tuple[str, str] | None
    prompt_lengths: np.ndarray | None = None
    """Where each example's generated tokens begin, if it has any."""
    answers: pl.DataFrame | None = None
    """Then also those read from them."""

    def __len__(self) -> int:
        return self.labels.height

    def prompt_id(self, index: int) -> int:
        """The `example_id` that the task knows an example by."""
        return self.labels["example_id" if self.prompt_lengths is None else "prompt_id"][index]

    def sequence(self, index: int) -> np.ndarray:
        return self.tokens[self.starts[index] : self.starts[index + 1]]

    def highest_tokens(self) -> np.ndarray:
        """Of the prompts, and of any answers or choices."""
        scored = self.prompts["continuations"].explode().explode().drop_nulls().top_k(1)
        return np.append(self.tokens.max(), scored)

    @cached_property
    def long_continuations(self) -> np.ndarray:
        """For each example, how many of its answers or choices take several tokens."""
        return (
            self.prompts["continuations"]
            .list.eval(pl.element().list.len() > 1)
            .list.sum()
            .to_numpy()
            .astype(int)
        )

    def check_sequences(self) -> list[np.ndarray]:
        """A few sequences for the self-checks: the longest, one that starts like it, and two far apart."""
        longest = int(np.diff(self.starts).argmax())
        chosen = dict.fromkeys([longest, min(longest + 1, len(self) - 1), len(self) // 2, len(self) - 1])
        first, *others = map(self.sequence, chosen)
        return [first, *(each[: common_prefix(first, each) + CHECKED_APART] for each in others)]


def build_corpus(
    task: Task, table: pl.DataFrame, encode: Callable[[Labels], Encoded], skip_bad: bool
) -> Corpus:
    """Encode each line of `table`. Every bad one is found before anything is computed."""
    problems: list[str] = []
    counts: Counter[str] = Counter()
    around: set[tuple[str, str] | None] = set()
    state = xxhash.xxh3_128(json.dumps([task.name, table.columns]).encode())
    kept, lengths, prompts, marks, tokens = [], [0], [], [], []
    for block in table.iter_slices(BLOCK):
        encoded: dict[int, Encoded] = {}
        for labels in block.iter_rows(named=True):
            try:
                item = encoded[labels["example_id"]] = encode(labels)
            except InputError as error:
                problems.append(f"{task.source(labels['example_id'])}: {error}")
                continue
            state.update(item.tokens.tobytes())
            marked = [
                (mark.name, position) for mark, position in zip(item.example.marks, item.marks, strict=True)
            ]
            facts = [
                labels,
                len(item.tokens),
                marked,
                item.content,
                item.example.answer,
                item.example.choices,
            ]
            # Only where there are any, so that other runs keep their digests.
            facts += item.example.other_answers
            facts += [mark.labels for mark in item.example.marks if mark.one_of_many and mark.labels]
            state.update(json.dumps(facts, default=str).encode())
            if len(around) < 2 and not item.truncated:
                around.add(_around(item.example))
            counts["truncated"] += item.truncated
            counts["merged"] += item.merged
            counts["shared"] += sharing_a_token(item.example.marks, item.marks)
        if encoded:
            kept += encoded
            lengths += [len(item.tokens) for item in encoded.values()]
            tokens.append(np.concatenate([item.tokens for item in encoded.values()]))
            columns = zip(*map(_prompt_line, encoded.values()), strict=True)
            prompts.append(pl.DataFrame(pa.table(list(map(list, columns)), schema=PROMPT_SCHEMA)))
            marks.append(pl.DataFrame(list(_mark_lines(encoded)), infer_schema_length=None))

    listed = "\n".join(problems[:SHOWN])
    if len(problems) > SHOWN:
        listed += f"\n… and {len(problems) - SHOWN:,} more"
    if problems and not (skip_bad and kept):
        cure = "Mend them, or leave them out with --skip-bad." if kept else "No example is left."
        raise InputError(f"{len(problems):,} of {table.height:,} examples cannot be used. {cure}\n{listed}")
    notes = list(task.notes)
    if problems:
        notes.append(f"Skipped {len(problems):,} bad examples:\n{listed}")
    if counts["truncated"]:
        notes.append(
            f"Truncated {counts['truncated']:,} prompts to the model's context; their answers are not judged."
        )
    if counts["merged"]:
        notes.append(
            f"In {counts['merged']:,} examples the answer merges with the prompt's last token (often a final "
            "space) or passes the context, so answer_logprob is null."
        )
    notes += note_on_sharing(counts["shared"])
    return Corpus(
        labels=table.filter(pl.col("example_id").is_in(kept)),
        prompts=pl.concat(prompts),
        marks=pl.concat(marks, how="diagonal_relaxed"),
        tokens=np.concatenate(tokens),
        starts=np.cumsum(lengths),
        digest=state.hexdigest(),
        notes=notes,
        around=around.pop() if len(around) == 1 else None,
    )


def _around(example: Example) -> tuple[str, str] | None:
    if example.prompt is None or example.reply:
        return None
    start, end = example.content or (0, len(example.prompt))
    return example.prompt[:start], example.prompt[end:]


def _prompt_line(item: Encoded) -> list[Any]:
    example = item.example
    return [
        example.prompt,
        [] if example.answer is None else [example.answer, *example.other_answers],
        list(example.choices),
        item.continuations,
        list(item.content),
        example.expected,
    ]


def _mark_lines(encoded: dict[int, Encoded]) -> Iterator[dict[str, Any]]:
    for example_id, item in encoded.items():
        yield {"example_id": example_id, "mark": "last", "position": len(item.tokens) - 1}
        yield from mark_lines(example_id, item.example.marks, item.marks)
