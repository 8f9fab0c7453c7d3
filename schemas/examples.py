"""What a task hands to the extractor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

Span = tuple[int, int]


@dataclass(frozen=True)
class Mark:
    """A named place in an example: the last token of a span of characters (or of input numbers)."""

    name: str
    span: Span
    labels: Mapping[str, Any] = field(default_factory=dict)
    one_of_many: bool = False
    """Whether an example may have any number of them, so that one is not missed if the text is cut."""

    def moved(self, by: int) -> "Mark":
        return replace(self, span=(self.span[0] + by, self.span[1] + by))


@dataclass(frozen=True)
class Example:
    """A prompt exactly as the model is to see it, or a sequence of numbers."""

    prompt: str | None = None
    inputs: Sequence[float] | None = None
    marks: Sequence[Mark] = ()
    answers: Sequence[str] = ()
    """Each text that is right, as it was written: without whatever joins it to the prompt."""
    wrong: Sequence[str] = ()
    """Those to set against them."""
    choices: Sequence[str] = ()
    """If given, the model is judged among these only."""
    expected: Sequence[float | None] | None = None
    """For a sequence of numbers, the right output at each position that has one."""
    content: Span | None = None
    """The example's own text, without a preamble or a chat template. By default the whole prompt."""
    messages: Sequence[Mapping[str, Any]] = ()
    """A conversation that has yet to go through a chat template. `prompt` is its last user message."""
    templated: bool = False
    """Whether a chat template wrote the prompt, special tokens included."""
    reply: Span | None = None
    """The assistant's last turn of a chat, where it was asked for."""
    parts: Mapping[str, Span] = field(default_factory=dict)
    """Those of that turn's `thoughts` and `response` that it has."""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    """What its record gives the chat template, such as `tools`."""
    token_ids: Sequence[int] | None = None
    """The user's own tokens, of which `prompt` is the text."""


@dataclass(frozen=True)
class Verdict:
    """A task's reading of what the model generated."""

    prediction: str | None
    """None if it never got past its thoughts."""
    correct: bool | None


def common_prefix(first: "np.ndarray", second: "np.ndarray") -> int:
    """How many first tokens two sequences share."""
    overlap = min(len(first), len(second))
    differ = (first[:overlap] != second[:overlap]).nonzero()[0]
    return int(differ[0]) if len(differ) else overlap


def as_text(value: Any) -> str:
    """A label's value as a model would spell it."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip(" ")
