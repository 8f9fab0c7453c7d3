"""What a push leaves out: labels that were undone, what `--without` names, and local paths."""

import json
import re
from collections.abc import Collection, Sequence

import polars as pl

from ...catalog.parsing import without_paths
from ...schemas.tables import RESERVED
from ...system.errors import InputError, unknown
from ...system.inputs import CHANGED
from ..disk.layout import MANIFEST
from ..disk.results import RECORD, Saved
from ..labels.added import ALL_LABELS, KEYS, KIND, MARK, PLACES, among_all
from ..labels.saving import GENERATED
from ..runs import Run
from ..stores import Store
from .draft import Draft
from .index import Records
from .ledger import Ledger

FREE_TEXT = ("prompt", "system", "description")
"""The parameters that are never SQL."""


def leave_out(draft: Draft, store: Store, ledger: Ledger, published: Records) -> list[str]:
    """Returns lines that say what."""
    currency, lines = store.currency(), []
    undone = {*ledger.sent, *ledger.pulled} - currency.saved.keys()
    taken_out = [
        saved
        for saved in map(currency.saved.get, ledger.pulled)
        if saved and saved.folder.prefix + RECORD not in published
        if f"runs/{saved.record.run}/{saved.record.run_id}/{MANIFEST}" in published
    ]  # by their makers, and a copy does not bring them back
    undone |= {saved.record.id for saved in taken_out}
    draft.drop(saved for saved in taken_out if saved.record.kind != KIND)
    stale = [
        each for each in currency.saved.values() if each.record.kind != KIND and currency.why_stale(each)
    ]
    gone = [each.record.id for each in stale if each.folder.prefix + RECORD in draft.records]
    draft.drop(stale)
    if gone := sorted([*gone, *_drop_undone(draft, undone)]):
        lines.append(f"Undone or withdrawn, and so taken out of the published store: {', '.join(gone)}.")
    if ledger.without:
        further = _withhold(draft, ledger.without)
        lines.append(f"Kept back by --without: {', '.join(ledger.without)}.")
        lines += [f"Kept back as made from those: {', '.join(further)}."] * bool(further)
    _empty_withdrawn(draft)
    _drop_paths(draft)
    return lines


def labels_of(run: Run) -> list[str]:
    """The columns that can be left out, and the added marks. Those that were replaced or withdrawn count too."""
    needed = {*RESERVED, *run.manifest.task.groups.values(), *run.own_columns("tokens")}
    needed |= (
        set(GENERATED) if run.manifest.task.generation else {"window"} if "document_id" in needed else set()
    )
    return [
        name for name in dict.fromkeys([*run.own_columns(), *run.additions.digests]) if name not in needed
    ]


def require_known(store: Store, names: Sequence[str]) -> None:
    runs = store.all_runs()
    results = [each.record for each in store.saved() if each.record.kind != KIND]
    known = [*(name for run in runs for name in labels_of(run)), *(each.id for each in results)]
    known += sorted({each.kind for each in results})
    for name in (name for name in names if name.lower() not in map(str.lower, known)):
        if any(name in run.own_columns() for run in runs):
            raise InputError(f"A run cannot be used without its {name}, so that cannot be left out.")
        raise unknown("label or result", name, known)


def _drop_undone(draft: Draft, undone: Collection[str]) -> list[str]:
    """Labels by id, with the results that rest on them. Returns the ids of all."""
    labels = [each for each in draft.store().saved(f"{KIND}-") if each.record.id in undone] if undone else []
    if not labels:
        return []
    draft.drop(labels)
    names = {(each.record.run, name.lower()) for each in labels for name in each.record.summary["holds"]}
    currency = draft.store().currency()
    results = [
        each
        for each in currency.saved.values()
        if each.record.kind != KIND
        and currency.why_stale(each)
        and _reads(currency.read_by(each).labels, names)
    ]
    draft.drop(results)
    return [each.record.id for each in (*labels, *results)]


def _withhold(draft: Draft, without: Sequence[str]) -> list[str]:
    """Labels by name and results by id or kind, with all that was made from them. Returns those further ones."""
    store, named = draft.store(), set(map(str.lower, without))
    currency, runs = store.currency(), store.all_runs()
    names = {(run.name, name.lower()) for run in runs for name in labels_of(run) if name.lower() in named}
    ids = {
        name
        for name, each in currency.saved.items()
        if each.record.kind != KIND and {name, each.record.kind} & named
    }
    further: dict[str, Saved] = {}
    while found := {
        name: each
        for name, each in currency.saved.items()
        if name not in ids
        and (
            _rests_on(each, currency.read_by(each).labels, names)
            or ids & currency.read_by(each).results.keys()
        )
    }:
        further |= found
        ids |= found.keys()
        names |= {(each.record.run, name.lower()) for each in found.values() for name in _holds(each)}
    for run in runs:
        own = {name for owner, name in names if owner == run.name}
        _cut_run(draft, run, own)
        for saved in run.additions.records:
            if _holds(saved) and {name.lower() for name in _holds(saved)} <= own:  # a description holds none
                ids.add(saved.record.id)
            else:
                _cut_label(draft, saved, own)
    draft.drop(currency.saved[name] for name in ids)
    return [
        name
        for each in further.values()
        for name in _holds(each) or [each.record.id]
        if name.lower() not in named
    ]


def _empty_withdrawn(draft: Draft) -> None:
    """A withdrawn label has values of what it was made from. Its record stays, or what it replaced would return."""
    for run in draft.store().all_runs():
        for saved in {each.record.id: each for each in run.additions.withdrawn.values()}.values():
            tables = {f"{name}.parquet": saved.table(name).clear() for name in saved.table_names}
            draft.rewrite(
                saved.folder, RECORD, {"read": {"labels": {run.name: {ALL_LABELS: CHANGED}}}}, tables
            )


def _drop_paths(draft: Draft) -> None:
    """Older records hold SQL as it was typed."""
    for saved in draft.store().saved():
        params = saved.record.params
        plain = {
            name: without_paths(value) if isinstance(value, str) and name not in FREE_TEXT else value
            for name, value in params.items()
        }
        if plain != params:
            draft.rewrite(saved.folder, RECORD, {"params": plain}, {})


def _holds(saved: Saved) -> list[str]:
    return list(saved.record.summary["holds"]) if saved.record.kind == KIND else []


def _reads(read: dict[str, dict[str, str]], names: set[tuple[str, str]]) -> bool:
    return any({name, among_all(name)} & read.get(run, {}).keys() for run, name in names)


def _rests_on(saved: Saved, read: dict[str, dict[str, str]], names: set[tuple[str, str]]) -> bool:
    """Whether it read one of these, or names one where it does not say what it read."""
    record, own = saved.record, {name for run, name in names if run == saved.record.run}
    asked = list(record.params.values())
    if record.kind == KIND:  # one that holds such a label reads it too, if only to replace it
        names = names - {(record.run, name.lower()) for name in _holds(saved)}
        asked = [record.params.get("sql"), record.params.get("mark")]
    return _reads(read, names) or (not record.read and _names_any(json.dumps(asked), own))


def _names_any(text: str, names: Collection[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE) for name in names)


def _cut_run(draft: Draft, run: Run, names: set[str]) -> None:
    removable = names & set(map(str.lower, labels_of(run)))
    tables = {
        f"tables/{table}.parquet": pl.read_parquet(run.read(f"tables/{table}.parquet")).drop(gone)
        for table in KEYS
        if (gone := [name for name in run.own_columns(table) if name.lower() in removable])
    }
    if tables:
        notes = [note for note in run.manifest.task.notes if not _names_any(note, names)]
        draft.rewrite(
            run.folder, MANIFEST, {"task": run.folder.sealed(MANIFEST)["task"] | {"notes": notes}}, tables
        )


def _cut_label(draft: Draft, saved: Saved, names: set[str]) -> None:
    """Its other labels keep their record, and so the results that read them."""
    if not (gone := [name for name in _holds(saved) if name.lower() in names]):
        return
    tables = {name: saved.table(name).drop(gone, strict=False) for name in saved.table_names}
    if PLACES in tables:
        marked = (MARK + pl.col("mark")).is_in(gone)
        tables = {
            name: each.filter(~marked) if "mark" in each.columns else each for name, each in tables.items()
        }
    summary = saved.record.summary
    kept = {
        key: {name: each for name, each in summary[key].items() if name not in gone}
        for key in ("holds", "tables")
    }
    changes = {"summary": summary | kept, "params": {"source": "(published in part)"}, "notes": []}
    draft.rewrite(saved.folder, RECORD, changes, {f"{name}.parquet": table for name, table in tables.items()})
