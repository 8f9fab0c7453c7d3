"""An assistant's turn: how a chat template opens it, and where its thoughts end and its response begins."""

from typing import NamedTuple

from pydantic import BaseModel

from .examples import Span

THINK = ("<think>", "</think>")
THOUGHT_MARKERS = [
    THINK,
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
]
RESPONSE_MARKERS = ["<|channel|>final<|message|>", "<|START_RESPONSE|>", "<response>"]
REPLY_PART = "reply_part"
"""The column of `tokens` that names a token's part."""


class Parts(NamedTuple):
    """Of a reply, without markers and the white space beside them. Thoughts that were cut off leave no response."""

    thoughts: Span | None
    response: Span | None


class Turn(BaseModel):
    """As a run's chat template writes it. The default is for plain text."""

    opening: str = ""
    """How a prompt ends when the assistant is to speak."""
    lead: str = ""
    """What the template writes between that and the assistant's own text."""
    thoughts: tuple[str, str] | None = None
    """What it writes before and after thoughts, if it lays them out."""

    @property
    def markers(self) -> list[tuple[str, str]]:
        return [*filter(None, [self.thoughts]), *THOUGHT_MARKERS]

    def opens(self, prompt: str) -> bool:
        return bool(self.opening) and prompt.endswith(self.opening)

    def is_thinking(self, prompt: str) -> bool:
        """Whether a prompt ends among thoughts. In a chat, a marker that the user's turn mentions does not count."""
        own = prompt[max(prompt.rfind(self.opening), 0) :] if self.opening else prompt
        return any(start in own and end not in own.rpartition(start)[2] for start, end in self.markers)

    def could_be_marker(self, text: str) -> bool:
        """Whether a text that goes on may turn out to be a marker, and no answer."""
        starts = [*(start for start, _ in self.markers), *RESPONSE_MARKERS, self.lead.strip()]
        return any(each.startswith(text.strip()) for each in starts)

    def parts(self, reply: str, thinking: bool = False) -> Parts:
        """`thinking` says that the reply starts among thoughts, which the prompt has opened."""
        first, thoughts = _after(reply, 0, []), None
        for start, end in self.markers:
            opened = reply.startswith(start, first)
            if opened or ((thinking or (start, end) == THINK and start not in reply) and end in reply):
                first += len(start) * opened
                if (last := reply.find(end, first)) < 0:
                    return Parts(_trimmed(reply, first, len(reply)), None)
                thoughts, first = _trimmed(reply, first, last), last + len(end)
                break
        else:
            if thinking:
                return Parts(_trimmed(reply, 0, len(reply)), None)
        first = _after(reply, first, [*RESPONSE_MARKERS, self.lead.strip()])
        return Parts(thoughts, (first, max(len(reply.rstrip()), first)))


def _after(text: str, place: int, markers: list[str]) -> int:
    """The first place past white space, and past any of these markers."""
    rest = text[place:].lstrip()
    marker = next((each for each in markers if each and rest.startswith(each)), "")
    return len(text) - len(rest.removeprefix(marker).lstrip())


def _trimmed(text: str, start: int, end: int) -> Span | None:
    start, end = _after(text, start, []), len(text[:end].rstrip())
    return (start, end) if start < end else None
