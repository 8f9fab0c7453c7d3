"""All of a run's examples, tokenised. What grows with their length is on shelves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from ...schemas.examples import common_prefix
from ...schemas.turns import Parts
from ...system.shelf import Shelf

CHECKED_APART = 64
"""How far the self-checks follow a prompt once it has parted from the longest."""
DOCUMENT, WINDOW = "document_id", "window"


@dataclass
class Corpus:
    labels: pl.DataFrame
    prompts: pl.DataFrame
    """A line for each of `labels`, with the columns of `building.PROMPT_SCHEMA`."""
    texts: Shelf
    """Each example's prompt."""
    marks: pl.DataFrame
    tokens: Shelf
    """Each example's tokens, or a toy model's numbers."""
    dtype: np.dtype
    starts: np.ndarray
    """Where each example would begin, if their tokens stood end to end."""
    highest: float
    """Of those tokens."""
    digest: str
    notes: list[str]
    around: tuple[str, str] | None
    source_column: str = "example_id"
    """The label with the id that the task knows an example by."""
    prompt_lengths: np.ndarray | None = None
    """Where each example's generated tokens begin, if it has any."""
    answers: pl.DataFrame | None = None
    """Then also those read from them."""

    def __len__(self) -> int:
        return self.labels.height

    def prompt_id(self, index: int) -> int:
        return self.labels[self.source_column][index]

    def sequence(self, index: int, stop: int | None = None) -> np.ndarray:
        """An example's tokens, or with `stop` those of several."""
        return np.frombuffer(self.tokens.read(index, stop), self.dtype)

    def text(self, index: int) -> str | None:
        return self.texts.read(index).decode() or None

    def stretches(self, tokens: int) -> list[slice]:
        """All the examples, cut where about so many tokens have passed."""
        firsts = np.unique(self.starts[:-1] // tokens, return_index=True)[1].tolist()
        return list(map(slice, firsts, [*firsts[1:], len(self)]))

    def highest_tokens(self) -> np.ndarray:
        """Of the prompts, and of any answers or choices."""
        scored = self.prompts["scored"].explode().explode().explode().drop_nulls().top_k(1)
        return np.append(np.array(self.highest, self.dtype), scored)

    @cached_property
    def has_replies(self) -> bool:
        """Whether its tokens have a `reply_part`."""
        return self.prompt_lengths is not None or any(
            self.prompts[part].list.len().sum() for part in Parts._fields
        )

    def check_sequences(self) -> list[np.ndarray]:
        """A few sequences for the self-checks: the longest, one that starts like it, and two far apart."""
        longest = int(np.diff(self.starts).argmax())
        chosen = dict.fromkeys([longest, min(longest + 1, len(self) - 1), len(self) // 2, len(self) - 1])
        first, *others = map(self.sequence, chosen)
        return [first, *(each[: common_prefix(first, each) + CHECKED_APART] for each in others)]


def with_free_names(labels: pl.DataFrame, taken: Sequence[str], notes: list[str]) -> pl.DataFrame:
    """The labels, with any renamed whose name midstream needs."""
    for name in [each for each in labels.columns if each.lower() in taken]:
        kept = f"label_{name}"
        while kept.lower() in map(str.lower, labels.columns):
            kept += "_"
        labels = labels.rename({name: kept})
        notes.append(f"The column {name!r} is kept as {kept}.")
    return labels
