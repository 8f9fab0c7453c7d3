"""Choosing among all of a run's tokens. DuckDB filters their files, so they need not fit in memory."""

from collections.abc import Iterator

import polars as pl

from ..catalog.database import mentioned, quote_name, quote_text, source
from ..catalog.query import lines_where, named_in
from .labels.added import KEYS
from .labels.expressions import NEXT_TOKEN, lacks_next_token
from .labels.tables import LabelledRun

FOLLOWING = "lead(token) over (partition by example_id order by position)"

FRUGAL = "set memory_limit = '256MB'; set threads = 2"
"""What does not fit goes through temporary files."""


def stored_tokens(
    run: LabelledRun, where: str | None, wanted: list[str], order: str = ""
) -> Iterator[pl.DataFrame]:
    """Some columns of the tokens that have rows and meet a condition, a batch at a time."""
    sql, own, others = run.scoped_sql(), run.columns("tokens"), run.columns("examples")
    condition = "true" if where is None else sql.quoted(where)
    follows = run.kind.has_tokenizer and lacks_next_token(run.columns(*KEYS))
    # A column that both tables have is named as in an index.
    renamed = {f"{name}_right" if name in own else name: name for name in others[1:]}
    needed = named_in(condition, renamed)
    files = {name: run.large_file(name) for name in ("tokens", "examples")}
    with sql.connect(condition, filter(None, files.values())) as connection:
        if not mentioned(condition, ["from"]):
            connection.execute(FRUGAL)

        def table(name: str, columns: list[str]) -> str:
            piece = files[name] or pl.concat(each[columns] for each in run.pieces(name)).to_arrow()
            return source(connection, piece)

        kept = list(dict.fromkeys([*KEYS["tokens"], "row_id", "token", *wanted, *named_in(condition, own)]))
        columns = [*map(quote_name, kept), f"{quote_text(run.name)} as run"]
        if follows and named_in(condition, [NEXT_TOKEN]):
            columns.append(f"{FOLLOWING} as {NEXT_TOKEN}")
        query = f"from (select {', '.join(columns)} from {table('tokens', kept)})"
        if needed:
            labels = ", ".join(f"{quote_name(renamed[name])} as {quote_name(name)}" for name in needed)
            examples = table("examples", ["example_id", *map(renamed.__getitem__, needed)])
            query += f" join (select example_id, {labels} from {examples}) using (example_id)"
        query += " where row_id is not null"
        if mentioned(condition, ["over"]):
            query += " order by example_id, position"
        connection.execute(f"create view _samples as {query}")
        listed = [*own, *[NEXT_TOKEN] * follows, *renamed, "run"]
        yield from lines_where(connection, condition, wanted, order, listed)


def token_columns_in(run: LabelledRun, where: str | None) -> set[str]:
    """Those that a condition names, of all that can differ within an example."""
    own = {*run.columns("tokens", "marks"), NEXT_TOKEN} - {"example_id"}
    return set(named_in(run.scoped_sql().quoted(where), own)) if where else set()
