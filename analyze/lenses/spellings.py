"""The tokens that spell a label's value. A layer may hold a word in any of its forms, so the lens takes them all."""

from collections import defaultdict
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from ...schemas.vocabulary import token_texts
from ...store.runs import Run
from ..common.answer_tokens import known_ids

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SMALL = """zero:zeroth one:first two:second three:third four:fourth five:fifth six:sixth seven:seventh
eight:eighth nine:ninth ten:tenth eleven:eleventh twelve:twelfth thirteen:thirteenth fourteen:fourteenth
fifteen:fifteenth sixteen:sixteenth seventeen:seventeenth eighteen:eighteenth nineteen:nineteenth"""
TENS = """twenty:twentieth thirty:thirtieth forty:fortieth fifty:fiftieth sixty:sixtieth seventy:seventieth
eighty:eightieth ninety:ninetieth hundred:hundredth"""
NUMBER_WORDS = {
    str(number): words.split(":")
    for number, words in zip([*range(20), *range(20, 101, 10)], f"{SMALL} {TENS}".split(), strict=True)
}


class Spelled(NamedTuple):
    tokens: list[int]
    """Empty if it cannot be scored."""
    whole: bool
    """Whether each of its texts is one token."""
    size: tuple[int, bool, int]
    """Equal for values that take as many tokens; and for numbers, that have as many digits and the same sign."""


class Spellings:
    def __init__(self, tokenizer: "Tokenizer", n_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.texts = token_texts(tokenizer, range(n_tokens))
        self.by_word: dict[str, list[int]] = defaultdict(list)
        for token, text in enumerate(self.texts):
            if (word := text.removeprefix(" ").casefold()).strip() and "\ufffd" not in word:
                self.by_word[word].append(token)

    def single(self, text: str) -> list[int]:
        """Every one-token spelling, in any case, with or without a space, and for a number in words too.

        A number whose digits take several tokens has none: its word alone would understate its rank.
        """
        literal = self.by_word.get(text.casefold(), [])
        words = [token for word in NUMBER_WORDS.get(text, []) for token in self.by_word.get(word, [])]
        return literal and literal + words

    def first(self, text: str) -> list[int]:
        encodings = [self.tokenizer.encode(each, add_special_tokens=False).ids for each in (text, f" {text}")]
        starts = (next((token for token in ids if self.texts[token].strip()), None) for ids in encodings)
        return sorted({token for token in starts if token is not None})

    def length(self, text: str) -> int:
        """How many tokens it takes at the least."""
        if self.single(text):
            return 1
        return min(len(self.tokenizer.encode(each, add_special_tokens=False)) for each in (text, f" {text}"))

    def of(self, run: Run, index: pl.DataFrame, label: str, first_token: bool) -> list[Spelled]:
        """A label at each sample. A list is all of its items' tokens, and a token of the text is itself alone."""
        if (ids := known_ids(run, index, label)) is not None:
            return [Spelled([] if each is None else [each], True, (0, False, 1)) for each in ids]
        values = index[run.answers.whole(label)]

        def spelled(value: Any) -> Spelled:
            texts, numeric = [each.strip(" ") for each in run.answers.texts(value)], values.dtype.is_numeric()
            single = list(map(self.single, texts))
            tokens = [
                own or (self.first(text) if first_token else [])
                for own, text in zip(single, texts, strict=True)
            ]
            first = texts[0] if texts else ""
            size = (len(first) * numeric, numeric and first.startswith("-"), self.length(first))
            return Spelled(list(dict.fromkeys(chain(*tokens))) * all(tokens), all(single), size)

        return list(map(cache(spelled), values))
