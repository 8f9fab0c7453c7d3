"""A user's text, made into tokens as a run's own prompts were."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...schemas.examples import Example
from ...store.runs import Run
from ...system.atomic import digest_json
from ...system.errors import InputError
from ...system.inputs import remark
from ...tasks.conversations import text_of
from ...tasks.framing import Frame, Framer
from ...tasks.prompts import Prompts
from .cases import Case

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor


class Text(NamedTuple):
    id: int
    """Its place among those given, or a stored prompt's `example_id`; in a run with samples, its `prompt_id`."""
    prompt: str
    """The user's own part of it."""
    tokens: np.ndarray
    marks: dict[str, list[int]]
    spans: dict[str, slice]
    """The positions of the user's own `prompt`; and in a chat that ends with one, of the `reply` and its parts."""

    @property
    def content(self) -> slice:
        return self.spans.get("reply", self.spans["prompt"])

    @classmethod
    def of(cls, case: Case) -> "Text":
        return cls(
            case.id // case.run.samples_per_prompt,
            case.labels["prompt"],
            case.tokens,
            case.marks,
            {"prompt": slice(None)},
        )


def read_texts(prompt: Any, prompts: Any, text_column: str | None, encoding: str | None) -> Prompts:
    """`prompt` is a string or a conversation, and `prompts` whatever `extract` takes."""
    if prompt is not None and prompts is not None:
        raise InputError("Give --prompt or --prompts, not both.")
    if prompt is None:
        return Prompts(prompts=prompts, text_column=text_column, encoding=encoding)
    if text_column is not None or encoding is not None:
        raise InputError("--text-column and --encoding go with --prompts.")
    if isinstance(prompt, str) and not prompt.strip():
        raise InputError("The prompt is empty.")
    return Prompts(prompts=[{"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt}])


class NewPrompts:
    """Reading them needs no model, so that a mistake shows at once."""

    def __init__(
        self,
        run: Run,
        task: Prompts,
        chat: bool | None,
        chat_kwargs: Mapping[str, Any] | str | None,
        system: str | None,
    ) -> None:
        run.tokenizer  # noqa: B018 - a toy run has none, and says so
        self.run, self.task = run, task
        for text in task.records.notes:
            remark(text)
        self.examples: list[Example] = []
        for labels in task.table.select("example_id").to_dicts():
            try:
                self.examples.append(task.example(labels, None))
            except InputError as error:
                raise self._refusal(len(self.examples), error) from None
        own = run.manifest.task.options
        if chat is None:
            chat = bool(own.get("chat")) or any(each.messages for each in self.examples)
        self.inherited = system is None
        if chat == bool(own.get("chat")):
            system = own.get("system") if system is None else system
            chat_kwargs = own.get("chat_kwargs") if chat_kwargs is None else chat_kwargs
        self.frame = Frame.of(chat, chat_kwargs, system or None, None)

    @property
    def digest(self) -> str:
        texts = [
            [each.prompt, each.messages, *filter(None, [each.template_arguments])] for each in self.examples
        ]
        return digest_json([asdict(self.frame), texts])

    def params(self, prompt: Any) -> dict[str, Any]:
        """The arguments that give them again, with no local path."""
        frame, options = self.frame, self.task.options
        own = {"chat": frame.chat, "chat_kwargs": frame.chat_kwargs, "system": frame.system}
        if self.run.manifest.task.options.get("system") and not frame.system:
            own["system"] = ""
        if self.inherited and any(
            each.messages[0]["role"] == "system" for each in self.examples if each.messages
        ):
            own["system"] = None
        if isinstance(prompt, str):
            return own | {"prompt": prompt}
        return own | {
            "prompts": options["prompts"] or "(given in Python)",
            "text_column": options["text_column"],
        }

    def encode(self, editor: "Editor", to_come: int = 0) -> list[Text]:
        from ...extract.pipeline.encoder import run_encoder

        theirs, task = editor.loaded.tokenizer, self.run.manifest.task
        if self.frame.chat and theirs is None:
            raise InputError(
                "A chat needs the model's tokenizer: model=load_model(model, tokenizer=tokenizer)"
            )
        encoder, texts = run_encoder(self.run, theirs, editor.loaded.limits.context, to_come), []
        day = date.fromisoformat(task.date) if task.date else date.today()
        framer = Framer(self.frame, theirs, day, self.inherited)
        for number, example in enumerate(self.examples):
            try:
                answered = bool(example.messages) and example.messages[-1]["role"] == "assistant"
                framed = framer.apply(
                    example, with_reply=answered and bool(text_of(example.messages[-1]).strip())
                )
                parts = {"reply": framed.reply, **framed.parts} if framed.reply else {}
                found = encoder.encode(replace(framed, parts=parts))
            except InputError as error:
                raise self._refusal(number, error) from None
            marks = {mark.name: [place] for mark, place in zip(found.example.marks, found.marks, strict=True)}
            marks["last"] = [len(found.tokens) - 1]
            spans = {name: slice(*span) for name, span in {"prompt": found.content, **found.parts}.items()}
            texts.append(Text(number, str(example.prompt), found.tokens, marks, spans))
        for text in framer.notes():
            remark(text)
        return texts

    def _refusal(self, number: int, error: InputError) -> InputError:
        which = f" of {self.task.records.place(number)}" if self.task.table.height > 1 else ""
        return InputError(f"The text{which} cannot be used: {error}.")
