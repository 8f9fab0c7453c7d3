"""Files that are whole or absent, and checksums that tell when they have changed."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from .errors import DamageError

SCRATCH = ".partial-"


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_json(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_file(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def scratch_path(path: Path) -> Path:
    """A name beside `path` that no other writer uses and no reader looks at."""
    return path.with_name(f"{SCRATCH}{uuid.uuid4().hex[:12]}-{path.name}")


def sync(path: Path, *, barrier: bool = False) -> None:
    """Force a file, or a folder's list of files, onto the disk.

    macOS leaves it in the drive's cache until a `barrier`, which is slow, and covers every earlier sync too.
    """
    if sys.platform == "win32" and path.is_dir():
        return
    # Windows syncs only what is open for writing, and in text mode it would cut off a last byte of 0x1a.
    descriptor = os.open(path, os.O_RDWR | os.O_BINARY if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if barrier and sys.platform == "darwin":
            import fcntl

            with suppress(OSError):  # a network drive may not have it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file or a folder. A folder vanishes at once, and is emptied out of sight."""
    if path.is_dir() and not path.is_symlink():
        hidden = path if path.name.startswith(SCRATCH) else path.rename(scratch_path(path))
        shutil.rmtree(hidden, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `path` if the block succeeds."""
    scratch, old = scratch_path(path), scratch_path(path)
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            sync(written, barrier=written == scratch)
        if path.is_dir():
            os.replace(path, old)
        os.replace(scratch, path)
        sync(path.parent, barrier=True)
    finally:
        if old.exists() and not path.exists():
            os.replace(old, path)
        remove(scratch)
        remove(old)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def write_sealed(path: Path, content: dict[str, Any]) -> None:
    """Write JSON that carries its own checksum."""
    write_bytes(path, json.dumps({**content, "checksum": digest_json(content)}, indent=1).encode())


def read_sealed(path: Path, cure: str) -> dict[str, Any]:
    """Read what `write_sealed` wrote. `cure` ends the message if it is damaged."""
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.pop("checksum", None) == digest_json(content):
            return content
    except FileNotFoundError:
        raise DamageError(f"{path} is missing. {cure}") from None
    except (ValueError, RecursionError):
        pass
    raise DamageError(f"{path} is truncated or altered. {cure}")
