"""Progress and warnings, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")
LOG_EVERY_SECONDS = 20
_hushed = ContextVar("hushed", default=False)


def printable(text: str) -> str:
    """A user's text never reaches the terminal as control characters."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(message: str) -> None:
    print(printable_lines(message), file=sys.stderr, flush=True)


def caution(note: str) -> None:
    if not _hushed.get():
        say(f"Note: {printable(note)}")


@contextmanager
def hushed() -> Iterator[None]:
    """For a study's inner steps, whose notes are saved with them and would only bury its own."""
    token = _hushed.set(True)
    try:
        yield
    finally:
        _hushed.reset(token)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_seconds(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress(title: str, total: float, *, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount of work finished. A log gets lines instead of a bar."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, speed_estimate_period=600) as bar:
            task = bar.add_task(escape(printable(title)), total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return
    start = logged = time.monotonic()
    new = 0.0

    def advance(amount: float) -> None:
        nonlocal logged, new
        new += amount
        now = time.monotonic()
        if new and now - logged >= LOG_EVERY_SECONDS:
            logged = now
            left = (now - start) * max(total - done - new, 0) / new
            say(f"{title}: {(done + new) / total:.0%}, {format_seconds(left)} left")

    yield advance


def track(items: Sequence[T], title: str) -> Iterator[T]:
    with progress(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
