"""Progress and warnings, on stderr."""

import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from importlib.util import find_spec
from typing import TypeVar

from .arguments import for_caller

T = TypeVar("T")
LOG_EVERY_SECONDS = 20
WIDEST = 120
_hushed = ContextVar("hushed", default=False)


def printable(text: str) -> str:
    """A user's text never reaches the terminal as control characters."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def screen_width() -> int:
    """A file or a pipe always gets the same."""
    return max(min(shutil.get_terminal_size().columns, WIDEST), 60) if sys.stdout.isatty() else WIDEST


def wrapped(text: str, width: int, indent: str = "  ") -> str:
    lines = textwrap.wrap(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(lines)


def say(message: str) -> None:
    print(printable_lines(for_caller(message)), file=sys.stderr, flush=True)


def status(message: str) -> None:
    """How a step stands. A study keeps its own steps quiet."""
    if not _hushed.get():
        say(wrapped(message, screen_width()))


class _Cautions:
    """They wait while a finding is on its way, so that it comes first. Long work lets them out sooner."""

    def __init__(self) -> None:
        self.held = False
        self.waiting: dict[str, None] = {}
        self.said: set[str] = set()

    def add(self, note: str) -> None:
        if not (self.held or self._until_the_cell_ends()):
            say(f"Note: {printable(note)}")
        elif note not in self.said:
            self.waiting[note] = None

    def take(self, some: Sequence[str] | None = None) -> list[str]:
        """For a caller that will show them."""
        taken = [note for note in self.waiting if some is None or note in some]
        self.said.update(taken)
        self.waiting = {note: None for note in self.waiting if note not in self.said}
        return taken

    def release(self) -> None:
        for note in self.take():
            say(f"Note: {printable(note)}")

    def _end(self, *_: object) -> None:
        self.release()
        self.said.clear()

    @contextmanager
    def holding(self) -> Iterator[None]:
        self.held = True
        try:
            yield
        finally:
            self.held = False
            self._end()

    def _until_the_cell_ends(self) -> bool:
        shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
        if shell:
            shell.events.register("post_run_cell", self._end)
        return bool(shell)


cautions = _Cautions()


def caution(note: str) -> None:
    if not _hushed.get():
        cautions.add(note)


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
def progress(title: str | None, total: float, *, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount of work finished. A log gets lines instead of a bar.

    With no `title`, nothing is shown.
    """
    if not title:
        yield lambda amount: None
        return
    logged, new, bar = time.monotonic(), 0.0, None
    first: tuple[float, float] | None = None

    def advance(amount: float) -> None:
        nonlocal logged, new, first
        new += amount
        now = time.monotonic()
        if bar:
            bar.advance(task, amount)
        if new and now - logged >= LOG_EVERY_SECONDS:
            logged = now
            cautions.release()
            if not bar and done + new < total:
                # The rate is from the first line on. Before it comes work that a resumed job finds done.
                start, before = first = first or (now, new)
                line = f"{title}: {(done + new) / total:.0%}"
                if new > before:
                    line += f", {format_seconds((now - start) * (total - done - new) / (new - before))} left"
                say(line)

    if not (sys.stderr.isatty() or ("ipykernel" in sys.modules and find_spec("ipywidgets"))):
        yield advance
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, speed_estimate_period=600)
    with bar:
        task = bar.add_task(escape(printable(title)), total=total, completed=done)
        yield advance


def track(items: Sequence[T], title: str) -> Iterator[T]:
    with progress(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
