"""A folder of a store. Every read stays inside it and is checked."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ...schemas.manifest import FORMAT
from ...system.atomic import digest, digest_file, read_sealed
from ...system.errors import DamageError, StoreError

Model = TypeVar("Model", bound=BaseModel)
SAFE_PATH = re.compile(r"(?:\.?[A-Za-z0-9][\w.+-]*(?:/|\Z))*", re.ASCII)


def require_safe(name: str) -> str:
    if not SAFE_PATH.fullmatch(name):
        raise StoreError(f"The store names the path {name!r}, which is not a plain path inside it.")
    return name


def require_format(version: object, where: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise DamageError(f"{where} does not state a valid format version.")
    if version > FORMAT:
        raise StoreError(
            f"{where} has format {version}, and this midstream reads up to format {FORMAT}. Upgrade midstream."
        )


def _is_cached_blob(root: Path, real: Path) -> bool:
    """In a snapshot in the Hub client's cache, every file is a link to a blob: the repo's, or under Xet the cache's."""
    if root.parent.name != "snapshots" or not real.is_file():
        return False
    repo = root.parents[1]
    return real.parent == repo / "blobs" or real.parent == repo.parent / "blobs" / real.name[:2]


@dataclass(frozen=True)
class Folder:
    root: Path
    prefix: str = ""
    cure: str = ""
    """How to mend a damaged file here."""
    fetch: Callable[[str], None] | None = None
    """For a remote store, whose cache `root` is: brings a file into it."""
    fetch_span: Callable[[str, int, int], bytes] | None = None
    """For a remote store: given a file, a start and a size, those bytes."""

    @property
    def top(self) -> "Folder":
        """The store's root, with this folder's cure."""
        return replace(self, prefix="")

    def child(self, name: str, cure: str) -> "Folder":
        return replace(self, prefix=f"{self.prefix}{name}/", cure=cure)

    def path(self, name: str = "") -> Path:
        path = self.root / require_safe(self.prefix + name)
        real = path.resolve()
        if not real.is_relative_to(self.root) and not _is_cached_blob(self.root, real):
            raise StoreError(f"{path} is a link that leads outside the store.")
        return path

    def folders(self) -> list[str]:
        path = self.path()
        found = [entry.name for entry in path.iterdir() if entry.is_dir()] if path.is_dir() else []
        return sorted(name for name in found if not name.startswith("."))

    def is_whole(self, name: str, checksum: str) -> bool:
        with suppress(FileNotFoundError):  # another process can remove it at any moment
            return (path := self.path(name)).is_file() and digest_file(path) == checksum
        return False

    def checked(self, name: str, checksum: str) -> Path:
        """The path of a file that has been found whole."""
        if not self.is_whole(name, checksum):
            if self.fetch:
                self.fetch(self.prefix + name)
            if not (self.fetch and self.is_whole(name, checksum)):
                raise self.damage(name)
        return self.path(name)

    def read(self, name: str, checksum: str) -> bytes:
        with suppress(FileNotFoundError):
            if (path := self.path(name)).is_file() and digest(data := path.read_bytes()) == checksum:
                return data
        if not self.fetch:
            raise self.damage(name)
        self.fetch(self.prefix + name)
        return replace(self, fetch=None).read(name, checksum)

    def sealed(self, name: str) -> dict[str, Any]:
        return read_sealed(self.path(name), self.cure)

    def record(self, name: str, model: type[Model]) -> Model:
        content = self.sealed(name)
        require_format(content.get("format"), self.path(name))
        try:
            return model.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"])) or "as a whole"
            raise DamageError(
                f"{self.path(name)} is not valid ({field}: {first['msg']}). {self.cure}"
            ) from None

    def damage(self, name: str) -> DamageError:
        state = "truncated or altered" if self.path(name).exists() else "missing"
        return DamageError(f"{self.path(name)} is {state}. {self.cure}")
