"""`align`: learn the subspace whose interchange with a donor gives the counterfactual answer."""

from dataclasses import field
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.fitted_on import FITTED_ON, recorded
from ...analyze.common.result import Computed, fingerprint
from ...analyze.common.subspaces import basis_name
from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import Names, Numbers, Site, format_numbers, parse_labels, parse_names, parse_numbers
from ...store.runs import Run
from ...system.errors import InputError, require_at_least
from ..common.choices import editable_samples, sites_to_edit, usual_group
from ..common.experiment import ModelOptions, OpenEditor, obtain_with_model
from ..counterfactuals.pairing import MIN_CASES, Pairing, check_donor_flags, with_donors
from ..counterfactuals.scoring import DONORS, SCORING, Counterfactuals, Scoring, share_of
from ..counterfactuals.untrained import untrained_run
from . import learning
from .learning import Learner, interchange
from .result import AlignResult

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

FIGURES: dict[str, Any] = dict.fromkeys(
    ("score", "ci_low", "ci_high", "control", "complement", "decoy", "untrained", "whole", "donors_answer"),
    pl.Float64,
)


class AlignmentOptions(ModelOptions):
    target: Annotated[str, Flag("The label to take from the donor.", "LABEL")] = field(kw_only=False)
    at: Annotated[
        Names | None, Flag("The marks to edit. Default: last; in a toy, x,y.", "MARKS", listed=True)
    ] = None
    where: o.Where = None
    sites: o.EditedSites = None
    layers: o.Layers = None
    rank: Annotated[Numbers | None, Flag("One or several. Default: 8, or half the width.", "RANGES")] = None
    decoy: Annotated[str | None, Flag("Also train toward this label's value.", "LABEL")] = None
    given: o.Inputs = None
    group: o.Group = None
    untrained: o.Untrained = None
    donor: o.Donor = None
    counterfactual: o.Counterfactual = None
    steps: Annotated[int, Flag("Steps of training, of 32 pairs each.")] = learning.STEPS
    rate: Annotated[float, Flag("The first step's learning rate.")] = learning.RATE
    sample: o.Edited = 150


@analysis(AlignmentOptions)
def align(run: Run, options: AlignmentOptions) -> AlignResult:
    """Learn a subspace at each site on half of the groups, and score its interchange on the other half.

    docs/reference/align.md describes the method and its controls.
    """
    require_at_least(MIN_CASES, sample=options.sample)
    require_at_least(1, steps=options.steps)
    if not 0 < options.rate < np.inf:
        raise InputError(f"--rate must be a positive number, not {options.rate}.")
    ranks = sorted(
        set(parse_numbers(min(8, max(run.width // 2, 1)) if options.rank is None else options.rank, "rank"))
    )
    if not ranks or ranks[0] < 1 or ranks[-1] > run.width:
        raise InputError(
            f"--rank runs from 1 to the model's width, {run.width}; it cannot be {options.rank}."
        )
    check_donor_flags(run, options.donor, options.counterfactual)
    if options.decoy == options.target or (options.decoy and options.counterfactual):
        raise InputError("--decoy needs another label than the target, and cannot go with --counterfactual.")
    marks, notes = ",".join(parse_names(options.at)) or SCORING[run.kind].default_marks, []
    together = options.group or usual_group(run, marks)
    index = editable_samples(
        run,
        marks,
        options.where,
        options.target,
        [together, options.decoy, options.counterfactual, *parse_labels(options.given)],
        notes,
    )
    if options.decoy and index[options.decoy].dtype.is_numeric() != index[options.target].dtype.is_numeric():
        raise InputError(f"--decoy stands in for {options.target}, so both must be numbers, or neither.")
    index, only_donors = with_donors(run, index, marks, [options.target], options.donor)
    index = index.unique(["example_id", "position"], keep="first", maintain_order=True)
    kept = run.choose_layers(options.layers)
    names = sites_to_edit(run, options.sites, kept, "resid_post")
    swept = run.sweep(names, kept)
    twin = untrained_run(run, options.untrained, swept, marks)
    params = options.saved()
    params |= {"at": marks, "sites": names, "layers": format_numbers(kept), "rank": format_numbers(ranks)}
    params["untrained"] = twin and twin.name

    def compute(open_editor: OpenEditor) -> Computed:
        pairing = Pairing(
            run,
            index,
            options.target,
            together,
            options.seed,
            given=parse_labels(options.given),
            donor=options.donor,
            counterfactual=options.counterfactual,
            only_donors=only_donors,
        )
        scoring, (taught, scored) = pairing.scoring, _halves(pairing, options.sample, None)
        decoys = (
            _halves(pairing, options.sample, options.decoy)
            if options.decoy
            else (pairing.shuffled(taught), pairing.shuffled(scored))
        )
        settings, lines, curves, arrays = list(product(swept, ranks)), [], [], {}

        def learn_and_score(
            learner: Learner,
            editor: "Editor",
            site: Site,
            rank: int,
            pairs: tuple[Counterfactuals, Counterfactuals],
        ) -> float:
            bases = learner.learn(site, rank, options.steps, options.rate, pairs[0]).bases
            trial = interchange(editor.run, site, learner.index, pairs[1], bases)
            return scoring.score(pairs[1], scoring.outputs(editor, pairs[1], [trial])[0])["score"]

        with open_editor() as editor:
            unable = scoring.inability(pairing.asked) or scoring.unedited(editor, scored)[1]
            learner = Learner(editor, index, taught, options.seed)
            misled = Learner(editor, index, decoys[0], options.seed) if options.decoy else learner
            for site, size in settings:
                place = {"site": site.name, "layer": site.layer, "rank": size}
                learned = learner.learn(site, size, options.steps, options.rate)
                lines.append(place | _figures(editor, scoring, site, index, scored, learned))
                lines[-1]["decoy"] = learn_and_score(misled, editor, site, size, decoys)
                curves += [
                    place | {"step": step, "loss": loss} for step, loss in enumerate(learned.losses, 1)
                ]
                arrays |= {basis_name(site, size, mark): basis for mark, basis in learned.bases.items()}
        del editor, learner, misled  # so that two models are never in memory
        if twin:
            own = twin.samples(at=marks).join(
                index, on=["example_id", "position"], how="semi", maintain_order="left"
            )
            with open_editor(twin) as editor:
                learner = Learner(
                    editor,
                    own.unique(["example_id", "position"], keep="first", maintain_order=True),
                    taught,
                    options.seed,
                )
                for line, (site, size) in zip(lines, settings, strict=True):
                    line["untrained"] = learn_and_score(learner, editor, site, size, (taught, scored))
        if unable:
            notes.append(f"The model cannot do the task: {unable}. A low score then says little.")
        notes.extend(pairing.rule.notes)
        notes.append(
            f"Learned on {len(taught):,} pairs, from half of the values of {together}, and scored on the other half."
        )
        table = pl.DataFrame(lines, schema_overrides=FIGURES)
        if table["control"].has_nulls():
            notes.append(
                "Where there is no control, the site varies in no more directions than the rank, so the subspace "
                "is all of them. Try a lower --rank."
            )
        table = table.with_columns(chosen=pl.int_range(pl.len()) == pl.col("loss").arg_min())
        summary = {"group": together, "chance": scoring.chance(scored)}
        tables = {"align_results": table, "align_losses": pl.DataFrame(curves)}
        trained = [case.id for pair in taught for case in (pair.base, pair.source)]
        seen = index.filter(pl.col("example_id").is_in([*trained, *pairing.ids[~pairing.held_out].tolist()]))
        return Computed(tables, summary, notes, arrays | recorded(run, seen))

    key = [fingerprint(index, "example_id", "position"), twin and twin.id, FITTED_ON]
    return obtain_with_model(AlignResult, run, options, compute, params, key, swept)


def _halves(pairing: Pairing, sample: int, values: str | None) -> tuple[Counterfactuals, Counterfactuals]:
    """The pairs to learn from, and those to score."""
    taught = pairing.find(False, learning.EXAMPLES, donors=learning.DONORS, values=values)
    return taught, pairing.find(True, sample, values=values)


def _figures(
    editor: "Editor",
    scoring: Scoring,
    site: Site,
    index: pl.DataFrame,
    pairs: Counterfactuals,
    learned: learning.Learned,
) -> dict[str, Any]:
    own, random, whole = (
        interchange(editor.run, site, index, pairs, each) for each in (learned.bases, learned.start, None)
    )
    outputs = scoring.outputs(editor, pairs, [own, random, own.adding(whole.values - own.values), whole])
    own, random, complement, whole = (scoring.score(pairs, each) for each in outputs)
    return {
        "metric": scoring.metric,
        **own,
        "control": random["score"] if learned.start else None,
        "complement": complement["score"],
        "decoy": None,
        "untrained": None,
        "whole": whole["score"],
        "donors_answer": None if scoring.by_contrast else share_of(DONORS, pairs, outputs[3])["score"],
        "n": len(pairs),
        "loss": learned.loss,
    }
