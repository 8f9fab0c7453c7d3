"""SQL about one run: a condition, an expression, or a query for labels. It sees that run, unless it names others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import polars as pl

from ..catalog.database import connect, connect_apart, quote_name, seal
from ..catalog.parsing import Parsed, parse, with_names_quoted
from ..catalog.query import UnknownColumn, compute, keep_where, run_query
from ..schemas.tables import RUN_TABLES
from ..system.errors import InputError
from ..system.inputs import Inputs, note
from ..tasks.readers.structures import from_polars
from .catalog import Catalog
from .contents import Contents
from .labels.added import ALL_MARKS, KIND, Added

__all__ = ["Access", "RunSql", "UnknownColumn", "quote_name"]
T = TypeVar("T")
EXPRESSIONS = "select\n{}\nfrom _samples"


class Access(Enum):
    FILES = "the catalog, and any file: for what a user gives to `label`"
    CATALOG = "the catalog alone"
    OWN_TABLES = (
        "the run's own three tables alone: for SQL that comes out of a store, which may be a stranger's"
    )


@dataclass(frozen=True)
class RunSql:
    """It notes the labels, runs and results that the SQL reads."""

    store: Catalog
    run: str
    run_id: str
    added: Added
    tables: Callable[[str], pl.DataFrame]
    """The run's `examples`, `tokens` or `marks`."""
    columns: Callable[..., list[str]]
    """Those of some of these."""
    access: Access = Access.CATALOG

    def look_for(self, *names: str) -> None:
        note(Inputs({self.run: self.run_id}, {self.run: self.added.digests_of(names)}))

    def matches(self, frame: pl.DataFrame, condition: str) -> pl.Series:
        """For each line of `frame`, whether a condition holds."""
        return self._on_lines(keep_where, frame, condition)

    def evaluate(self, frame: pl.DataFrame, expressions: str) -> pl.DataFrame:
        """Likewise, the values of some expressions, with the types that labels have."""
        return from_polars(self._on_lines(compute, frame, expressions)).frame

    def query(self, query: str) -> pl.DataFrame:
        query = with_names_quoted(query, self.columns(*RUN_TABLES))

        def read() -> pl.DataFrame:
            with self._connect(parse(query)) as connection:
                return run_query(connection, query, self.store.contents().names)

        return self.store.steadily(read)

    def quoted(self, expressions: str) -> str:
        return with_names_quoted(expressions, self.columns(*RUN_TABLES), EXPRESSIONS)

    def connect(self, expressions: str, paths: Iterable[Path] = ()) -> duckdb.DuckDBPyConnection:
        """With the tables that their subqueries name. The caller can read `paths` too."""
        return self._connect(parse(EXPRESSIONS.format(expressions)), paths)

    def _on_lines(self, run: Callable[[Any, pl.DataFrame, str], T], frame: pl.DataFrame, sql: str) -> T:
        lines, sql = frame.with_columns(run=pl.lit(self.run)), self.quoted(sql)

        def read() -> T:
            with self.connect(sql) as connection:
                return run(connection, lines, sql)

        return self.store.steadily(read)

    def _connect(self, parsed: Parsed, paths: Iterable[Path] = ()) -> duckdb.DuckDBPyConnection:
        named = parsed.tables - {"_samples"}
        if parsed.files and self.access is not Access.FILES:
            raise InputError(self._refusal(f"the file {min(parsed.files)}"))
        if parsed.tables & {"_samples", *RUN_TABLES}:
            self._note(parsed, self.run, self.run_id, self.added, lambda: self.columns(*RUN_TABLES))
        if self.access is Access.OWN_TABLES:
            return self._connect_apart(parsed)
        tables = self._contents(parsed).tables(named) if named else {}
        connection = connect(tables)
        if self.access is not Access.FILES:
            seal(
                connection,
                [*paths, *(each for pieces in tables.values() for each in pieces if isinstance(each, Path))],
            )
        return connection

    def _connect_apart(self, parsed: Parsed) -> duckdb.DuckDBPyConnection:
        if parsed.any_run or parsed.runs - {self.run}:
            raise InputError(self._refusal("another run"))
        own = {
            name: self.tables(name).with_columns(run=pl.lit(self.run))
            for name in parsed.tables & {*RUN_TABLES}
        }
        return connect_apart({name: table.to_arrow() for name, table in own.items()})

    def _refusal(self, what: str) -> str:
        if self.access is Access.OWN_TABLES:
            return f"SQL that is saved in a store can read only its run's own tables, and this reads {what}."
        return f"A condition or an expression cannot read {what}. Add what you need from it with `label`."

    def _contents(self, parsed: Parsed) -> Contents:
        """That part of the catalog which the SQL sees."""
        store = self.store
        others = (set(store.runs) if parsed.any_run else parsed.runs & set(store.runs)) - {self.run}
        runs = [store.run_files(name) for name in sorted({self.run, *others})]
        currency = store.currency(runs)
        contents = Contents(runs, store.analyses(runs, currency), currency)
        if others and (silent := parsed.silent_on_runs & set(contents.names)):
            raise InputError(
                f"This names the run {min(others)!r}, so each of its subqueries has to say which runs it means, and "
                f"one on {min(silent)} does not. Add a condition such as: run = '{self.run}'"
            )
        for run in (each for each in runs if each.name != self.run and each.manifest.complete):
            added = currency.added(run.name)
            self._note(
                parsed,
                run.name,
                run.id,
                added,
                lambda added=added, run=run: [*added.digests, *run.own_columns()],
            )
        results = [
            saved
            for saved in contents.analyses
            if saved.record.kind != KIND and parsed.tables & {*saved.table_names, "analyses", "findings"}
        ]
        for saved in [each for each in results if each.record.id in parsed.texts] or results:
            note(saved.as_read(currency.read_by(saved)))
        return contents

    @staticmethod
    def _note(parsed: Parsed, run: str, run_id: str, added: Added, columns: Callable[[], list[str]]) -> None:
        names = [*parsed.columns - {"run"}, *(columns() if parsed.every_column else ())]
        note(
            Inputs(
                {run: run_id}, {run: added.digests_of([*names, *[ALL_MARKS] * ("marks" in parsed.tables)])}
            )
        )
