"""A published store's index: the records of all its runs and analyses, in one file that goes up last."""

import json
import os
import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...schemas.manifest import FORMAT
from ...system.atomic import digest, read_sealed, remove, replacing
from ...system.errors import DamageError, StoreError
from ..disk.folder import Folder, require_format, require_safe
from ..disk.layout import MANIFEST, OMITTED, create_store, ensure_file, locked, remove_unused_readouts
from .base import Absent, Remote
from .places import open_remote

INDEX = "index.json"
RECORD = re.compile(
    rf"runs/[^/]+/[0-9]{{1,9}}-[0-9a-f]+/({MANIFEST}|{OMITTED})|analyses/[^/]+/analysis\.json"
)
PUSH_AGAIN = "The published store is damaged: its owner should push it again."

Records = dict[str, str]
"""The text of each record, by its path."""


def read_index(remote: Remote) -> Records:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, INDEX)
        try:
            remote.download(INDEX, path)
            index = read_sealed(path, "")
        except Absent as error:
            raise Absent(
                f"{error} It is not a midstream store, or its first push has not finished."
            ) from None
        except DamageError:
            raise DamageError(f"The {INDEX} of {remote.url} is truncated or altered.") from None
    require_format(index.get("format"), remote.url)
    records = index.get("records")
    if not isinstance(records, dict) or not all(
        isinstance(text, str) and text.isascii() for text in records.values()
    ):
        raise DamageError(f"The {INDEX} of {remote.url} is not valid.")
    for name in records:
        if not RECORD.fullmatch(require_safe(name)):
            raise StoreError(f"The {INDEX} of {remote.url} names {name!r}, which is no record of a store.")
    return records


def records_format(records: Records) -> int:
    """The latest format among the records, so that a store of format 1 stays one."""
    formats = [1]
    for text in records.values():
        with suppress(
            ValueError, TypeError, LookupError, OverflowError, RecursionError
        ):  # reading the record will name the fault
            formats.append(int(json.loads(text)["format"]))
    return min(max(formats), FORMAT)


def lay_out(records: Records, path: Path) -> Folder:
    """Make `path` a store with exactly these records. Files beside a record that stays are kept."""
    root = create_store(path, records_format(records))
    folders = {name.rpartition("/")[0] for name in records}
    with locked(root, "runs"):
        for folder in [*root.root.glob("runs/*/*/"), *root.root.glob("analyses/*/")]:
            name = folder.relative_to(root.root).as_posix()
            if name not in folders:
                remove(folder)
            elif f"{name}/{OMITTED}" not in records:
                remove(folder / OMITTED)
        for name in folders:
            own = {
                key.rpartition("/")[2]: records[key].encode()
                for key in (f"{name}/{each}" for each in (OMITTED, MANIFEST, "analysis.json"))
                if key in records
            }
            if not root.path(name).exists():
                root.path(name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(root.path(name)) as new:
                    new.mkdir()
                    for file, content in own.items():
                        (new / file).write_bytes(content)
            for file, content in own.items():
                ensure_file(root.path(f"{name}/{file}"), content)
        remove_unused_readouts(root)
    return root


def fetch_into(remote: Remote, root: Folder, name: str) -> None:
    path = root.path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        remote.download(name, path)
    except Absent:
        raise DamageError(f"{name} is missing from {remote.url}. {PUSH_AGAIN}") from None


def open_mirror(location: str, revision: str | None) -> tuple[Folder, Folder]:
    """A remote store's cache, which fetches each file when it is first read, and a folder for its results."""
    remote = open_remote(location, revision)
    records = read_index(remote)
    cache = os.environ.get("MIDSTREAM_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "midstream"
    )
    home = Path(cache).expanduser().resolve() / digest(remote.url.encode())[:16]
    root = lay_out(records, home / "store")
    (home / "results").mkdir(exist_ok=True)
    mirror = Folder(root.root, fetch=partial(fetch_into, remote, root), fetch_span=remote.read)
    return mirror, Folder(home / "results")
