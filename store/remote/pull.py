"""`pull`: copy a published store, or some runs and layers of it."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from ...schemas import options as o
from ...schemas.manifest import READOUT
from ...schemas.options import Flag
from ...schemas.sites import Names, parse_names
from ...system.atomic import SCRATCH, remove, replacing, write_bytes, write_sealed
from ...system.errors import DamageError, StoreError
from ...system.terminal import progress, say
from ..disk.folder import Folder
from ..disk.identity import Identity
from ..disk.layout import (
    LOCAL,
    MANIFEST,
    OMITTED,
    create_store,
    ensure_file,
    group_json,
    locked,
    read_manifest,
    readout_path,
    remove_unused_readouts,
    require_destination,
    require_distinct_names,
    run_folder,
    run_ids,
    run_names,
    was_pulled,
)
from ..disk.results import RECORD, Saved
from ..disk.run_files import RunFiles
from ..labels.added import KIND
from ..runs import Run
from ..stores import Store, open_store
from .base import THREADS, Remote
from .index import PUSH_AGAIN, fetch_into, lay_out, read_index
from .ledger import Ledger
from .places import open_remote


def pull(
    repo: o.Repo,
    *,
    out: o.OutStore,
    run: Annotated[Names | None, Flag("Only these runs.", "NAMES")] = None,
    layers: o.Layers = None,
    revision: o.Revision = None,
) -> Store:
    """Download into the store `out`, checking every file. Doing so again resumes, adds layers, or repairs.

    Nothing that was made locally is replaced or removed.
    """
    path = Path(out).expanduser()
    require_destination(path)
    remote = open_remote(repo, revision)
    records = read_index(remote)
    with tempfile.TemporaryDirectory() as folder:
        mirror = lay_out(records, Path(folder))
        mirror = replace(mirror, fetch=partial(fetch_into, remote, mirror))
        source = Store(mirror, mirror, remote.url)
        chosen = {
            each: each.choose_layers(layers) for each in map(source.run, parse_names(run) or source.runs)
        }
        root = create_store(path, max((each.manifest.format for each in chosen), default=1))
        with locked(root, "pull"):
            require_distinct_names([*run_names(root), *(each.name for each in chosen)])
            for each in chosen:
                _require_free_name(root, each)
            _follow_labels(root, source, list(chosen))
            for each, kept in chosen.items():
                for saved in each.additions.records:  # first, so that the run is never there without them
                    _pull_analysis(root, saved)
                _pull_run(remote, root, each, kept)
            for saved in source.analyses(list(chosen)):
                _pull_analysis(root, saved)
    store = open_store(path)
    store.refresh_catalog()
    return store


def _follow_labels(root: Folder, source: Store, runs: list[Run]) -> None:
    """Note what comes from there, and remove the labels that did and have since been undone or changed there."""
    ledger, names = Ledger.read(root, source.location), {(run.name, run.id) for run in runs}
    theirs = {each.record.id: each.record for run in runs for each in run.additions.records}
    here = {each.record.id: each for each in Store(root, root, "").saved(f"{KIND}-", skip_damaged=True)}
    for name in here.keys() & set(ledger.pulled):
        record = here[name].record
        if (record.run, record.run_id) in names and record != theirs.get(name):
            if name not in theirs:
                held = ", ".join(record.summary["holds"]) or "The description"
                say(f"{held} of {name} is no longer published, and is removed here too.")
            remove(here.pop(name).folder.path())
    held, offered = (
        {*root.child("analyses", "").folders()},
        {each.record.id for each in source.analyses(runs)},
    )
    ledger.pulled = sorted((held & set(ledger.pulled)) | (offered - held))
    ledger.write(root, source.location)


def _require_free_name(root: Folder, run: Run) -> None:
    twin = read_manifest(run_folder(root, run.name, run.id))
    if twin and (differences := Identity.of(run.manifest).differences(twin)):
        raise StoreError(
            f"{root.root} has a run named {run.name!r} with {differences[0]}. Pull into another --out."
        )
    for other in set(run_ids(root, run.name)) - {run.id}:
        if not was_pulled(run_folder(root, run.name, other)):
            raise StoreError(f"{root.root} has a run of its own named {run.name!r}. Pull into another --out.")


def _pull_run(remote: Remote, root: Folder, run: Run, layers: list[int]) -> None:
    folder, manifest = run_folder(root, run.name, run.id), run.manifest
    held, readout = set(layers), run.has_readout
    with locked(root, "runs"):
        ensure_file(root.path(f"runs/{run.name}/zarr.json"), group_json())
        if not folder.path().exists():  # until its files are there, it is an unfinished run
            with replacing(folder.path()) as new:
                new.mkdir()
                write_sealed(new / LOCAL, {"pulled": True})
                write_sealed(new / MANIFEST, manifest.model_dump(mode="json") | {"complete": False})
        elif (local := read_manifest(folder)) and local.complete:
            if local.files != manifest.files and not was_pulled(folder):
                if Ledger.read(root, remote.url).without:  # what is there is this run, less some columns
                    return
                raise StoreError(
                    f"{root.root} has its own copy of {run.name!r}, with other bytes. Pull into another --out."
                )
            with suppress(DamageError):
                held |= set(RunFiles(folder, local).layers)
    readout = readout or root.is_whole(readout_path(manifest), manifest.files.get(READOUT, ""))
    files = run.files(sorted(held), readout)
    fetching = replace(root, fetch=partial(fetch_into, remote, root), cure=PUSH_AGAIN)
    with progress(f"Pulling {run.name}", len(files)) as advance, ThreadPoolExecutor(THREADS) as pool:
        try:
            for _ in pool.map(fetching.checked, files, files.values()):
                advance(1)
        except BaseException:  # or Ctrl-C would wait for the end of a rate window
            remote.abandoned = True
            raise
    with locked(root, "runs"):
        lacking = sorted(set(manifest.settings.layers) - held)
        if lacking or not readout:
            write_sealed(folder.path(OMITTED), {"layers": lacking, "readout": not readout})
        else:
            remove(folder.path(OMITTED))
        ensure_file(folder.path(MANIFEST), run.folder.path(MANIFEST).read_bytes())
        for other in set(run_ids(root, run.name)) - {run.id}:
            say(
                f"The run {run.name!r} was replaced in the repo. Results of the earlier one stay in "
                "analyses/, outside the catalog."
            )
            remove(run_folder(root, run.name, other).path())
        remove_unused_readouts(root)
        for scratch in list(folder.path().rglob(f"{SCRATCH}*")):
            remove(scratch)


def _pull_analysis(root: Folder, saved: Saved) -> None:
    name = saved.record.id
    with suppress(DamageError):
        return Saved.open(root, name).check()
    root.path("analyses").mkdir(exist_ok=True)
    with locked(root, name), replacing(root.path(f"analyses/{name}")) as new:
        new.mkdir()
        for file, checksum in saved.record.files.items():
            write_bytes(new / file, saved.folder.read(file, checksum))
        write_bytes(new / RECORD, saved.folder.path(RECORD).read_bytes())
