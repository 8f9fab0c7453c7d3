"""Writing outside a store, where nothing else would clear up after a kill."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .atomic import SCRATCH, remove, sync

PREFIX = f"{SCRATCH}staging-"


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A folder to work in, which holds a lock. Those in `parent` whose writers have died are removed."""
    for left in [each for each in parent.iterdir() if each.name.startswith(PREFIX)]:
        with suppress(OSError):
            with FileLock(left / "lock", timeout=0):
                remove(left)
            left.rmdir()  # Windows keeps the lock's file, and so its folder, while it is held
    folder = parent / f"{PREFIX}{uuid.uuid4().hex[:12]}"
    try:
        with FileLock(folder / "lock"):
            yield folder
    finally:
        remove(folder)


def install(places: Mapping[Path, Path], folder: Path) -> None:
    """Move files or folders that belong together from a staging folder to their places.

    The last is the one that users open. The old one goes first and the new one comes last, so at no moment is it
    beside the wrong others.
    """
    for new in places:
        for written in [*new.rglob("*"), new]:
            sync(written, barrier=written == new)
    old = {path: folder / f"old-{place}" for place, path in enumerate(reversed(list(places.values())))}
    alone = len(places) == 1 and next(iter(places)).is_file()
    moves = [] if alone else [(path, aside) for path, aside in old.items() if path.exists()]
    moves += places.items()
    try:
        for source, target in moves:
            os.replace(source, target)
            sync(folder.parent, barrier=True)
    except BaseException:
        for source, target in [] if alone else reversed(moves):
            if target.exists() and not source.exists():
                os.replace(target, source)
        raise
