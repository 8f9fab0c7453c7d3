"""Conversations as people publish them, in the form that chat templates take."""

from collections.abc import Mapping
from typing import Any

from ..system.errors import InputError, listed
from .readers.fields import unpacked
from .readers.records import Records

Message = dict[str, Any]
CONVERSATION_COLUMNS = ("conversations", "conversation")
"""Like `messages`, where no column has a usual name."""
SYSTEM, OPTIONS, LISTS = "system", "chat_template_kwargs", ("tools", "documents")
FUNCTIONS = "functions"
"""An older name for tools."""
NOT_FOR_TEMPLATES = {"tokenize", "conversation", "return_dict", "return_tensors"}
ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function-response"), "tool"),
}
"""ShareGPT's."""
TEXT_TYPES = ("text", "input_text", "output_text")


def are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class Conversations:
    """Those of a column, with what each record has beside its messages."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.columns = {
            name: found[0] for name in (SYSTEM, OPTIONS, FUNCTIONS, *LISTS) if (found := records.find(name))
        }

    def messages(self, line: int, column: str, whole: bool = True) -> list[Message]:
        """A `whole` one has a user's turn, and starts with the record's system message."""
        found = self._value(line, column)
        messages = list(map(_message, found)) if are_objects(found) else []
        if not messages:
            raise InputError(
                "text that is not plain must be a conversation: a list of objects with `role` and `content`, or "
                "`from` and `value`"
            )
        if whole and "user" not in (roles := dict.fromkeys(each["role"] for each in messages)):
            raise InputError(f"a conversation needs a message of the role user, and this has {listed(roles)}")
        system = self.records.cell(line, self.columns[SYSTEM]) if whole and SYSTEM in self.columns else None
        if not isinstance(system, str) or not system.strip():
            return messages
        if messages[0]["role"] != SYSTEM:
            return [{"role": SYSTEM, "content": system}, *messages]
        if text_of(messages[0]).strip() != system.strip():
            raise InputError(f"it has one system message in {column}, and another in {self.columns[SYSTEM]}")
        return messages

    def template_arguments(self, line: int, of_messages: bool) -> dict[str, Any]:
        """A column of one of these names that holds something else, such as a word, is just a label.

        One that looks meant for the template, and will not do, is passed on to be refused there.
        """
        found = {name: self._value(line, column) for name, column in self.columns.items()}
        arguments = dict(options) if isinstance(options := found.get(OPTIONS), dict) else {}
        if of_messages and not found.get("tools") and are_objects(functions := found.get(FUNCTIONS)):
            found["tools"] = [{"type": "function", "function": each} for each in functions or ()]
        for name in LISTS:
            value = [found[name]] if isinstance(found.get(name), dict) else found.get(name)
            if (
                isinstance(value, list)
                and value
                and (are_objects(items := list(map(unpacked, value))) or of_messages)
            ):
                arguments[name] = items
            elif isinstance(value, str) and value.lstrip().startswith(("[{", '{"')):
                arguments[name] = value
        return arguments

    def _value(self, line: int, column: str) -> Any:
        value = unpacked(self.records.cell(line, column))
        return _without_nulls(value) if column in self.records.padded else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _message(given: dict[str, Any]) -> Message:
    """Templates ask whether a message has a key, so only its content stays if it is null."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(sender := message.pop("from", None), str):
        message |= {"role": ROLES.get(sender.lower(), sender.lower()), "content": message.pop("value", None)}
        if sender == "function_call" and isinstance(calls := unpacked(message["content"]), dict | list):
            message |= {"content": None, "tool_calls": calls if isinstance(calls, list) else [calls]}
            message["tool_calls"] = [{"type": "function", "function": each} for each in message["tool_calls"]]
    if not isinstance(message.get("role"), str):
        raise InputError("a message of its conversation has neither `role` nor `from`")
    if (role := message["role"].strip().lower()) in (SYSTEM, "user", "assistant", "tool"):
        message["role"] = role
    if isinstance(call := message.pop("function_call", None), dict):
        message.setdefault("tool_calls", [{"type": "function", "function": call}])
    if calls := unpacked(message.pop("tool_calls", None)):
        if not are_objects(calls):
            raise InputError("its tool_calls are not a list of objects")
        message["tool_calls"] = calls
    content = message.setdefault("content", message.get("refusal"))
    if content is None and "content" not in given and (odd := message.keys() & {"text", "value", "parts"}):
        raise InputError(f"a message of its conversation has `{min(odd)}` in the place of `content`")
    if isinstance(content, list):
        message["content"] = list(map(_text_part, content))
    elif not isinstance(content, str | None):
        raise InputError(
            f"the content of its {message['role']} message is neither text nor a list of text parts"
        )
    return message


def _text_part(part: Any) -> dict[str, Any]:
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    if (
        not isinstance(part, dict)
        or part.get("type", "text") not in TEXT_TYPES
        or not isinstance(part.get("text"), str)
    ):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise InputError(
            f"a message has a part of the type {str(kind)[:40]!r}, and only text parts can be run"
        )
    return {"type": "text", "text": part["text"]}
