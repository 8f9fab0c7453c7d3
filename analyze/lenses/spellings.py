"""The tokens that spell a label's value."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...schemas.vocabulary import token_texts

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

    def of(self, texts: Iterable[str], first_token: bool) -> dict[str, list[int]]:
        """The tokens of each text that can be scored."""
        found = {text: self.single(text) or (self.first(text) if first_token else []) for text in set(texts)}
        return {text: tokens for text, tokens in found.items() if tokens}
