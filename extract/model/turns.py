"""Passes that take turns, so that all go through one layer before any goes through the next.

Each is an ordinary call of the model, on a thread of its own. Only one runs at a time, and always in the same order.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from ...system.memory import release_memory

T = TypeVar("T")
POLL_SECONDS = 0.2


class _Ended(BaseException):
    """Unwinds a pass after another has failed. No handler of errors takes it."""


class _Current(threading.local):
    turn: "_Turn | None" = None


_current = _Current()


class _Turn:
    def __init__(self) -> None:
        self.wanted: int | None = None
        """The layer that it waits for."""
        self.ended, self.going, self.resting = False, threading.Semaphore(0), threading.Semaphore(0)

    def start(self, pool: ThreadPoolExecutor, call: Callable[[], Any]) -> None:
        self.future = pool.submit(self._run, call)
        self.future.add_done_callback(lambda _: self.resting.release())

    def _run(self, call: Callable[[], Any]) -> Any:
        _current.turn = self
        self._wait()
        with torch.no_grad():
            return call()

    def _wait(self) -> None:
        self.going.acquire()
        if self.ended:
            raise _Ended

    def pause(self, layer: int) -> None:
        self.wanted = layer
        self.resting.release()
        self._wait()

    def go_on(self) -> None:
        """Until it waits or ends. Its error is raised here."""
        self.wanted = None
        self.going.release()
        while not self.resting.acquire(timeout=POLL_SECONDS):  # an interrupt may not end a long wait
            pass
        if self.wanted is None:
            self.future.result()

    def end(self) -> None:
        self.ended = True
        self.going.release()


def wait_for(layer: int) -> bool:
    """Wait until the layer is loaded, if this thread takes turns. It gives whether it does."""
    if turn := _current.turn:
        turn.pause(layer)
    return turn is not None


def take_turns(
    calls: Sequence[Callable[[], T]], load: Callable[[int], None], on_host: bool = False
) -> list[T]:
    """What each call returns. One that comes round to an earlier layer waits until the others have too."""
    turns, layer = [_Turn() for _ in calls], -1
    with ThreadPoolExecutor(len(calls), "midstream-pass") as pool:
        try:
            for turn, call in zip(turns, calls, strict=True):
                turn.start(pool, call)
            for turn in turns:
                turn.go_on()
            while wanted := {turn.wanted for turn in turns if turn.wanted is not None}:
                load(layer := min((each for each in wanted if each > layer), default=min(wanted)))
                for turn in turns:
                    if turn.wanted == layer:
                        turn.go_on()
                        if on_host and len(turns) > 1:  # or each would keep the room that a layer needs
                            release_memory()
        finally:
            for turn in turns:
                turn.end()
    return [turn.future.result() for turn in turns]
