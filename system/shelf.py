"""Many strings of bytes, which may not fit in memory."""

import tempfile
import weakref
from array import array
from threading import Lock

from .memory import no_scratch_space

IN_MEMORY = 2**24


class Shelf:
    """Items by number. Past `IN_MEMORY` bytes they are in a temporary file, which no kill leaves behind."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self._starts, self._lock = array("q", [0]), Lock()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def append(self, data: bytes) -> None:
        with self._lock:
            try:
                self._file.seek(self._starts[-1])
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise no_scratch_space(error) from None
            self._starts.append(self._starts[-1] + len(data))

    def read(self, first: int, stop: int | None = None) -> bytearray:
        """One item, or those up to `stop` end to end."""
        start, end = self._starts[first], self._starts[first + 1 if stop is None else stop]
        with self._lock:
            self._file.seek(start)
            return bytearray(self._file.read(end - start))
