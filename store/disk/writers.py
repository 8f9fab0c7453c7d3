"""Writing a run: claiming its folder, its parts, and marking it complete."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ...schemas.manifest import FORMAT, NAME_PATTERN, READOUT, Manifest
from ...system.atomic import (
    SCRATCH,
    digest,
    digest_file,
    remove,
    replacing,
    scratch_path,
    write_bytes,
    write_sealed,
)
from ...system.errors import DamageError, InputError, StoreError
from .exact import EXACT, ExactPart, write_exact
from .folder import Folder
from .identity import Identity
from .layout import (
    MANIFEST,
    OMITTED,
    SHARDS,
    TAILS,
    create_store,
    ensure_file,
    file_path,
    generation,
    group_json,
    locked,
    make_lock,
    read_manifest,
    readout_path,
    remove_unused_readouts,
    run_folder,
    run_ids,
    run_manifests,
    run_names,
)
from .shards import ShardShape, ShardWriter, finish_shards, shard_name
from .vouchers import Vouchers


def _dimensions(array: str) -> tuple[str, str]:
    """xarray wants one size for each name within a group."""
    group, site = array.rpartition("_")[0].split("/")
    rows = {"activations": "row", "means": "mean_row", "patterns": "line"}[group]
    return rows, {"z": "head_dimension", "neurons": "neuron", "pattern": "head"}.get(site, "dimension")


def require_run_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name) or name.lower() == "zarr.json" or name.endswith("."):
        raise InputError(f"The run name {name!r} must be up to 128 letters, digits and the signs . _ + -")


def choose_id(root: Folder, name: str, identity: Identity, overwrite: bool) -> str:
    """The id of the folder to write: one to resume or repair, or else a new one."""
    if twins := [other for other in run_names(root) if other != name and other.lower() == name.lower()]:
        raise InputError(f"The run name {name!r} differs from {twins[0]!r} only in case. Choose another.")
    earlier = run_manifests(root, name)
    differences: list[str] = []
    for run_id, manifest in reversed(earlier.items()):
        if manifest:
            differences = identity.differences(manifest)
        else:
            differences = [] if run_id.endswith(identity.digest()) else ["other settings"]
        if not differences and not (
            overwrite and (manifest is None or manifest.complete or manifest.format < FORMAT)
        ):
            return run_id
        if overwrite or (manifest and manifest.complete):
            break
    if earlier and not overwrite:
        raise StoreError(
            f"The run {name!r} already exists, with {' and '.join(differences)}. "
            "Name a new run with --run, or replace this one with --overwrite."
        )
    return f"{max(map(generation, earlier), default=0) + 1}-{identity.digest()}"


class RunWriter:
    """Any number of processes can write one run: each part has a lock, and so one writer."""

    def __init__(self, root: Folder, manifest: Manifest) -> None:
        self.root, self.manifest = root, manifest
        self.folder = run_folder(root, manifest.name, manifest.id)

    @classmethod
    def begin(cls, path: Path, manifest: Manifest, identity: Identity, overwrite: bool) -> "RunWriter":
        """Create the run's folder, or take up the one that is there."""
        root = create_store(path, manifest.format)
        name = manifest.name
        with locked(root, "runs"):
            run_id = choose_id(root, name, identity, overwrite)
            folder = run_folder(root, name, run_id)
            ensure_file(root.path(f"runs/{name}/zarr.json"), group_json())
            earlier = run_manifests(root, name)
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
            for file, content in writer._metadata.items():
                ensure_file(folder.path(file), content)
            folder.path("parts").mkdir(exist_ok=True)
            folder.path("tables").mkdir(exist_ok=True)
        return writer

    def is_whole(self, vouchers: Vouchers) -> bool:
        """Whether the run is complete, with every file as it was written."""
        if (shards := self._listed_shards()) is None:
            return False
        for part in vouchers.in_turn(range(self.manifest.layout.n_parts)):
            if not vouchers.has(self.manifest.id, part):
                names = [shard_name(array, part) for array in self.manifest.arrays]
                if not self._whole({name: shards[name] for name in names if name in shards}):
                    return False
                vouchers.give(self.manifest.id, part)
        return True

    def receipt(self, part: int) -> dict[str, Any] | None:
        """A part's record of its shards and outputs, written once the shards were durable."""
        with suppress(DamageError):
            receipt = self.folder.sealed(f"parts/{part}.json")
            if receipt.get("part") == self.describe_part(part):
                return receipt
        return None

    def describe_part(self, part: int) -> list[Any]:
        """Which rows a part holds, and how. If a manifest is lost, the run can come back cut in another way."""
        manifest, layout = self.manifest, self.manifest.layout
        return [manifest.id, part, layout.part_rows, layout.chunk_rows, layout.part_means, manifest.codec]

    def is_done(self, part: int) -> bool:
        """This reads all of the part's shards."""
        receipt = self.receipt(part)
        return receipt is not None and self._whole(receipt["files"] | receipt.get("exact", {}))

    def whole_shards(self, array: str) -> Iterator[tuple[int, bytes]]:
        """Each part of an array that is finished and undamaged, whether or not the run is."""
        listed = self._listed_shards() or {}
        for part in range(self.manifest.layout.n_parts):
            name, receipt = shard_name(array, part), self.receipt(part)
            if checksum := (receipt["files"] if receipt else listed).get(name):
                with suppress(DamageError):
                    yield part, self.folder.read(name, checksum)

    def claim(self, part: int) -> "PartWriter | None":
        """The sole writer of a part until it is closed, or None if the part already has one."""
        lock = make_lock(self.root, f"{self.manifest.name}.{part}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return PartWriter(self, part, lock)

    def finish(
        self,
        contents: Mapping[str, Callable[[Path], object]],
        readout: Callable[[Path], object],
        completing: Callable[[Folder, Manifest], AbstractContextManager[None]],
    ) -> None:
        """Write the run's other files, each through its function, then mark the run complete within `completing`."""
        with locked(self.root, "runs"):
            listings: dict[str, dict[str, Any]] = {SHARDS: {}, TAILS: {}}
            exact: dict[str, str] = {}
            for part in range(self.manifest.layout.n_parts):
                if not (receipt := self.receipt(part)):
                    raise DamageError(f"Part {part} of {self.manifest.name!r} is missing. {self.folder.cure}")
                listings[SHARDS] |= receipt["files"]
                listings[TAILS] |= receipt["tails"]
                exact |= receipt.get("exact", {})
            if self._listed_shards() == listings[SHARDS]:  # another rank was first
                return
            if len(exact) == self.manifest.layout.n_parts:
                parts = [self.folder.checked(name, checksum) for name, checksum in exact.items()]
                contents = {**contents, EXACT: partial(write_exact, parts)}
            for name, listing in listings.items():
                write_bytes(self.folder.path(name), json.dumps(listing, indent=0).encode())
            for name, write in contents.items():
                with replacing(self.folder.path(name)) as scratch:
                    write(scratch)
            files = {
                name: digest_file(self.folder.path(name)) for name in [*listings, *contents, *self._metadata]
            }
            manifest = self.manifest.model_copy(update={"complete": True, "files": files})
            write_readout(self.root, manifest, readout)
            remove(self.folder.path(OMITTED))
            with completing(self.root, manifest):
                write_sealed(self.folder.path(MANIFEST), manifest.model_dump(mode="json"))

    def tidy(self) -> None:
        """After the run is whole: remove what it replaced, and what killed writers left."""
        with locked(self.root, "runs"):
            for run_id in run_ids(self.root, self.manifest.name):
                if generation(run_id) < generation(self.manifest.id):
                    remove(run_folder(self.root, self.manifest.name, run_id).path())
            remove_unused_readouts(self.root)
            path = self.folder.path()
            for scratch in [*path.parent.glob(f"{SCRATCH}*"), *path.rglob(f"{SCRATCH}*")]:
                remove(scratch)

    def _listed_shards(self) -> dict[str, str] | None:
        """The shards' checksums, if the run is complete and all of its other files are whole."""
        manifest = read_manifest(self.folder)
        if not manifest or not manifest.complete or not self._whole(manifest.files):
            return None
        return json.loads(self.folder.path(SHARDS).read_bytes())

    def _whole(self, files: Mapping[str, str]) -> bool:
        return all(
            self.root.is_whole(file_path(self.manifest, name, checksum), checksum)
            for name, checksum in files.items()
        )

    @cached_property
    def _metadata(self) -> dict[str, bytes]:
        files = {"zarr.json": group_json()}
        described: dict[tuple[str, str], bytes] = {}
        for array in self.manifest.arrays:
            if (names := _dimensions(array)) not in described:
                described[names] = ShardShape.of(self.manifest, array).describe(names)
            files[f"{array.partition('/')[0]}/zarr.json"] = group_json()
            files[f"{array}/zarr.json"] = described[names]
        return files


class PartWriter:
    """A part's shards, and then the receipt that marks it done. Each shard can have its own thread."""

    def __init__(self, run: RunWriter, part: int, lock: FileLock) -> None:
        self.run, self.part, self.lock = run, part, lock
        self.shards: dict[str, ShardWriter] = {}
        self.exact: ExactPart | None = None
        """Set it if the part is given the sites that the run has only as a difference."""

    def append(self, array: str, values_nd: np.ndarray) -> None:
        if self.exact and array not in self.run.manifest.arrays:
            first = self.part * self.run.manifest.layout.shape(array.partition("/")[0])[1]
            return self.exact.append(array, first, values_nd)
        if array not in self.shards:
            path = self.run.folder.path(shard_name(array, self.part))
            self.shards[array] = ShardWriter(path, ShardShape.of(self.run.manifest, array))
        self.shards[array].append(values_nd)

    def finish(self, outputs: list[Any]) -> None:
        manifest, expected = self.run.manifest, {}
        for array in manifest.arrays:
            if count := manifest.layout.filled(array.partition("/")[0], self.part):
                expected[array] = count
        if {array: shard.rows for array, shard in self.shards.items()} != expected:
            raise StoreError(f"Part {self.part} was given other rows than its plan has, and is not kept.")
        names = [shard_name(array, self.part) for array in expected]
        sealed = dict(zip(names, finish_shards([self.shards[array] for array in expected]), strict=True))
        files = {name: each.checksum for name, each in sealed.items()}
        receipt = {"part": self.run.describe_part(self.part), "files": files, "outputs": outputs}
        receipt["tails"] = {name: [each.size, each.tail] for name, each in sealed.items()}
        if self.exact:
            write_bytes(
                self.run.folder.path(name := f"parts/{self.part}.exact"), data := self.exact.to_bytes()
            )
            receipt["exact"] = {name: digest(data)}
        write_sealed(self.run.folder.path(f"parts/{self.part}.json"), receipt)

    def discard(self) -> None:
        """Forget what is not finished."""
        self.exact = self.exact and ExactPart()
        while self.shards:
            self.shards.popitem()[1].discard()

    def close(self) -> None:
        self.discard()
        self.lock.release()


def write_readout(root: Folder, manifest: Manifest, write: Callable[[Path], object]) -> bool:
    """It is kept, unless the manifest has another's checksum. One with none gets it. Call it with the lock `runs`."""
    beside = root.path(readout_path(manifest)).with_name("readout")
    for scratch in beside.parent.glob(f"{SCRATCH}*"):  # a killed writer's
        remove(scratch)
    (draft := scratch_path(beside) / READOUT).parent.mkdir(parents=True)
    try:
        write(draft)
        if (checksum := digest_file(draft)) != manifest.files.setdefault(READOUT, checksum):
            return False
        if not root.is_whole(readout_path(manifest), checksum):
            with replacing(root.path(readout_path(manifest))) as scratch:
                draft.rename(scratch)
        return True
    finally:
        remove(draft.parent)
