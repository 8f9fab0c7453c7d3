"""What every experiment does around its own work: load the model, resume and save."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from ..analyze.common.result import Findings, Result, added_digests
from ..schemas.sites import Site
from ..schemas.tables import RESERVED
from ..store.disk.journal import Journal
from ..store.runs import Run
from ..system.atomic import digest_json
from ..tasks.prompts import Prompts

if TYPE_CHECKING:
    from ..extract.engine.editor import Editor

R = TypeVar("R", bound=Result)


class Loading(NamedTuple):
    """Where the run's model is, and how to load it."""

    model: Any
    device: str | None
    trust_remote_code: bool
    wide: bool = True
    """Whether to compute in float32, and not in the run's dtype."""


class OpenEditor(Protocol):
    def __call__(self, other: Run | None = None) -> "Editor":
        """The model of the experiment's run, or of an untrained twin of it."""
        ...


def experiment(
    result: type[R],
    run: Run,
    params: dict[str, Any],
    chosen: Any,
    work: Callable[["Editor"], Findings],
    loading: Loading,
    recompute: bool,
    reads: Sequence[Site] = (),
) -> R:
    """The saved result, or else that of `work`. `reads` are the stored sites that it rests on."""

    def compute(open_editor: OpenEditor) -> Findings:
        with open_editor() as editor:
            found = work(editor)
        found.summary["noise_floor"] = editor.noise_floor
        found.notes.append(f"Computed in float32; the noise floor is {editor.noise_floor:.1g}.")
        return found

    return obtain_with_model(result, run, params, chosen, compute, loading, recompute, reads)


def obtain_with_model(
    result: type[R],
    run: Run,
    params: dict[str, Any],
    chosen: Any,
    compute: Callable[[OpenEditor], Findings],
    loading: Loading,
    recompute: bool,
    reads: Sequence[Site],
) -> R:
    """The model is loaded only if there is work to do, or if the user has given one.

    A saved result is that of the run's model, so it is never returned for another.
    """
    added = list(added_digests(run).values())
    name = f"{result.kind}-{digest_json([result.version, run.name, run.id, params, *added])[:12]}"
    journal, editors = Journal(run.store.results, name), []

    def open_editor(other: Run | None = None) -> "Editor":
        from ..extract.engine.editor import Editor

        own = Journal(run.store.results, f"{name}/{other.id}") if other else journal
        editors.append(Editor(other or run, journal=own, like=next(iter(editors), None), **loading._asdict()))
        return editors[-1]

    def findings() -> Findings:
        if run.manifest.task.name != Prompts.name:  # a task's rules can read any of its labels
            run.look_for(*(each for each in run.own_table("examples").columns if each not in RESERVED))
        return compute(open_editor)

    saved = result.obtain(run, params, chosen, findings, recompute, reads)
    if loading.model is not None and not editors:
        with open_editor():
            pass
    journal.clear()
    return saved.announce()
