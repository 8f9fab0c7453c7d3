"""What a place where stores are published has to do."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tenacity

from ...system.errors import StoreError

THREADS = 8
FILES_AT_ONCE = 100


class Absent(StoreError):
    """The place has no such repo, revision or file."""


class Overtaken(StoreError):
    """Someone else has published there in the meantime."""


until_not_overtaken = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(Overtaken),
    stop=tenacity.stop_after_attempt(8),
    wait=tenacity.wait_random(0, 1),
    reraise=True,
)


def hash_file(path: Path, algorithm: str, header: bytes = b"") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(
            file, lambda: hashlib.new(algorithm, header, usedforsecurity=False)
        ).hexdigest()


class Remote(ABC):
    url: str
    abandoned = False
    """Tells threads that are waiting for the place to give up."""

    @abstractmethod
    def download(self, name: str, path: Path) -> None:
        """Fetch a file into `path`, whole or not at all."""

    @abstractmethod
    def read(self, name: str, start: int, size: int) -> bytes:
        """Some bytes of a file."""

    @abstractmethod
    def prepare(self, public: bool) -> None:
        """Make the place ready for a push, or refuse."""

    @abstractmethod
    def begin(self, card: str) -> None:
        """Come before the first file of a push that will end with this card, and refuse a bad one."""

    @abstractmethod
    def listing(self) -> dict[str, Callable[[Path], bool]]:
        """Each file that is there, with a test of whether a local file equals it."""

    @abstractmethod
    def version(self, name: str) -> str:
        """Something that changes whenever this file does."""

    @abstractmethod
    def send(self, files: Mapping[str, Path], over: str | None = None) -> None:
        """Upload files, the last of them last.

        Raises `Overtaken` if `over` is given and is no longer the version of the last file.
        """

    @abstractmethod
    def delete(self, names: Sequence[str], guard: str, over: str) -> str:
        """Delete files, the last of them last, and return the version that the file `guard` then has.

        Raises `Overtaken` if `over` is no longer its version.
        """
