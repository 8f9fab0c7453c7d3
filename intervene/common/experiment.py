"""What every experiment does around its own work: load the model, resume and save."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar

from ...analyze.common.result import Computed, Result, added_digests
from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import Site
from ...schemas.tables import RESERVED
from ...store.disk.journal import Journal
from ...store.runs import Run
from ...system.atomic import digest_json
from ...tasks.prompts import Prompts

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

R = TypeVar("R", bound=Result)


class ModelOptions(Options):
    """The options of anything that loads the run's model."""

    seed: o.Seed = 0
    model: o.MovedModel = None
    device: o.Device = None
    trust_remote_code: o.Trust = False


class MetricOptions(ModelOptions):
    """And of an experiment that measures its output."""

    metric: Annotated[
        Any,
        Flag(
            "logit-diff, prob-diff, logprob or kl. Default: logit-diff, or with no wrong answer logprob.",
            "NAME",
        ),
    ] = None
    answer: o.Answer = None
    against: o.Against = None


class OpenEditor(Protocol):
    def __call__(self, other: Run | None = None, wide: bool = True) -> "Editor":
        """The model of the experiment's run, or of its untrained control. Without `wide`, it keeps the run's dtype."""
        ...


def experiment(
    result: type[R],
    run: Run,
    options: ModelOptions,
    work: Callable[["Editor"], Computed],
    params: dict[str, Any] | None = None,
    chosen: Any = None,
    reads: Sequence[Site] = (),
) -> R:
    """The saved result, or else that of `work`, which is given the run's model and resumes after a kill.

    `params` are by default the options. `chosen` is whatever else decides the result, and `reads` are the stored
    sites that it rests on.
    """

    def compute(open_editor: OpenEditor) -> Computed:
        with open_editor() as editor:
            computed = work(editor)
        computed.summary["noise_floor"] = editor.noise_floor
        computed.notes.append(f"Computed in float32; the noise floor is {editor.noise_floor:.1g}.")
        return computed

    return obtain_with_model(
        result, run, options, compute, options.saved() if params is None else params, chosen, reads
    )


def obtain_with_model(
    result: type[R],
    run: Run,
    options: ModelOptions,
    compute: Callable[[OpenEditor], Computed],
    params: dict[str, Any],
    chosen: Any,
    reads: Sequence[Site] = (),
) -> R:
    """The model is loaded only if there is work to do, or if the user has given one.

    A saved result is that of the run's model, so it is never returned for another.
    """
    added = list(added_digests(run).values())
    name = f"{result.kind}-{digest_json([result.version, run.name, run.id, params, *added])[:12]}"
    journal, editors = Journal(run.store.results, name), []

    def open_editor(other: Run | None = None, wide: bool = True) -> "Editor":
        from ...extract.engine.editor import Editor

        editor = Editor(
            other or run,
            model=options.model,
            device=options.device,
            trust_remote_code=options.trust_remote_code,
            journal=Journal(run.store.results, f"{name}/{other.id}") if other else journal,
            wide=wide,
            like=next(iter(editors), None),
        )
        editors.append(editor)
        return editor

    def computed() -> Computed:
        if run.manifest.task.name != Prompts.name:  # a task's rules can read any of its labels
            run.look_for(*(each for each in run.own_table("examples").columns if each not in RESERVED))
        return compute(open_editor)

    saved = result.obtain(run, params, chosen, computed, options.recompute, reads)
    if options.model is not None and not editors:
        with open_editor(wide=False):
            pass
    journal.clear()
    return saved.announce()
