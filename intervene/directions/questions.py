"""Contrast pairs that are two replies to one question."""

from dataclasses import replace
from typing import Any

from ...schemas.examples import Example, as_text
from ...system.errors import InputError
from ...tasks.base import Labels, written_join
from ...tasks.prompts import Prompts
from ...tasks.readers.fields import has_roles, unpacked


class Replies(Prompts):
    """The texts of one column, each as the reply to its record's question."""

    def __init__(self, chat: bool | None, reply: str, **options: Any) -> None:
        super().__init__(**options)
        self.chat, self.reply = chat, self.records.column(reply)

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        asked, line = super().example(labels, tokenizer), self.line(labels["example_id"])
        cell = self.records.cell(line, self.reply)
        if cell is None or not (text := as_text(cell)).strip():
            raise InputError(f"its {self.reply} is empty")
        listed = has_roles(unpacked(cell))
        if not (asked.messages or listed or self.chat):
            before = str(asked.prompt) + written_join(str(asked.prompt), text, None, tokenizer)
            return replace(asked, prompt=before + text, content=(len(before), len(before + text)))
        question = list(asked.messages) or [{"role": "user", "content": asked.prompt}]
        reply = (
            self.wording.conversations.messages(line, self.reply, whole=False)
            if listed
            else [{"role": "assistant", "content": text}]
        )
        if any(each["role"] == "user" for each in reply):
            raise InputError(
                f"its {self.reply} has a user's turn, so it is a whole conversation: give --question ''"
            )
        return replace(asked, messages=question + reply)
