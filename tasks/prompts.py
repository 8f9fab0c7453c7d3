"""A user's own prompts, with their labels, marks and answers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ..schemas.examples import Example, as_text
from ..schemas.joining import is_doubtful
from ..schemas.sites import Names, parse_names
from ..schemas.tables import label_name
from ..system.errors import InputError, require_at_least
from .answers import Answers
from .base import Labels, Task, written_join
from .conversations import CONVERSATION_COLUMNS
from .judging import judge_words
from .marking import MarkRule, listed_marks, parse_rules
from .readers.files import uncompressed
from .readers.records import TEXT_COLUMNS, Reading, sample_keys
from .readers.sources import read_source
from .tagging import WORD_COLUMNS
from .wording import ID_COLUMNS, MASK, Wording


class Prompts(Task):
    name = "prompts"
    judge = staticmethod(judge_words)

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
        columns: Names | None = None,
        quotes: bool | None = None,
        fill: Names | None = None,
        words: str | None = None,
        tags: Names | None = None,
        spans: str | None = None,
        encoding: str | None = None,
        shots: int = 0,
        sample: int | None = None,
        seed: int = 0,
        against: str | None = None,
        join: str | None = None,
    ) -> None:
        if (prompts is None) == (dataset is None):
            raise InputError("Give either --prompts or --dataset.")
        if config is not None and dataset is None:
            raise InputError("--config goes with --dataset.")
        require_at_least(0, shots=shots)
        if shots and not answer_column:
            raise InputError("--shots puts examples with their answers first, so it needs --answer-column.")
        if against and not answer_column:
            raise InputError(
                "--against sets a wrong answer against the right one, so it needs --answer-column."
            )
        marks, self.join = listed_marks(mark), join
        self.rules = parse_rules(marks)
        plain = not (template or words or spans or answer_column or any(rule.column for rule in self.rules))
        long = [text_column.lower(), MASK] if text_column else [*TEXT_COLUMNS, *ID_COLUMNS, MASK]
        reading = Reading(
            Wording.wanted(text_column, template, words),
            (*TEXT_COLUMNS, *ID_COLUMNS, *WORD_COLUMNS, *CONVERSATION_COLUMNS),
            split,
            decimal,
            parse_names(columns),
            quotes,
            sample and sample + shots,
            seed,
            long if plain else (),
            encoding,
            [
                *filter(
                    None, [answer_column, against, *parse_names(fill), *(rule.column for rule in self.rules)]
                )
            ],
        )
        source = prompts if dataset is None else dataset
        origin = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
        self.records = records = read_source(source, reading, dataset is not None, config)
        if records.frame.is_empty():
            raise InputError(f"There are no prompts in {origin or 'what was given'}.")
        self.ids = np.arange(records.frame.height) if records.ids is None else records.ids
        self.wording = Wording(records, text_column, template, parse_names(fill), words, tags, spans)
        self.answers = Answers(records, answer_column, choices)
        self.against = against and records.column(against)
        self.columns = {rule.name: records.column(rule.column) for rule in self.rules if rule.column}
        self.rules += self._marks_of_fill()
        if twice := {rule.name for rule in self.rules} & set(self.wording.tagging.names):
            raise InputError(f"Two marks would be called {min(twice)!r}. Give yours another name.")

        shown = Path(origin).resolve().name if origin and (not dataset or os.path.exists(origin)) else origin
        options = {
            "dataset" if dataset else "prompts": shown or None,
            "split": split,
            "config": config,
            "text_column": text_column,
            "template": template,
            "answer_column": self.answers.column,
            "choices": self.answers.choices,
            "mark": marks,
            "decimal": decimal,
        }
        lists = {"columns": columns, "fill": fill, "tags": tags}
        more = {name: ",".join(parse_names(value)) or None for name, value in lists.items()}
        more |= {
            "quotes": quotes,
            "words": words,
            "spans": spans,
            "shots": shots or None,
            "encoding": encoding,
        }
        options |= {name: value for name, value in more.items() if value is not None}
        notes = [*records.notes, *self.wording.notes, *self.answers.notes]
        super().__init__(self._labels(decimal, notes), self.against and label_name(self.against), **options)
        self.notes, self.title = notes, (uncompressed(Path(shown)).stem if shown else self.name)
        self.shots = self._set_aside(shots, seed)
        self._preambles: dict[int, str] = {}

    @staticmethod
    def answer_label(options: Mapping[str, Any]) -> str | None:
        return options.get("answer_column") and label_name(options["answer_column"])

    def source(self, example_id: int) -> str:
        return self.records.place(self.line(example_id))

    def column(self, name: str) -> str:
        return self.records.column(name)

    def cell(self, example_id: int, column: str) -> Any:
        return self.records.cell(self.line(example_id), column)

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        example = self._alone(self.line(labels["example_id"]), tokenizer)
        if not self.shots:
            return example
        if example.messages or example.token_ids:
            raise InputError("--shots goes before plain text, and this is a conversation or token ids")
        before = self._preamble(tokenizer)
        prompt, shift = before + str(example.prompt), len(before)
        marks = [each.moved(shift) for each in example.marks]
        return replace(example, prompt=prompt, marks=marks, content=(shift, len(prompt)))

    def line(self, example_id: int) -> int:
        return int(np.searchsorted(self.ids, example_id))

    def _alone(self, line: int, tokenizer: Any) -> Example:
        if problem := self.records.problems.get(line):
            raise InputError(problem)
        example, spans = self.wording.example(line, tokenizer)
        prompt, marks = str(example.prompt), []
        for rule in self.rules:
            column = self.columns.get(rule.name, "")
            value = self.records.cell(line, column) if column else None
            marks += rule.marks(prompt, None if value is None else as_text(value), spans.get(column, ()))
        return self.answers.added(replace(example, marks=[*marks, *example.marks]), line)

    def _marks_of_fill(self) -> list[MarkRule]:
        """What --fill puts in is marked, unless the user has a mark for it."""
        rules = []
        for name, column in self.wording.filled_marks().items():
            if name not in {rule.name for rule in self.rules} and column not in self.columns.values():
                self.columns[name] = column
                rules.append(MarkRule(name, column, many=True))
        return rules

    def _labels(self, decimal: str | None, notes: list[str]) -> pl.DataFrame:
        names = [name for name in self.records.frame.columns if name not in self.wording.columns]
        answer, labels = self.answers.column, {"example_id": pl.Series("example_id", self.ids)}
        for name in sorted(dict.fromkeys([*names, *filter(None, [answer])]), key=lambda name: name != answer):
            values, cells = self.records.values(name, decimal, notes), self.records.frame[name]
            if name == self.against and any(
                as_text(value) != as_text(cell)
                for value, cell in zip(values, cells, strict=True)
                if value is not None
            ):
                values = cells  # as a number, 1.50 would be spelled 1.5
            for column in self.answers.labels(values, self.wording) if name == answer else [values]:
                kept = label_name(column.name)
                while kept.lower() in labels:
                    kept += "_"
                if kept != column.name:
                    notes.append(f"The column {column.name!r} is kept as {kept}.")
                labels[kept.lower()] = column.alias(kept)
        return pl.DataFrame(list(labels.values()))

    def _set_aside(self, count: int, seed: int) -> list[int]:
        """The lines of the worked examples. They leave the run, with any that repeat their prompts."""
        if not count:
            return []
        texts = [self.wording.plain(line) for line in range(len(self.ids))]
        chosen: dict[str, int] = {}
        for line in np.argsort(sample_keys(seed)(int(self.ids[-1]) + 1)[self.ids]).tolist():
            if len(chosen) < count and texts[line] and self.answers.accepted(line):
                chosen.setdefault(texts[line], line)
        table = self.table.filter(pl.Series([text not in chosen for text in texts]))
        if len(chosen) < count or table.is_empty():
            raise InputError(f"--shots {count} needs more than {count} different plain prompts with answers.")
        places = ", ".join(map(self.records.place, chosen.values()))
        self.notes.append(
            f"The worked examples are {places}. That takes {self.table.height - table.height:,} examples out of "
            "the run. Another --seed chooses others."
        )
        self.table = table
        return list(chosen.values())

    def _preamble(self, tokenizer: Any) -> str:
        if id(tokenizer) not in self._preambles:
            worked = [self.answers.added(Example(self.wording.plain(line)), line) for line in self.shots]
            pairs = [(str(each.prompt), each.answers[0]) for each in worked]
            texts = [written_join(*pair, self.join, tokenizer).join(pair) for pair in pairs]
            if not self.join and any(is_doubtful(*pair) for pair in pairs):
                self.notes.append(
                    f"A worked example reads {texts[0][-60:]!r}. If the join before its answer is wrong, give --join."
                )
            gap = "\n\n" if any("\n" in text for text in texts) else "\n"
            self._preambles[id(tokenizer)] = "".join(text + gap for text in texts)
        return self._preambles[id(tokenizer)]
