"""`push`: publish a store on the Hugging Face Hub or on S3."""

import re
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import Names, parse_names
from ...system.atomic import write_sealed
from ...system.errors import InputError, StoreError
from ...system.terminal import format_bytes, hushed, printable, progress, say, track
from ..catalog import of_runs
from ..disk.identity import Identity
from ..disk.layout import MANIFEST, OMITTED, require_distinct_names, was_pulled
from ..disk.results import RECORD
from ..labels.added import KIND
from ..runs import Run
from ..stores import Store, StoreLike, open_store
from .base import FILES_AT_ONCE, THREADS, Overtaken, Remote, until_not_overtaken
from .description import CARD, contents_of, describe
from .draft import Draft
from .index import INDEX, Records, lay_out, read_index
from .ledger import Ledger
from .places import open_remote
from .removal import REMOVING, VIEWED, finish_removal, holdings, read_removals
from .withholding import leave_out, require_known

COMMITS_AN_HOUR = 128
BYTES_AT_ONCE = 5e9
MAX_FILES = 100_000
OURS = ("runs/", "analyses/", "catalog/", "readouts/")


def push(
    store: StoreLike,
    repo: o.Repo,
    *,
    public: Annotated[bool, Flag("Let anyone read it. A new repo is private otherwise.")] = False,
    with_readout: Annotated[bool, Flag("Include the readout, which is part of the weights.")] = False,
    license: Annotated[
        str | None, Flag("The licence for the card, such as cc-by-4.0. Default: as it was.")
    ] = None,
    dry_run: Annotated[bool, Flag("List the files and their sizes, and send nothing.")] = False,
    without: Annotated[
        Names | None,
        Flag(
            "Keep back these labels, and results by id or kind. Default: as in the last push there.", "NAMES"
        ),
    ] = None,
) -> pl.DataFrame:
    """Publish the finished runs and their results, and return each file with whether it was sent.

    Only what differs is sent, and the index goes last. What the repo holds and this store never had is kept.
    `dry_run` lists the files without contacting anyone.
    """
    store, remote = open_store(store), open_remote(repo)
    if "@" in remote.url and remote.url.startswith("hf://"):
        raise InputError("A push goes to the repo's main branch. Leave out the @revision.")
    runs = [store.run(name) for name in store.runs]
    if not runs:
        raise StoreError(f"{store} has no runs to push.")
    own_files, records = _own_files(store, runs, with_readout)
    ledger = Ledger.read(store.results, remote.url)
    ledger.without = ledger.without or Ledger.read(store.root, remote.url).without  # with --results too
    new = [name for name in parse_names(without) if name not in ledger.without]
    ledger.without = ledger.without if without is None else parse_names(without)
    sent: set[str] = set()
    told: list[str] = []

    def attempt(remote: Remote) -> tuple[dict[str, int], bool]:
        """Each file's size, and whether there is anything to remove."""
        there, published = ({}, {}) if dry_run else _survey(remote)
        card = _read_card(remote, there)
        with tempfile.TemporaryDirectory() as folder:
            theirs = _changed_by_makers(runs, ledger, records, published)
            own = {
                name: published.get(name, text) if name.startswith(theirs) else text
                for name, text in records.items()
            }
            merged = _merge(published, own, runs, with_readout, Path(folder))
            files = {name: path for name, path in own_files.items() if not name.startswith(theirs)}
            draft = Draft(merged, files, remote, Path(folder, "store"))
            with hushed():  # the draft's notes are the store's
                if new:
                    require_known(draft.store(), new)
                lines = leave_out(draft, store, ledger, published)
                lines = [*contents_of(draft.store(), store.runs), *lines]
                last = describe(draft, license, card)
            for line in lines if lines != told else ():
                say(printable(line))
            told[:], files, merged = lines, draft.files, draft.records
            if len(files) + len(last) > MAX_FILES and remote.url.startswith("hf://"):
                raise StoreError(
                    f"The store has {len(files):,} files, and a Hub repo should hold under "
                    f"{MAX_FILES:,}. Push fewer runs to each."
                )
            wanted = files | last
            sizes = {name: path.stat().st_size for name, path in wanted.items()}
            changed = _changed(wanted, there)
            size = sum(sizes[name] for name in changed)
            say(
                f"{'Would send' if dry_run else 'Sending'} {len(changed):,} of {len(wanted):,} files "
                f"({format_bytes(size)}) to {remote.url}."
            )
            ending = {name: last[name] for name in changed if name in last and name != INDEX}
            listed = read_removals(remote, there)
            viewed = {name for name in there if re.fullmatch(VIEWED, name)}
            removals = (holdings(published) - holdings(merged)) | ((listed | viewed) - last.keys())
            if removals != listed:
                ending[REMOVING] = Path(folder, REMOVING)
                write_sealed(ending[REMOVING], {"paths": sorted(removals)})
            early = {name: ending.pop(name) for name in list(ending)[: 1 - FILES_AT_ONCE]}
            batches = list(_batches({name: files[name] for name in changed if name in files} | early))
            if len(batches) >= COMMITS_AN_HOUR and remote.url.startswith("hf://"):
                say(
                    f"That takes over {len(batches):,} commits. The Hub allows a free account about "
                    f"{COMMITS_AN_HOUR} an hour, and the push waits whenever it has used them."
                )
            if dry_run:
                return sizes, False
            _remember(store, remote, ledger, merged, [*ledger.sent, *ledger.pulled])
            if changed:
                remote.begin(last[CARD].read_text("utf-8"))
            with progress("Pushing", size) as advance:
                for batch in batches:
                    remote.send(batch)
                    advance(sum(sizes[name] for name in batch))
            sent.update(changed)
            if ending or INDEX in changed:
                _conclude(open_remote(repo), ending | {INDEX: last[INDEX]}, files, published, card)
            _remember(store, remote, ledger, merged, [])
            return sizes, REMOVING in there or REMOVING in ending

    if not dry_run:
        remote.prepare(public)
    merging = until_not_overtaken.copy(
        before_sleep=lambda _: say(
            f"Someone else has pushed to {remote.url} meanwhile. Merging with what is there now."
        )
    )
    try:
        sizes, removing = merging(lambda: attempt(open_remote(repo)))
    except Overtaken:
        raise StoreError(
            f"Others keep pushing to {remote.url}. Run the same command again to resume."
        ) from None
    if removing:
        finish_removal(repo)
    return pl.DataFrame(
        {"path": list(sizes), "bytes": list(sizes.values()), "sent": [name in sent for name in sizes]}
    )


def _changed_by_makers(runs: list[Run], ledger: Ledger, own: Records, published: Records) -> tuple[str, ...]:
    """The folders that were pulled, and are now published otherwise, as with a column kept back. That holds."""
    pulled = [run.folder.prefix + MANIFEST for run in runs if was_pulled(run.folder)]
    pulled += [f"analyses/{name}/{RECORD}" for name in ledger.pulled if name.startswith(f"{KIND}-")]
    changed = [name for name in pulled if name in own and published.get(name, own[name]) != own[name]]
    return tuple(name.rpartition("/")[0] + "/" for name in changed)


def _remember(store: Store, remote: Remote, ledger: Ledger, records: Records, earlier: list[str]) -> None:
    """Before a push, with the labels known `earlier`, which it may fail to take out; and after it, without them."""
    held = {each.record.id: each.folder.prefix + RECORD in records for each in store.saved(f"{KIND}-")}
    ledger.pulled = sorted(set(ledger.pulled) & {*earlier, *store.analysis_folders()})
    ledger.sent = sorted({*earlier, *filter(held.get, held)} - set(ledger.pulled))
    try:
        ledger.write(store.results, remote.url)
    except OSError as error:
        if ledger.without:
            raise StoreError(
                f"Cannot note in {store.results.root} what is kept back ({error.strerror}), so the next push would "
                "send it. Give --results DIR."
            ) from None


def _survey(remote: Remote) -> tuple[dict[str, Callable[[Path], bool]], Records]:
    """The place's files and records. A place that holds something else is refused."""
    there = remote.listing()
    published = read_index(remote) if INDEX in there else {}
    if not published and (foreign := [name for name in there if not _is_ours(name)]):
        raise StoreError(
            f"{remote.url} holds other things, such as {foreign[0]}. Choose a new or empty place."
        )
    return there, published


def _read_card(remote: Remote, there: Container[str]) -> str:
    if CARD not in there:
        return ""
    with tempfile.TemporaryDirectory() as folder:
        remote.download(CARD, path := Path(folder, CARD))
        return path.read_text("utf-8-sig", "replace")


def _changed(wanted: dict[str, Path], there: dict[str, Callable[[Path], bool]]) -> list[str]:
    def differs(name: str) -> bool:
        return name not in there or not there[name](wanted[name])

    changed = []
    with progress("Comparing", len(wanted)) as advance, ThreadPoolExecutor(THREADS) as pool:
        for name, different in zip(wanted, pool.map(differs, wanted), strict=True):
            changed += [name] if different else []
            advance(1)
    return changed


def _conclude(
    remote: Remote, ending: dict[str, Path], needed: Iterable[str], published: Records, card: str
) -> None:
    """Send the index, unless the one that it was merged with or the card has changed, or a file has gone."""
    version = remote.version(INDEX)
    there, now = _survey(remote)
    if now != published or _read_card(remote, there) != card or any(name not in there for name in needed):
        raise Overtaken(f"{remote.url} changed during the push.")
    remote.send(ending, over=version)


def _is_ours(name: str) -> bool:
    return name.startswith(OURS) or name in (".gitattributes", CARD, REMOVING, "zarr.json")


def _own_files(store: Store, runs: list[Run], with_readout: bool) -> tuple[dict[str, Path], Records]:
    """Only what a record lists goes up, and only once it has been found whole."""
    listed, records = [], {}
    for run in runs:
        if with_readout:
            run.require_readout()
        listed += [(run.folder.top, *item) for item in run.files(readout=with_readout).items()]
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
    require_distinct_names([*before, *(run.name for run in runs)])
    records = published | own
    for run in runs:
        layers, readout, old = set(run.layers), with_readout, before.get(run.name)
        if old and old.id == run.id:
            if differences := Identity.of(run.manifest).differences(old.manifest):
                raise StoreError(
                    f"The repo already has a run named {run.name!r}, with {differences[0]}. Push to another "
                    "repo, or use another --run."
                )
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
                saved.folder.prefix for saved in of_runs(Store(root, root, "").saved(), [old])
            ]
            records = {name: text for name, text in records.items() if not name.startswith(tuple(gone))}
        records.pop(run.folder.prefix + OMITTED, None)
        if (lacking := sorted(set(run.manifest.settings.layers) - layers)) or not readout:
            write_sealed(scratch / OMITTED, {"layers": lacking, "readout": not readout})
            records[run.folder.prefix + OMITTED] = (scratch / OMITTED).read_text()
    return dict(sorted(records.items()))


def _batches(files: dict[str, Path]) -> Iterator[dict[str, Path]]:
    batch, size = {}, 0
    for name, path in files.items():
        batch[name], size = path, size + path.stat().st_size
        if len(batch) == FILES_AT_ONCE or size > BYTES_AT_ONCE:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
