"""Writing a run: claiming its folder, its parts, and marking it complete."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from ...schemas.manifest import NAME_PATTERN, Manifest, Settings
from ...schemas.sites import Site
from ...system.atomic import SCRATCH, digest_file, digest_json, remove, replacing, write_bytes, write_sealed
from ...system.errors import DamageError, InputError, StoreError
from .folder import Folder
from .layout import (
    MANIFEST,
    OMITTED,
    SHARDS,
    create_store,
    ensure_file,
    generation,
    group_json,
    locked,
    make_lock,
    run_folder,
    run_ids,
    run_names,
)
from .shards import ShardWriter, describe_array, finish_shards, shard_name

DIFFERENCES = {
    "weights": "other weights",
    "examples": "other examples or tokens (--sample, --shots, --bos, the prompts)",
    "dtype": "another --dtype",
    "layers": "other --layers",
    "at": "another --at",
    "predict": "another --predict",
}


def require_run_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name) or name.lower() == "zarr.json" or name.endswith("."):
        raise InputError(f"The run name {name!r} must be up to 128 letters, digits and the signs . _ + -")


def read_manifest(folder: Folder) -> Manifest | None:
    with suppress(DamageError):
        return folder.record(MANIFEST, Manifest)
    return None


def earlier_manifests(root: Folder, name: str) -> dict[str, Manifest | None]:
    """Each folder of a run by id, oldest first, with its manifest unless that is damaged."""
    return {run_id: read_manifest(run_folder(root, name, run_id)) for run_id in run_ids(root, name)}


def choose_id(root: Folder, name: str, settings: Settings, config: dict[str, Any], overwrite: bool) -> str:
    """The id of the folder to write: one to resume or repair, or else a new one."""
    if twins := [other for other in run_names(root) if other != name and other.lower() == name.lower()]:
        raise InputError(f"The run name {name!r} differs from {twins[0]!r} only in case. Choose another.")
    mine = digest_json(settings.model_dump())[:12]
    earlier = earlier_manifests(root, name)
    differences: list[str] = []
    for run_id, manifest in reversed(earlier.items()):
        differences = [] if run_id.endswith(mine) else ["other settings"]
        if manifest:
            differences = [
                t for k, t in DIFFERENCES.items() if getattr(manifest.settings, k) != getattr(settings, k)
            ]
            differences += [f"another {key}" for key in changed_keys(manifest.model.config, config)]
        if not differences and not (overwrite and (manifest is None or manifest.complete)):
            return run_id
        if overwrite or (manifest and manifest.complete):
            break
    if earlier and not overwrite:
        raise StoreError(
            f"The run {name!r} already exists, with {' and '.join(differences)}. "
            "Name a new run with --run, or replace this one with --overwrite."
        )
    return f"{max(map(generation, earlier), default=0) + 1}-{mine}"


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Where two model configs differ. A key that only one has comes from another version of transformers."""
    return [key for key in before if key in after and before[key] != after[key]]


class RunWriter:
    """Any number of processes can write one run: each part has a lock, and so one writer."""

    def __init__(self, root: Folder, manifest: Manifest) -> None:
        self.root, self.manifest = root, manifest
        self.folder = run_folder(root, manifest.name, manifest.id)
        self.shapes = {group: manifest.layout.shape(group) for group in manifest.groups}

    @classmethod
    def begin(cls, path: Path, manifest: Manifest, overwrite: bool) -> "RunWriter":
        """Create the run's folder, or take up the one that is there."""
        root = create_store(path)
        name = manifest.name
        with locked(root, "runs"):
            run_id = choose_id(root, name, manifest.settings, manifest.model.config, overwrite)
            folder = run_folder(root, name, run_id)
            ensure_file(root.path(f"runs/{name}/zarr.json"), group_json())
            earlier = earlier_manifests(root, name)
            replaces = [
                each for old in earlier.values() if old and old.complete for each in (*old.replaces, old.id)
            ]
            writer = cls(
                root, earlier.get(run_id) or manifest.model_copy(update={"id": run_id, "replaces": replaces})
            )
            if not folder.path().exists():
                for other, found in earlier.items():
                    if found and not found.complete:
                        remove(run_folder(root, name, other).path())
                with replacing(folder.path()) as new:
                    new.mkdir()
                    write_sealed(new / MANIFEST, writer.manifest.model_dump(mode="json"))
            elif read_manifest(folder) is None:
                write_sealed(folder.path(MANIFEST), writer.manifest.model_dump(mode="json"))
            for file, content in writer._metadata().items():
                ensure_file(folder.path(file), content)
            folder.path("parts").mkdir(exist_ok=True)
            folder.path("tables").mkdir(exist_ok=True)
        return writer

    def is_whole(self) -> bool:
        """Whether the run is complete, with every file as it was written."""
        manifest = read_manifest(self.folder)
        if not manifest or not manifest.complete or not self._whole(manifest.files):
            return False
        return self._whole(json.loads(self.folder.path(SHARDS).read_bytes()))

    def identity(self, part: int) -> list[Any]:
        """Which rows a part holds. If a manifest is lost, the run can come back cut in another way."""
        layout = self.manifest.layout
        return [self.manifest.id, part, layout.part_rows, layout.chunk_rows, layout.part_means]

    def receipt(self, part: int) -> dict[str, Any] | None:
        """A part's record of its shards and outputs, written once the shards were durable."""
        with suppress(DamageError):
            receipt = self.folder.sealed(f"parts/{part}.json")
            if receipt.get("part") == self.identity(part):
                return receipt
        return None

    def is_done(self, part: int) -> bool:
        receipt = self.receipt(part)
        return receipt is not None and self._whole(receipt["files"])

    @contextmanager
    def claim(self, part: int) -> Iterator["PartWriter | None"]:
        """The sole writer of a part, or None if it already has one."""
        lock = make_lock(self.root, f"{self.manifest.name}.{part}")
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(blocking=False))
                stack.callback((writer := PartWriter(self, part)).discard)
            except Timeout:
                writer = None
            yield writer

    def finish(self, contents: Mapping[str, Callable[[Path], object]]) -> None:
        """Write the run's other files, each through its function, then mark the run complete."""
        with locked(self.root, "runs"):
            if self.is_whole():
                return
            shards: dict[str, str] = {}
            for part in range(self.manifest.layout.n_parts):
                if not (receipt := self.receipt(part)):
                    raise DamageError(f"Part {part} of {self.manifest.name!r} is missing. {self.folder.cure}")
                shards |= receipt["files"]
            write_bytes(self.folder.path(SHARDS), json.dumps(shards, indent=0).encode())
            for name, write in contents.items():
                with replacing(self.folder.path(name)) as scratch:
                    write(scratch)
            names = [SHARDS, *contents, *self._metadata()]
            files = {name: digest_file(self.folder.path(name)) for name in names}
            manifest = self.manifest.model_copy(update={"complete": True, "files": files})
            remove(self.folder.path(OMITTED))
            write_sealed(self.folder.path(MANIFEST), manifest.model_dump(mode="json"))

    def tidy(self) -> None:
        """After the run is whole: remove what it replaced, and what killed writers left."""
        with locked(self.root, "runs"):
            for run_id in run_ids(self.root, self.manifest.name):
                if generation(run_id) < generation(self.manifest.id):
                    remove(run_folder(self.root, self.manifest.name, run_id).path())
            path = self.folder.path()
            for scratch in [*path.parent.glob(f"{SCRATCH}*"), *path.rglob(f"{SCRATCH}*")]:
                remove(scratch)

    def _whole(self, files: Mapping[str, str]) -> bool:
        return all(self.folder.is_whole(name, checksum) for name, checksum in files.items())

    def _metadata(self) -> dict[str, bytes]:
        files = {"zarr.json": group_json()}
        for group, (rows, part_rows, chunk_rows) in self.shapes.items():
            dimension = "row" if group == "activations" else "mean_row"
            array = describe_array(rows, self.manifest.model.width, part_rows, chunk_rows, dimension)
            files[f"{group}/zarr.json"] = group_json()
            files |= {f"{group}/{site}/zarr.json": array for site in self.manifest.sites}
        return files


class PartWriter:
    """A part's shards, and then the receipt that marks it done."""

    def __init__(self, run: RunWriter, part: int) -> None:
        self.run, self.part = run, part
        self.shards: dict[str, ShardWriter] = {}

    def append(self, group: str, site: Site, values_nd: np.ndarray) -> None:
        if (name := shard_name(f"{group}/{site}", self.part)) not in self.shards:
            width = self.run.manifest.model.width
            self.shards[name] = ShardWriter(self.run.folder.path(name), width, *self.run.shapes[group][1:])
        self.shards[name].append(values_nd)

    def finish(self, outputs: list[Any]) -> None:
        expected = {
            shard_name(f"{group}/{site}", self.part): count
            for group, (rows, part_rows, _) in self.run.shapes.items()
            if (count := min(rows - self.part * part_rows, part_rows)) > 0
            for site in self.run.manifest.sites
        }
        if {name: shard.rows for name, shard in self.shards.items()} != expected:
            raise StoreError(f"Part {self.part} was given other rows than its plan has, and is not kept.")
        files = dict(zip(expected, finish_shards([self.shards[name] for name in expected]), strict=True))
        receipt = {"part": self.run.identity(self.part), "files": files, "outputs": outputs}
        write_sealed(self.run.folder.path(f"parts/{self.part}.json"), receipt)

    def discard(self) -> None:
        """Forget what is not finished."""
        while self.shards:
            self.shards.popitem()[1].discard()
