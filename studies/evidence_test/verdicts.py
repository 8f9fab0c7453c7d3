"""`evidence`: does the model use a quantity?"""

from dataclasses import asdict, field
from typing import Annotated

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
from ...schemas.options import Flag, split_key
from ...schemas.sites import Names, format_numbers, parse_labels, parse_names
from ...store import Run
from ...system.errors import InputError, ModelError, OutOfMemory, message_of, require_at_least
from ...system.terminal import caution, hushed
from ...tasks.registry import task_class
from .causal import CausalTest
from .conclusions import decide, untestable
from .criteria import describe
from .inquiry import OUTCOMES, PATCH, UNTESTED, VALUE_EDIT, Inquiry, line, probed_share
from .marks import answering_marks, usual_marks, with_changes
from .result import SCHEMA, EvidenceResult
from .rivals import find_rivals
from .search import stream_of


class EvidenceOptions(ModelOptions):
    target: Annotated[str, Flag("The label that the model may use.", "LABEL")] = field(kw_only=False)
    at: Annotated[Names | None, Flag("The marks to search. Default: found.", "MARKS", listed=True)] = None
    where: o.Where = None
    sites: o.EditedSites = None
    layers: o.Layers = None
    given: o.Inputs = None
    group: o.Group = None
    untrained: o.Untrained = None
    donor: o.Donor = None
    counterfactual: o.Counterfactual = None
    against: Annotated[
        str | None, Flag("The label with the answer under the target's other value.", "LABEL")
    ] = None
    rival: Annotated[str | None, Flag("A label to rule out. Close ones are tried unasked.", "LABEL")] = None
    sample: o.Edited = 150


@analysis(EvidenceOptions)
def evidence(run: Run, options: EvidenceOptions) -> EvidenceResult:
    """Test whether the model uses a label. `summary["conclusion"]` is used, carried, not shown or not testable.

    docs/reference/evidence.md gives the rules.
    """
    scoring, task = SCORING[run.kind], task_class(run.manifest.task.name)
    require_at_least(MIN_CASES, sample=options.sample)
    check_donor_flags(run, options.donor, options.counterfactual)
    if options.against and options.counterfactual:
        raise InputError("Give --against or --counterfactual, not both.")
    if options.rival == options.target:
        raise InputError("--rival needs another label than the target.")
    usual = task.answer_mark if stores(run, task.answer_mark) else run.manifest.settings.at[-1]
    probed, notes = ",".join(parse_names(options.at)) or usual, []
    labels = [
        options.target,
        options.group,
        options.counterfactual,
        options.against,
        options.rival,
        *parse_labels(options.given),
    ]
    described = drop_missing(choose_samples(run, probed, options.where, labels), [options.target], notes)
    marks = parse_names(options.at) or usual_marks(run, described, options.where, probed)
    index = drop_missing(choose_samples(run, marks, options.where, labels), [options.target], [])
    index = drop_missing(index, [options.rival], notes)
    index, only_donors = with_donors(run, index, marks, [options.target, options.rival], options.donor)
    if len(marks) > 1:  # so that each mark is tried on the same examples
        index = index.filter(pl.col("mark").n_unique().over("example_id") == len(marks))
    named = marks
    if not options.at and run.kind.has_tokenizer and index.height and marks != ["mean"]:
        index, marks = with_changes(run, index, marks, options.target, options.seed)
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
    layers, share = format_numbers(kept), probed_share(described, options.target)
    inquiry = Inquiry(
        run, options.target, probed, options.where, chosen, layers, together, options.seed, share
    )
    if share < 1:
        count = described["example_id"].n_unique()
        notes.append(
            f"The probes read a seeded sample of about {share * count:,.0f} of the {count:,} examples."
        )
    params = options.saved()
    params |= {"sites": chosen, "layers": layers, "untrained": control and control.name}
    # Marks are tried one by one. So are all together, if the user named them or they are a toy's; or those found.
    together_at = marks if options.at or not run.kind.has_tokenizer else []
    if marks != named:
        together_at = [each for each in marks if each not in {*named, *answering_marks(run, index)}]
    searched = [*marks, *[",".join(together_at)] * (len(together_at) > 1)]

    def prepare() -> CausalTest | str:
        """The test, or why there is none."""
        if index.is_empty():
            return f"no example has all of the marks {', '.join(marks)}"
        if marks == ["mean"]:
            return "a mean is not a position, so it cannot be edited"
        if marks == ["all"] and scoring.can_move_answers:
            return (
                "all of a donor's positions always give its answer, so they cannot show where the answer is formed. "
                "Name marks with --at"
            )
        sources = {
            "donor": options.donor,
            "counterfactual": options.counterfactual,
            "against": options.against,
        }
        try:
            given = parse_labels(options.given)
            pairing = Pairing(
                run,
                index,
                options.target,
                together,
                options.seed,
                given=given,
                only_donors=only_donors,
                **sources,
            )
            if pairing.rule.alone and (answer := scoring.answer_label(run)) in covariates:
                covariates.remove(answer)
            notes.extend(pairing.rule.notes)
            return CausalTest(pairing, index, together, covariates, options.sample)
        except (NoCounterfactual, TooFewCases) as error:
            caution(error.message)
            return error.message[0].lower() + error.message[1:]

    def compute(open_editor: OpenEditor) -> Computed:
        test, without_model, tables, edited = prepare(), False, {}, []
        if isinstance(test, CausalTest) and test.unable:
            caution(f"The model cannot do the task: {test.unable}.")
        with run.store.one_refresh(), hushed():
            rows = describe(inquiry, control, covariates, list(task.strata))
        verdict = untestable(str(test))
        try:
            if isinstance(test, CausalTest):
                apart = [
                    options.against,
                    options.counterfactual,
                    options.rival,
                    options.donor and split_key(options.donor)[0],
                ]
                rivals, same = find_rivals(run, test.pairing.lines, options.target, apart)
                with open_editor() as editor:
                    edits = test.edit(editor, searched, swept, [*filter(None, [options.rival]), *rivals])
                verdict, tables, edited = (
                    decide(test, edits, options.rival, same),
                    test.tables(edits),
                    edits.rows,
                )
        except (ModelError, ImportError) as error:
            if options.model is not None or isinstance(error, OutOfMemory):
                raise
            verdict, without_model = untestable(message_of(error)), True
        rows += edited or [line(4, method, UNTESTED, detail=verdict.reason) for method in (VALUE_EDIT, PATCH)]
        table = pl.DataFrame([{name: row.get(name) for name in SCHEMA} for row in rows], SCHEMA)
        if scoring.can_move_answers and not all(run.has(stream_of(site)) for site in swept):
            notes.append(
                "The stream is not stored, so a site was judged alone, and the answer may be formed where that "
                "did not show. Extract resid_mid and resid_post too."
            )
        if edited and covariates:
            fixed = ", ".join(f"`{each}`" for each in covariates)
            notes.append(
                f"The difference of means is taken with {fixed} held fixed, as far as the examples allow."
            )
        if together != NEAR_DUPLICATES:  # which has a note of its own
            notes.append(f"Examples with the same `{together}` stay on one side of every split.")
        summary = asdict(verdict) | {"parts": inquiry.parts, "provisional": without_model}
        return Computed({"evidence_results": table, **tables}, summary, notes)

    key = [fingerprint(index, "example_id", "position"), control and control.id]
    key += ["classes"] * has_two_numbers(described[options.target]) + ["sampled"] * (share < 1)
    return obtain_with_model(EvidenceResult, run, options, compute, params, key, swept)
