"""A user's own prompts, with their labels, marks and answers."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ..schemas.examples import Example, Verdict, as_continuation, as_text
from ..schemas.sites import Names, parse_names
from ..schemas.tables import RESERVED
from ..system.errors import InputError, require_choice, unknown
from .base import Labels, Task
from .marking import MarkRule, Template, listed_marks
from .readers.cells import typed, why_text
from .readers.files import read_dataset, read_prompts
from .readers.records import MAX_RECORD, TEXT_COLUMNS, parse_json


def label_name(column: str) -> str:
    """The name under which a column is kept."""
    clashes = column.lower() in RESERVED or column.startswith(("_", "^", "*"))
    return f"label_{column}" if clashes else column


def _find(name: str, columns: Sequence[str]) -> str | None:
    """A column by its name, in any letter case if that is unambiguous."""
    matches = [name] if name in columns else [each for each in columns if each.lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


def _in_word(character: str) -> bool:
    return character.isalnum() or unicodedata.category(character).startswith("M")


def _word_end(text: str, start: int) -> int | None:
    """The first place from `start` where a word ends, or None if the text so far cannot tell."""
    for end in range(start, len(text) + 1):
        last, rest = text[end - 1], text[end:]
        if last == "\ufffd":  # some bytes of this character are still to come
            continue
        if last in "-+" and end == 1 and (not rest or rest[0].isdigit()):  # a number's sign
            continue
        if not _in_word(last) or unicodedata.east_asian_width(last) == "W":  # such scripts mark no word ends
            return end
        if rest in ("", "\ufffd") or (last.isdigit() and rest in (".", ",", "/", ":")):
            return None
        in_number = last.isdigit() and re.match(r"[.,/:]\d", rest)
        if in_number:
            return _word_end(text, end + 2)
        if not _in_word(rest[0]):
            return end
    return None


class Prompts(Task):
    name = "prompts"

    def __init__(
        self,
        *,
        prompts: Any = None,
        dataset: str | os.PathLike[str] | None = None,
        split: str | None = None,
        config: str | None = None,
        text_column: str | None = None,
        template: str | None = None,
        answer_column: str | None = None,
        choices: Names | None = None,
        mark: Sequence[str] | Mapping[str, str] | str = (),
        decimal: str | None = None,
        sample: int | None = None,
        seed: int = 0,
    ) -> None:
        if (prompts is None) == (dataset is None):
            raise InputError("Give either --prompts or --dataset.")
        if text_column is not None and template is not None:
            raise InputError("Give --text-column or --template, not both.")
        if config is not None and dataset is None:
            raise InputError("--config goes with --dataset.")
        require_choice("--decimal sign", decimal or ".", ".,")
        marks = listed_marks(mark)
        self.rules = [MarkRule.parse(text) for text in marks]
        if len({rule.name for rule in self.rules}) < len(self.rules):
            raise InputError("Two marks have the same name.")
        self.template = None if template is None else Template(template)
        self.choices = parse_names(
            choices if isinstance(choices, str | None) else list(map(as_text, choices))
        )
        if choices is not None and len({choice.casefold() for choice in self.choices}) < max(
            len(self.choices), 2
        ):
            raise InputError("--choices needs two or more different answers, such as True,False.")
        wanted = self.template.fields if self.template else [text_column] if text_column else None

        def is_header(cells: Sequence[str]) -> bool:
            names = {cell.lower() for cell in cells}
            return names >= {name.lower() for name in wanted} if wanted else bool(names & set(TEXT_COLUMNS))

        origin = os.fspath(dataset or "") or (
            os.fspath(prompts) if isinstance(prompts, str | os.PathLike) else ""
        )
        records = (
            read_dataset(origin, split, config, sample, seed)
            if dataset
            else read_prompts(prompts, is_header, split, decimal, sample, seed)
        )
        if records.frame.is_empty():
            raise InputError(f"There are no prompts in {origin or 'what was given'}.")
        self.records, columns = records, records.frame.columns
        self.text = (
            None if self.template else self.column(text_column) if text_column else self._text_column()
        )
        self.answer = answer_column and self.column(answer_column)
        names = [
            *(self.template.fields if self.template else []),
            *(rule.column for rule in self.rules if rule.column),
        ]
        self.columns = {name: self.column(name) for name in names}
        self.ids = np.arange(records.frame.height) if records.ids is None else records.ids

        notes, labels = list(records.notes), {"example_id": pl.Series("example_id", self.ids)}
        for name in sorted(
            (name for name in columns if name != self.text), key=lambda name: name != self.answer
        ):
            column, kept = records.frame[name], label_name(name)
            while kept.lower() in labels:
                kept += "_"
            if kept != name:
                notes.append(f"The column {name!r} is kept as {kept}.")
            values = (
                typed(column, decimal, records.decimal, records.place, notes) if records.untyped else column
            )
            notes += why_text(values, records.place)
            labels[kept.lower()] = (self._answers(column, values) if name == self.answer else values).alias(
                kept
            )
        shown = Path(origin).resolve().name if origin and (not dataset or os.path.exists(origin)) else origin
        options = {
            "dataset" if dataset else "prompts": shown or None,
            "split": split,
            "config": config,
            "text_column": text_column,
        }
        options |= {
            "template": template,
            "answer_column": self.answer,
            "choices": self.choices,
            "mark": marks,
            "decimal": decimal,
        }
        super().__init__(pl.DataFrame(list(labels.values())), **options)
        self.notes, self.title = notes, Path(shown).stem or self.name

    @staticmethod
    def answer_label(options: Mapping[str, Any]) -> str | None:
        return options.get("answer_column") and label_name(options["answer_column"])

    def source(self, example_id: int) -> str:
        return self.records.place(int(np.searchsorted(self.ids, example_id)))

    def column(self, name: str) -> str:
        if (found := _find(name, self.records.frame.columns)) is None:
            raise unknown("column", name, self.records.frame.columns)
        return found

    def cell(self, example_id: int, column: str) -> Any:
        return self.records.frame[column][int(np.searchsorted(self.ids, example_id))]

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        line = int(np.searchsorted(self.ids, labels["example_id"]))
        if problem := self.records.problems.get(line):
            raise InputError(problem)
        row = {
            name: "" if value is None else value if isinstance(value, str) else as_text(value)
            for name, value in self.records.frame.row(line, named=True).items()
        }
        values, spans, messages = {name: row[column] for name, column in self.columns.items()}, {}, []
        if self.template:
            if empty := [name for name in self.template.fields if not values[name].strip()]:
                raise InputError(f"the template's {empty[0]} is empty")
            prompt, spans = self.template.fill(values)
        elif str(self.text).lower() == "messages" or self.text in self.records.nested:
            messages = _conversation(row[str(self.text)])
            prompt = [message["content"] for message in messages if message["role"] == "user"][-1]
        else:
            prompt = row[str(self.text)]
        if not prompt.strip() or len(prompt) > MAX_RECORD:
            raise InputError(
                f"the prompt is over the limit of {MAX_RECORD:,} characters"
                if prompt.strip()
                else "the prompt is empty"
            )
        marks = [
            rule.find(prompt, values.get(rule.column or ""), spans.get(rule.column or "", ()))
            for rule in self.rules
        ]
        answer = self._canonical(row[self.answer]) if self.answer else None
        if self.choices and answer and answer not in self.choices:
            raise InputError(f"the answer {answer!r} is not among --choices")
        choices = [as_continuation(prompt, choice) for choice in self.choices]
        return Example(
            prompt,
            marks=marks,
            answer=as_continuation(prompt, answer) if answer else None,
            choices=choices,
            messages=messages,
        )

    @staticmethod
    def judge(answer: str | None, generated: str, ended: bool) -> Verdict | None:
        """Read on for as long as the text follows the answer, and then to the end of that word."""
        text, wanted = generated.lstrip(), (answer or "").strip().casefold()
        agreed = max(n for n in range(len(text) + 1) if wanted.startswith(text[:n].casefold()))
        whole = bool(wanted) and text[:agreed].casefold() == wanted
        end = _word_end(text, agreed + (not whole))
        if end is None and not ended:
            return None
        prediction = (text[:end] if end else re.sub(r"(?<=\d)[.,/:]$", "", text)).rstrip()
        return Verdict(prediction, prediction.casefold() == wanted if wanted else None)

    def _text_column(self) -> str:
        columns = self.records.frame.columns
        found = [each for each in columns if each.lower() in TEXT_COLUMNS]
        if len(found) != 1:
            problem = (
                f"Both {found[0]} and {found[1]} could be the text"
                if found
                else "No column is called prompt or text"
            )
            raise InputError(
                f"{problem}. Name one of {', '.join(columns)} with --text-column, or give a --template."
            )
        return found[0]

    def _canonical(self, answer: str) -> str:
        return next(
            (choice for choice in self.choices if choice.casefold() == answer.strip().casefold()),
            answer.strip(),
        )

    def _answers(self, raw: pl.Series, values: pl.Series) -> pl.Series:
        """Answers keep a type only if that leaves their spelling, which is what a model is scored on."""
        texts = [None if cell is None else self._canonical(as_text(cell)) or None for cell in raw]
        same = all(
            text == (None if value is None else as_text(value))
            for text, value in zip(texts, values, strict=True)
        )
        return values if same else pl.Series(texts, dtype=pl.String)


def _conversation(text: str) -> list[dict[str, Any]]:
    try:
        messages = parse_json(text)
        if all(isinstance(m["role"], str) and isinstance(m["content"], str) for m in messages) and any(
            m["role"] == "user" for m in messages
        ):
            return messages
    except (ValueError, TypeError, KeyError):
        pass
    raise InputError(
        "text that is not plain must be a conversation: a list of objects with a text `role` and "
        "`content`, one of them the user's"
    )
