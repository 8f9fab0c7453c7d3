"""`erase`: remove what a linear probe could read of a label, and see what the model then does."""

from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.p_values import family_p_values, relative
from ...analyze.common.result import Findings, fingerprint
from ...analyze.common.samples import codes, require_run, row_keys
from ...analyze.probes.features import Features, unit_of
from ...analyze.probes.folds import make_folds
from ...analyze.probes.question import Question
from ...analyze.probes.result import HEADLINES
from ...analyze.probes.scoresheet import Scoresheet
from ...analyze.probes.sweep import choose_classes, choose_kind, has_two_numbers
from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, format_numbers, parse_names
from ...store.runs import Run
from ...system.errors import InputError, ModelError, OutOfMemory, require_at_least, require_choice
from ...system.terminal import track
from ...tasks.registry import task_class
from ..counterfactuals.choices import editable_samples, held_out_half, sites_to_edit, usual_group
from ..experiment import Loading, OpenEditor, obtain_with_model
from .effects import MAX_ROWS, Erasing
from .result import EraseResult, eraser_arrays

MIN_GROUPS = 5


@analysis
def erase(
    run: Run,
    *,
    target: Annotated[str, Flag("The label to erase.", "LABEL")],
    at: Annotated[
        Names | None, Flag("Marks. Default: where the model answers.", "MARKS", listed=True)
    ] = None,
    where: o.Where = None,
    sites: o.EditedSites = None,
    layers: o.Layers = None,
    kind: Annotated[
        str | None, Flag("linear for a number, logistic for classes. Default: by the target.")
    ] = None,
    group: o.Group = None,
    sample: o.Edited = 100,
    controls: Annotated[int, Flag("How many random erasures to try. With 0, the model is not run.")] = 39,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
) -> EraseResult:
    """Fit LEACE at each site on half of the groups. On the other half, probe what is left, and run the model.

    docs/erase.md describes each figure.
    """
    marks, notes = (
        ",".join(parse_names(at)) or task_class(require_run(run).manifest.task.name).answer_mark,
        [],
    )
    require_at_least(1, sample=sample)
    require_at_least(0, controls=controls, seed=seed)
    together = group or usual_group(run, marks)
    index = editable_samples(run, marks, where, target, [together], notes)
    kind = choose_kind(index[target], kind, None)[0]
    require_choice("kind", kind, ("linear", "logistic"))
    held_out = run.scoped_sql().matches(index, held_out_half(together, seed))
    halves = index.filter(~held_out), index.filter(held_out)
    if kind == "logistic":
        halves = halves[0], _with_fitted_classes(*halves, target, together, notes)
    if (fewest := min(half[together].n_unique() for half in halves)) < MIN_GROUPS:
        raise InputError(
            f"One half of the samples has only {fewest} values of {together}, and {MIN_GROUPS} are needed. Use more "
            "examples or a finer --group."
        )
    kept = run.choose_layers(layers)
    names = sites_to_edit(run, sites, kept, "resid_post")
    swept = run.sweep(names, kept)
    params = saved_arguments(erase, locals()) | {"at": marks, "sites": names, "layers": format_numbers(kept)}

    def compute(open_editor: OpenEditor) -> Findings:
        erasing = Erasing(run, *halves, target, together, kind == "logistic", sample, seed)
        sheet = _scoresheet(run, halves[1], target, kind, together, seed)
        lines, harms, arrays, editor = [], [], {}, None
        with ExitStack() as stack:
            try:
                editor = stack.enter_context(open_editor()) if controls else None
            except (ModelError, ImportError) as error:
                if model is not None or isinstance(error, OutOfMemory):
                    raise
                notes.append(f"What the erasure does to the model is not tested. {error}")
            shuffles = erasing.shuffles(controls if editor else 0)
            for site in track(swept, f"Erasing {target}"):
                erasers, values = erasing.erasers(site, shuffles), run.values(site, sheet.index)
                before, after = (
                    next(
                        line
                        for line in sheet.probe(site, Features.of(each))[0][0].lines
                        if line["metric"] in HEADLINES
                    )
                    for each in (values, erasers[0](values).astype(np.float32))
                )
                line = {
                    "site": site.name,
                    "layer": site.layer,
                    "rank": erasers[0].rank,
                    "metric": after["metric"],
                }
                line |= {"before": before["score"], "after": after["score"], "after_low": after["ci_low"]}
                line |= {"after_high": after["ci_high"], "chance": after["chance"]}
                if editor:
                    effect, harm = erasing.effect(editor, site, erasers)
                    line |= effect
                    harms.append(harm)
                lines.append(line)
                arrays |= eraser_arrays(site, erasers[0])
        table = pl.DataFrame(lines).with_columns(pl.selectors.by_dtype(pl.Null).cast(pl.Float64))
        if harms:
            standing = relative(np.array(harms) - np.mean(harms, 1, keepdims=True))
            table = table.with_columns(p_value=pl.Series(family_p_values(standing)))
        notes.append(f"Fitted on half of the values of {together}; every figure is from the other half.")
        return Findings(
            {"erase_results": table}, {"provisional": bool(controls and not editor)}, notes, arrays
        )

    key: Any = fingerprint(index, "example_id", "position")
    key, loading = (
        [key, kind] if has_two_numbers(index[target]) else key,
        Loading(model, device, trust_remote_code),
    )
    return obtain_with_model(EraseResult, run, params, key, compute, loading, recompute, swept)


def _with_fitted_classes(
    fitting: pl.DataFrame, held_out: pl.DataFrame, target: str, group: str, notes: list[str]
) -> pl.DataFrame:
    """An eraser does nothing about a class that it has not seen."""
    kept = held_out.join(fitting, on=target, how="semi", maintain_order="left")
    if kept.height < held_out.height:
        if kept[target].n_unique() < 2:
            raise InputError(
                f"The two halves of the values of {group} share under two values of {target}, and an eraser "
                "removes only those that it was fitted on. Use a finer --group."
            )
        notes.append(
            f"Left out {held_out.height - kept.height:,} of {held_out.height:,} held-out samples, whose {target} "
            "the eraser was not fitted on, and does not remove."
        )
    return kept


def _scoresheet(run: Run, index: pl.DataFrame, target: str, kind: str, group: str, seed: int) -> Scoresheet:
    """For fresh probes, which are fitted and scored within the held-out half."""
    index = index[np.sort(np.random.default_rng(seed).permutation(index.height)[:MAX_ROWS])]
    classes, rows = choose_classes(index[target], kind), row_keys(run, index)
    unit = 1.0 if classes else unit_of(index[target].cast(pl.Float64).to_numpy())
    deal: Any = partial(make_folds, [rows, codes(index[group])], cv="grouped", held_out=None, seed=seed)
    question = Question(target, kind, classes, 1, [], group, seed, unit)
    return Scoresheet(question, index, rows, deal, codes(index[target]), sliced=False, part=(0, 1))
