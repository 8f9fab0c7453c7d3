"""The right answers that a user's records give, and the choices."""

from dataclasses import replace
from typing import Any

import polars as pl

from ..schemas.examples import Example, as_text
from ..schemas.joining import INDENTED, as_continuation, as_written
from ..schemas.sites import Names, parse_names
from ..system.errors import InputError
from .base import encoder_of
from .readers.fields import field_names, unpacked
from .readers.records import Records
from .wording import Wording


class Answers:
    def __init__(self, records: Records, column: str | None, choices: Names | None) -> None:
        self.records, self.column, self.notes = records, column and records.column(column), []
        self.choices = parse_names(
            choices if isinstance(choices, str | None) else list(map(as_text, choices))
        )
        distinct = len({choice.casefold() for choice in self.choices})
        if choices is not None and distinct < max(len(self.choices), 2):
            raise InputError("--choices needs two or more different answers, such as True,False.")
        self.listed = self.column in records.nested
        """Whether a cell can hold several answers, each of which is accepted."""
        cells = records.frame[self.column].drop_nulls() if self.column else pl.Series()
        if self.listed and (fields := field_names(cells)):
            raise InputError(
                f"{self.column} holds objects. Name the field with the answer: {', '.join(fields)}."
            )
        if self.listed and any(len(self.accepted(line)) > 1 for line in range(records.frame.height)):
            self.notes.append(
                f"{self.column} holds lists, and any one item of a list counts as the right answer."
            )
        if not self.listed and len(cells) and all(isinstance(unpacked(cell), list) for cell in cells[:100]):
            self.notes.append(
                f"An answer such as {cells[0][:60]} is taken as that very text. For a list of accepted answers, "
                f"use JSON or Parquet; for its first, --answer-column '{self.column}[0]'."
            )

    def accepted(self, line: int) -> list[str]:
        """As they were written, or as --choices spells them."""
        cell = self.records.frame[self.column][line] if self.column else None
        values = found if self.listed and isinstance(found := unpacked(cell), list) else [cell]
        texts = [each if isinstance(each, str) else as_text(each) for each in values if each is not None]
        spelled = {choice.casefold(): choice for choice in self.choices}
        return [spelled.get(text.strip().casefold(), text) for text in texts if text.strip()]

    def added(self, example: Example, line: int, tokenizer: Any) -> Example:
        """The example with its answers and choices, each as it would follow the prompt."""
        accepted = self.accepted(line)
        if self.listed and any(isinstance(unpacked(each), list | dict) for each in accepted):
            raise InputError("its answers hold lists or objects, and not just text or numbers")
        if self.choices and (odd := [each for each in accepted if each not in self.choices]):
            raise InputError(f"the answer {odd[0].strip()!r} is not among --choices")

        def joined(text: str) -> str:
            return as_continuation(str(example.prompt), text, encoder_of(tokenizer))

        first, *others = list(dict.fromkeys(map(joined, accepted))) or [None]
        return replace(example, answer=first, other_answers=others, choices=list(map(joined, self.choices)))

    def labels(self, values: pl.Series, wording: Wording) -> list[pl.Series]:
        """The answer; or the first, and then the list. It keeps a type only if that leaves its spelling."""
        texts = []
        for line in range(len(values)):
            first = next(iter(self.accepted(line)), None)
            texts.append(first and as_written(wording.plain(line) if INDENTED.match(first) else "", first))
        if texts == [None if value is None else as_text(value) for value in values]:
            return [values]
        own = pl.Series(values.name, texts, pl.String)
        return [own, values.alias(f"{values.name}_accepted")] if self.listed else [own]
