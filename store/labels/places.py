"""Finding the tokens of new marks in prompts that are already stored."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from ...schemas.examples import Mark, Span
from ...schemas.vocabulary import last_token, spell_out, spelled_spans, token_spans
from ...system.errors import InputError
from ...tasks.tagging import mark_lines, note_on_sharing, sharing_a_token
from .matching import SHOWN
from .own_text import OwnText
from .saving import Saver

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Finder = Callable[[str], Sequence[Mark]]
"""The marks in the user's own part of a stored prompt."""


def place_marks(saver: Saver, finders: Iterable[tuple[int, Finder]]) -> pl.DataFrame:
    """Lines for `marks`, from a finder for each `example_id`."""
    tokenizer, own_text = saver.run.tokenizer, OwnText(saver.run.manifest)
    examples, tokens = saver.table("examples"), saver.table("tokens")
    if "generated" in tokens.columns:
        tokens = tokens.filter(~pl.col("generated"))
    ids = dict(tokens.group_by("example_id").agg("token_id").rows())
    prompts = dict(examples.select("example_id", "prompt").rows())
    lines: list[dict[str, Any]] = []
    problems, shared = [], 0
    for example_id, find in finders:
        try:
            marks = [mark.moved(len(own_text.before)) for mark in find(own_text.of(prompts[example_id]))]
            spans = _spans(tokenizer, prompts[example_id], ids[example_id]) if marks else []
            positions = [_position(spans, mark) for mark in marks]
        except InputError as error:
            problems.append(f"example {example_id}: {error}")
            continue
        shared += sharing_a_token(marks, positions)
        lines += mark_lines(example_id, marks, positions)
    if problems:
        raise InputError("\n".join([f"{len(problems):,} examples cannot be marked.", *problems[:SHOWN]]))
    if not lines:
        raise InputError("There is nothing to mark in any prompt.")
    saver.notes += note_on_sharing(shared)
    return pl.DataFrame(lines, infer_schema_length=None)


def _spans(tokenizer: "Tokenizer", prompt: str, ids: list[int]) -> list[Span]:
    """The characters of the prompt that each stored token has. One that was put before it has none."""
    encoding = tokenizer.encode(prompt, add_special_tokens=False)
    own, spans, added = encoding.ids, token_spans(encoding.offsets), len(ids) - len(encoding.ids)
    if ids[max(added, 0) :] == own[max(-added, 0) :]:
        return [(0, 0)] * added + spans[max(-added, 0) :]
    for added in (0, 1):  # the tokens were the user's own
        if "".join(pieces := spell_out(tokenizer, ids[added:])) == prompt:
            return [(0, 0)] * added + spelled_spans(pieces)
    raise InputError("its text does not give its stored tokens, so mark it by position")


def _position(spans: Sequence[Span], mark: Mark) -> int:
    if (found := last_token(spans, mark.span)) is None:
        raise InputError(f"the mark {mark.name!r} is on no token")
    return found
