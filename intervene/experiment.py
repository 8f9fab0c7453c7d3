"""What every experiment does around its own work: load the model, resume, save, and read answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..analyze.common.result import Findings, Result
from ..schemas.examples import Verdict, as_text
from ..store.disk.journal import Journal
from ..store.runs import Run
from ..store.vocabulary import decode_after
from ..system.atomic import digest_json
from ..tasks.registry import task_class
from .cases import Case

if TYPE_CHECKING:
    from ..extract.engine.editor import Editor, Outcome
    from ..extract.engine.variants import Variant

R = TypeVar("R", bound=Result)


class Loading(NamedTuple):
    """Where the run's model is, and how to load it."""

    model: Any
    device: str | None
    trust_remote_code: bool


def journal_for(result: type[Result], run: Run, params: dict[str, Any]) -> Journal:
    return Journal(
        run.store.results, f"{result.kind}-{digest_json([result.version, run.name, run.id, params])[:12]}"
    )


def experiment(
    result: type[R],
    run: Run,
    params: dict[str, Any],
    chosen: Any,
    work: Callable[["Editor"], Findings],
    loading: Loading,
    recompute: bool,
) -> R:
    """The saved result, or else that of `work`. The model is loaded only if there is work to do."""
    journal = journal_for(result, run, params)

    def compute() -> Findings:
        from ..extract.engine.editor import Editor

        with Editor(run, journal=journal, **loading._asdict()) as editor:
            found = work(editor)
        found.summary["noise_floor"] = editor.noise_floor
        found.notes.append(f"Computed in float32; the noise floor is {editor.noise_floor:.1g}.")
        return found

    saved = result.obtain(run, params, chosen, compute, recompute)
    journal.clear()
    return saved.announce()


def answer_label(run: Run) -> str | None:
    """The label that holds the right answer."""
    name = task_class(run.manifest.task.name).answer_label(run.manifest.task.options)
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
    from ..extract.engine.decoding import best_choice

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

    def read(i: int, tokens: list[int], ended: bool) -> Verdict | None:
        wanted = [
            as_text(each)
            for each in (right_answer(cases[i]), *expect.get(cases[i].id, ()))
            if each is not None
        ]
        ended = ended or len(tokens) >= task.max_new_tokens + max(
            (len(each.encode()) for each in wanted), default=0
        )
        text = decode_after(run.tokenizer, [tokens])[0]
        verdicts = [task.judge(each, text, ended) for each in wanted or [None]]
        if None in verdicts:
            return None
        return max(
            filter(None, verdicts), key=lambda verdict: (bool(verdict.correct), len(verdict.prediction))
        )

    return [verdict.prediction for verdict in editor.generate(variants, read, title, first)]
