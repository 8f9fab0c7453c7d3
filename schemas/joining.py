"""What text alone says about a space between a prompt and its answer. The model has the last word: see spelling.py."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from .examples import as_text

Encode = Callable[[str], list[int]]

OPEN_END = re.compile(
    r"""(?: [(\[{„¿¡] | (?<!\w)[“‘«] | (?<!\d)\$ | (?:^|[\s(\[{=])(?:['`]+|[\#@£€¥])  # it opens something
          | \w[-‐‑/\\_] | \b(?i:[cdjlmnt]|qu)['’]  # or ties a word to the next
        )\Z""",
    re.VERBOSE,
)
SIGN_END = re.compile(r"(?:[\w)]=|\d[+*^–])\Z")
"""As in `2+3=`."""
DOUBTFUL = re.compile(r"\d[.,:]?\0\d|\w\.\0[a-z]|(?:[\w|｜]>|[A-Z]{2}\])\0")
"""A NUL stands for the join: between digits, in `np.array`, and after a tag."""
CLOSING_START = re.compile(r"[,.;:!?)\]}%”»](?:\s|\Z)|['’](?:s|t|d|m|re|ve|ll)\b")
INDENTED = re.compile(r" {2}|\t|\n")


def as_written(prompt: str, value: Any) -> str:
    """An answer without the space around it. Indentation at a line's start is part of it, as is a line break."""
    text = value if isinstance(value, str) else as_text(value)
    kept = text.startswith("\n") or (prompt.endswith("\n") and INDENTED.match(text))
    return text.rstrip() if kept else text.strip()


def is_parted(prompt: str, text: str) -> bool:
    """Whether white space is between them already."""
    return not prompt[-1:].strip() or text[:1].isspace()


def usual_join(prompt: str, text: str, encode: Encode | None = None) -> str:
    """After a sign, there is no space if the tokenizer itself parts the joined text at that place."""
    if is_parted(prompt, text):
        return ""
    end, last = prompt[-8:], prompt[-1]
    opens_quote = last == '"' and (end[-2:-1] == " " or (prompt.count('"') % 2 and not end[-2:-1].isalnum()))
    if _has_no_spaces(last) or opens_quote or OPEN_END.search(prompt, max(len(prompt) - 8, 0)):
        return ""
    if CLOSING_START.match(text) and last.isalnum():
        return ""
    if encode and SIGN_END.search(end):
        own = encode(prompt)
        if encode(prompt + text)[: len(own)] == own:
            return ""
    return " "


def is_doubtful(prompt: str, text: str) -> bool:
    """Whether the usual join is no better a guess than the other."""
    end = prompt[-8:]
    return not is_parted(prompt, text) and bool(SIGN_END.search(end) or DOUBTFUL.search(f"{end}\0{text[:1]}"))


def kind_of_join(prompt: str, text: str) -> str:
    """The same for joins that are alike: `a a` for two words, and `0 0?` for two numbers, which are in doubt."""

    def sample(character: str) -> str:
        return (
            "0" if character.isdigit() else "字" if _has_no_spaces(character) else "a" * character.isalpha()
        )

    ends = sample(prompt[-1]) or prompt[-1], sample(text[0]) or "."
    return usual_join(prompt, text).join(ends) + "?" * is_doubtful(prompt, text)


def _has_no_spaces(character: str) -> bool:
    wide = unicodedata.east_asian_width(character) in "WF" and not unicodedata.category(character).startswith(
        "S"
    )
    return wide and not unicodedata.name(character, "").startswith("HANGUL")
