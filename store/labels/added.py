"""Which of the saved labels and marks hold now, and which results rest on ones that do not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from ...schemas.manifest import Analysis
from ...system.errors import DamageError
from ..disk.results import Saved

KIND, PLACES = "label", "label_places"
MARK = "mark:"
"""Goes before a mark's name, where marks and labels are listed together."""
KEYS = {
    "examples": ["example_id"],
    "tokens": ["example_id", "position"],
    "marks": ["example_id", "position", "mark", "_nth"],
}
NO_LABELS = ("run", "kind", "cv", "site", "sites", "layers", "match", "method", "mode", "prompt", "system")
"""The parameters of results whose words never name a label or a mark."""


def keyed(table: pl.DataFrame, name: str) -> pl.DataFrame:
    """With all the columns of its key. Two words that end in one token are two lines of `marks`."""
    return table.with_columns(_nth=pl.int_range(pl.len()).over(KEYS[name][:-1])) if name == "marks" else table


def mentioned(params: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of some labels and marks that a result's parameters name, alone or in SQL."""
    texts = [str(value) for name, value in params.items() if name not in NO_LABELS and value is not None]
    text = "\n".join(each if each.count("'") % 2 else re.sub(r"'[^']*'", "", each) for each in texts)
    return [
        name
        for name in names
        if name in texts
        or re.search(rf"(?<!\w){re.escape(name.removeprefix(MARK))}(?!\w)", text, re.IGNORECASE)
    ]


class Added:
    """What the saved `label` results of one run add to it. Each lists the earlier ones that it replaces."""

    def __init__(self, records: Sequence[Saved] = ()) -> None:
        self.records = sorted(records, key=lambda each: (each.record.summary["number"], each.record.id))
        replaced = {
            (earlier, name)
            for each in self.records
            for earlier in each.record.summary["replaces"]
            for name in each.record.summary["holds"]
        }
        holders: dict[str, dict[str, Saved]] = defaultdict(dict)
        for each in self.records:
            for name, digest in each.record.summary["holds"].items():
                if (each.record.id, name) not in replaced:
                    holders[name][digest] = each
        self.current = {name: next(iter(own.values())) for name, own in holders.items() if len(own) == 1}
        self.rivals = {name: list(own.values()) for name, own in holders.items() if len(own) > 1}
        """Those that were set in two copies of the store, neither knowing of the other. They have no value."""
        self.digests = {name: "".join(sorted(own)) for name, own in holders.items()}

    def notes(self) -> list[str]:
        return [
            f"{name} was set in different ways by {' and '.join(each.record.id for each in rivals)}, neither after "
            "the other, so it is left out. Set it again with `label`, or delete one of those from analyses/."
            for name, rivals in self.rivals.items()
        ]

    def holds_for(self, record: Analysis) -> bool:
        """Whether the labels and marks that a result used are still as it found them."""
        used = record.labels
        if used is None:  # it is from before any could be added, and so used the run's own
            own = {name for each in self.records for name in each.record.summary["in_place_of_own"]}
            used = dict.fromkeys(mentioned(record.params, own), "")
        return all(self.digests.get(name, "") == digest for name, digest in used.items())

    def labels_of(self, table: str) -> list[str]:
        """The added labels of `examples`, `tokens` or `marks`."""
        return [
            name
            for name, saved in self.current.items()
            if saved.record.summary["tables"][name] == table and not name.startswith(MARK)
        ]

    def touches(self, table: str, columns: Iterable[str]) -> bool:
        """Whether one of the run's tables, which has these columns, is other than it was extracted."""
        own = bool(self.labels_of(table))
        marks = table == "marks" and any(name.startswith(MARK) for name in self.digests)
        return own or marks or any(column in self.digests for column in columns)

    def apply(self, name: str, table: pl.DataFrame, skip_damaged: bool = False) -> pl.DataFrame:
        """One of the run's own tables, with what was added. A label that is replaced keeps its place."""
        if not self.touches(name, table.columns):
            return table
        order = list(table.columns)
        table = table.drop(column for column in order if column in self.digests)
        if name == "marks":
            gone = [each.removeprefix(MARK) for each in self.digests if each.startswith(MARK)]
            table = table.filter(~pl.col("mark").is_in(pl.Series(gone, dtype=pl.String).implode()))
        for saved in self.records if name == "marks" else ():
            marks = [each.removeprefix(MARK) for each in self._held_by(saved) if each.startswith(MARK)]
            if marks and (places := _read(saved, PLACES, skip_damaged)) is not None:
                table = pl.concat([table, places.filter(pl.col("mark").is_in(marks))], how="diagonal")
                table = table.sort("example_id", maintain_order=True)
        table = keyed(table, name)
        for saved in self.records:
            labels = [each for each in self._held_by(saved) if each in self.labels_of(name)]
            if labels and (values := _read(saved, f"{KIND}_{name}", skip_damaged)) is not None:
                values = values.select(*KEYS[name], *labels)
                if name == "marks":
                    values = values.filter(~pl.col("mark").is_in(self._marks_after(saved)))
                table = table.join(values, on=KEYS[name], how="left", maintain_order="left")
        columns = dict.fromkeys([*order, *table.columns])
        return table.select(column for column in columns if column in table.columns and column != "_nth")

    def _marks_after(self, saved: Saved) -> pl.Series:
        """The marks that were set later, which an earlier label does not describe."""
        later = self.records[self.records.index(saved) + 1 :]
        names = [
            name.removeprefix(MARK) for each in later for name in self._held_by(each) if name.startswith(MARK)
        ]
        return pl.Series(names, dtype=pl.String).implode()

    def _held_by(self, saved: Saved) -> list[str]:
        return [name for name in saved.record.summary["holds"] if self.current.get(name) is saved]


def _read(saved: Saved, table: str, skip_damaged: bool) -> pl.DataFrame | None:
    try:
        return saved.table(table).drop("run", "analysis_id")
    except DamageError:
        if skip_damaged:
            return None
        raise
