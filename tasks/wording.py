"""A record's prompt: its text, a template filled in, its words, a conversation, or token ids."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from ..schemas.examples import Example, Span, as_text
from ..schemas.sites import Names
from ..schemas.vocabulary import spell_out
from ..system.errors import InputError, listed
from .conversations import CONVERSATION_COLUMNS, Conversations, text_of
from .marking import OURS, PLACEHOLDER, Template, fill_own, short_name
from .readers.fields import has_roles, unpacked
from .readers.records import MAX_RECORD, SEEN, TEXT_COLUMNS, Records, is_token_ids
from .tagging import WORD_COLUMNS, Tagging

ID_COLUMNS = ("input_ids", "token_ids")
MASK = "attention_mask"


class Wording:
    def __init__(
        self,
        records: Records,
        text_column: str | None,
        template: str | None,
        fill: Sequence[str],
        words: str | None,
        tags: Names | None,
        spans: str | None,
    ) -> None:
        self.records, self.template = records, None if template is None else Template(template)
        self.text = records.column(text_column) if text_column else None
        if not self.text and not self.template:
            self.text, words = self._usual_column(words)
        self.fields = {
            name: records.column(name) for name in (self.template.fields if self.template else fill)
        }
        self.tagging = Tagging(records, words, tags, spans)
        if self.template and (fill or self.tagging.names):
            raise InputError(
                "--fill, words and spans refer to a row's own text, so they cannot go with --template."
            )
        if fill and self.tagging.names:
            raise InputError("--fill changes the text, so it cannot go with words or spans.")
        first = unpacked(next(iter(records.frame[self.text].drop_nulls()), None)) if self.text else None
        self.of_ids = is_token_ids(first) and (
            self.text in records.nested or str(self.text).lower() in ID_COLUMNS
        )
        self.conversations = Conversations(records)
        self.of_messages = (
            self.text in records.nested
            or str(self.text).lower() == "messages"
            or (has_roles(first) and str(self.text).lower() not in TEXT_COLUMNS)
        )
        self.mask = next(iter(records.find(MASK)), None) if self.of_ids else None
        self.columns = [self.text, self.mask, *self.tagging.columns]
        """Those that are no labels."""
        self.notes = self._unfilled() if self.text and not fill and not self.of_messages else []

    @staticmethod
    def wanted(text_column: str | None, template: str | None, words: str | None) -> list[str]:
        """The columns that a source must have."""
        if text_column is not None and template is not None:
            raise InputError("Give --text-column or --template, not both.")
        return Template(template).fields if template is not None else list(filter(None, [text_column, words]))

    def filled_marks(self) -> dict[str, str]:
        """A name for the mark of each column of --fill."""
        names = {short_name(name): column for name, column in self.fields.items() if not self.template}
        return {f"{name}_filled" if name in OURS else name: column for name, column in names.items()}

    def example(self, line: int, tokenizer: Any) -> tuple[Example, dict[str, list[Span]]]:
        """With the marks of its words and spans; and where each column that was filled in went."""
        values = {name: self._cell(line, column) for name, column in self.fields.items()}
        if empty := [name for name, value in values.items() if not value.strip()]:
            raise InputError(f"the template's {empty[0]} is empty")
        spans, messages, ids = {}, [], None
        if self.template:
            prompt, spans = self.template.fill(values)
        elif self.text is None:
            prompt = self.tagging.text(line)
        elif self.of_ids:
            ids = self._token_ids(line, tokenizer)
            prompt = "".join(spell_out(tokenizer.backend_tokenizer, ids))
        elif self.of_messages:
            messages = self.conversations.messages(line, self.text)
            prompt = [text_of(message) for message in messages if message["role"] == "user"][-1]
        else:
            prompt = self._cell(line, self.text)
        if values and not self.template:
            prompt, spans = fill_own(prompt, values)
        if not prompt.strip():
            raise InputError("the prompt is empty")
        if len(prompt) > MAX_RECORD:
            raise InputError(f"the prompt is over the limit of {MAX_RECORD:,} characters")
        example = Example(
            prompt,
            marks=self.tagging.marks(line, prompt),
            messages=messages,
            token_ids=ids,
            template_arguments=self.conversations.template_arguments(line, bool(messages)),
        )
        return example, {self.fields[name]: places for name, places in spans.items()}

    def plain(self, line: int) -> str:
        """A record's prompt if it is usable and plain text, or else nothing."""
        with suppress(InputError):
            if line not in self.records.problems and not (example := self.example(line, None)[0]).messages:
                return str(example.prompt)
        return ""

    def _cell(self, line: int, column: str) -> str:
        value = self.records.cell(line, column)
        return "" if value is None else value if isinstance(value, str) else as_text(value)

    def _token_ids(self, line: int, tokenizer: Any) -> list[int]:
        """Without padding."""
        ids = unpacked(self._cell(line, str(self.text)))
        if tokenizer is None:
            raise InputError("only `extract` takes token ids")
        if not is_token_ids(ids):
            raise InputError(f"its {self.text} is not a list of token ids")
        mask = unpacked(self._cell(line, self.mask)) if self.mask else [1] * len(ids)
        if not isinstance(mask, list) or len(mask) != len(ids):
            raise InputError(f"its {MASK} is not a list as long as its {self.text}")
        ids, known = [each for each, real in zip(ids, mask, strict=True) if real], len(tokenizer)
        if odd := [each for each in ids if not 0 <= each < known]:
            raise InputError(f"it has the token id {odd[0]}, and the tokenizer's run from 0 to {known - 1}")
        if not self.mask and [tokenizer.pad_token_id] * 2 in (ids[:2], ids[-2:]):
            raise InputError(f"it looks padded: take the padding off, or give a column {MASK}")
        return ids

    def _usual_column(self, words: str | None) -> tuple[str | None, str | None]:
        """The columns with the text and with the words. Words can stand in for the text."""
        records = self.records
        found = records.find(*TEXT_COLUMNS) or (
            [] if words else records.find(*ID_COLUMNS) or records.find(*CONVERSATION_COLUMNS)
        )
        if len(found) == 1 or (words and not found):
            return next(iter(found), None), words
        for name in [] if found else records.find(*WORD_COLUMNS):
            if isinstance(first := unpacked(next(iter(records.frame[name].drop_nulls()), None)), list):
                return (name, None) if is_token_ids(first) else (None, name)
        problem = (
            f"Both {found[0]} and {found[1]} could be the text"
            if found
            else "No column is called prompt or text"
        )
        raise InputError(
            f"{problem}. Name one of {listed(records.frame.columns)} with --text-column, or give a --template."
        )

    def _unfilled(self) -> list[str]:
        """A note if most prompts look like templates."""
        texts = self.records.frame[str(self.text)].head(SEEN).cast(pl.String).drop_nulls()
        names = {"", "0", *self.records.frame.columns}
        found = [text for text in texts if names & set(PLACEHOLDER.findall(text))]
        if 2 * len(found) <= len(texts):
            return []
        return [
            f"Prompts such as {found[0][:60]!r} reach the model with their braces. To put a column's value there, "
            "give --fill COLUMN."
        ]
