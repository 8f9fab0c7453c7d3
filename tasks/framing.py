"""A shared preamble or a chat template around any task's prompts."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from os.path import commonprefix
from typing import Any

from ..schemas.examples import Example, Mark, Span
from ..schemas.joining import as_continuation
from ..system.errors import InputError, ModelError, first_line
from .readers.records import parse_json

PLACEHOLDER = "\ue000midstream\ue001"
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
OURS = {"tokenize", "conversation", "return_dict", "return_tensors"}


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
        if not isinstance(options, Mapping | None) or OURS & set(options or ()):
            raise InputError(
                "--chat-kwargs takes the template's own options as JSON, such as '{\"enable_thinking\": false}'."
            )
        if options and not chat:
            raise InputError("--chat-kwargs goes with --chat.")
        return cls(chat, options, system, prefix)

    def uses_date(self, tokenizer: Any) -> bool:
        return self.chat and "strftime_now" in str(tokenizer.chat_template)

    def apply(self, example: Example, tokenizer: Any, today: date, with_reply: bool = False) -> Example:
        """The example as the model sees it, with its marks moved along."""
        own, prefix, reply = example.prompt or "", self.prefix or "", None
        if example.token_ids is not None and self != Frame():
            raise InputError("token ids go in as they are, so --chat, --system and --prefix do not apply")
        if with_reply and not any(each["role"] == "assistant" for each in example.messages):
            raise InputError("it has no reply: that takes --generate, or a chat with an assistant's turn")
        if self.chat:
            prompt, shift, (low, high) = self._chat(example, tokenizer, today, "user")
            reply = self._chat(example, tokenizer, today, "assistant")[2] if with_reply else None
        elif example.messages:
            raise InputError("a conversation needs --chat")
        elif self.system or prefix:
            prompt = (f"{self.system}\n\n" if self.system else "") + prefix + own
            shift, low, high = len(prompt) - len(own), 0, len(prompt)
        else:
            return example

        def moved(span: Span) -> Span:
            return max(span[0] + shift, low), min(span[1] + shift, high)

        content = moved(example.content or (0, len(own)))
        marks = [replace(mark, span=moved(mark.span)) for mark in example.marks]
        if not self.chat:
            return replace(example, prompt=prompt, marks=marks, content=content)
        return Example(
            prompt,
            marks=[*marks, Mark("content_end", content)],
            answer=example.answer and as_continuation(prompt, example.answer.strip()),
            other_answers=[as_continuation(prompt, each.strip()) for each in example.other_answers],
            choices=[as_continuation(prompt, choice) for choice in example.choices],
            content=content,
            templated=True,
            reply=reply,
        )

    def _chat(self, example: Example, tokenizer: Any, today: date, role: str) -> tuple[str, int, Span]:
        """The rendered chat, how far the example's text moved, and the span of the role's last message."""
        if not getattr(tokenizer, "chat_template", None):
            raise ModelError(
                "This model has no chat template. Leave out --chat, or use an instruction-tuned model."
            )
        messages = [dict(each) for each in example.messages] or [{"role": "user"}]
        if self.system and messages[0]["role"] == "system":
            raise InputError("it has a system message of its own, so --system cannot add one")
        if self.system:
            messages.insert(0, {"role": "system", "content": self.system})
        user, sought = ([each for each in messages if each["role"] == name][-1] for name in ("user", role))
        user["content"] = (self.prefix or "") + (example.prompt or "")
        ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        options: dict[str, Any] = {ending: True, **(self.chat_kwargs or {})}
        template = options.get("chat_template") or tokenizer.get_chat_template()
        options["chat_template"] = CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), template)

        def render(content: str) -> str:
            sought["content"] = content
            try:
                return tokenizer.apply_chat_template(messages, tokenize=False, **options)
            except Exception as error:  # a template can raise anything
                raise InputError(f"the chat template refuses it: {first_line(error)}") from None

        # Searching for the text itself could find it in the system message, so a stand-in shows its place.
        text = sought["content"]
        prompt, (before, found, after) = render(text), render(PLACEHOLDER).partition(PLACEHOLDER)
        for kept in (text, text.strip(), text.lstrip(), text.rstrip()):
            if found and prompt == before + kept + after:
                return (
                    prompt,
                    len(before) - text.index(kept) + len(self.prefix or ""),
                    (len(before), len(before) + len(kept)),
                )
        if role == "assistant":  # a reasoning model's template lays out its thoughts anew
            start = len(commonprefix([before, prompt]))
            end = len(prompt) - len(commonprefix([after[::-1], prompt[::-1]]))
            if found and start < end:
                return prompt, start, (start, end)
        raise InputError(f"the chat template rewrites the {role}'s text, so its tokens cannot be found")
