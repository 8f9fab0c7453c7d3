"""`erase`: remove what a linear probe could read of a label, and see what the model then does."""

from contextlib import ExitStack
from dataclasses import field
from functools import partial
from typing import Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.result import Computed, fingerprint
from ...analyze.common.samples import codes, row_keys
from ...analyze.common.statistics import family_p_values, held_out_sql, relative
from ...analyze.probes.features import Features, unit_of
from ...analyze.probes.findings import HEADLINES
from ...analyze.probes.folds import make_folds
from ...analyze.probes.inputs import Source
from ...analyze.probes.question import Question
from ...analyze.probes.scoresheet import Scoresheet
from ...analyze.probes.sweep import choose_classes, choose_kind, has_two_numbers
from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import Names, format_numbers, parse_names
from ...store.runs import Run
from ...system.errors import InputError, ModelError, OutOfMemory, message_of, require_at_least, require_choice
from ...system.terminal import track
from ...tasks.registry import task_class
from ..common.choices import editable_samples, sites_to_edit, usual_group
from ..common.experiment import MetricOptions, OpenEditor, obtain_with_model
from ..common.metrics import choose_metric
from ..common.outputs import RIGHT_ANSWER, require_measurable
from .harm import MAX_ROWS, Erasing
from .result import EraseResult, eraser_arrays

MIN_GROUPS = 5


class ErasureOptions(MetricOptions):
    target: Annotated[str, Flag("The label to erase.", "LABEL")] = field(kw_only=False)
    at: Annotated[Names | None, Flag("Marks. Default: where the model answers.", "MARKS", listed=True)] = None
    where: o.Where = None
    sites: o.EditedSites = None
    layers: o.Layers = None
    kind: Annotated[
        str | None, Flag("linear for a number, logistic for classes. Default: by the target.")
    ] = None
    group: o.Group = None
    sample: o.Edited = 100
    controls: Annotated[int, Flag("How many random erasures to try. With 0, the model is not run.")] = 39


@analysis(ErasureOptions)
def erase(run: Run, options: ErasureOptions) -> EraseResult:
    """Fit LEACE at each site on half of the groups. On the other half, probe what is left, and run the model.

    docs/reference/erase.md describes each figure.
    """
    kind = options.kind
    marks = ",".join(parse_names(options.at)) or task_class(run.manifest.task.name).answer_mark
    metric, notes = choose_metric(run, options.metric, options.answer or RIGHT_ANSWER, options.against), []
    require_at_least(1, sample=options.sample)
    require_at_least(0, controls=options.controls, seed=options.seed)
    together = options.group or usual_group(run, marks)
    index = editable_samples(run, marks, options.where, options.target, [together], notes)
    kind = choose_kind(index[options.target], kind, None)[0]
    require_choice("kind", kind, ("linear", "logistic"))
    held_out = run.scoped_sql().matches(index, held_out_sql(together, options.seed))
    halves = index.filter(~held_out), index.filter(held_out)
    if kind == "logistic":
        halves = halves[0], _with_fitted_classes(*halves, options.target, together, notes)
    if (fewest := min(half[together].n_unique() for half in halves)) < MIN_GROUPS:
        raise InputError(
            f"One half of the samples has only {fewest} values of {together}, and {MIN_GROUPS} are needed. Use more "
            "examples or a finer --group."
        )
    kept = run.choose_layers(options.layers)
    names = sites_to_edit(run, options.sites, kept, "resid_post")
    swept = run.sweep(names, kept)
    params = options.saved(kind=kind) | {"at": marks, "sites": names, "layers": format_numbers(kept)}

    def compute(open_editor: OpenEditor) -> Computed:
        erasing = Erasing(
            run, *halves, options.target, together, kind == "logistic", options.sample, options.seed
        )
        if options.controls:
            require_measurable(erasing.pairs, metric, options)
        sheet = _scoresheet(run, halves[1], options.target, kind, together, options.seed)
        lines, harms, arrays, editor = [], [], {}, None
        with ExitStack() as stack:
            try:
                editor = stack.enter_context(open_editor()) if options.controls else None
            except (ModelError, ImportError) as error:
                if options.model is not None or isinstance(error, OutOfMemory):
                    raise
                notes.append(f"What the erasure does to the model is not tested. {message_of(error)}")
            shuffles = erasing.shuffles(options.controls if editor else 0)
            for site in track(swept, f"Erasing {options.target}"):
                erasers, values = erasing.erasers(site, shuffles), run.values(site, sheet.index)
                before, after = (
                    next(
                        line
                        for line in sheet.probe(Source(site), Features.of(each))[0][0].lines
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
                    effect, harm = erasing.effect(editor, site, erasers, metric)
                    line |= effect
                    harms.append(harm)
                lines.append(line)
                arrays |= eraser_arrays(site, erasers[0])
        table = pl.DataFrame(lines).with_columns(pl.selectors.by_dtype(pl.Null).cast(pl.Float64))
        if harms:
            standing = relative(np.array(harms) - np.mean(harms, 1, keepdims=True))
            table = table.with_columns(p_value=pl.Series(family_p_values(standing)))
        notes.append(f"Fitted on half of the values of {together}; every figure is from the other half.")
        return Computed(
            {"erase_results": table}, {"provisional": bool(options.controls and not editor)}, notes, arrays
        )

    chosen = fingerprint(index, "example_id", "position")
    key = [chosen, kind] if has_two_numbers(index[options.target]) else chosen
    return obtain_with_model(EraseResult, run, options, compute, params, key, swept)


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
