"""The finished steps of a long experiment, kept until its result is saved, so that a kill costs little."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...system.atomic import remove, write_sealed
from ...system.errors import DamageError
from .folder import Folder


class Journal:
    def __init__(self, root: Folder, name: str) -> None:
        self.folder = root.child(f".work/{name}", "")

    def recall(self, key: str, compute: Callable[[], Any]) -> Any:
        """The JSON that `compute` gave for this key, now or before a kill."""
        with suppress(DamageError):
            return self.folder.sealed(key)["value"]
        value = compute()
        with suppress(FileNotFoundError):  # the same experiment has just ended in another process
            self.folder.path().mkdir(parents=True, exist_ok=True)
            write_sealed(self.folder.path(key), {"value": value})
        return value

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            remove(self.folder.path())
