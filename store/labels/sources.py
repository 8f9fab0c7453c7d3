"""What a user's table, query, expressions or rules for marks add to a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from ...schemas.examples import Mark, as_text
from ...schemas.sites import Names, parse_names
from ...system.errors import InputError, require_choice
from ...tasks.marking import MarkRule
from ...tasks.readers.records import TEXT_COLUMNS, Records, nested_column
from ...tasks.tagging import Tagging
from .added import KEYS, keyed
from .expressions import evaluate
from .matching import ROW, choose_keys, listed, match, one_each
from .places import place_marks
from .saving import Additions, Saver


def from_expressions(saver: Saver, expressions: str) -> Additions:
    table, values = evaluate(saver.run.store, saver.run.name, saver.table, expressions)
    for name in values.columns:
        if not name.replace("_", "a").isalnum() and f'"{name}"' not in expressions:
            raise InputError(f"Give each expression a name, as in: {name} as total")
        if name in KEYS["marks"]:
            raise InputError(
                f"An expression cannot be called {name}. For marks, give a whole query: "
                "select example_id, position, 'digit' as mark from tokens where …"
            )
    return Additions({table: keyed(saver.table(table), table).select(KEYS[table]).hstack(values)})


def from_rules(saver: Saver, texts: Sequence[str]) -> Additions:
    rules, examples = [MarkRule.parse(text) for text in texts], saver.table("examples")
    if len({rule.name for rule in rules}) < len(rules):
        raise InputError("Two marks have the same name.")
    for column in filter(None, (rule.column for rule in rules)):
        if column not in examples.columns and (inner := nested_column(examples, column)):
            examples = examples.hstack(inner.frame)
        require_choice("label", column, examples.columns)

    def find(labels: dict[str, Any], prompt: str) -> list[Mark]:
        values = [labels.get(rule.column or "") for rule in rules]
        return [
            mark
            for rule, value in zip(rules, values, strict=True)
            for mark in rule.marks(prompt, None if value is None else as_text(value))
        ]

    finders = ((labels["example_id"], partial(find, labels)) for labels in examples.iter_rows(named=True))
    return Additions(marks=_placed(saver, finders))


class Table:
    """Records of labels, with the columns that say what each row is about."""

    def __init__(self, saver: Saver, records: Records, key: Names | None, decimal: str | None) -> None:
        self.saver, self.records, self.decimal = saver, records, decimal
        if records.frame.is_empty():
            raise InputError("There are no rows of labels.")
        if records.problems:
            line = min(records.problems)
            raise InputError(
                f"The labels cannot be used: at {records.place(line)}, {records.problems[line]}."
            )
        saver.notes += records.notes
        self._keep_own_run()
        named = saver.run.manifest.task.options.get("text_column")
        self.text = next(iter(records.find("prompt") or records.find(named or TEXT_COLUMNS[1])), None)
        if self.text in saver.table("examples").columns[2:]:  # it was a label at extraction too
            self.text = None
        self.keys = choose_keys(records, parse_names(key), self.text, saver.table)

    def additions(
        self, labels: Names | None, words: str | None, tags: Names | None, spans: str | None
    ) -> Additions:
        saver, records = self.saver, self.records
        tagging = Tagging(records, words, tags, spans, saver.table("examples").columns)
        mark = next((name for name in records.find("mark") if name not in self.keys), None)
        if mark and "position" not in self.keys.values():  # the rows are about marks that the run has
            self.keys[mark], mark = "mark", None
        table, pairs = match(records, self.keys, saver.table, self.decimal, saver.notes)
        self._require_same_prompts(pairs)
        others = [
            name
            for name in records.frame.columns
            if name not in (*self.keys, self.text, mark, *tagging.columns)
        ]
        names = others if labels is None else [records.column(name) for name in parse_names(labels)]
        values = [records.values(name, self.decimal, saver.notes).gather(pairs[ROW]) for name in names]
        if clash := [name for name in names if name in pairs.columns]:
            values = [each.alias(f"label_{each.name}") if each.name in clash else each for each in values]
        lines = pairs.hstack(values)
        if mark:
            lines = lines.with_columns(
                mark=records.frame[mark].cast(pl.String).str.strip_chars().gather(pairs[ROW])
            )
            return Additions(
                marks=one_each(records, lines.drop("_nth", strict=False), KEYS["marks"][:-1], saver.notes)
            )
        found = Additions({table: one_each(records, lines, KEYS[table], saver.notes)})
        if tagging.names:
            if table != "examples":
                raise InputError(
                    "Words and spans belong to whole examples, so their key cannot name a token."
                )
            rows = pairs.unique("example_id", keep="first", maintain_order=True).rows()
            found.marks = _placed(saver, ((own, partial(self._tagged, tagging, row)) for own, row in rows))
        return found

    def _tagged(self, tagging: Tagging, row: int, prompt: str) -> list[Mark]:
        """The row's own text may be only a part of the stored prompt."""
        text = (self.records.frame[self.text][row] or "") if self.text else prompt
        if (shift := prompt.rfind(text)) < 0:
            raise InputError(f"its prompt does not hold the text of {self.records.place(row)}")
        return [
            replace(each, span=(each.span[0] + shift, each.span[1] + shift))
            for each in tagging.marks(row, text)
        ]

    def _keep_own_run(self) -> None:
        """The result of a query has lines of every run."""
        records, run = self.records, self.saver.run
        if "run" in records.frame.columns and set(records.frame["run"]) <= set(run.store.runs):
            rows = (records.frame["run"] == run.name).arg_true().to_numpy()
            if len(rows):
                records.places = rows + 1 if records.places is None else records.places[rows]
                records.frame = records.frame[rows]
            records.frame = records.frame.drop("run", "analysis_id", strict=False)

    def _require_same_prompts(self, pairs: pl.DataFrame) -> None:
        """Ids from another file would match all the same."""
        options = self.saver.run.manifest.task.options
        if not self.text or self.text in (*self.keys, *self.records.nested) or options.get("fill"):
            return
        both = pairs.join(self.saver.table("examples").select("example_id", "prompt"), on="example_id")
        texts = self.records.frame[self.text].cast(pl.String).gather(both[ROW])
        for row, example_id, stored, text in zip(
            both[ROW], both["example_id"], both["prompt"], texts, strict=True
        ):
            if text and stored and text.strip() not in stored and not text.startswith(stored):
                raise InputError(
                    f"The key of {listed(self.records, [row])} is that of example {example_id}, but its {self.text} is "
                    f"{text[:60]!r} and that example's {stored[-60:]!r}. To match by the text, give --key {self.text}."
                )


def _placed(saver: Saver, finders: Any) -> pl.DataFrame:
    return place_marks(
        saver.run.tokenizer, saver.table("examples"), saver.table("tokens"), finders, saver.notes
    )
