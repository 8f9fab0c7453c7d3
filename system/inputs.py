"""What a computation reads, noted by the code that reads it, so that its result can tell when it is stale."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

from .atomic import digest_file

CHANGED = "changed"
"""The digest of something that was read twice, and differed. Nothing matches it."""
_current: ContextVar["Inputs | None"] = ContextVar("inputs", default=None)
_computing = ContextVar("computing", default=False)


@dataclass
class Inputs:
    """Each holds a digest by name: a run's is its id, and a label's is empty if none of that name was added."""

    runs: dict[str, str] = field(default_factory=dict)
    labels: dict[str, dict[str, str]] = field(default_factory=dict)
    """By run."""
    results: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    """Where each of the files is on this machine."""
    notes: list[str] = field(default_factory=list)
    """Cautions about what was read, for the result to keep."""

    def add(self, other: "Inputs") -> None:
        for mine, theirs in (
            (self.runs, other.runs),
            (self.results, other.results),
            (self.files, other.files),
        ):
            _merge(mine, theirs)
        for run, labels in other.labels.items():
            _merge(self.labels.setdefault(run, {}), labels)
        self.paths |= other.paths
        self.notes += [note for note in other.notes if note not in self.notes]


def _merge(mine: dict[str, str], theirs: Mapping[str, str]) -> None:
    for name, digest in theirs.items():
        mine[name] = digest if mine.get(name, digest) == digest else CHANGED


@contextmanager
def recording() -> Iterator[Inputs]:
    """Collect what the block reads. Any recording around it has that too."""
    token = _current.set(own := Inputs())
    try:
        yield own
    finally:
        _current.reset(token)
        note(replace(own, notes=[]))


@contextmanager
def branch() -> Iterator[None]:
    """For computing one result: it has all that was read so far, and what it reads is no other result's concern."""
    tokens = _current.set(read_so_far()), _computing.set(True)
    try:
        yield
    finally:
        _current.reset(tokens[0])
        _computing.reset(tokens[1])


@contextmanager
def unrecorded() -> Iterator[None]:
    """For work on a scratch store, whose runs may have the names of the real one's."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def is_step() -> bool:
    """Whether a result is being computed, so that any analysis now is a step of that."""
    return _computing.get()


def read_so_far() -> Inputs:
    """A copy of the innermost recording, which is empty if there is none."""
    (copy := Inputs()).add(_current.get() or Inputs())
    return copy


def note(read: Inputs) -> None:
    if current := _current.get():
        current.add(read)


def remark(text: str) -> None:
    """Add a note to the result of the work at hand."""
    note(Inputs(notes=[text]))


def note_file(path: Path) -> None:
    """Call it before the file is read, so that an edit in between leaves the result stale and not wrong."""
    if _current.get() and path.is_file():
        note(Inputs(files={path.name: digest_file(path)}, paths={path.name: str(path.resolve())}))
