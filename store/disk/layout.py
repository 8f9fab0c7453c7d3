"""Where things are in a store, and which folder of a run is the current one."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...schemas.manifest import READOUT, Manifest
from ...system.atomic import SCRATCH, remove, write_bytes
from ...system.errors import DamageError, StoreError
from .folder import Folder, require_format

MANIFEST, SHARDS, OMITTED, LOCAL = "manifest.json", "shards.json", "omitted.json", "local.json"
TOKENIZER, TAILS, READOUTS = "tokenizer.json", "tails.json", "readouts"
REPAIR = "Run the same `extract` again to repair it (or `midstream pull`, for a downloaded store)."
LITTER = (SCRATCH, ".DS_Store", "._", "Thumbs.db", "desktop.ini")
"""A folder with only these is empty: killed writers, the Finder and Explorer leave them."""


class NotAStore(StoreError):
    """A path holds something else."""


def group_json(attributes: dict[str, object] | None = None) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}).encode()


def require_store(path: Path) -> int:
    """Refuse anything but a store that this version can read, and return its format."""
    if not path.exists():
        raise StoreError(f"There is no store at {path}. Make one with: extract --model MODEL --out {path}")
    try:
        version = json.loads((path / "zarr.json").read_bytes())["attributes"]["midstream"]["format"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        if any(path.glob(f"runs/*/*/{MANIFEST}")):
            raise DamageError(f"{path / 'zarr.json'} is missing or altered. {REPAIR}") from None
        raise NotAStore(f"{path} is not a midstream store.") from None
    require_format(version, path)
    return version


def require_destination(path: Path) -> None:
    """Refuse to write anywhere but into a store, an empty folder or a new one."""
    if not path.exists() or (path.is_dir() and all(p.name.startswith(LITTER) for p in path.iterdir())):
        return
    try:
        require_store(path)
    except DamageError:
        pass  # writing mends it
    except NotAStore as error:
        raise NotAStore(f"{error} Nothing was written: give --out a new or empty folder.") from None


def ensure_file(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, content)


def create_store(path: Path, format: int = 1) -> Folder:
    """Make a store, or mend its root. Its format rises only when it is given a run of a later one."""
    require_destination(path)
    root = Folder(path.resolve())
    try:
        format = max(format, require_store(path))
    except StoreError:
        for name in run_names(root):
            format = max([format, *(each.format for each in run_manifests(root, name).values() if each)])
    ensure_file(root.path("zarr.json"), group_json({"midstream": {"format": format}}))
    ensure_file(root.path("runs/zarr.json"), group_json())
    return root


def make_lock(root: Folder, name: str) -> FileLock:
    """A lock that the system releases when its holder dies."""
    root.path(".locks").mkdir(exist_ok=True)
    return FileLock(root.path(f".locks/{name}"), thread_local=False)


@contextmanager
def locked(root: Folder, name: str) -> Iterator[None]:
    with make_lock(root, name):
        yield


def generation(run_id: str) -> int:
    return int(run_id.partition("-")[0])


def run_folder(root: Folder, name: str, run_id: str) -> Folder:
    return root.child(f"runs/{name}/{run_id}", REPAIR)


def run_ids(root: Folder, name: str) -> list[str]:
    """The folders of a run, oldest first. There are two while it is being replaced."""
    found = root.child(f"runs/{name}", REPAIR).folders()
    return sorted((run_id for run_id in found if re.fullmatch(r"\d+-[0-9a-f]+", run_id)), key=generation)


def run_names(root: Folder) -> list[str]:
    return [name for name in root.child("runs", REPAIR).folders() if run_ids(root, name)]


def require_distinct_names(names: Iterable[str]) -> None:
    """On macOS and Windows, two runs would share a folder."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise StoreError(
                f"The runs {other!r} and {name!r} differ only in letter case, so one store cannot hold both."
            )


def current_run(root: Folder, name: str) -> tuple[Folder, Manifest]:
    """The newest complete folder of a run, or else the newest."""
    found: list[tuple[Folder, Manifest]] = []
    for run_id in reversed(run_ids(root, name)):
        folder = run_folder(root, name, run_id)
        manifest = folder.record(MANIFEST, Manifest)
        if (manifest.name, manifest.id) != (name, run_id):
            raise DamageError(f"{folder.path()} holds the run {manifest.name}/{manifest.id}. Rename it back.")
        if manifest.complete:
            return folder, manifest
        found.append((folder, manifest))
    return found[0]


def read_manifest(folder: Folder) -> Manifest | None:
    with suppress(DamageError):
        return folder.record(MANIFEST, Manifest)
    return None


def was_pulled(folder: Folder) -> bool:
    with suppress(DamageError):
        return bool(folder.sealed(LOCAL).get("pulled"))
    return False


def run_manifests(root: Folder, name: str) -> dict[str, Manifest | None]:
    """Each folder of a run by id, oldest first, with its manifest unless that is damaged."""
    return {run_id: read_manifest(run_folder(root, name, run_id)) for run_id in run_ids(root, name)}


def file_path(manifest: Manifest, name: str, checksum: str) -> str:
    """Where in the store a run's file is. From format 2, runs with the same readout share it."""
    if name == READOUT and manifest.format > 1:
        return f"{READOUTS}/{checksum}.safetensors"
    return f"runs/{manifest.name}/{manifest.id}/{name}"


def readout_path(manifest: Manifest) -> str:
    return file_path(manifest, READOUT, manifest.files.get(READOUT, "none"))


def remove_unused_readouts(root: Folder) -> None:
    """Call it with the lock `runs`. A damaged manifest could name any readout, so then all are kept."""
    manifests = [each for name in run_names(root) for each in run_manifests(root, name).values()]
    if all(manifests):
        used = {readout_path(each) for each in manifests if each}
        for path in root.path(READOUTS).glob("[!.]*"):
            if f"{READOUTS}/{path.name}" not in used:
                remove(path)
