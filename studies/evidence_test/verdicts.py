"""`evidence`: does the model use a quantity?"""

from typing import Annotated, Any

import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.near_duplicates import NEAR_DUPLICATES
from ...analyze.common.result import Computed, fingerprint
from ...analyze.common.samples import choose_samples, drop_missing
from ...analyze.probes.choices import has_two_numbers
from ...intervene.common.choices import sites_to_edit, usual_group
from ...intervene.common.experiment import ModelOptions, OpenEditor, obtain_with_model
from ...intervene.counterfactuals.pairing import (
    MIN_CASES,
    Pairing,
    TooFewCases,
    check_donor_flags,
    with_donors,
)
from ...intervene.counterfactuals.rules import NoCounterfactual
from ...intervene.counterfactuals.scoring import SCORING
from ...intervene.counterfactuals.untrained import stores, untrained_run
from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import Names, format_numbers, parse_labels, parse_names
from ...store import Run
from ...system.errors import InputError, ModelError, OutOfMemory, require_at_least
from ...system.terminal import caution, hushed
from ...tasks.registry import task_class
from .causal import CausalTest, untested
from .criteria import describe
from .inquiry import OUTCOMES, Inquiry
from .result import SCHEMA, EvidenceResult
from .search import stream_of

MAX_MARKS = 8


class EvidenceOptions(ModelOptions):
    target: Annotated[str, Flag("The label that the model may use.", "LABEL")]
    at: Annotated[Names | None, Flag("The marks to search. Default: those stored.", "MARKS", listed=True)] = (
        None
    )
    where: o.Where = None
    sites: o.EditedSites = None
    layers: o.Layers = None
    given: o.Inputs = None
    group: o.Group = None
    untrained: o.Untrained = None
    donor: o.Donor = None
    counterfactual: o.Counterfactual = None
    rival: Annotated[str | None, Flag("Test where this label disagrees with the target.", "LABEL")] = None
    sample: o.Edited = 150


@analysis(EvidenceOptions)
def evidence(run: Run, options: EvidenceOptions) -> EvidenceResult:
    """Test whether the model uses a label. `summary["conclusion"]` is used, carried, not shown or not testable.

    docs/evidence.md gives the rules.
    """
    scoring, task = SCORING[run.kind], task_class(run.manifest.task.name)
    require_at_least(MIN_CASES, sample=options.sample)
    check_donor_flags(run, options.donor, options.counterfactual)
    if options.rival == options.target:
        raise InputError("--rival needs another label than the target.")
    usual = task.answer_mark if stores(run, task.answer_mark) else run.manifest.settings.at[-1]
    probed, notes = ",".join(parse_names(options.at)) or usual, []
    labels = [
        options.target,
        options.group,
        options.counterfactual,
        options.rival,
        *parse_labels(options.given),
    ]
    described = drop_missing(choose_samples(run, probed, options.where, labels), [options.target], [])
    marks = parse_names(options.at) or _usual_marks(run, described, options.where, probed)
    index = drop_missing(
        choose_samples(run, marks, options.where, labels), [options.target, options.rival], notes
    )
    index, only_donors = with_donors(run, index, marks, [options.target, options.rival], options.donor)
    if len(marks) > 1:  # so that each mark is tried on the same examples
        index = index.filter(pl.col("mark").n_unique().over("example_id") == len(marks))
    covariates = [*(parse_labels(options.given) or task.inputs), scoring.answer_label(run)]
    covariates = [
        name
        for name in dict.fromkeys(covariates)
        if name and name != options.target and described[name].is_not_null().any()
    ]
    kept = run.choose_layers(options.layers)
    chosen = sites_to_edit(run, options.sites, kept, scoring.default_sites)
    swept = run.sweep(chosen, kept)
    control = (
        None if OUTCOMES.fullmatch(options.target) else untrained_run(run, options.untrained, swept, probed)
    )
    together = options.group or usual_group(run, probed)
    inquiry = Inquiry(
        run, options.target, probed, options.where, chosen, format_numbers(kept), together, options.seed
    )
    params = options.saved()
    params |= {"sites": chosen, "layers": inquiry.layers, "untrained": control and control.name}
    # Several marks are tried one by one; and together, if the user named them or they are a toy's.
    searched = (
        [*marks, ",".join(marks)] if len(marks) > 1 and (options.at or not run.kind.has_tokenizer) else marks
    )

    def compute(open_editor: OpenEditor) -> Computed:
        test, without_model = None, False
        fourth = untested("a mean is not a position, so it cannot be edited")
        try:
            if index.is_empty():
                fourth = untested(f"no example has all of the marks {', '.join(marks)}")
            elif marks == ["all"] and scoring.can_move_answers:
                fourth = untested(
                    "all of a donor's positions always give its answer, so they cannot show where the answer is "
                    "formed. Name marks with --at"
                )
            elif marks != ["mean"]:
                sources = {
                    "donor": options.donor,
                    "counterfactual": options.counterfactual,
                    "rival": options.rival,
                }
                pairing = Pairing(
                    run,
                    index,
                    options.target,
                    together,
                    options.seed,
                    given=parse_labels(options.given),
                    only_donors=only_donors,
                    **sources,
                )
                test = CausalTest(pairing, index, together, covariates, options.rival, options.sample)
                notes.extend(pairing.rule.notes)
        except (NoCounterfactual, TooFewCases) as error:
            caution(str(error))
            fourth = untested(str(error)[0].lower() + str(error)[1:])
        if test and test.unable:
            caution(f"The model cannot do the task: {test.unable}. An edit that fails will say nothing.")
        with run.store.one_refresh(), hushed():
            lines = describe(inquiry, control, covariates, list(task.strata))
        try:
            if test:
                with open_editor() as editor:
                    fourth = test.conclude(editor, searched, swept)
        except (ModelError, ImportError) as error:
            if options.model is not None or isinstance(error, OutOfMemory):
                raise
            fourth, without_model = untested(str(error)), True
        notes.extend(fourth.notes)
        table = pl.DataFrame([*lines, *fourth.lines], SCHEMA)
        summary: dict[str, Any] = {"conclusion": fourth.conclusion, "reason": fourth.reason}
        if scoring.can_move_answers and not all(run.has(stream_of(site)) for site in swept):
            notes.append(
                "The stream is not stored, so a site was judged alone, and the answer may be formed where that "
                "did not show. Extract resid_mid and resid_post too."
            )
        summary |= {"parts": inquiry.parts, "provisional": without_model}
        unit = "set of near-duplicates" if together == NEAR_DUPLICATES else together
        notes.append(
            f"Covariates: {', '.join(covariates) or 'none'}. Halves and folds keep each {unit} together."
        )
        tables = {"evidence_results": table, **fourth.tables}
        return Computed(tables, summary, notes)

    key = [fingerprint(index, "example_id", "position"), control and control.id]
    key += ["classes"] * has_two_numbers(described[options.target])
    return obtain_with_model(EvidenceResult, run, options, compute, params, key, swept)


def _usual_marks(run: Run, described: pl.DataFrame, where: str | None, probed: str) -> list[str]:
    """The stored marks that all of these examples have, in their order; of very many, the last."""
    names = (
        run.prompt_marks["mark"].unique()
        if run.kind.has_tokenizer
        else parse_names(SCORING[run.kind].default_marks)
    )
    if not (stored := [name for name in names if stores(run, name)]):
        return [probed]
    samples = run.samples(at=stored, where=where)
    found = (
        samples.join(described, on="example_id", how="semi")
        .group_by("mark")
        .agg(pl.n_unique("example_id"), pl.mean("position"))
    )
    common = found.filter(example_id=described["example_id"].n_unique()).sort("position", "mark")["mark"]
    return common.tail(MAX_MARKS).to_list()
