"""Removing what a push has replaced, once the index no longer names it.

It goes by a published list, so that any later push can finish the work. A file that merely has no record may
belong to someone's push that is still under way.
"""

import re
import tempfile
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from ...system.atomic import read_sealed
from ...system.errors import DamageError
from ...system.terminal import progress, say
from ..disk.layout import OMITTED, READOUTS, readout_path
from ..stores import Store
from .base import FILES_AT_ONCE, Overtaken, Remote, until_not_overtaken
from .index import INDEX, RECORD, Records, lay_out, read_index
from .places import open_remote

REMOVING = "removing.json"
VIEWED = r"catalog/[^/]+\.parquet"
HOLDING = re.compile(rf"runs/[^/]+/[^/]+/({OMITTED})?|analyses/[^/]+/|{READOUTS}/[^/]+\.safetensors|{VIEWED}")


def holdings(records: Records) -> set[str]:
    """The folders and single files that some records stand for."""
    with tempfile.TemporaryDirectory() as folder:
        root = lay_out(records, Path(folder))
        readouts = {readout_path(run.manifest) for run in Store(root, root, "").all_runs() if run.has_readout}
    folders = {name.rpartition("/")[0] + "/" for name in records}
    return set(filter(HOLDING.fullmatch, [*readouts, *folders, *records]))


def read_removals(remote: Remote, there: Container[str]) -> set[str]:
    """The holdings on the list. A damaged list removes nothing."""
    if REMOVING in there:
        with tempfile.TemporaryDirectory() as folder, suppress(DamageError, KeyError, TypeError):
            remote.download(REMOVING, path := Path(folder, REMOVING))
            return set(filter(HOLDING.fullmatch, read_sealed(path, "")["paths"]))
    return set()


def finish_removal(repo: str) -> None:
    try:
        until_not_overtaken(lambda: _remove(open_remote(repo)))
    except Overtaken:
        say("The push is published. Others keep pushing, so the next push will remove the replaced files.")


def _remove(remote: Remote) -> None:
    version, there = remote.version(INDEX), remote.listing()
    if REMOVING not in there:
        return
    gone = tuple(read_removals(remote, there) - holdings(read_index(remote)))
    stale = [name for name in there if name.startswith(gone)]
    # Records go first, so that a plain copy of the place has none without its files.
    stale.sort(key=lambda name: not RECORD.fullmatch(name))
    say(f"The push is published. Removing {len(stale):,} replaced files.")
    with progress("Removing", len(stale) + 1) as advance:
        for start in range(0, len(stale) + 1, FILES_AT_ONCE):
            batch = [*stale, REMOVING][start : start + FILES_AT_ONCE]
            version = remote.delete(batch, INDEX, version)
            advance(len(batch))
