"""Reading a model's free answer: up to the end of a word."""

import re
import unicodedata

from ..schemas.examples import Verdict

WITHIN_WORDS = "-‐‑'’_&/"
WITHIN_NUMBERS = ".,:"
POSSESSIVE = re.compile(r"['’][sS](?!\w)")
WITH_LATIN = (
    "DIGIT",
    "LATIN",
    "GREEK",
    "MICRO",
    "MASCULINE",
    "FEMININE",
    "SUPERSCRIPT",
    "SUBSCRIPT",
    "VULGAR",
)
"""How the names of characters begin that one word can mix, as `3D`, `TNFα` and `10²` do."""


def _in_word(character: str) -> bool:
    return character.isalnum() or unicodedata.category(character).startswith("M")


def _changes_script(last: str, following: str) -> bool:
    names = [unicodedata.name(each, "").partition(" ")[0] for each in (last, following)]
    neutral = any(unicodedata.category(each) in ("Lm", "Mn", "Mc", "Me") for each in (last, following))
    return not neutral and len({"LATIN" if name in WITH_LATIN else name for name in names}) > 1


def _word_end(text: str, start: int, ended: bool) -> int | None:
    """The first place from `start` where a word ends, or None if the text so far cannot tell.

    `twenty-three`, `can't` and `1,000.5` are one word each. `Kate's` and `12个` are two.
    """
    for end in range(start, len(text) + 1):
        last, rest = text[end - 1], text[end:]
        if last == "\ufffd":  # some bytes of this character are still to come
            continue
        if last in "-+" and end == 1 and (not rest or rest[0].isdigit()):  # a number's sign
            continue
        if _joins(text, end - 1) and not rest:
            return None
        if _joins(text, end - 1) and _goes_on(last, rest[0]):
            continue
        if not _in_word(last) or unicodedata.east_asian_width(last) == "W":  # such scripts mark no word ends
            return end
        if rest in ("", "\ufffd") or (_joins(text, end) and rest[1:] in ("", "\ufffd")):
            return None
        if POSSESSIVE.match(rest):
            return end if ended or rest[2:] not in ("", "\ufffd") else None
        if _in_word(rest[0]) and _changes_script(last, rest[0]):
            return end
        if not _in_word(rest[0]) and not (_joins(text, end) and _goes_on(rest[0], rest[1])):
            return end
    return None


def _joins(text: str, place: int) -> bool:
    """Whether the character at a place may tie the word before it to a further part."""
    before = text[max(place - 1, 0) : place]
    return (
        bool(before) and _in_word(before) and text[place] in WITHIN_WORDS + WITHIN_NUMBERS * before.isdigit()
    )


def _goes_on(tie: str, following: str) -> bool:
    return following.isdigit() if tie in WITHIN_NUMBERS else _in_word(following)


def judge_words(answer: str | None, generated: str, ended: bool) -> Verdict | None:
    """Read on for as long as the text follows the answer, and then to the end of that word."""
    text, wanted = generated.lstrip(), (answer or "").strip().casefold()
    agreed = max(n for n in range(len(text) + 1) if wanted.startswith(text[:n].casefold()))
    whole = bool(wanted) and text[:agreed].casefold() == wanted
    end = _word_end(text, agreed + (not whole), ended)
    if end is None and not ended:
        return None
    if end is None and text.casefold() != wanted and text and _joins(text, len(text) - 1):
        end = len(text) - 1
    prediction = text[:end].rstrip()
    return Verdict(prediction, prediction.casefold() == wanted if wanted else None)
