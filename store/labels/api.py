"""`label`: add labels or marks to a run, without the model."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, parse_names
from ...system.errors import InputError
from ...system.terminal import caution
from ...tasks.marking import listed_marks
from ...tasks.readers.files import read_source
from ...tasks.readers.records import TEXT_COLUMNS, Reading
from ...tasks.readers.sheets import NoTextColumn
from ...tasks.readers.structures import from_polars
from ..catalog import Catalog
from ..disk.layout import generation, locked
from ..disk.results import writing_results
from .rows import Rows
from .saving import Saver
from .sources import from_expressions, from_rules
from .tables import LabelledRun

QUERY = re.compile(r"[\s(]*(select|with|from)\b", re.IGNORECASE)


def label(
    run: LabelledRun,
    *,
    source: Annotated[
        Any, Flag("A file of labels, of any kind that --prompts takes.", "FILE", name="from")
    ] = None,
    sql: Annotated[
        str | None, Flag("Expressions, such as 'a + b as total'; or a whole query.", "SQL")
    ] = None,
    mark: Annotated[
        Sequence[str] | Mapping[str, str] | str | None,
        Flag(
            "Mark a label's text, or a /pattern/; with every:NAME, each match.", "NAME=LABEL", repeated=True
        ),
    ] = None,
    key: Annotated[
        Names | None,
        Flag(
            "Match rows by these columns. Default: example_id, or the prompt.", "COLUMN[=LABEL]", listed=True
        ),
    ] = None,
    labels: Annotated[
        Names | None, Flag("The columns to add. Default: all others.", "COLUMNS", listed=True)
    ] = None,
    words: o.Words = None,
    tags: o.Tags = None,
    spans: o.Spans = None,
    split: Annotated[str | None, Flag("A workbook's sheet, or a JSON list.")] = None,
    columns: o.Columns = None,
    quotes: o.Quotes = None,
    decimal: o.Decimal = None,
) -> pl.DataFrame:
    """Add labels or marks, in place of any of the same names, and return a line for each.

    `source` is a file, a frame, or anything else that `extract` takes as prompts. They are saved like a result,
    and the run's own files stay as they are. docs/labels.md describes each option.
    """
    if not isinstance(run, LabelledRun):
        raise InputError(f"This takes a run, not {type(run).__name__}: open_store(path).run()")
    mark = listed_marks(mark) or None
    params = saved_arguments(label, locals(), apart=["source"])
    if sum(each is not None for each in (source, sql, mark)) != 1:
        raise InputError("Give one of --from FILE, --sql and --mark.")
    of_table = source is not None or bool(QUERY.match(sql or ""))
    if not of_table and (unused := [name for name in params if name not in ("sql", "mark") and params[name]]):
        raise InputError(f"--{unused[0]} goes with --from, or with a whole query.")
    if source is not None:
        params["source"] = Path(source).name if isinstance(source, str | os.PathLike) else "(given in Python)"

    store, notes = run.store, []
    with writing_results(store.results), locked(store.results, "label"):
        saver = Saver(run, notes)
        if not of_table:
            additions = from_rules(saver, mark) if mark else from_expressions(saver, str(sql))
        else:
            wanted = [each.partition("=")[0].strip() for each in parse_names(key)]
            usual = [*TEXT_COLUMNS, *saver.table("examples").columns, *saver.table("marks").columns]
            reading = Reading(wanted, usual, split, decimal, parse_names(columns), quotes)
            try:
                records = from_polars(store.sql(sql)) if sql else read_source(source, reading)
            except NoTextColumn as error:
                raise InputError(
                    f"No header names {' and '.join(wanted) or 'example_id, the prompt or a label of the run'}. The "
                    f"first row has: {error.first}. Name the column to match with --key THEIRS=OURS; or, if there "
                    "is no header, all of them with --columns."
                ) from None
            additions = Rows(saver, records, key, labels, bool(sql)).additions(words, tags, spans, decimal)
        summary = saver.save(additions, params)
    run.forget_labels()
    store.refresh_catalog()
    for note in notes:
        caution(note)
    return summary


def note_labels_left_behind(store: Catalog, runs: Sequence[str]) -> None:
    """Those of the run that each of these has just replaced. Its examples may have been others."""
    for run in map(store.run_files, runs):
        replaced = max(run.manifest.replaces, key=generation, default=None)
        for saved in store.label_records(skip_damaged=True):
            if (saved.record.run, saved.record.run_id) == (run.name, replaced):
                caution(
                    f"The new run lacks {', '.join(saved.record.summary['holds'])}, which `label` added to the one "
                    f"that it replaces. Add them again; their values are still in {saved.folder.path()}."
                )
