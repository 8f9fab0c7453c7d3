"""`evidence`: is a quantity encoded, does it track performance, explain variance, and cause the output?"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import polars as pl

from ...analyze.common.result import Findings, Result, fingerprint
from ...analyze.common.samples import choose_samples, default_group, require_run
from ...intervene.experiment import Loading, obtain_with_model
from ...schemas import InputError, ModelError
from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, Site, format_numbers, parse_names, sweep
from ...store import Run, open_store
from ...system.errors import require_at_least, require_choice
from ...system.terminal import hushed
from ...tasks.registry import task_class
from .criteria import encoded, explains_variance, tracks_performance
from .inquiry import DESCRIBES, FAILS, METHODS, NOT_SHOWN, OUTCOMES, PASSES, UNTESTED, Inquiry, line
from .outcomes import OUTCOMES_OF

if TYPE_CHECKING:
    import altair as alt

    from ...extract.engine.editor import Editor

CHOOSING_CASES = 30
CRITERIA = {1: "encoded", 2: "tracks performance", 3: "explains variance", 4: "causal"}
RULE = (
    "Sites are chosen on half the groups and scored on the other half. Criterion 1 passes if, in all three tests, "
    "the interval lies at least 0.01 above the control. Criterion 2 passes if the interval lies above 0. Criterion 3 "
    "describes, and has no veto. Criterion 4 passes if, for either edit, the counterfactual answer's interval lies "
    "above that of a random edit, and it is given more often than the donor's answer or the new value itself. The "
    "whole test passes if 1 and 4 pass and 2 does not fail."
)
SCHEMA: dict[str, Any] = {
    "criterion": pl.Int64,
    **dict.fromkeys(("test", "verdict", "site"), pl.String),
    "layer": pl.Int64,
    "metric": pl.String,
    **dict.fromkeys(("score", "ci_low", "ci_high", "control"), pl.Float64),
    "n": pl.Int64,
    "detail": pl.String,
}


class EvidenceResult(Result):
    kind = "evidence"
    title = "Evidence"
    caption = RULE
    order = 0
    about = "target"
    version = 3
    shown = ("evidence_results", "evidence_outcomes", "evidence_verdicts")

    def sentence(self) -> str:
        *criteria, whole = self["evidence_verdicts"].select("name", "verdict").rows()
        listed = "; ".join(f"{name}: {verdict}" for name, verdict in criteria if verdict != "describes")
        return f"Is {self.params['target']} used? {whole[1].capitalize()} ({listed})."

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import evidence_chart

        outcomes = self["evidence_outcomes"] if "evidence_outcomes" in self.tables else None
        return evidence_chart(self.table, outcomes, self.params["target"])


def evidence(
    run: Run,
    *,
    target: Annotated[str, Flag("The label that the model may use.", "LABEL")],
    at: Annotated[
        Names | None, Flag("Marks. Default: where the model answers.", "MARKS", listed=True)
    ] = None,
    where: o.Where = None,
    sites: Annotated[
        Names | None, Flag("The sites to choose from. Default: resid_post.", "SITES", listed=True)
    ] = None,
    layers: o.Layers = None,
    given: Annotated[Names | None, Flag("The labels that state the input.", "LABELS", listed=True)] = None,
    group: Annotated[str | None, Flag("Keep each value of this label together.", "LABEL")] = None,
    untrained: Annotated[str | None, Flag("The untrained run. Default: one that matches.", "NAME")] = None,
    donor: Annotated[str | None, Flag("A label that names each example's donor.", "LABEL[=KEY]")] = None,
    counterfactual: Annotated[str | None, Flag("The answer under the donor's value.", "LABEL")] = None,
    sample: Annotated[int, Flag("How many examples to edit.", "N")] = 150,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
) -> EvidenceResult:
    """Weigh whether the model uses a label, by four criteria. docs/evidence.md gives the rules."""
    kind, task = OUTCOMES_OF[require_run(run).kind], task_class(run.manifest.task.name)
    require_at_least(10, sample=sample)
    require_at_least(0, seed=seed)
    marks = ",".join(parse_names(at)) or task.answer_mark
    index = choose_samples(run, marks, where, [target, group, counterfactual, *parse_names(given)])
    if counterfactual is not None and donor is None:
        raise InputError(
            "--counterfactual goes with --donor, which names the example to take the new value from."
        )
    if donor is not None:
        require_choice("label", donor.partition("=")[0], run.examples.columns)
    answer = kind.answer_label(run)
    covariates = [*(parse_names(given) or task.inputs), *([answer] if answer else [])]
    covariates = [
        name
        for name in dict.fromkeys(covariates)
        if name != target and index[name].null_count() < index.height
    ]
    kept = run.choose_layers(layers)
    usual = all(map(run.has, sweep(kind.default_sites, kept)))
    chosen = ",".join(parse_names(sites or (kind.default_sites if usual else run.manifest.settings.sites)))
    swept = run.sweep(chosen, kept)
    control = None if OUTCOMES.fullmatch(target) else _untrained_run(run, untrained, swept, marks)
    together = group or default_group(run, marks) or "prompt"
    inquiry = Inquiry(run, target, marks, where, chosen, format_numbers(kept), together, seed)
    params = saved_arguments(evidence, locals())
    params |= {"at": marks, "sites": chosen, "layers": inquiry.layers, "untrained": control and control.name}

    def compute(open_editor: Callable[[], "Editor"]) -> Findings:
        with run.store.one_refresh(), hushed():
            lines, site, scored = encoded(inquiry, control, covariates)
            lines.append(tracks_performance(inquiry, site, scored, list(task.strata)))
            described, reverse = explains_variance(inquiry)
        tables, without_model = {}, False
        try:
            from .causal import causal, find_cases

            choosing, scoring = (
                (
                    find_cases(inquiry, *half, donor, counterfactual, reverse.summary["classes"])
                    for half in ((False, CHOOSING_CASES), (True, sample))
                )
                if marks != "mean"
                else (None, None)
            )
            if choosing and scoring:
                with open_editor() as editor:
                    fourth, tables["evidence_outcomes"] = causal(editor, inquiry, reverse, choosing, scoring)
            elif donor is None:
                fourth = _untested("no counterfactual answer is known here: see --donor and --counterfactual")
            else:
                fourth = _untested("too few examples have a donor, and five outcomes that all differ")
        except (ModelError, ImportError) as error:
            if model is not None:
                raise
            fourth, without_model = _untested(str(error)), True
        table = pl.DataFrame([*lines, *described, *fourth], SCHEMA)
        verdicts = _verdicts(table)
        summary = {"verdict": verdicts["verdict"][-1], "parts": inquiry.parts, "provisional": without_model}
        notes = [
            f"Covariates: {', '.join(covariates) or 'none'}. Halves and folds keep each {together} together."
        ]
        return Findings({"evidence_results": table, "evidence_verdicts": verdicts, **tables}, summary, notes)

    key = [fingerprint(index, "example_id", "position"), control and control.id]
    loading = Loading(model, device, trust_remote_code)
    return obtain_with_model(EvidenceResult, run, params, key, compute, loading, recompute, swept)


def _untested(reason: str) -> list[dict[str, Any]]:
    return [line(4, method, UNTESTED, detail=reason) for method in METHODS]


def _untrained_run(run: Run, name: str | None, sites: list[Site], marks: str) -> Run | None:
    """The named run, or else one of the same model and examples with untrained weights."""

    def same_examples(other: Run) -> bool:
        return other.manifest.complete and other.manifest.settings.examples == run.manifest.settings.examples

    if name is not None:
        if not same_examples(named := Run.open(run.store, name)):
            raise InputError(
                f"The run {name!r} has other examples than {run.name!r}, so it is no fair control."
            )
        return named
    others = [
        each
        for each in open_store(run.store).all_runs()
        if each.manifest.model.random_init and each.name != run.name
    ]
    others = [each for each in others if all(map(each.has, sites)) and _stores(each, marks)]
    return next(
        (
            each
            for each in others
            if same_examples(each) and each.manifest.model.config == run.manifest.model.config
        ),
        None,
    )


def _stores(run: Run, marks: str) -> bool:
    kept = run.manifest.settings.at
    return all(mark in kept or ("all" in kept and mark != "mean") for mark in parse_names(marks))


def _verdicts(table: pl.DataFrame) -> pl.DataFrame:
    found = {number: set(table.filter(criterion=number)["verdict"]) for number in CRITERIA}
    first = FAILS if FAILS in found[1] else PASSES if found[1] == {PASSES} else "passes as far as tested"
    second, fourth = found[2].pop(), next(each for each in (PASSES, NOT_SHOWN, UNTESTED) if each in found[4])
    if FAILS in (first, second) or fourth == NOT_SHOWN:
        whole = "use is not shown"
    else:
        whole = "passes in full" if first == fourth == PASSES else "not fully tested"
    return pl.DataFrame(
        {
            "criterion": [*CRITERIA, None],
            "name": [*CRITERIA.values(), "the whole test"],
            "verdict": [first, second, DESCRIBES, fourth, whole],
        }
    )
