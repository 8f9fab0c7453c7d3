"""Commands that read or move a store."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from .. import store as api
from . import options as o
from .options import flag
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


Repo = Annotated[str, Argument(help="user/name on the Hub, or s3://bucket/path.")]


def push(
    store: o.Store,
    repo: Repo,
    public: Annotated[bool, flag("Let anyone read it. A new repo is private otherwise.", "--public")] = False,
    with_readout: Annotated[
        bool, flag("Include the readout, which is part of the weights.", "--with-readout")
    ] = False,
    license: Annotated[
        str | None, flag("The licence for the card, such as cc-by-4.0. Default: as it was.")
    ] = None,
    dry_run: Annotated[bool, flag("List the files and their sizes, and send nothing.", "--dry-run")] = False,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Publish a store on the Hugging Face Hub or on S3."""
    files = api.push(api.open_store(store, results=results), **o.arguments(locals()))
    if dry_run or format != "table":
        print_table(files, format)


def pull(
    repo: Repo,
    out: Annotated[Path, flag("The store to create or add to.")],
    run: Annotated[str | None, flag("Only these runs.", metavar="NAMES")] = None,
    layers: o.Layers = None,
    revision: o.Revision = None,
) -> None:
    """Download a published store, or part of one."""
    print(api.pull(**locals()))


def export(
    store: o.Store,
    out: Annotated[Path, flag("A .parquet or .safetensors file, or a folder for a dataset.")],
    run: o.Run = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    at: o.At = "last",
    where: o.Where = None,
    to: Annotated[str | None, flag("parquet, safetensors or dataset. Default: by the suffix.")] = None,
    overwrite: Annotated[bool, flag("Replace an earlier export.", "--overwrite")] = False,
    results: o.Results = None,
) -> None:
    """Write sites with their labels, for other tools."""
    api.export(api.open_store(store, results=results).run(run), **o.arguments(locals()))
    print(out)
