"""`label`: add labels or marks to a run, without the model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import polars as pl

from ...catalog.parsing import is_query, without_paths
from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names
from ...system.errors import InputError, listed
from ...system.terminal import caution
from ...tasks.marking import listed_marks
from ..catalog import Catalog
from ..disk.layout import locked
from ..disk.results import writing_results
from .descriptions import describe
from .saving import Saver
from .sources import additions_of
from .tables import LabelledRun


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
    encoding: o.Encoding = None,
    description: Annotated[str | None, Flag(o.DESCRIPTION, saved=False)] = None,
) -> pl.DataFrame:
    """Add labels or marks, in place of any of the same names, and return a row for each.

    `source` is a file, a frame, or anything else that `extract` takes as prompts. They are saved like a result,
    and the run's own files stay as they are. docs/reference/labels.md describes each option.
    """
    if not isinstance(run, LabelledRun):
        raise InputError(f"This takes a run, not {type(run).__name__}: open_store(path).run()")
    mark = listed_marks(mark) or None
    params = saved_arguments(label, locals(), apart=["source"])
    if sum(each is not None for each in (source, sql, mark, description)) != 1:
        raise InputError("Give one of --from FILE, --sql, --mark and --description.")
    of_table = source is not None or is_query(sql or "")
    if not of_table and (unused := [name for name in params if name not in ("sql", "mark") and params[name]]):
        raise InputError(f"--{unused[0]} goes with --from, or with a whole query.")
    if source is not None:
        params["source"] = Path(source).name if isinstance(source, str | os.PathLike) else "(given in Python)"

    store, notes = run.store, []
    with writing_results(store.results), locked(store.results, "label"):
        run.require_current()
        if description is None:
            summary = _add(run, params, source, notes)
        else:
            summary = pl.DataFrame({"name": "description", "of": "run", "status": describe(run, description)})
    run.forget_labels()
    store.refresh_catalog()
    for note in notes:
        caution(note)
    return summary


def _add(run: LabelledRun, params: dict[str, Any], source: Any, notes: list[str]) -> pl.DataFrame:
    saver, before = Saver(run, notes), current_results(run.store)
    additions, read = additions_of(saver, params, source)
    summary = saver.save(additions, params | {"sql": params["sql"] and without_paths(params["sql"])}, read)
    added = run.store.added_to(run, skip_damaged=True)
    notes += [added.withdrawal(name) for name in added.withdrawn if name not in saver.added.withdrawn]
    notes += note_on_withdrawn(before - current_results(run.store))
    return summary


def note_on_withdrawn(results: set[str]) -> list[str]:
    return [
        f"These results read what has changed, and leave the catalog and the report: {listed(sorted(results))}. Their "
        "commands renew them."
    ] * bool(results)


def current_results(store: Catalog) -> set[str]:
    runs = store.all_run_files()
    return {each.record.id for each in store.analyses(runs, store.currency(runs, skip_damaged=True))}
