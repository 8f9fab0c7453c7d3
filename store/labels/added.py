"""Which of the saved labels and marks hold now, and what they add to a run's tables."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import polars as pl

from ...schemas.manifest import LabelSummary, Manifest
from ...schemas.spelling import AnswerRules
from ...schemas.tables import SCORED
from ...system.atomic import digest_json
from ...system.errors import DamageError
from ..disk.results import Saved

KIND, PLACES = "label", "label_places"
MARK = "mark:"
"""Goes before a mark's name, where marks and labels are listed together."""
SITE = "site:"
"""Likewise, before that of a site."""
KEYS = {
    "examples": ["example_id"],
    "tokens": ["example_id", "position"],
    "marks": ["example_id", "position", "mark", "_nth"],
}
ALL_LABELS, ALL_MARKS = "*", MARK + "*"
"""What a result has read if it chose among all there were."""
WITHDRAWN = "withdrawn"
JOINS = "*joins"
"""What a result has read if it spelled answers. Its digest is empty unless `rescore` has changed how."""
RESCORED = "answer_logprob"
"""Each record of `rescore` holds this, and no other record does."""


def shown(name: str) -> str:
    """A label's or a mark's name in a sentence."""
    special = {ALL_LABELS: "the set of labels", ALL_MARKS: "the set of marks", JOINS: "the join of answers"}
    if name.startswith((MARK, SITE)):
        return f"the {name.replace(':', ' ', 1)}"
    return special.get(name, f"the label {name}")


def among_all(name: str) -> str | None:
    """What a result has read if it chose this among all of its kind. None chooses a site so."""
    return None if name.startswith(SITE) else ALL_MARKS if name.startswith(MARK) else ALL_LABELS


def keyed(table: pl.DataFrame, name: str) -> pl.DataFrame:
    """With all the columns of its key. Two words that end in one token are two lines of `marks`."""
    return table.with_columns(_nth=pl.int_range(pl.len()).over(KEYS[name][:-1])) if name == "marks" else table


class Added:
    """What the saved `label` results of one run add to it. Each lists the earlier ones that it replaces."""

    def __init__(
        self, records: Sequence[Saved] = (), stale: Mapping[str, str] = MappingProxyType({})
    ) -> None:
        """`stale` says, by its id, what has changed of all that a record was made from."""
        self.stale = dict(stale)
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
        alone = {name: next(iter(own.values())) for name, own in holders.items() if len(own) == 1}
        self.current = {name: each for name, each in alone.items() if each.record.id not in stale}
        self.withdrawn = {name: each for name, each in alone.items() if each.record.id in stale}
        self.rivals = {name: list(own.values()) for name, own in holders.items() if len(own) > 1}
        """Those that were set in two copies of the store, neither knowing of the other. They have no value."""
        self.digests = {name: "".join(sorted(own)) for name, own in holders.items()}
        for name, each in self.current.items():  # a mark that is set again loses its labels
            if each.record.summary["tables"][name] == "marks" and not name.startswith(MARK):
                self.digests[name] += "".join(later.record.id for later in self._replacing_marks(each))
        self.digests |= dict.fromkeys(self.withdrawn, WITHDRAWN)

    @property
    def description(self) -> str:
        """The latest that the user gave of the run."""
        given = [each.record.params for each in self.records if "description" in each.record.params]
        return str(given[-1]["description"]) if given else ""

    @property
    def sites(self) -> dict[str, Saved]:
        return {name.removeprefix(SITE): self.current[name] for name in self.labels_of("sites")}

    @property
    def in_tables(self) -> tuple[list[Any], dict[str, str]]:
        """Checksums of all that decides what `apply` does. A site is in no table."""
        records = (each.record for each in self.records)
        return (
            [each.files for each in records if "sites" not in each.summary["tables"].values()],
            {name: digest for name, digest in self.digests.items() if not name.startswith(SITE)},
        )

    def notes(self) -> list[str]:
        return [
            f"{name} was set in different ways by {' and '.join(each.record.id for each in rivals)}, neither after "
            "the other, so it is left out. Set it again, or delete one of those from analyses/."
            for name, rivals in self.rivals.items()
        ] + [self.withdrawal(name) for name in self.withdrawn]

    def withdrawal(self, name: str) -> str:
        record = self.withdrawn[name].record
        flag = "sql" if record.params.get("sql") else "mark"
        recipes = [record.params[flag]] if flag == "sql" else record.params.get(flag) or []
        command = shlex.join(["label", *(word for each in recipes for word in (f"--{flag}", str(each)))])
        return (
            f"{shown(name).replace('the', 'The', 1)} is withdrawn, since {self.stale[record.id]}, and it was made from "
            f"that. To drop it, delete analyses/{record.id}. To renew it: {command}"
        )

    def digest(self, name: str) -> str:
        """Of a label or a mark in any letter case, as SQL takes it. It is empty if none of that name was added."""
        if name == JOINS:
            return (
                LabelSummary(**self.current[RESCORED].record.summary).joins
                if RESCORED in self.current
                else ""
            )
        if name in (ALL_LABELS, ALL_MARKS):
            own = {key: value for key, value in self.digests.items() if among_all(key) == name}
            return digest_json(own) if own else ""
        return "".join(sorted(value for key, value in self.digests.items() if key.lower() == name.lower()))

    def digests_of(self, names: Iterable[str]) -> dict[str, str]:
        return {name.lower(): self.digest(name) for name in names}

    def was_set_once(self, name: str) -> bool:
        """Whether it has never had another value, the run's own included."""
        own = [each.record.summary for each in self.records if name in each.record.summary["holds"]]
        return len(own) == 1 and name not in own[0]["in_place_of_own"]

    def labels_of(self, table: str) -> list[str]:
        """The added labels of `examples`, `tokens` or `marks`; or the added `sites`."""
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
        # Two copies of a store may have been rescored in different ways, and then the run's own scores are left.
        table = table.drop(
            each for each in order if each in (self.current if each in SCORED else self.digests)
        )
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

    def _replacing_marks(self, saved: Saved) -> list[Saved]:
        def replaces(summary: dict[str, Any]) -> bool:
            sets_marks = any(name.startswith(MARK) for name in summary["holds"])
            return sets_marks and bool(summary["replaces"] or summary["in_place_of_own"])

        return [
            each for each in self.records[self.records.index(saved) + 1 :] if replaces(each.record.summary)
        ]

    def _marks_after(self, saved: Saved) -> pl.Series:
        """The marks that were set later, which an earlier label does not describe."""
        later = self.records[self.records.index(saved) + 1 :]
        names = [
            name.removeprefix(MARK) for each in later for name in self._held_by(each) if name.startswith(MARK)
        ]
        return pl.Series(names, dtype=pl.String).implode()

    def _held_by(self, saved: Saved) -> list[str]:
        return [name for name in saved.record.summary["holds"] if self.current.get(name) is saved]


def rules_in(manifest: Manifest, added: Added) -> AnswerRules | None:
    """Those of `rescore`, or else of extraction, if that recorded any."""
    saved = added.current.get(RESCORED)
    return LabelSummary(**saved.record.summary).answers if saved else manifest.task.answers


def _read(saved: Saved, table: str, skip_damaged: bool) -> pl.DataFrame | None:
    try:
        return saved.table(table).drop("run", "analysis_id")
    except DamageError:
        if skip_damaged:
            return None
        raise
