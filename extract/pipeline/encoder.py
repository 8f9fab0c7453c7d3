"""From an example's text and spans to its tokens and positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from ...schemas.examples import Example, Span
from ...schemas.spelling import Question
from ...schemas.vocabulary import last_token, spell_out, spelled_spans, token_spans
from ...store.runs import Run
from ...system.errors import InputError, ModelError

UNASKED = Question((), (), [[], []], False)


@dataclass
class Encoded:
    example: Example
    tokens: np.ndarray
    marks: list[int]
    """The position of each of the example's marks."""
    content: Span
    parts: dict[str, Span] = field(default_factory=dict)
    """The positions of the thoughts and the response of a reply."""
    truncated: bool = False
    question: Question = UNASKED
    unscored: str | None = None
    """Why an answer of its has no tokens to score."""


class Encoder:
    """Tokenises each prompt once, with a private copy of the tokenizer, and knows what it added."""

    cure = "--truncate keeps its start, and --window all of it"

    def __init__(
        self, tokenizer: Any, bos: bool | None, context: int | None, truncate: bool = False, to_come: int = 0
    ) -> None:
        """`to_come` is how many tokens are to be generated. A prompt must leave room for one; if cut, for all."""
        if tokenizer is None:
            raise InputError("A model in memory needs its tokenizer: extract(model, tokenizer=tokenizer, …)")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError("The model needs a tokenizer.json (a fast tokenizer), to map marks to tokens.")
        self.tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.bos, self.truncate, self.generates = bos, truncate, bool(to_come)
        if context and truncate and to_come >= context:
            raise InputError(
                f"The model takes {context:,} tokens, so --truncate cannot leave room for {to_come:,}."
            )
        self.context = context and context - (to_come if truncate else min(to_come, 1))
        self.bos_id = tokenizer.bos_token_id
        marked = self.tokenizer.encode("a")
        if not any(sequence is not None for sequence in marked.sequence_ids):
            raise ModelError("The model's tokenizer is empty. Its folder needs the tokenizer's files too.")
        self.own_start = marked.ids[: marked.sequence_ids.index(0)]
        """What the tokenizer puts before a text when left to itself."""
        if bos and self.bos_id is None and not self.own_start:
            raise InputError("--bos needs a beginning-of-sequence token, and this tokenizer has none.")

    def opening(self, ids: list[int], templated: bool) -> tuple[list[int], int]:
        """The tokens to put first, and how many of the prompt's own to drop. BOS is never doubled."""
        start = self.own_start or [self.bos_id]
        if ids[: len(start)] == start:
            return [], len(start) if self.bos is False and templated else 0
        wanted = bool(self.own_start) and not templated if self.bos is None else self.bos
        return start if wanted else [], 0

    def tokenise(self, examples: Sequence[Example]) -> Sequence[Encoding | None]:
        """On all cores. If any prompt is at fault there are none, and `encode` finds out which."""
        try:
            return self.tokenizer.encode_batch([each.prompt for each in examples], add_special_tokens=False)
        except TypeError:
            return [None] * len(examples)

    def _read(self, example: Example, encoding: Encoding | None) -> tuple[list[int], list[Span]]:
        """The prompt's own tokens, and the characters of each."""
        try:
            own = encoding or self.tokenizer.encode(example.prompt or "", add_special_tokens=False)
        except TypeError:
            raise InputError("the prompt is not valid Unicode") from None
        if example.token_ids is None:
            return own.ids, token_spans(own.offsets)
        return list(example.token_ids), spelled_spans(spell_out(self.tokenizer, example.token_ids))

    def windows(self, example: Example, encoding: Encoding | None, size: int) -> list[Encoded]:
        """A text's tokens, cut into examples of `size`. Each starts as a prompt would, and has its own marks."""
        if example.templated:
            raise InputError("a chat cannot be cut into windows")
        ids, offsets = self._read(example, encoding)
        given, prompt, found = example.token_ids is not None, str(example.prompt), []
        places = [last_token(offsets, mark.span) for mark in example.marks]
        if None in places:
            raise InputError(f"the mark {example.marks[places.index(None)].name!r} is on no token")
        marks = [(place or 0, mark) for place, mark in zip(places, example.marks, strict=True)]
        first = self.opening(ids, given)[1]
        while first < len(ids):
            added = self.opening(ids[first : first + size], given)[0]
            if (stop := min(first + size - len(added), len(ids))) <= first:
                raise InputError(f"a window of {size} has no room after the tokens that start it")
            own = [(place - first + len(added), mark) for place, mark in marks if first <= place < stop]
            # Some tokenizers leave a word's space out of its token's characters.
            start = min(offsets[first][0], offsets[first - 1][1]) if found else 0
            text = prompt[start : offsets[stop - 1][1] if stop < len(ids) else None]
            tokens = np.array(added + ids[first:stop], np.int32)
            window = Example(text, marks=[mark.moved(-start) for _, mark in own])
            found.append(Encoded(window, tokens, [place for place, _ in own], (len(added), len(tokens))))
            first = stop
        if not found:
            raise InputError("the prompt is empty")
        return found

    def encode(self, example: Example, encoding: Encoding | None = None) -> Encoded:
        prompt = example.prompt or ""
        ids, offsets = self._read(example, encoding)
        added, dropped = self.opening(ids, example.templated or example.token_ids is not None)
        if len(ids) <= dropped:
            raise InputError("the prompt is empty")
        length = len(added) + len(ids) - dropped
        kept = min(length, self.context or length)
        if kept < length and (not self.truncate or example.templated):
            cure = "a chat cannot be truncated" if example.templated else self.cure
            room = ", with room to generate" if self.generates else ""
            raise InputError(f"the prompt has {length:,} tokens, and the model takes {kept:,}{room} ({cure})")
        cut = offsets[kept - len(added) + dropped - 1][1]
        if kept < length:
            whole = [mark for mark in example.marks if mark.span[1] <= cut or not mark.one_of_many]
            example = replace(example, marks=whole)

        def position(name: str, span: Span) -> int:
            found = last_token(offsets, span)
            if found is None or not 0 <= found + len(added) - dropped < kept:
                raise InputError(f"the mark {name!r} is {'on no token' if found is None else 'cut off'}")
            return found + len(added) - dropped

        def positions(span: Span) -> Span:
            inside = (i + len(added) - dropped for i, own in enumerate(offsets) if own[1] > span[0])
            end = kept if span[1] == len(prompt) or kept < length else position("content_end", span) + 1
            return min(max(next(inside, kept), 0), end - 1), end

        content = positions(example.content or (0, len(prompt)))
        marks = [position(mark.name, mark.span) for mark in example.marks]
        tokens = np.array([*added, *ids[dropped:]][:kept], np.int32)
        if kept < length:  # the answer belonged to the whole prompt
            return Encoded(Example(prompt[:cut], marks=example.marks), tokens, marks, content, truncated=True)
        parts = {name: positions(span) for name, span in example.parts.items() if span[0] < span[1]}
        return Encoded(example, tokens, marks, content, parts)


def run_encoder(run: Run, tokenizer: Any, context: int | None, to_come: int) -> Encoder:
    """With the run's own vocabulary and choice of BOS. `tokenizer` is the model's, or None."""
    manifest = run.manifest
    bos = manifest.options.get("bos")
    if manifest.format == 1 and not manifest.task.options.get("chat"):
        bos = manifest.task.bos
    bos_id = (
        next(run.pieces("tokens"))["token_id"][0]
        if manifest.task.bos
        else getattr(tokenizer, "bos_token_id", None)
    )
    own = SimpleNamespace(backend_tokenizer=run.tokenizer, bos_token_id=bos_id)
    encoder = Encoder(own, bos, context, to_come=to_come)
    encoder.cure = "shorten it"
    return encoder
