"""Whether a space goes between a prompt and its answer."""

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
DOUBTFUL_END = re.compile(r"(?:[\w)]=|\d[+*^–])\Z")
"""As in `2+3=`."""
CLOSING_START = re.compile(r"[,.;:!?)\]}%”»](?:\s|\Z)|['’](?:s|t|d|m|re|ve|ll)\b")
INDENTED = re.compile(r" {2}|\t|\n")


def as_written(prompt: str, value: Any) -> str:
    """An answer without the space around it. Indentation at a line's start is part of it, as is a line break."""
    text = value if isinstance(value, str) else as_text(value)
    kept = text.startswith("\n") or (prompt.endswith("\n") and INDENTED.match(text))
    return text.rstrip() if kept else text.strip()


def as_continuation(prompt: str, value: Any, encode: Encode | None = None) -> str:
    """A value as the text that follows a prompt.

    Where it is in doubt, there is no space if the tokenizer itself parts the joined text at that place.
    """
    text, end = as_written(prompt, value), prompt[-8:]
    last = end[-1:] or " "
    wide = unicodedata.east_asian_width(last) in "WF" and not unicodedata.category(last).startswith("S")
    wide = wide and not unicodedata.name(last, "").startswith("HANGUL")  # Korean has spaces
    opens_quote = last == '"' and prompt.count('"') % 2 and not end[-2:-1].isalnum()
    if (
        last.isspace()
        or text[:1].isspace()
        or wide
        or opens_quote
        or OPEN_END.search(prompt, max(len(prompt) - 8, 0))
    ):
        return text
    if CLOSING_START.match(text) and last.isalnum():
        return text
    if encode and DOUBTFUL_END.search(end):
        own = encode(prompt)
        if encode(prompt + text)[: len(own)] == own:
            return text
    return f" {text}"
