"""What a store remembers of each place that it has pushed to or pulled from.

Without it, a label that was undone here would look like one that someone else has added there.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from ...system.atomic import write_sealed
from ...system.errors import DamageError
from ..disk.folder import Folder
from ..disk.layout import LOCAL, locked


@dataclass
class Ledger:
    sent: list[str] = field(default_factory=list)
    """The ids of the labels that were made here, and are there."""
    pulled: list[str] = field(default_factory=list)
    """The labels and results that came from there."""
    without: list[str] = field(default_factory=list)
    """What is to be kept from there."""

    @classmethod
    def read(cls, root: Folder, url: str) -> "Ledger":
        """A damaged file is an error, since a push would then send what was to be kept back."""
        return cls(**_places(root).get(_place(url), {}))

    def write(self, root: Folder, url: str) -> None:
        with suppress(DamageError):
            if self == Ledger.read(root, url):
                return
        root.root.mkdir(parents=True, exist_ok=True)
        with locked(root, "ledger"):
            write_sealed(root.path(LOCAL), {"places": _places(root) | {_place(url): vars(self)}})


def _place(url: str) -> str:
    return url.partition("@")[0] if url.startswith("hf://") else url


def _places(root: Folder) -> dict[str, dict[str, list[str]]]:
    root = Folder(root.root, cure="Delete it, and give --without again if you had.")
    return root.sealed(LOCAL)["places"] if root.path(LOCAL).exists() else {}
