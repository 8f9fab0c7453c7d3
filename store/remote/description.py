"""What describes a published store: its card, its index, the viewer's tables, and the list that a push prints."""

from collections import defaultdict
from pathlib import Path

import polars as pl

from ...schemas.tables import RUN_TABLES
from ...system.atomic import write_sealed
from ..disk.layout import MANIFEST, ensure_file, group_json
from ..labels.added import KIND
from ..stores import Store
from .card import write_card
from .draft import Draft
from .index import INDEX, records_format
from .withholding import labels_of

CARD = "README.md"


def describe(draft: Draft, license: str | None, card: str) -> dict[str, Path]:
    """The files that make the upload a store, in the order to send them: a manifest follows what qualifies it."""
    store, records = draft.store(), draft.records
    root, contents = store.root, store.contents()
    names = ["runs", "sites", "analyses"]
    names += [
        name for name in contents.names if name.isidentifier() and name.endswith(("_results", "_models"))
    ]
    tables = {name: table for name in names if (table := store.sql(f"from {name}")).height}
    runs = store.all_runs()
    labelled = {
        f"{run.name}.{name}": run.table(name).select(pl.lit(run.name).alias("run"), pl.all())
        for run in runs
        for name in RUN_TABLES
        if run.additions.records and run.additions.touches(name, run.own_columns(name))
    }
    root.path("catalog").mkdir()
    for name, table in (tables | labelled).items():
        table.write_parquet(root.path(f"catalog/{name}.parquet"))
    groups = [f"runs/{run.name}/zarr.json" for run in runs]
    for name in groups:
        ensure_file(root.path(name), group_json())
    root.path(CARD).write_bytes(write_card(draft.remote.url, runs, tables, labelled, license, card).encode())
    write_sealed(root.path(INDEX), {"format": records_format(records), "records": records})
    names = [
        *groups,
        "runs/zarr.json",
        *sorted(records, key=lambda name: name.endswith(MANIFEST)),
        *(f"catalog/{name}.parquet" for name in tables | labelled),
        CARD,
        "zarr.json",
        INDEX,
    ]
    return {name: root.path(name) for name in names}


def contents_of(store: Store, runs: list[str]) -> list[str]:
    """For each of these runs, lines that name its columns and its results."""
    lines, saved = [], store.saved()
    for run in map(store.run, runs):
        labels, results = (
            [name for name in labels_of(run) if name not in run.additions.withdrawn],
            defaultdict(list),
        )
        others = [name for name in dict.fromkeys(run.own_columns()) if name not in (*labels, "run")]
        for record in (each.record for each in saved):
            if record.run == run.name and record.kind != KIND:
                about = record.params.get("target") or record.params.get("color")
                results[record.kind].append(f"{record.id} ({about})" if about else record.id)
        lines += [
            f"{run.name}:",
            f"  columns: {', '.join(others)}",
            f"  labels: {', '.join(labels) or 'none'}",
        ]
        lines += [f"  description: {run.additions.description!r}"] * bool(run.additions.description)
        lines += [f"  {kind} results: {', '.join(own)}" for kind, own in results.items()]
    return lines
