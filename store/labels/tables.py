"""A run's three tables, with the labels that were added and those that an analysis derives."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Self

import polars as pl

from ...schemas.manifest import Manifest
from ...system.atomic import digest
from ...system.errors import InputError
from ...system.forks import require_unforked
from ...system.terminal import caution
from ..catalog import Catalog
from ..disk.folder import Folder
from ..disk.layout import TOKENIZER
from ..disk.run_files import RunFiles
from .added import KEYS, MARK, Added
from .expressions import derive

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def digest_of(frame: pl.DataFrame) -> str:
    return digest(f"{frame.dtypes}{frame.write_ndjson()}".encode())


class LabelledRun(RunFiles):
    """It sees the labels as they were when it first read them, until it is refreshed."""

    def __init__(self, store: Catalog, folder: Folder, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self.store, self.kind = store, manifest.kind
        self.labels_of = self.name
        """The run whose added labels it has: its own, or those of the run that it is a control for."""
        self.derived: dict[str, tuple[str, pl.Series]] = {}
        """For an expression, the table that it is of and its values."""
        self._own: dict[str, pl.DataFrame] = {}
        self._tables: dict[str, pl.DataFrame] = {}

    @property
    def examples(self) -> pl.DataFrame:
        return self.table("examples")

    @property
    def tokens(self) -> pl.DataFrame:
        return self.table("tokens")

    @property
    def marks(self) -> pl.DataFrame:
        return self.table("marks")

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        if not self.kind.has_tokenizer:
            raise InputError(f"The run {self.name!r} is of a toy model, which has no tokens to decode.")
        return Tokenizer.from_buffer(self.read(TOKENIZER))

    @cached_property
    def additions(self) -> Added:
        added = self.store.added_to(self)
        for note in added.notes():
            caution(note)
        return added

    def own_table(self, name: str) -> pl.DataFrame:
        """As it was extracted."""
        require_unforked()
        if name not in self._own:
            self._own[name] = pl.read_parquet(self.read(f"tables/{name}.parquet")).drop("run")
        return self._own[name]

    def table(self, name: str) -> pl.DataFrame:
        own = self.own_table(name)
        if name not in self._tables:
            derived = [values for table, values in self.derived.values() if table == name]
            self._tables[name] = self.additions.apply(name, own).hstack(derived)
        return self._tables[name]

    def label_names(self) -> list[str]:
        """Those of the stored labels and marks, as `Added` has them."""
        columns = [name for table in KEYS for name in self.table(table).columns if name not in self.derived]
        return [*columns, *(MARK + name for name in self.marks["mark"].unique(maintain_order=True))]

    def refresh_labels(self) -> None:
        """Take in what has been added since, here or elsewhere."""
        if "additions" in vars(self) and not self.derived and self.labels_of == self.name:
            known = [each.record.id for each in self.additions.records]
            if known != [each.record.id for each in self.store.added_to(self).records]:
                self.forget_labels()

    def forget_labels(self) -> None:
        vars(self).pop("additions", None)
        self._tables = {}

    def deriving(self, labels: Iterable[str]) -> Self:
        """The run in which each of these that is an expression or a nested field is a label of that name."""
        found = {text: own for text in labels if (own := derive(self.store, self.name, self.table, text))}
        if not found:
            return self
        run = copy(self)
        run.derived, run._tables = self.derived | found, {}
        return run

    def labelled_like(self, other: "LabelledRun") -> Self:
        """With the labels of another run of the same examples and tokens."""
        run = copy(self)
        run.labels_of, run.derived, run._tables = other.labels_of, other.derived, {}
        run.additions = other.additions
        return run
