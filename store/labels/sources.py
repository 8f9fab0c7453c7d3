"""What SQL expressions, or rules for marks, add to a run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...schemas.examples import Mark, as_text
from ...system.errors import InputError, require_choice
from ...tasks.marking import parse_rules
from ...tasks.readers.records import nested_column
from .added import KEYS, keyed
from .expressions import evaluate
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
    rules, examples = parse_rules(texts), saver.table("examples")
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
    return Additions(marks=place_marks(saver, finders))
