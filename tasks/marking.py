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
REPLY, EVERY = "reply:", "every:"
IN_REPLY = (REPLY, "thoughts:", "response:")
PLACEHOLDER = regex.compile(r"\{([^{}]*)\}")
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


def fill_own(text: str, values: Mapping[str, str]) -> tuple[str, dict[str, list[Span]]]:
    """A row's own template filled in, and where each value went. Any other braces are text.

    A value takes the place of its name, its number, or the next `{}`.
    """
    names, filled, reached, unnamed = list(values), "", 0, 0
    known = {key: name for place, name in enumerate(names) for key in (str(place), name, short_name(name))}
    spans: dict[str, list[Span]] = {name: [] for name in names}
    for match in PLACEHOLDER.finditer(text):
        if not match[1] and unnamed == len(names):
            raise InputError(f"it has more {{}} than the {len(names)} columns of --fill")
        if name := known.get(match[1] or str(unnamed)):
            filled += text[reached : match.start()]
            spans[name].append((len(filled), len(filled) + len(values[name])))
            filled, reached, unnamed = filled + values[name], match.end(), unnamed + (not match[1])
    if absent := [name for name in names if not spans[name]]:
        raise InputError(f"it has no {{}} for {absent[0]}")
    return filled + text[reached:], spans


def short_name(column: str) -> str:
    """`subject` for `fact.subject`, as a mark can be called."""
    return regex.sub(r"\W+", "_", column.rpartition(".")[2]).strip("_")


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


def _trimmed(text: str, span: Span) -> Span:
    return span[0], span[0] + len(text[slice(*span)].rstrip())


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
    many: bool = False

    @classmethod
    def parse(cls, text: str) -> "MarkRule":
        """`NAME=COLUMN`, or `NAME=/PATTERN/` or `NAME=re:PATTERN` for a regular expression."""
        name, _, rule = text.removeprefix(EVERY).partition("=")
        many = text.startswith(EVERY)
        if not regex.fullmatch(r"\w+", name) or not rule:
            raise InputError(f"Cannot read the mark {text!r}. Write NAME=COLUMN or NAME=/PATTERN/.")
        if name in OURS:
            raise InputError(f"The name {name!r} is taken. A mark cannot be called {', '.join(OURS)}.")
        if not (found := regex.fullmatch(r"/(.+)/|re:(.+)", rule, regex.DOTALL)):
            return cls(name, column=rule, many=many)
        return cls(name, pattern=compile_pattern(found[1] or found[2], f"the mark {name!r}"), many=many)

    def marks(self, prompt: str, text: str | None, known: Sequence[Span] = ()) -> list[Mark]:
        """The one place that it names, or with `every:` any number."""
        if not self.many:
            return [self.find(prompt, text, known)]
        spans = [_trimmed(prompt, span) for span in known] or self.find_all(prompt, text)
        return [Mark(self.name, span, one_of_many=True) for span in spans]

    def find(self, prompt: str, text: str | None, known: Sequence[Span] = ()) -> Mark:
        """The one place that the rule names. `known` is where a template put the column's text."""
        if self.pattern is not None:
            spans, text = matches(self.pattern, prompt, f"the mark {self.name!r}"), self.pattern.pattern
        elif not (text := (text or "").strip()):
            raise InputError(f"the mark {self.name!r} has no text, since {self.column} is empty")
        elif known:
            spans = [_trimmed(prompt, span) for span in known]
        else:
            spans, words = _occurrences(text, prompt)
            spans = words or spans
        if len(spans) != 1:
            elsewhere = f"not in the prompt (--mark {REPLY}{self.name}=… looks in the reply)"
            several = f"in the prompt {len(spans)} times (--mark {EVERY}{self.name}=… takes them all)"
            raise InputError(f"the mark {self.name!r} ({text!r}) is {several if spans else elsewhere}")
        return Mark(self.name, spans[0])

    def find_all(self, reply: str, text: str | None) -> list[Span]:
        """A model's text can hold a thing any number of times. 12 is not in 125, so only whole words count."""
        if self.pattern is not None:
            return matches(self.pattern, reply, f"the mark {self.name!r}")
        if not (text := (text or "").strip()):
            return []
        spans, words = _occurrences(text, reply)
        return spans if unicodedata.east_asian_width(text[-1]) == "W" else words


def parse_rules(texts: Sequence[str]) -> list[MarkRule]:
    rules = [MarkRule.parse(text) for text in texts]
    if len({rule.name for rule in rules}) < len(rules):
        raise InputError("Two marks have the same name.")
    return rules
