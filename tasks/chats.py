"""A model's chat template: what it writes for a conversation, and where each piece of that went."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from ..schemas.examples import Span
from ..schemas.turns import THINK, THOUGHT_MARKERS, Turn
from ..system.errors import InputError, ModelError, first_line
from .conversations import LISTS, NOT_FOR_TEMPLATES, OPTIONS, Message, are_objects, text_of
from .readers.fields import unpacked

PLACEHOLDER = "\ue000midstream\ue001"
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
ASKED, THOUGHT, SAID = (f"Midstream{each}Text" for each in ("Asked", "Thought", "Said"))
PYTHON_WORDS = ("None", "'text': ")
"""A template that takes only strings prints these for a null, and for a list of parts."""
CONTINUE, OPEN = "continue_final_message", "add_generation_prompt"


class LeftOut(InputError):
    """A template wrote a conversation, but not all of it."""


class Thoughts(NamedTuple):
    """How a template takes them."""

    in_a_field: bool
    in_the_text: bool
    """Whether they then come out as they do from a field."""


class Piece(NamedTuple):
    message: int
    kind: str
    """text, thoughts or tool call."""


def rewritten(messages: Sequence[Message], change: Callable[[Piece, str], str]) -> list[Message]:
    """A conversation with `change` applied to each piece of it that is not blank."""

    def one(place: int, message: Message) -> Message:
        def changed(kind: str, text: Any) -> Any:
            return change(Piece(place, kind), text) if isinstance(text, str) and text.strip() else text

        def content(text: str) -> str:
            thoughts, response = Turn().parts(text) if message["role"] == "assistant" else (None, None)
            if not thoughts:
                return changed("text", text)
            (first, last), start = thoughts, response[0] if response else len(text)
            return (
                text[:first]
                + changed("thoughts", text[first:last])
                + text[last:start]
                + changed("text", text[start:])
            )

        def call(given: dict[str, Any]) -> dict[str, Any]:
            if isinstance(given.get("function"), dict):
                return given | {"function": call(given["function"])}
            return given | {"name": changed("tool call", given.get("name"))}

        new = message | {
            name: changed("thoughts", message[name]) for name in THOUGHT_FIELDS if name in message
        }
        if isinstance(own := message["content"], list):
            new["content"] = [part | {"text": content(part["text"])} for part in own]
        elif own:
            new["content"] = content(own)
        return new | (
            {"tool_calls": list(map(call, message["tool_calls"]))} if "tool_calls" in message else {}
        )

    return [one(place, message) for place, message in enumerate(messages)]


@dataclass(frozen=True)
class Chat:
    """A conversation in the form that the template took, and what it wrote."""

    template: "ChatTemplate"
    messages: list[Message]
    options: dict[str, Any]
    prompt: str

    def find(self, sought: Piece) -> tuple[Span, int | None] | None:
        """A piece's span, and where its first character would be; that is None if the template rewrote it.

        Searching for the text itself could find it in another message, so a stand-in shows its place.
        """
        texts: list[str] = []

        def stand_in(piece: Piece, text: str) -> str:
            texts.extend([text] * (piece == sought))
            return PLACEHOLDER if piece == sought else text

        messages = rewritten(self.messages, stand_in)
        if not texts or PLACEHOLDER not in (marked := self.template.render(messages, self.options)):
            return None
        before, after = marked.partition(PLACEHOLDER)[0], marked.rpartition(PLACEHOLDER)[2]
        text = texts[0] if sought.kind == "thoughts" else "".join(texts)
        for kept in (text, text.strip(), text.lstrip(), text.rstrip()):
            if self.prompt == before + kept + after:
                return (len(before), len(before) + len(kept)), len(before) - text.index(kept)
        start = len(commonprefix([before, self.prompt]))
        end = len(self.prompt) - len(commonprefix([after[::-1], self.prompt[::-1]]))
        return ((start, end), None) if start < end else None

    def dropped(self) -> list[Piece]:
        """The pieces that the template leaves out."""
        pieces: list[Piece] = []

        def tagged(piece: Piece, text: str) -> str:
            pieces.append(piece)
            return text.replace(text.strip(), f"{text.strip()}Midstream{len(pieces)}Tag")

        marked = self.template.render(rewritten(self.messages, tagged), self.options)
        kept = {piece for number, piece in enumerate(pieces, 1) if f"Midstream{number}Tag" in marked}
        return [
            piece
            for number, piece in enumerate(pieces, 1)
            if f"Midstream{number}Tag" not in marked and not (piece.kind == "thoughts" and piece in kept)
        ]


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], today: date) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ModelError(
                "This model has no chat template. Leave out --chat, or use an instruction-tuned model."
            )
        self.tokenizer, self.options, self.today = tokenizer, options, today
        self.earlier_thoughts = 0
        """In how many conversations it has left out thoughts of an earlier turn, as its model was trained to see."""

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        options = {**options, **self.options}
        try:
            template = self.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
            options["chat_template"] = CLOCK.sub(
                lambda call: json.dumps(self.today.strftime(call[2])), template
            )
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refuses it: {first_line(error)}") from None

    def write(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> Chat:
        """In the first form of the conversation that the template takes whole.

        A last turn of the assistant's is left open to go on, unless it has tool calls or the template cannot do that.
        """
        if barred := arguments.keys() & {*NOT_FOR_TEMPLATES, "chat_template"}:
            raise InputError(f"its {OPTIONS} cannot set {min(barred)}")
        if odd := [name for name in LISTS if name in arguments and not are_objects(arguments[name])]:
            raise InputError(
                f"its {odd[0]} are not a list of objects in JSON (to run it without, rename that column)"
            )
        messages, problems = list(map(self._thoughts_in_place, messages)), []
        last = messages[-1]
        endings = [{OPEN: True}] if last["role"] != "assistant" else [{CONTINUE: True}, {}]
        for ending in [{}] if "tool_calls" in last and last["role"] == "assistant" else endings:
            for form in _forms(messages, self._takes_text):
                try:
                    chat = Chat(self, form, options := {**ending, **arguments}, self.render(form, options))
                    self._require_whole(chat)
                    return chat
                except InputError as error:
                    problems.append(error)
        raise next((each for each in problems[::-1] if isinstance(each, LeftOut)), problems[-1])

    def turn(self, system: str | None) -> Turn:
        """Told from a short conversation of our own."""
        start = [
            *([{"role": "system", "content": system}] if system else []),
            {"role": "user", "content": ASKED},
        ]
        asked, opened = (self._after_asking(start, {OPEN: each}) for each in (False, True))
        plain, thinking = (
            self._after_asking([*start, {"role": "assistant", "content": SAID} | more], {OPEN: False})
            for more in ({}, dict.fromkeys(THOUGHT_FIELDS[:2], THOUGHT))
        )
        turn = Turn(opening=opened[len(commonprefix([asked, opened])) :] or opened)
        if plain.startswith(opened) and SAID in plain:
            turn.lead = plain[len(opened) : plain.index(SAID)]
        found = re.match(rf"(?s){re.escape(opened)}\s*(\S.*?)\s*{THOUGHT}\s*(\S.*?)\s*{SAID}", thinking)
        turn.thoughts = (found[1], found[2]) if found else None
        return turn

    def _after_asking(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        with suppress(InputError):
            return self.render(next(_forms(messages, self._takes_text)), options).partition(ASKED)[2]
        return ""

    @cached_property
    def _takes_text(self) -> bool:
        """Some templates take only lists of parts."""
        with suppress(InputError):
            return ASKED in self.render([{"role": "user", "content": ASKED}], {})
        return True

    @cached_property
    def _thoughts(self) -> Thoughts:
        inline = f"{THINK[0]} \n\n{THOUGHT}\n\n {THINK[1]}\n\n\n {SAID}"
        apart, within = (
            self._after_asking(
                [{"role": "user", "content": ASKED}, {"role": "assistant"} | each], {OPEN: False}
            )
            for each in ({"content": SAID} | dict.fromkeys(THOUGHT_FIELDS[:2], THOUGHT), {"content": inline})
        )
        return Thoughts(
            THOUGHT in apart,
            inline in within and THOUGHT.join(THINK) + SAID in apart and within.count(THINK[1]) == 1,
        )

    def _thoughts_in_place(self, message: Message) -> Message:
        """Thoughts go where the template looks for them: in a field, or at the start of the text."""
        if message["role"] != "assistant":
            return message
        text, rest = (
            text_of(message),
            {key: value for key, value in message.items() if key not in THOUGHT_FIELDS},
        )
        if apart := next((str(message[name]) for name in THOUGHT_FIELDS if message.get(name)), None):
            if self._thoughts.in_a_field:
                return rest | dict.fromkeys(THOUGHT_FIELDS[:2], apart)
            return rest | {"content": apart.join(THINK) + text}
        thoughts, response = Turn().parts(text)
        opened = text.lstrip().startswith(tuple(start for start, _ in THOUGHT_MARKERS))
        if opened and thoughts and response and self._thoughts.in_a_field and not self._thoughts.in_the_text:
            return (
                rest
                | dict.fromkeys(THOUGHT_FIELDS[:2], text[slice(*thoughts)])
                | {"content": text[response[0] :]}
            )
        return message

    def _require_whole(self, chat: Chat) -> None:
        messages, options = chat.messages, chat.options
        if any(not isinstance(each["content"], str) for each in messages) and any(
            each in chat.prompt for each in PYTHON_WORDS
        ):
            try:
                plain = self.render(list(map(_as_text, messages)), options)
            except InputError:
                plain = chat.prompt
            if any(chat.prompt.count(each) > plain.count(each) for each in PYTHON_WORDS):
                raise InputError("the chat template prints a message's content as Python would")
        for name in (name for name in LISTS if name in options):
            if name not in self.options and self.render(messages, options | {name: None}) == chat.prompt:
                raise LeftOut(
                    f"the chat template leaves out its {name} (to run it without, rename that column)"
                )
        last = max((place for place, each in enumerate(messages) if each["role"] == "assistant"), default=-1)
        last = last if all(each["role"] != "user" for each in messages[last:]) else len(messages)
        dropped = chat.dropped()
        if lost := [each for each in dropped if each.kind != "thoughts" or each.message == last]:
            place, kind = lost[0]
            raise LeftOut(
                f"the chat template leaves out the {kind} of message {place + 1} ({messages[place]['role']})"
            )
        self.earlier_thoughts += bool(dropped)


def _as_text(message: Message) -> Message:
    return message | {"content": text_of(message)}


def _forms(messages: list[Message], takes_text: bool) -> Iterator[list[Message]]:
    """As it is given; and then for templates that want only text, or arguments of one kind."""

    def as_parts(message: Message) -> Message:
        own = message["content"]
        return message | {"content": own if isinstance(own, list) else [{"type": "text", "text": own or ""}]}

    def with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
        def call(given: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(function := given.get("function"), dict):
                return given
            return given | {"function": function | {"arguments": convert(function.get("arguments", {}))}}

        return message | (
            {"tool_calls": list(map(call, message["tool_calls"]))} if "tool_calls" in message else {}
        )

    def as_json(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    seen = []
    for content in (dict, _as_text) if takes_text else (as_parts,):
        for convert in (lambda value: value, unpacked, as_json):
            if (form := [with_arguments(content(each), convert) for each in messages]) not in seen:
                seen.append(form)
                yield form
