"""What a table, SQL or rules for marks add to a run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...catalog.parsing import is_query
from ...schemas.examples import Mark, as_text
from ...schemas.sites import parse_names
from ...system.errors import InputError, require_choice
from ...system.inputs import Inputs, recording
from ...tasks.marking import parse_rules
from ...tasks.readers.fields import split_field
from ...tasks.readers.records import TEXT_COLUMNS, Reading, nested_column
from ...tasks.readers.sheets import NoTextColumn
from ...tasks.readers.sources import read_source
from ...tasks.readers.structures import from_polars
from .added import ALL_MARKS, KEYS, keyed
from .expressions import evaluate
from .places import place_marks
from .rows import Rows
from .saving import Additions, Saver


def additions_of(saver: Saver, params: dict[str, Any], source: Any = None) -> tuple[Additions, Inputs]:
    """By the options of `label`, with what they follow from. Labels from a file are a copy, and follow from nothing."""
    if source is not None:
        return _from_table(saver, params, source), Inputs()
    with recording() as read:
        if params.get("mark"):
            return _from_rules(saver, params["mark"]), read
        return _from_table(saver, params, None) if is_query(params["sql"]) else _from_expressions(
            saver, params["sql"]
        ), read


def _from_table(saver: Saver, params: dict[str, Any], source: Any) -> Additions:
    wanted = [each.partition("=")[0].strip() for each in parse_names(params["key"])]
    usual = [*TEXT_COLUMNS, *saver.columns("examples", "marks")]
    layout: dict[str, Any] = {name: params.get(name) for name in ("split", "decimal", "quotes", "encoding")}
    how = Reading(wanted, usual, columns=parse_names(params["columns"]), **layout)
    try:
        table = from_polars(saver.sql.query(params["sql"])) if source is None else read_source(source, how)
    except NoTextColumn as error:
        raise InputError(
            f"No header names {' and '.join(wanted) or 'example_id, the prompt or a label of the run'}. The "
            f"first row has: {error.first}. Name the column to match with --key THEIRS=OURS; or, if there "
            "is no header, all of them with --columns."
        ) from None
    rows = Rows(saver, table, params["key"], params["labels"], source is None)
    saver.sql.look_for(*rows.keys.values(), *[ALL_MARKS] * ("mark" in rows.keys.values()))
    return rows.additions(params["words"], params["tags"], params["spans"], params["decimal"])


def _from_expressions(saver: Saver, expressions: str) -> Additions:
    table, values = evaluate(saver.sql, expressions)
    for name in values.columns:
        if not name.replace("_", "a").isalnum() and f'"{name}"' not in expressions:
            raise InputError(f"Give each expression a name, as in: {name} as total")
        if name in KEYS["marks"]:
            raise InputError(
                f"An expression cannot be called {name}. For marks, give a whole query: "
                "select example_id, position, 'digit' as mark from tokens where …"
            )
    return Additions({table: keyed(saver.table(table), table).select(KEYS[table]).hstack(values)})


def _from_rules(saver: Saver, texts: Sequence[str]) -> Additions:
    rules, examples = parse_rules(texts), saver.table("examples")
    for column in filter(None, (rule.column for rule in rules)):
        saver.sql.look_for((split_field(column, examples.columns) or [column])[0])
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
