"""Which files and records make up each table of the catalog."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ..catalog.database import Piece
from ..schemas.sites import stored_sites
from ..schemas.tables import RUN_TABLES, TABLES
from ..system.atomic import digest_json
from ..system.errors import listed
from .currency import Currency
from .disk.folder import Folder
from .disk.results import Saved
from .disk.run_files import RunFiles
from .labels.added import KIND, Added
from .outdated import Outdated


class Contents:
    """The catalog at one moment. `runs`, `sites`, `analyses` and `findings` come from the records."""

    def __init__(self, runs: Sequence[RunFiles], analyses: Sequence[Saved], currency: Currency) -> None:
        self.analyses = analyses
        self.files: dict[str, list[tuple[Folder, str, str]]] = defaultdict(list)
        self.lines: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.labelled: list[tuple[RunFiles, Added]] = []
        """The runs to which labels were added. Their tables are put together when they are asked for."""
        self.outdated = {run.name: Outdated(run, currency.added(run.name)) for run in runs}
        for run in runs:
            self.lines["runs"].append(_describe_run(run) | {"outdated": self.outdated[run.name].reason})
            if run.manifest.complete:
                if own := (added := currency.added(run.name)).records:
                    self.labelled.append((run, added))
                for table in () if own else RUN_TABLES:
                    name = f"tables/{table}.parquet"
                    self.files[table].append((run.folder, name, run.manifest.files.get(name, "")))
                sites = stored_sites(run.layers, run.manifest.settings.sites)
                self.lines["sites"] += [
                    {"run": run.name, **site.columns, "path": f"{run.folder.prefix}{group}/{site}"}
                    for group, site in run.manifest.layout.arrays(sites)
                ]
                self.lines["sites"] += [
                    {
                        "run": run.name,
                        "site": name,
                        "layer": each.record.summary["site"]["layer"],
                        "path": None,
                    }
                    for name, each in added.sites.items()
                ]
        steps = {part for saved in analyses for part in saved.record.summary.get("parts", ())}
        newest = dict(sorted((saved.record.kind, saved.record.version) for saved in analyses))
        self.without_finding: list[str] = []
        for saved in analyses:
            record = saved.record
            texts = {name: json.dumps(getattr(record, name)) for name in ("params", "summary", "notes")}
            self.lines["analyses"].append(
                {
                    "run": record.run,
                    "analysis_id": record.id,
                    "kind": record.kind,
                    **texts,
                    "version": record.version,
                    "outdated": self.outdated[record.run].of_result(record),
                }
            )
            current = record.version == newest[record.kind] and not self.lines["analyses"][-1]["outdated"]
            if current and record.id not in steps and record.kind != KIND:
                if record.finding:
                    figures = {name: getattr(record.finding, name) for name in list(TABLES["findings"])[3:]}
                    self.lines["findings"].append(
                        {"run": record.run, "analysis_id": record.id, "kind": record.kind} | figures
                    )
                elif "finding" not in record.model_fields_set:
                    self.without_finding.append(record.id)
            for table in saved.table_names:
                # A result adds lines to its own kind's tables only.
                if table.startswith(f"{record.kind}_") and record.kind != KIND:
                    self.files[table].append(
                        (saved.folder, f"{table}.parquet", record.files[f"{table}.parquet"])
                    )
        self.names = list(dict.fromkeys([*TABLES, *sorted(self.files)]))

    def cautions(self, tables: Collection[str], store: object) -> list[str]:
        """On the outdated numbers in some tables."""
        notes = (
            [note for each in self.outdated.values() for note in each.notes(store)]
            if "examples" in tables
            else []
        )
        old = [
            line["analysis_id"]
            for saved, line in zip(self.analyses, self.lines["analyses"], strict=True)
            if line["outdated"] and set(saved.table_names) & set(tables)
        ]
        notes += [f"These results are outdated, and analyses.outdated says why: {listed(old)}."] * bool(old)
        lacking = self.without_finding * ("findings" in tables)
        return notes + [
            f"These results were saved with no finding, and are not in that table: {listed(lacking)}. Run their "
            "commands with --recompute."
        ] * bool(lacking)

    def keys(self) -> dict[str, list[str]]:
        """A checksum of each piece of each table, which takes no file to be read."""
        return {table: [key for kind in self._keyed(table) for key in kind] for table in self.names}

    def pieces(self, table: str, without: Collection[str] = ()) -> list[Piece]:
        files, labelled, lines = (
            [each for key, each in kind.items() if key not in without] for kind in self._keyed(table)
        )
        return (
            [folder.checked(name, checksum) for folder, name, checksum in files]
            + [_labelled(run, added, table) for run, added in labelled]
            + _by_shape(lines)
        )

    def tables(self, names: Iterable[str]) -> dict[str, list[Piece]]:
        """Those of `names` that it has."""
        return {table: self.pieces(table) for table in names if table in self.names}

    def _keyed(self, table: str) -> tuple[dict[str, Any], ...]:
        """A table's files, its labelled runs, and its lines."""
        labelled = self.labelled if table in RUN_TABLES else []
        return (
            {digest_json([file[0].prefix, file[2]]): file for file in self.files.get(table, [])},
            {
                digest_json([run.folder.prefix, run.manifest.files, *added.in_tables]): (run, added)
                for run, added in labelled
            },
            {digest_json(line): line for line in self.lines.get(table, [])},
        )


def _labelled(run: RunFiles, added: Added, table: str) -> Piece:
    name = f"tables/{table}.parquet"
    path = run.folder.checked(name, run.manifest.files.get(name, ""))
    if not added.touches(table, pq.read_schema(path).names):
        return path
    whole = added.apply(table, pl.read_parquet(run.read(name))).with_columns(run=pl.lit(run.name))
    return whole.to_arrow(compat_level=pl.CompatLevel.oldest())


def _describe_run(run: RunFiles) -> dict[str, Any]:
    manifest = run.manifest
    line = {
        "run": run.name,
        "run_id": run.id,
        "model": manifest.model.name,
        "task": manifest.task.name,
        "dtype": manifest.settings.dtype,
        "complete": manifest.complete,
        **manifest.model.model_dump(include={"revision", "n_layers", "width", "parallel", "random_init"}),
        **manifest.layout.model_dump(include={"n_examples", "n_tokens", "n_rows"}),
    }
    return line | {name: value for name, value in manifest.columns.items() if name not in line}


def _by_shape(lines: list[dict[str, Any]]) -> list[Piece]:
    """An Arrow table for each set of lines that have the same columns and types."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for line in lines:
        groups[tuple((name, type(value)) for name, value in line.items())].append(line)
    return [pa.Table.from_pylist(group) for group in groups.values()]
