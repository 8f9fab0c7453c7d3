"""Templates, and finding a user's marks in a prompt."""

import string
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from ..schemas.examples import Mark, Span
from ..system.errors import InputError, MidstreamError

OURS = ("last", "content_end", "mean", "all")
REPLY = "reply:"
PATTERN_SECONDS = 2


class Template:
    """`The capital of {country} is`. A field is a column's name and nothing more; `{{` is a brace."""

    def __init__(self, text: str) -> None:
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"Cannot read the template: {error}. Write a literal brace twice.") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise InputError("Each field of a template is just a column's name, as in {country}.")
        self.parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = [name for _, name in self.parts if name is not None]
        if not self.fields:
            raise InputError("The template names no column, so every prompt would be the same.")

    def fill(self, values: Mapping[str, str]) -> tuple[str, dict[str, list[Span]]]:
        """The prompt, and where each field went."""
        text, spans = "", {name: [] for name in self.fields}
        for literal, name in self.parts:
            text += literal
            if name is not None:
                spans[name].append((len(text), len(text) + len(values[name])))
                text += values[name]
        return text, spans


def compile_pattern(text: str, what: str) -> Any:
    try:
        if regex.search(r"\{\d{5}", text):  # compiling unrolls a repeat
            raise ValueError("a repeat count is too large")
        return regex.compile(text)
    except (regex.error, ValueError, LookupError, RecursionError, OverflowError) as error:
        raise InputError(f"The pattern of {what} is not valid: {error}.") from None


def matches(pattern: Any, text: str, what: str) -> list[Span]:
    """Where a pattern's first group, or else all of it, takes any characters."""
    try:
        spans = [
            each.span(min(pattern.groups, 1)) for each in pattern.finditer(text, timeout=PATTERN_SECONDS)
        ]
    except TimeoutError:
        raise MidstreamError(f"The pattern of {what} takes too long. Make it simpler.") from None
    return [span for span in spans if span[0] < span[1]]


def listed_marks(marks: Sequence[str] | Mapping[str, str] | str | None) -> list[str]:
    if isinstance(marks, Mapping):
        return [f"{name}={rule}" for name, rule in marks.items()]
    return [marks] if isinstance(marks, str) else list(marks or ())


def _occurrences(part: str, text: str) -> tuple[list[Span], list[Span]]:
    """All, and those that are whole words."""
    spans = [match.span() for match in regex.finditer(regex.escape(part), text, overlapped=True)]
    return spans, [
        (start, end)
        for start, end in spans
        if not text[start - 1 : start].isalnum() and not text[end : end + 1].isalnum()
    ]


@dataclass(frozen=True)
class MarkRule:
    name: str
    column: str | None = None
    pattern: Any = None

    @classmethod
    def parse(cls, text: str) -> "MarkRule":
        """`NAME=COLUMN`, or `NAME=/PATTERN/` or `NAME=re:PATTERN` for a regular expression."""
        name, _, rule = text.partition("=")
        if not regex.fullmatch(r"\w+", name) or not rule:
            raise InputError(f"Cannot read the mark {text!r}. Write NAME=COLUMN or NAME=/PATTERN/.")
        if name in OURS:
            raise InputError(f"The name {name!r} is taken. A mark cannot be called {', '.join(OURS)}.")
        if not (found := regex.fullmatch(r"/(.+)/|re:(.+)", rule, regex.DOTALL)):
            return cls(name, column=rule)
        return cls(name, pattern=compile_pattern(found[1] or found[2], f"the mark {name!r}"))

    def find(self, prompt: str, text: str | None, known: Sequence[Span] = ()) -> Mark:
        """The one place that the rule names. `known` is where a template put the column's text."""
        if self.pattern is not None:
            spans, text = matches(self.pattern, prompt, f"the mark {self.name!r}"), self.pattern.pattern
        elif not (text := (text or "").strip()):
            raise InputError(f"the mark {self.name!r} has no text, since {self.column} is empty")
        elif known:
            spans = [(start, start + len(prompt[start:end].rstrip())) for start, end in known]
        else:
            spans, words = _occurrences(text, prompt)
            spans = words or spans
        if len(spans) != 1:
            elsewhere = f"not in the prompt (--mark {REPLY}{self.name}=… looks in the reply)"
            raise InputError(
                f"the mark {self.name!r} ({text!r}) is "
                + (f"in the prompt {len(spans)} times" if spans else elsewhere)
            )
        return Mark(self.name, spans[0])

    def find_all(self, reply: str, text: str | None) -> list[Span]:
        """A model's text can hold a thing any number of times. 12 is not in 125, so only whole words count."""
        if self.pattern is not None:
            return matches(self.pattern, reply, f"the mark {self.name!r}")
        if not (text := (text or "").strip()):
            return []
        spans, words = _occurrences(text, reply)
        return spans if unicodedata.east_asian_width(text[-1]) == "W" else words
