"""A shared preamble or a chat template around any task's prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from ..schemas.examples import Example, Mark, Span
from ..schemas.turns import Turn
from ..system.errors import InputError
from .chats import Chat, ChatTemplate, Piece
from .conversations import NOT_FOR_TEMPLATES, Message, text_of
from .readers.records import parse_json


@dataclass(frozen=True)
class Frame:
    chat: bool = False
    chat_kwargs: Mapping[str, Any] | None = None
    system: str | None = None
    prefix: str | None = None

    @classmethod
    def of(
        cls, chat: bool, chat_kwargs: Mapping[str, Any] | str | None, system: str | None, prefix: str | None
    ) -> "Frame":
        try:
            options = parse_json(chat_kwargs) if isinstance(chat_kwargs, str) else chat_kwargs
        except ValueError:
            options = chat_kwargs
        if not isinstance(options, Mapping | None) or NOT_FOR_TEMPLATES & set(options or ()):
            raise InputError(
                "--chat-kwargs takes the template's own options as JSON, such as '{\"enable_thinking\": false}'."
            )
        if options and not chat:
            raise InputError("--chat-kwargs goes with --chat.")
        return cls(chat, options, system, prefix)

    def uses_date(self, tokenizer: Any) -> bool:
        return self.chat and "strftime_now" in str(tokenizer.chat_template)


class Framer:
    """A frame, for one tokenizer on one day."""

    def __init__(self, frame: Frame, tokenizer: Any, today: date, inherited: bool = False) -> None:
        """An `inherited` system message gives way to a conversation's own."""
        self.frame, self.inherited = frame, inherited
        self.template = ChatTemplate(tokenizer, frame.chat_kwargs or {}, today) if frame.chat else None

    @cached_property
    def turn(self) -> Turn:
        return self.template.turn(self.frame.system) if self.template else Turn()

    def notes(self) -> list[str]:
        """On the examples so far."""
        if not (count := self.template and self.template.earlier_thoughts):
            return []
        return [
            f"In {count:,} conversations the chat template leaves out thoughts of earlier turns, as it does in use."
        ]

    def apply(self, example: Example, with_reply: bool = False) -> Example:
        """The example as the model sees it, with its marks moved along."""
        frame, own = self.frame, example.prompt or ""
        if example.token_ids is not None and frame != Frame():
            raise InputError("token ids go in as they are, so --chat, --system and --prefix do not apply")
        if with_reply and not any(each["role"] == "assistant" for each in example.messages):
            raise InputError("it has no reply: that takes --generate, or a chat with an assistant's turn")
        if self.template:
            return self._chat(example, self.template, with_reply)
        if example.messages:
            raise InputError("a conversation needs --chat")
        if not (before := (f"{frame.system}\n\n" if frame.system else "") + (frame.prefix or "")):
            return example
        return _moved(example, before + own, len(before), (0, len(before + own)))

    def _chat(self, example: Example, template: ChatTemplate, with_reply: bool) -> Example:
        messages, prefix = self._messages(example), self.frame.prefix or ""
        chat, places = (
            template.write(messages, example.template_arguments),
            {each["role"]: place for place, each in enumerate(messages)},
        )
        span, start = chat.find(Piece(places["user"], "text")) or (None, None)
        if span is None or (start is None and (example.marks or example.content or prefix)):
            raise InputError("the chat template rewrites the user's text, so its tokens cannot be found")
        framed = (
            replace(example, prompt=chat.prompt, content=span)
            if start is None
            else _moved(example, chat.prompt, start + len(prefix), span)
        )
        reply, parts = self._reply(chat, places["assistant"]) if "assistant" in places else (None, {})
        if with_reply and not reply:
            raise InputError("the assistant's turn is empty")
        return replace(
            framed,
            marks=[*framed.marks, Mark("content_end", framed.content or span)],
            answers=[each.strip() for each in example.answers],
            messages=(),
            templated=True,
            reply=reply if with_reply else None,
            parts=parts,
        )

    def _messages(self, example: Example) -> list[Message]:
        messages = [dict(each) for each in example.messages] or [{"role": "user", "content": ""}]
        if self.frame.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.frame.system})
        elif self.frame.system and not self.inherited:
            raise InputError("it has a system message of its own, so --system cannot add one")
        user = [each for each in messages if each["role"] == "user"][-1]
        if text_of(user) != (text := (self.frame.prefix or "") + (example.prompt or "")):
            user["content"] = text
        return messages

    def _reply(self, chat: Chat, place: int) -> tuple[Span | None, dict[str, Span]]:
        """All of a turn, from the marker that opens any thoughts; and its parts."""
        thoughts, text = (
            found and found[0] for found in (chat.find(Piece(place, kind)) for kind in ("thoughts", "text"))
        )
        parts = {}
        if text and (
            response := self.turn.parts(chat.prompt[slice(*text)]).response
        ):  # after any empty thoughts
            parts["response"] = text[0] + response[0], text[0] + response[1]
        if not thoughts:
            return text, parts
        before = chat.prompt[: thoughts[0]].rstrip()
        opener = next((start for start, _ in self.turn.markers if before.endswith(start)), None)
        own = chat.prompt[slice(*thoughts)]
        first = thoughts[0] + len(own) - len(own.lstrip())
        parts["thoughts"] = first, first + len(own.strip())
        return (len(before) - len(opener) if opener else thoughts[0], (text or thoughts)[1]), parts


def _moved(example: Example, prompt: str, shift: int, within: Span) -> Example:
    def moved(span: Span) -> Span:
        return max(span[0] + shift, within[0]), min(span[1] + shift, within[1])

    content = moved(example.content or (0, len(example.prompt or "")))
    marks = [replace(mark, span=moved(mark.span)) for mark in example.marks]
    return replace(example, prompt=prompt, marks=marks, content=content)
