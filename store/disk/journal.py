"""The finished steps of a long experiment, kept until its result is saved, so that a kill costs little."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from ...system.atomic import digest, remove, write_bytes, write_sealed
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

    def keep(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        """For a state that is too large for JSON. It takes the place of the one before."""
        with suppress(FileNotFoundError):
            self.folder.path().mkdir(parents=True, exist_ok=True)
            write_bytes(self.folder.path(key), digest(data := save(arrays)).encode() + data)

    def kept(self, key: str) -> dict[str, np.ndarray] | None:
        with suppress(FileNotFoundError), self.folder.path(key).open("rb") as file:
            if file.read(32) == digest(data := file.read()).encode():
                return {name: each.copy() for name, each in load(data).items()}
        return None

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            remove(self.folder.path())
