"""Refusing work that would not fit, since the system would kill it without a word."""

import ctypes
import math
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from .errors import InputError, StoreError
from .terminal import format_bytes

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
UNCHECKED_BYTES = 2**26
BYTES_PER_CELL = 64
"""Of a table that is worked on, with the copies that its joins and sorts make."""
FEWER = "Choose fewer with --where or --at, or give `probe` a --sample. `sql` and ActivationDataset take any number."
SMALLER_RUN = (
    "This needs them all, so extract a smaller run for it, with --sample. "
    "`probe` with --sample, `sql` and ActivationDataset take a run of any size."
)


def free_address_space() -> float:
    """What `ulimit -v` leaves to this process."""
    process = psutil.Process()
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        return limit - process.memory_info().vms
    return math.inf


def free_memory() -> int:
    """What this process may still take: of the machine, of its container, and under `ulimit -v`."""
    room = [psutil.virtual_memory().available, free_address_space()]
    with suppress(OSError, ValueError):  # there is none, or it is "max"
        room.append(int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return int(max(min(room), 0))


def most_memory() -> int:
    """The most that it could take, however slowly. macOS and Windows make room by compressing and swapping."""
    return free_memory() + psutil.swap_memory().free if psutil.LINUX else psutil.virtual_memory().total


def release_memory() -> None:
    """Return to the system what glibc keeps of freed memory, of which each thread has its own."""
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def require_memory(needed: float, what: str, cure: str, free: int | None = None) -> None:
    """`free` is by default the host's."""
    if needed > UNCHECKED_BYTES and needed > (free := free_memory() if free is None else free):
        raise InputError(
            f"{what} would take about {format_bytes(int(needed))} of memory or more, and only {format_bytes(free)} "
            f"is free. {cure}"
        )


def no_scratch_space(error: OSError) -> StoreError:
    return StoreError(
        f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
        "Set TMPDIR to a folder with more room."
    )
