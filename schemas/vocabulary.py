"""Between text and tokens, as they are in the middle of a prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from .examples import Span

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def decode_after(tokenizer: "Tokenizer", pieces: Sequence[Sequence[int]]) -> list[str]:
    """The text of each list of tokens. Decoded alone, some tokenizers would drop its leading space."""
    anchor = tokenizer.encode("a", add_special_tokens=False).ids
    skip = len(tokenizer.decode(anchor, skip_special_tokens=False))
    texts = tokenizer.decode_batch([[*anchor, *piece] for piece in pieces], skip_special_tokens=False)
    return [text[skip:] for text in texts]


def token_texts(tokenizer: "Tokenizer", ids: Sequence[int]) -> list[str]:
    return decode_after(tokenizer, [[token] for token in ids])


def spell_out(tokenizer: "Tokenizer", ids: Sequence[int]) -> list[str]:
    """Each token's text, such that they join to the whole. A character of several tokens goes to the last."""
    pieces, start = token_texts(tokenizer, ids), 0
    for end in range(1, len(ids) + 1):
        if end - start > 1:
            pieces[end - 2 : end] = "", decode_after(tokenizer, [ids[start:end]])[0]
        if not pieces[end - 1].endswith("\ufffd"):
            start = end
    return pieces


def spelled_spans(pieces: Sequence[str]) -> list[Span]:
    """The characters of each of the tokens that `spell_out` gives."""
    return list(pairwise(accumulate(map(len, pieces), initial=0)))


def pieces_at(pieces: Sequence[str], span: Span) -> range:
    """The places of those of the tokens from `spell_out` that hold a span's characters, or some of their bytes."""
    starts = list(accumulate(map(len, pieces), initial=0))
    first = bisect_left(starts, starts[bisect_right(starts, span[0]) - 1])
    return range(first, bisect_left(starts, span[1]) if span[0] < span[1] else first)


def token_spans(offsets: Sequence[Span]) -> list[Span]:
    """The characters of each token. One of spaces can have offsets of zero width, and gets the gap before it."""
    spans, reached = [], 0
    for start, end in offsets:
        spans.append((min(start, reached) if start == end else start, end))
        reached = max(reached, end)
    return spans


def last_token(spans: Sequence[Span], span: Span) -> int | None:
    """The last token that holds any of a span's characters. Several tokens can share one character."""
    before = bisect_left(spans, span[1], key=lambda each: each[0])
    return next((i for i in reversed(range(before)) if spans[i][1] > span[0]), None)
