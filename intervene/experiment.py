"""What every experiment does around its own work: load the model, resume, save, and read answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from ..analyze.common.result import Findings, Result, added_digests
from ..schemas.examples import as_text
from ..schemas.sites import Site
from ..schemas.tables import RESERVED
from ..store.disk.journal import Journal
from ..store.runs import Run
from ..system.atomic import digest_json
from ..tasks.prompts import Prompts
from ..tasks.registry import task_class
from .cases import Case

if TYPE_CHECKING:
    from ..extract.engine.editor import Editor
    from ..extract.engine.variants import Outcome, Variant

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
    journal, checked = Journal(run.store.results, name), False

    def open_editor(other: Run | None = None) -> "Editor":
        from ..extract.engine.editor import Editor

        nonlocal checked
        checked = True
        own = Journal(run.store.results, f"{name}/{other.id}") if other else journal
        return Editor(other or run, journal=own, **loading._asdict())

    def findings() -> Findings:
        if run.manifest.task.name != Prompts.name:  # a task's rules can read any of its labels
            run.look_for(*(each for each in run.own_table("examples").columns if each not in RESERVED))
        return compute(open_editor)

    saved = result.obtain(run, params, chosen, findings, recompute, reads)
    if loading.model is not None and not checked:
        with open_editor():
            pass
    journal.clear()
    return saved.announce()


def answer_label(run: Run) -> str | None:
    """The label that holds the right answer."""
    name = task_class(run.manifest.task.name).answer_label(run.manifest.task.options)
    run.look_for(name)
    return name if name in run.examples.columns else None


def right_answer(case: Case) -> Any:
    return case.labels.get(answer_label(case.run) or "")


def says(run: Run, text: str, value: Any) -> bool:
    """Whether an answer of the model's is this value, as the run's task judges."""
    verdict = value is not None and task_class(run.manifest.task.name).judge(as_text(value), text, True)
    return bool(verdict and verdict.correct)


def answers(
    editor: "Editor",
    cases: Sequence[Case],
    variants: Sequence["Variant"],
    title: str,
    first: Sequence["Outcome"] = (),
    expect: Mapping[int, Sequence[Any]] = MappingProxyType({}),
) -> list[str]:
    """What the model says under each variant: its best choice if the run has choices, or else its greedy answer.

    Generation goes on for long enough to tell whether it is the right answer, or one that `expect` has
    for the example.
    """
    from ..extract.engine.decoding import AnswerReader, best_choice

    run = editor.run
    task = task_class(run.manifest.task.name)
    if choices := run.manifest.task.options.get("choices"):
        spelled = {
            case.id: [case.spell(choice) for choice in choices] for case in {c.id: c for c in cases}.values()
        }
        asked = [
            replace(each, continuations=spelled[case.id], read=())
            for case, each in zip(cases, variants, strict=True)
        ]
        found = zip(asked, editor.outcomes(asked, title), strict=True)
        return [choices[best_choice(variant.continuations, outcome.logprobs)] for variant, outcome in found]

    reader = AnswerReader(run.tokenizer, task.judge, task.max_new_tokens)
    wanted = [
        tuple(as_text(each) for each in (right_answer(case), *expect.get(case.id, ())) if each is not None)
        for case in cases
    ]

    @cache
    def judged(wanted: tuple[str, ...], tokens: tuple[int, ...], ended: bool) -> str | None:
        verdict = reader.read(wanted, list(tokens), ended)
        return None if verdict is None else verdict.prediction

    def read(i: int, tokens: list[int], ended: bool) -> str | None:
        return judged(wanted[i], tuple(tokens), ended)

    return editor.generate(variants, read, title, first, digest_json(wanted))
