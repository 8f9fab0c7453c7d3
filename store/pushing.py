"""`push`: publish a store on the Hugging Face Hub or on S3."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from ..catalog.files import write_sealed
from ..schemas.errors import InputError, StoreError
from ..schemas.manifest import FORMAT
from .card import write_card
from .console import format_bytes, progress, say, track
from .index import INDEX, Records, lay_out, read_index
from .layout import MANIFEST, OMITTED, ensure_file, group_json
from .remotes import open_remote
from .results import RECORD
from .runs import Run
from .stores import Store, StoreLike, open_store

FILES_AT_ONCE = 200
BYTES_AT_ONCE = 5e9
MAX_FILES = 100_000
OURS = ("runs/", "analyses/", "catalog/")


def push(
    store: StoreLike,
    repo: str,
    *,
    public: bool = False,
    with_readout: bool = False,
    license: str | None = None,
    dry_run: bool = False,
) -> pl.DataFrame:
    """Publish the finished runs and their results, and return each file with whether it was sent.

    Only what differs is sent, and the index goes last. What the repo holds and this store lacks is kept.
    `dry_run` lists the files without contacting anyone.
    """
    store, remote = open_store(store), open_remote(repo)
    if "@" in remote.url and remote.url.startswith("hf://"):
        raise InputError("A push goes to the repo's main branch. Leave out the @revision.")
    runs = [store.run(name) for name in store.runs]
    if not runs:
        raise StoreError(f"{store} has no runs to push.")
    files, records = _own_files(store, runs, with_readout)
    there, published = {}, {}
    if not dry_run:
        remote.prepare(public)
        there = remote.listing()
        published = read_index(remote) if INDEX in there else {}
        if not published and (foreign := [name for name in there if not _is_ours(name)]):
            raise StoreError(
                f"{remote.url} holds other things, such as {foreign[0]}. Choose a new or empty place."
            )

    with tempfile.TemporaryDirectory() as folder:
        card = ""
        if "README.md" in there:
            remote.download("README.md", Path(folder, "README.md"))
            card = Path(folder, "README.md").read_text("utf-8", "replace")
        records = _merge(published, records, runs, with_readout, Path(folder))
        last = _describe(store, records, Path(folder, "store"), remote.url, license, card)
        if len(files) + len(last) > MAX_FILES and remote.url.startswith("hf://"):
            raise StoreError(
                f"The store has {len(files):,} files, and a Hub repo should hold under "
                f"{MAX_FILES:,}. Push fewer runs to each."
            )
        wanted = files | last
        changed = {
            name: path
            for name, path in track(list(wanted.items()), "Comparing")
            if name not in there or not there[name](path)
        }
        table = pl.DataFrame(
            {
                "path": list(wanted),
                "bytes": [path.stat().st_size for path in wanted.values()],
                "sent": [name in changed and not dry_run for name in wanted],
            }
        )
        size = sum(path.stat().st_size for path in changed.values())
        say(
            f"{'Would send' if dry_run else 'Sending'} {len(changed):,} of {len(wanted):,} files "
            f"({format_bytes(size)}) to {remote.url}."
        )
        if not dry_run:
            with progress("Pushing", size) as advance:
                for batch in _batches({name: path for name, path in changed.items() if name in files}):
                    remote.send(batch)
                    advance(sum(path.stat().st_size for path in batch.values()))
            replaced = tuple(
                {name.rpartition("/")[0] + "/" for name in published}
                - {name.rpartition("/")[0] + "/" for name in records}
            )
            stale = [
                name
                for name in there
                if name.startswith(replaced) or (name in published and name not in records)
            ]
            if (final := {name: path for name, path in changed.items() if name in last}) or stale:
                remote.send(final, stale)
    return table


def _is_ours(name: str) -> bool:
    return name.startswith(OURS) or name in (".gitattributes", "README.md", "zarr.json")


def _own_files(store: Store, runs: list[Run], with_readout: bool) -> tuple[dict[str, Path], Records]:
    """Only what a record lists goes up, and only once it has been found whole."""
    listed, records = [], {}
    for run in runs:
        if with_readout:
            run.require_readout()
        listed += [(run.folder, *item) for item in run.files(readout=with_readout).items()]
        records[run.folder.prefix + MANIFEST] = run.folder.path(MANIFEST).read_text()
    for saved in store.analyses(runs):
        if not saved.record.summary.get("provisional"):
            listed += [(saved.folder, *item) for item in saved.record.files.items()]
            records[saved.folder.prefix + RECORD] = saved.folder.path(RECORD).read_text()
    return {
        folder.prefix + name: folder.checked(name, checksum)
        for folder, name, checksum in track(listed, "Checking")
    }, records


def _merge(published: Records, own: Records, runs: list[Run], with_readout: bool, scratch: Path) -> Records:
    """The records after the push. A run gives way only to its own replacement, and loses no layer."""
    root = lay_out(published, scratch / "published")
    before = {run.name: run for run in Store(root, root, "").all_runs()}
    records = published | own
    for run in runs:
        layers, readout, old = set(run.layers), with_readout, before.get(run.name)
        if old and old.id == run.id:
            if old.manifest.files != run.manifest.files and not set(old.layers) <= layers:
                raise StoreError(
                    f"The repo has another copy of {run.name!r}, with more layers. Pull it, or push elsewhere."
                )
            layers, readout = layers | set(old.layers), readout or old.has_readout
        elif old and old.id not in run.manifest.replaces:
            raise StoreError(
                f"The repo already has another run named {run.name!r}. Push to another repo, or use another --run."
            )
        elif old:
            say(f"Replacing the published {run.name!r} and its results.")
            gone = [old.folder.prefix] + [
                saved.folder.prefix for saved in Store(root, root, "").analyses([old])
            ]
            records = {name: text for name, text in records.items() if not name.startswith(tuple(gone))}
        records.pop(run.folder.prefix + OMITTED, None)
        if (lacking := sorted(set(run.manifest.settings.layers) - layers)) or not readout:
            write_sealed(scratch / OMITTED, {"layers": lacking, "readout": not readout})
            records[run.folder.prefix + OMITTED] = (scratch / OMITTED).read_text()
    return dict(sorted(records.items()))


def _describe(
    store: Store, records: Records, path: Path, url: str, license: str | None, card: str
) -> dict[str, Path]:
    """The files that make the upload a store: the card, tables for the viewer, the records, and the index."""
    root = lay_out(records, path)
    merged = Store(root, root, "")
    tables = {name: merged.sql(f"from {name}") for name in ("runs", "sites", "analyses")}
    tables |= {
        name: store.sql(f"from {name}")
        for name in store.contents().names
        if name.isidentifier() and name.endswith(("_results", "_models"))
    }
    tables = {name: table for name, table in tables.items() if table.height}
    root.path("catalog").mkdir()
    for name, table in tables.items():
        table.write_parquet(root.path(f"catalog/{name}.parquet"))
    groups = [f"runs/{name}/zarr.json" for name in merged.runs]
    for name in groups:
        ensure_file(root.path(name), group_json())
    root.path("README.md").write_text(write_card(url, merged.all_runs(), tables, license, card), "utf-8")
    write_sealed(root.path(INDEX), {"format": FORMAT, "records": records})
    names = [
        *(f"catalog/{name}.parquet" for name in tables),
        "README.md",
        *groups,
        "runs/zarr.json",
        *records,
        "zarr.json",
        INDEX,
    ]
    return {name: root.path(name) for name in names}


def _batches(files: dict[str, Path]) -> Iterator[dict[str, Path]]:
    batch, size = {}, 0
    for name, path in files.items():
        batch[name], size = path, size + path.stat().st_size
        if len(batch) == FILES_AT_ONCE or size > BYTES_AT_ONCE:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
