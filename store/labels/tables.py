"""A run's three tables, with the labels that were added and those that an analysis derives."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import polars as pl
import pyarrow.parquet as pq

from ...schemas.manifest import Manifest
from ...system.atomic import digest
from ...system.errors import InputError
from ...system.forks import require_unforked
from ...system.inputs import Inputs, note, recording
from ...system.memory import BYTES_PER_CELL, FEWER, SMALLER_RUN, require_memory
from ...system.terminal import caution
from ..catalog import Catalog
from ..disk.folder import Folder
from ..disk.layout import TOKENIZER
from ..disk.run_files import RunFiles
from ..outdated import Outdated
from ..run_sql import Access, RunSql
from .added import KEYS, MARK, Added
from .expressions import derive

if TYPE_CHECKING:
    from tokenizers import Tokenizer

HELD_TOKENS = 2**21
"""A larger run's `tokens` and `examples` are read a piece at a time, where that can be done."""
PIECE_LINES = {"tokens": 2**18, "marks": 2**18, "examples": 2**11}


def digest_of(frame: pl.DataFrame) -> str:
    return digest(f"{frame.dtypes}{frame.write_ndjson()}".encode())


class Derived(NamedTuple):
    """A label that lasts for one analysis."""

    table: str
    values: pl.Series
    read: Inputs


class LabelledRun(RunFiles):
    """It sees the labels as they were when it first read them, until it is refreshed."""

    def __init__(self, store: Catalog, folder: Folder, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self.store, self.kind = store, manifest.kind
        self.labels_of = manifest
        """The run whose added labels it has: its own, or the one that it is a control for."""
        self.derived: dict[str, Derived] = {}
        self._own: dict[str, pl.DataFrame] = {}
        self._tables: dict[str, pl.DataFrame] = {}
        self.only: pl.DataFrame | None = None
        """The `example_id`s that it is `narrowed` to."""

    @property
    def examples(self) -> pl.DataFrame:
        return self.table("examples")

    @property
    def tokens(self) -> pl.DataFrame:
        return self.table("tokens")

    @property
    def marks(self) -> pl.DataFrame:
        return self.table("marks")

    @property
    def mark_names(self) -> list[str]:
        return self.marks["mark"].unique(maintain_order=True).to_list()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        if not self.kind.has_tokenizer:
            raise InputError(f"The run {self.name!r} is of a toy model, which has no tokens to decode.")
        return Tokenizer.from_buffer(self.read(TOKENIZER))

    @cached_property
    def additions(self) -> Added:
        added = self.store.added_to(self)
        for text in [*added.notes(), *Outdated(self, added).notes(self.store)]:
            caution(text)
        return added

    def own_table(self, name: str) -> pl.DataFrame:
        """As it was extracted."""
        require_unforked()
        if name not in self._own:
            if name == "tokens":
                count = self.manifest.layout.n_tokens
                require_memory(
                    6 * BYTES_PER_CELL * count, f"All {count:,} tokens of {self.name!r}", SMALLER_RUN
                )
            self._own[name] = pl.read_parquet(self.read(f"tables/{name}.parquet")).drop("run")
        return self._own[name]

    def table(self, name: str) -> pl.DataFrame:
        own = self.own_table(name)
        if name not in self._tables:
            derived = [each.values for each in self.derived.values() if each.table == name]
            lines = self.additions.apply(name, own)
            self._tables[name] = (lines if self.only is None else _among(lines, self.only)).hstack(derived)
        return self._tables[name]

    def _unheld(self, name: str) -> Path | None:
        """The file of a table that is too large to hold without need."""
        require_unforked()
        if name in self._own or name == "marks" or self.manifest.layout.n_tokens <= HELD_TOKENS:
            return None
        if any(each.table == name for each in self.derived.values()):
            return None
        return self.checked(f"tables/{name}.parquet")

    def large_file(self, name: str) -> Path | None:
        """That file, unless it lacks some labels."""
        path = self._unheld(name)
        return None if not path or self.additions.touches(name, pq.read_schema(path).names) else path

    def pieces(self, name: str) -> Iterator[pl.DataFrame]:
        """A table in order, some whole examples at a time."""
        if path := self.large_file(name):
            return _pieces(path, PIECE_LINES[name])
        if name == "examples" and (path := self._unheld(name)):
            return self._labelled_examples(path)
        return iter([self.table(name)])

    def _labelled_examples(self, path: Path) -> Iterator[pl.DataFrame]:
        """The added labels are held whole, and the texts are not."""
        ids = pl.DataFrame(pq.read_table(path, columns=["example_id"]))
        added, columns = self.additions.apply("examples", ids), self.columns("examples")
        for piece in _pieces(path, PIECE_LINES["examples"]):
            yield piece.with_columns(added.head(piece.height)).select(columns)
            added = added.slice(piece.height)

    def columns(self, *names: str) -> list[str]:
        return [column for name in names for column in self._header(name).columns]

    def _header(self, name: str) -> pl.DataFrame:
        """A table's columns, without reading one that is not held."""
        if not (path := self._unheld(name)):
            return self.table(name)
        if (key := f"{name} header") not in self._tables:
            self._tables[key] = self.additions.apply(
                name, pl.DataFrame(pq.read_schema(path).empty_table()).drop("run")
            )
        return self._tables[key]

    def lines_of(self, name: str, example_ids: Iterable[int]) -> pl.DataFrame:
        """Those of a table that belong to some examples."""
        return gather(self.pieces(name), pl.DataFrame([pl.Series("example_id", example_ids, pl.Int64)]))

    def narrowed(self, example_ids: Iterable[int]) -> Self:
        """The run as if it had only these examples. Narrow it before `deriving`."""
        run, only = copy(self), pl.DataFrame([pl.Series("example_id", example_ids, pl.Int64)])
        run.only, run._own, run._tables = only, {}, {}
        for name in KEYS:
            run._own[name] = gather(_pieces(self.checked(f"tables/{name}.parquet"), PIECE_LINES[name]), only)
        return run

    def scoped_sql(self, access: Access = Access.CATALOG) -> RunSql:
        lender = self.labels_of
        return RunSql(self.store, lender.name, lender.id, self.additions, self.table, self.columns, access)

    def look_for(self, *names: str | None) -> None:
        """Note that the work at hand reads this run, and depends on these labels, or on their absence."""
        note(Inputs({self.name: self.id}))
        self.scoped_sql().look_for(*filter(None, names))
        for name in self.derived.keys() & names:
            note(self.derived[name].read)

    def look_for_marks(self, names: Iterable[str]) -> None:
        self.look_for(*(MARK + name for name in names))

    def require_current(self) -> None:
        self.require_id(self.store.run_files(self.name).id if self.name in self.store.runs else None)

    def refresh(self) -> None:
        """Take in the labels as they are now. It raises if the run itself has been replaced."""
        self.require_current()
        if "additions" in vars(self) and not self.derived and self.labels_of.name == self.name:
            known, now = self.additions, self.store.added_to(self)
            if (known.digests, known.records) != (now.digests, now.records):
                self.forget_labels()

    def forget_labels(self) -> None:
        vars(self).pop("additions", None)
        self._tables = {}

    def deriving(self, labels: Iterable[str], access: Access = Access.CATALOG) -> Self:
        """The run in which each of these that is an expression or a nested field is a label of that name."""
        found = {}
        for text in labels:
            self.look_for(text)
            with recording() as read:
                if own := derive(self.scoped_sql(access), text):
                    found[text] = Derived(*own, read)
        return self.with_derived(found)

    def with_derived(self, labels: Mapping[str, Derived]) -> Self:
        if not labels:
            return self
        run = copy(self)
        run.derived, run._tables = {**self.derived, **labels}, {}
        return run

    def labelled_like(self, other: "LabelledRun") -> Self:
        """With the labels of another run of the same examples and tokens."""
        run = copy(self)
        run.labels_of, run.derived, run._tables = other.labels_of, other.derived, {}
        run.additions = other.additions
        run.look_for()
        return run


def _pieces(path: Path, size: int) -> Iterator[pl.DataFrame]:
    left = []
    with pq.ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(size, use_threads=False):
            lines = pl.concat([*left, pl.DataFrame(batch).drop("run")])
            whole = lines["example_id"].search_sorted(lines["example_id"][-1], "left")
            left = [lines[whole:]]
            if whole:
                yield lines[:whole]
    yield from left


def _among(lines: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
    return lines.join(keys, on=keys.columns, how="semi", maintain_order="left")


def gather(pieces: Iterable[pl.DataFrame], keys: pl.DataFrame | None) -> pl.DataFrame:
    """The lines of some pieces that have these keys, which begin with `example_id`; or with None, all."""
    found, count = [], 0
    for piece in pieces:
        if keys is not None:
            own = piece["example_id"]
            near = keys.filter(pl.col("example_id").is_between(own.min(), own.max()))
            # The chosen texts are copied, since they would keep all of their piece in memory.
            piece = _among(piece, near).with_columns(pl.col(pl.String) + "")
        if piece.height or not found:
            found.append(piece)
        count += piece.height
        require_memory(BYTES_PER_CELL * piece.width * count, f"{count:,} lines and more", FEWER)
    return pl.concat(found)
