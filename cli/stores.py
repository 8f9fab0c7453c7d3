"""Commands that read or move a store."""

from typing import Annotated

from typer import Argument

from .. import store as api
from . import options as o
from .output import print_records, print_table


def info(store: o.Store, results: o.Results = None, format: o.Format = "table") -> None:
    """Describe each run of a store."""
    frame = api.info(api.open_store(store, results=results))
    if format == "table":
        print_records(frame)
    else:
        print_table(frame, format)


def sql(
    store: o.Store,
    query: Annotated[str, Argument(help="A query in DuckDB's SQL.")],
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Query a store's catalog."""
    print_table(api.sql(api.open_store(store, results=results), query), format)


def verify(store: o.Store, results: o.Results = None, format: o.Format = "table") -> None:
    """Check every file of a store against its checksum."""
    print_table(api.verify(api.open_store(store, results=results)), format)
