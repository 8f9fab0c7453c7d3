"""The right answers that a user's records give, and the choices."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from ..schemas.examples import Example, as_text
from ..schemas.joining import INDENTED, as_written
from ..schemas.sites import Names, parse_names
from ..system.errors import InputError, listed
from .readers.fields import field_names, unpacked
from .readers.records import SEEN, Records
from .wording import Wording

ACCEPTED = "_accepted"
"""Ends the name of the label with all of a list of answers."""


def answer_texts(value: Any, lists: bool, choices: Sequence[str] = ()) -> list[str]:
    """The texts that a label's value stands for, as --choices spells them. With `lists`, a list is its items."""
    found = unpacked(value) if lists else value
    values = found if isinstance(found, list) else [value]
    texts = [each if isinstance(each, str) else as_text(each) for each in values if each is not None]
    spelled = {choice.casefold(): choice for choice in choices}
    return [spelled.get(text.strip().casefold(), text) for text in texts if text.strip()]


def is_list(cell: Any) -> bool:
    return isinstance(unpacked(cell), list)


def accepted_label(lines: pl.DataFrame, answer: str | None) -> str | None:
    """The label with whole lists of right answers, if some examples' lines have one."""
    cells = lines.get_column(f"{answer}{ACCEPTED}", default=pl.Series())
    return cells.name if answer and any(map(is_list, cells[:SEEN])) else None


class AnswerStyle:
    """How a run writes its right answers, and so how the value of any other label is read as one."""

    def __init__(self, right: pl.Series, listed: bool, choices: Sequence[str]) -> None:
        """`right` has some of them. If they are `listed`, it has the first of each list."""
        self.choices, cells = choices, right.drop_nulls()[:SEEN].to_list()
        self.lists = listed or not (cells and all(isinstance(unpacked(each), list | dict) for each in cells))
        """False where the answers are themselves such text as `[1, 2]`."""
        texts = [each for each in cells if isinstance(each, str)]
        self._truth = next((each for each in texts if each.lower() in ("true", "false")), "True")
        places = {len(each.partition(".")[2]) for each in texts if re.fullmatch(r"-?\d+(\.\d+)?", each)}
        self._decimals = places.pop() if len(places) == 1 else 0

    def texts(self, value: Any) -> list[str]:
        """A label that was given a type has lost its spelling, as in `TRUE` and `1.50`, and gets the right answers'."""
        if isinstance(value, bool):
            case = str.upper if self._truth.isupper() else str.lower if self._truth.islower() else str.title
            value = case(str(value))
        elif isinstance(value, float) and self._decimals and round(value, self._decimals) == value:
            value = f"{value:.{self._decimals}f}"
        found = unpacked(value) if self.lists else None
        if isinstance(found, dict) or (
            isinstance(found, list) and any(isinstance(each, list | dict) for each in found)
        ):
            raise InputError(
                f"the answer {str(value)[:60]} holds objects or lists. Name its field with the text, as in NAME.text"
            )
        return answer_texts(value, self.lists, self.choices)

    def same(self, one: Any, other: Any) -> bool:
        return {each.strip() for each in self.texts(one)} == {each.strip() for each in self.texts(other)}

    def wrong(self, value: Any, right: Sequence[str]) -> list[str]:
        """The texts to set against some right ones."""
        texts = self.texts(value) if right else []
        return [] if {each.strip() for each in texts} == {each.strip() for each in right} else texts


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
                f"{self.column} holds objects. Name the field with the answer: {listed(fields)}."
            )
        if self.listed and any(len(self.accepted(line)) > 1 for line in range(records.frame.height)):
            self.notes.append(
                f"{self.column} holds lists, and any one item of a list counts as the right answer."
            )
        if not self.listed and len(cells) and all(map(is_list, cells[:100])):
            self.notes.append(
                f"An answer such as {cells[0][:60]} is taken as that very text. For a list of accepted answers, "
                f"use JSON or Parquet; for its first, --answer-column '{self.column}[0]'."
            )

    def accepted(self, line: int) -> list[str]:
        return answer_texts(
            self.records.frame[self.column][line] if self.column else None, self.listed, self.choices
        )

    def added(self, example: Example, line: int) -> Example:
        """The example with its answers and choices."""
        accepted = self.accepted(line)
        if self.listed and any(isinstance(unpacked(each), list | dict) for each in accepted):
            raise InputError("its answers hold lists or objects, and not just text or numbers")
        if self.choices and (odd := [each for each in accepted if each not in self.choices]):
            raise InputError(f"the answer {odd[0].strip()!r} is not among --choices")
        answers = list(dict.fromkeys(as_written(str(example.prompt), each) for each in accepted))
        return replace(example, answers=answers, choices=self.choices)

    def labels(self, values: pl.Series, wording: Wording) -> list[pl.Series]:
        """The answer; or the first, and then the list. It keeps a type only if that leaves its spelling."""
        texts = []
        for line in range(len(values)):
            first = next(iter(self.accepted(line)), None)
            texts.append(first and as_written(wording.plain(line) if INDENTED.match(first) else "", first))
        if texts == [None if value is None else as_text(value) for value in values]:
            return [values]
        own = pl.Series(values.name, texts, pl.String)
        return [own, values.alias(values.name + ACCEPTED)] if self.listed else [own]
