"""From the model to the disk, without making the model wait.

The thread that runs the model gathers sites into a buffer. On a GPU it gathers them on the device, and
queues one copy into pinned memory. Writers wait for that copy, check, compress and append. The model's
thread waits only when every buffer is in use.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import LifoQueue
from threading import Lock
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from ...schemas.sites import Site
from ...store.disk.floats import is_finite
from ...store.disk.writers import PartWriter
from ...system.errors import ModelError
from ..model.devices import copy_to_host, own_cores, pinned, ranks_here
from ..model.readouts import as_numpy
from ..model.self_checks import not_finite

CPU_BUFFER_BYTES = 2**22
GPU_BUFFER_BYTES = 2**25
MAX_WRITERS = 16
FINISHERS = 4
"""Threads that force parts onto the disk. They mostly wait."""
ALIGNMENT = 64


class PoolSize(NamedTuple):
    writers: int
    """With none, each worker writes its own rows. Where workers fill the cores, others would only displace them."""
    buffers: int
    buffer_bytes: int
    staged: bool
    """Whether sites are gathered on the device first."""

    @classmethod
    def of(cls, device: torch.device, workers: int, offloaded: bool = False) -> "PoolSize":
        writers = min(own_cores(), MAX_WRITERS)
        if device.type == "cpu":
            return cls(
                writers if workers == 1 and not offloaded else 0, 8 + 4 * workers, CPU_BUFFER_BYTES, False
            )
        affordable = psutil.virtual_memory().total // 16 // ranks_here() // GPU_BUFFER_BYTES
        return cls(writers, min(max(affordable, 4), 64), GPU_BUFFER_BYTES, True)


class WriterPool:
    """Each array of a part goes to one writer, which keeps its rows in order. Use it in a `with` block."""

    def __init__(self, device: torch.device, size: PoolSize) -> None:
        self.device, self.size = device, size
        self.writers = [ThreadPoolExecutor(1, "midstream-writer") for _ in range(size.writers)]
        self.finishers = ThreadPoolExecutor(FINISHERS, "midstream-finisher")
        self.finishing: list[Future[None]] = []
        self.failure: BaseException | None = None
        self.free: LifoQueue[Tensor | None] = LifoQueue()
        """None is a buffer that has not been needed yet."""
        for _ in range(size.buffers):
            self.free.put(None)

    def __enter__(self) -> "WriterPool":
        return self

    def __exit__(self, *_: object) -> None:
        """Parts that were computed whole are finished, whatever else has happened."""
        self.finishers.shutdown()
        for writer in self.writers:
            writer.shutdown()

    def take(self) -> Tensor:
        if (buffer := self.free.get()) is not None:
            return buffer
        return pinned(torch.empty(self.size.buffer_bytes, dtype=torch.uint8), self.device)

    def drain(self) -> None:
        """Wait until every part that was handed over is on the disk."""
        wait(self.finishing)
        self.finishing.clear()
        if self.failure:
            raise self.failure


class _Piece(NamedTuple):
    number: int
    group: str
    site: Site
    values: Tensor
    """In the buffer."""
    where: str


class Delivery:
    """One part on its way. It closes the part, after `finish` or `abandon`."""

    def __init__(self, pool: WriterPool, part: PartWriter) -> None:
        self.pool, self.part = pool, part
        self.lanes: dict[tuple[str, Site], ThreadPoolExecutor] = {}
        self.latest: dict[tuple[str, Site], int] = {}
        self.staging: Tensor | None = None
        self.buffer: Tensor | None = None
        self.used = self.count = 0
        self.pieces: list[_Piece] = []
        self.sent: list[Future[None]] = []
        self.errors: dict[int, BaseException] = {}
        """By the number of the piece, so that the earliest is the one reported."""
        self.abandoned = False

    def require_order(self, group: str, site: Site, first: int) -> None:
        """Rows are appended, so a slice's batches must bring each array's in turn. `first` is a batch's first rank."""
        if first < self.latest.get((group, site), 0):
            raise ModelError(
                "This model's batches do not keep their order a layer at a time. Leave out --offload."
            )
        self.latest[group, site] = first

    def add(self, group: str, site: Site, values_nd: Tensor, where: str) -> None:
        """The next rows of an array. `where` says which batch they are from, should they not be finite."""
        if self.errors:
            self.settle()
        if self.pool.failure:
            raise self.pool.failure
        if not self.pool.writers:
            self.count += 1
            return self._write([_Piece(self.count, group, site, values_nd, where)], None)
        row_bytes = values_nd.shape[1] * values_nd.element_size()
        while len(values_nd):
            if self.pool.size.buffer_bytes - self.used < row_bytes:
                self._send()
            if self.buffer is None:
                self.buffer = self.pool.take()
            room = (len(self.buffer) - self.used) // row_bytes
            some, values_nd = values_nd[:room], values_nd[room:]
            span = slice(self.used, self.used + len(some) * row_bytes)
            self._gathered(self.buffer)[span].view(some.dtype).view(some.shape).copy_(some)
            self.pieces.append(
                _Piece(self.count, group, site, self.buffer[span].view(some.dtype).view(some.shape), where)
            )
            self.count, self.used = self.count + 1, -(-span.stop // ALIGNMENT) * ALIGNMENT

    def settle(self) -> None:
        """Wait until all that was added is written, and raise the first error in it."""
        self._send()
        wait(self.sent)
        if self.errors:
            raise self.errors[min(self.errors)]

    def finish(self, outputs: list[Any], done: Callable[[], None]) -> None:
        """Return at once. The last buffer is held until the part is durable, which bounds how many parts wait."""
        last = self.pool.take() if self.buffer is None else self.buffer
        self.buffer = last
        self._send(keep=True)

        def work() -> None:
            try:
                self.settle()
                self.part.finish(outputs)
                done()
            except BaseException as error:
                self.pool.failure = self.pool.failure or error
            finally:
                self.part.close()
                self.pool.free.put(last)

        self.pool.finishing.append(self.pool.finishers.submit(work))

    def restart(self) -> None:
        """Forget all that was added."""
        self.abandoned, self.pieces = True, []
        self._send()
        wait(self.sent)
        self.part.discard()
        self.latest.clear()
        self.abandoned = False

    def abandon(self) -> None:
        self.restart()
        self.part.close()

    def _gathered(self, buffer: Tensor) -> Tensor:
        """The device does its work in order, so one block there serves for every buffer."""
        if not self.pool.size.staged:
            return buffer
        if self.staging is None:
            self.staging = torch.empty_like(buffer, device=self.pool.device)
        return self.staging

    def _send(self, keep: bool = False) -> None:
        buffer, pieces, used = self.buffer, self.pieces, self.used
        self.buffer, self.pieces, self.used = None, [], 0
        if buffer is None:
            return
        copied = None
        if pieces and self.staging is not None:
            copied = copy_to_host(self.staging[:used], buffer[:used])
        shares: dict[ThreadPoolExecutor, list[_Piece]] = defaultdict(list)
        for piece in pieces:
            writers, turn = self.pool.writers, self.part.part + len(self.lanes)
            shares[self.lanes.setdefault((piece.group, piece.site), writers[turn % len(writers)])].append(
                piece
            )
        futures = [writer.submit(self._write, share, copied) for writer, share in shares.items()]
        self.sent += futures
        if not keep:
            _when_all_end(futures, lambda: self.pool.free.put(buffer))

    def _write(self, pieces: list[_Piece], copied: Callable[[], None] | None) -> None:
        for piece in pieces:
            if self.abandoned or any(number < piece.number for number in list(self.errors)):
                return
            try:
                if copied:
                    copied()
                if not is_finite(values := as_numpy(piece.values)):
                    raise not_finite(piece.site, self.part.run.manifest.settings.dtype, piece.where)
                self.part.append(f"{piece.group}/{piece.site}", values)
            except BaseException as error:
                self.errors[piece.number] = error


def _when_all_end(futures: list[Future[None]], then: Callable[[], None]) -> None:
    left, lock = len(futures) + 1, Lock()

    def one_less(_: object) -> None:
        nonlocal left
        with lock:
            left -= 1
            if not left:
                then()

    for future in futures:
        future.add_done_callback(one_less)
    one_less(None)
