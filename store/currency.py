"""Which labels and results are current: those for which all that they read is as it was."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..schemas.manifest import Analysis, Read
from ..system.atomic import digest_file
from .disk.folder import Folder
from .disk.layout import current_run, generation, run_names
from .disk.results import Saved
from .disk.run_files import RunFiles
from .labels.added import KIND, Added, shown
from .unrecorded import guess_read, is_renewed, named_results, other_runs

Reason = str | None
"""What has changed, in words."""


class Currency:
    """A store at one moment. What this copy lacks, such as a run that was not pulled, contradicts nothing."""

    def __init__(self, root: Folder, saved: Iterable[Saved], runs: Sequence[RunFiles] = ()) -> None:
        """`saved` has at least the labels. `runs` are taken for current, and any others are looked up."""
        self.root, self.saved = root, {each.record.id: each for each in saved}
        self._ids: dict[str, str | None] = {run.name: run.id for run in runs}
        records: dict[str, list[Saved]] = defaultdict(list)
        for each in self.saved.values():
            if each.record.kind == KIND and each.record.run_id == self.run_id(each.record.run):
                records[each.record.run].append(each)
        self._added = {name: Added(own) for name, own in records.items()}
        while any([self._withdraw(name) for name in records]):  # one label may be made from another
            pass

    def run_id(self, name: str) -> str | None:
        if name not in self._ids:
            self._ids[name] = current_run(self.root, name)[1].id if name in run_names(self.root) else None
        return self._ids[name]

    def added(self, run: str) -> Added:
        return self._added.get(run) or Added()

    def read_by(self, saved: Saved) -> Read:
        return saved.record.read or guess_read(saved.record, self.added, self.saved)

    def why_stale(self, saved: Saved) -> Reason:
        if not saved.record.read:
            if is_renewed(saved.record, self.saved.values()):
                return "it has been computed again"
            if replaced := [
                name for name in other_runs(saved.record) if generation(self.run_id(name) or "1-") > 1
            ]:
                return f"the run {min(replaced)!r} has been replaced"
        return self._change(self.read_by(saved), saved.local_paths())

    def _withdraw(self, run: str) -> bool:
        added = self._added[run]
        holders = {each.record.id: each for each in added.current.values()}
        stale = {name: why for name, each in holders.items() if (why := self.why_stale(each))}
        if stale:
            self._added[run] = Added(added.records, added.stale | stale)
        return bool(stale)

    def _change(self, read: Read, paths: Mapping[str, str]) -> Reason:
        for name, run_id in read.runs.items():
            if self.run_id(name) not in (run_id, None):
                return f"the run {name!r} has been replaced"
        for run, labels in read.labels.items():
            for name, digest in labels.items() if self.run_id(run) else ():
                if self.added(run).digest(name) != digest:
                    return f"{shown(name)} has changed"
        for name, digest in read.results.items():
            if name in self.saved and self.saved[name].digest != digest:
                return f"{name} has changed"
        for name, digest in read.files.items():
            if name in paths and _differs(Path(paths[name]), digest):
                return f"the file {name} has changed"
        return None


def needed_by(record: Analysis) -> set[str]:
    """The ids of the results that it read."""
    return set(record.read.results if record.read else named_results(record))


def _differs(path: Path, digest: str) -> bool:
    try:
        return path.is_file() and digest_file(path) != digest
    except OSError:
        return False
