"""Templates, and finding a user's marks in a prompt."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from ..schemas.examples import Mark, Span
from ..system.errors import InputError, MidstreamError

OURS = ("last", "content_end", "mean", "all")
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
        try:
            if regex.search(r"\{\d{5}", rule):  # compiling unrolls a repeat
                raise ValueError("a repeat count is too large")
            return cls(name, pattern=regex.compile(found[1] or found[2]))
        except (regex.error, ValueError, LookupError, RecursionError, OverflowError) as error:
            raise InputError(f"The pattern of the mark {name!r} is not valid: {error}.") from None

    def find(self, prompt: str, text: str | None, known: Sequence[Span] = ()) -> Mark:
        """The one place that the rule names. `known` is where a template put the column's text."""
        if self.pattern is not None:
            try:
                spans = [
                    match.span(min(self.pattern.groups, 1))
                    for match in self.pattern.finditer(prompt, timeout=PATTERN_SECONDS)
                ]
            except TimeoutError:
                raise MidstreamError(
                    f"The pattern of the mark {self.name!r} takes too long. Make it simpler."
                ) from None
            spans, text = [span for span in spans if span[0] < span[1]], self.pattern.pattern
        elif not (text := (text or "").strip()):
            raise InputError(f"the mark {self.name!r} has no text, since {self.column} is empty")
        elif known:
            spans = [(start, start + len(prompt[start:end].rstrip())) for start, end in known]
        else:
            spans = [match.span() for match in regex.finditer(regex.escape(text), prompt, overlapped=True)]
            words = [
                (start, end)
                for start, end in spans
                if not prompt[start - 1 : start].isalnum() and not prompt[end : end + 1].isalnum()
            ]
            spans = words or spans
        if len(spans) != 1:
            raise InputError(
                f"the mark {self.name!r} ({text!r}) is "
                + (f"in the prompt {len(spans)} times" if spans else "not in the prompt")
            )
        return Mark(self.name, spans[0])
