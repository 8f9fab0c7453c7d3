"""Steering a run's own prompts: the effect on an answer, among those of random directions."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...analyze.common.classes import parse_value
from ...analyze.common.result import Computed, fingerprint
from ...analyze.common.samples import choose_samples
from ...analyze.common.subspaces import Subspaces, marks_of, project
from ...schemas.sites import Names, format_numbers, parse_names
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from ..common.cases import edited_samples, one_per_prompt
from ..common.experiment import experiment
from ..common.metrics import KL, Metric, Wanted, choose_metric
from ..common.outputs import RIGHT_ANSWER, outputs, require_measurable
from ..common.pairs import group_label, pairs_of_samples
from ..common.sample_edits import SampleEdit, main_direction, random_directions
from .aim import Aim, parse_strengths
from .options import SteerOptions
from .result import SteerResult, summarise
from .streams import Streams
from .vectors import set_label

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MIN_REFERENCE = 20
ANSWERED = 5
"""How many of the random directions generate answers, where the test needs only the metric."""
ALIKE = 0.5
Edits = dict[float | None, SampleEdit]
"""By strength, if they have one."""


def steer_answers(run: Run, aim: Aim, options: SteerOptions) -> SteerResult:
    (site,), streams, at, by, seed = aim.sites, Streams(run), options.at or "last", options.by, options.seed
    index = edited_samples(run, at, options.where, options.example, options.prompt, options.sample, seed)
    pairs, metric = pairs_of_samples(run, index, group_label(run, options.group, at)), _metric(run, options)
    require_measurable(pairs, metric, options)
    reference, within = _reference(run, at, index), Subspaces.find(run, options.subspace, options.other_model)
    for name, label, valid in (("label of an example", by, run.examples), ("label", aim.label, reference)):
        if label:
            require_choice(name, label, valid.columns)
    used = ("ablate", "where", "watch", "answer", "against", "metric", "by", "controls", "seed", "group")
    params = {name: value for name, value in options.saved().items() if name in used}
    params |= aim.params | {"layer": site.layer, "at": ",".join(parse_names(at))}
    if options.example is None and options.prompt is None:
        params["sample"] = options.sample
    else:
        params["example"] = format_numbers(set(index["example_id"]))
    if aim.sets_label:
        params["mode"] = options.mode
    elif not aim.ablate:
        params["strengths"] = ",".join(f"{each:g}" for each in parse_strengths(options.strengths))
    if within:
        params["subspace"] = within.name
    if not run.has(site):
        reference = streams.fewer(reference, seed)

    def prepare() -> tuple[np.ndarray, Edits]:
        stored, edits = streams.values(site, index), _edits(streams, aim, index, reference, options)
        if within:
            bases = {mark: within.basis(site, mark) for mark in marks_of(index).unique()}
            edits = {
                key: each.adding(project(each.moves(stored), index, bases)) for key, each in edits.items()
            }
        return stored, edits

    ready = prepare() if run.has(site) else None

    def work(model: "Editor") -> Computed:
        streams.read(model, [site], pl.concat([index, reference]))
        stored, edits = ready or prepare()
        null = random_directions(streams.values, site, reference, options.controls or 0, seed)
        cosine = max(np.median(np.abs(null @ main_direction(each.moves(stored)))) for each in edits.values())
        if cosine >= ALIKE:
            remark(
                "The stream here varies mostly along the edit's own direction, so the random directions are much like "
                f"it (median cosine {cosine:.2f}). A large p-value then says little against it."
            )
        trials, rows = [], []
        for strength, edit in edits.items():
            norm = float(edit.norms(stored).mean())
            for number, each in enumerate([edit, *edit.along(null, stored, np.sign(strength or 1))]):
                rows.append((len(trials), number, strength, "random" if number else "steered", norm))
                trials.append(each)
        types = {"trial": pl.Int64, "direction": pl.Int64, "strength": pl.Float64, "edit": pl.String}
        settings = pl.DataFrame(rows, types | {"norm": pl.Float64}, orient="row")
        found = outputs(
            model, pairs, trials, metric, set(settings.filter(pl.col("direction") <= ANSWERED)["trial"])
        )
        labels = run.examples.select("example_id", "prompt", *([pl.col(by).alias("_by")] if by else []))
        table = settings.join(found, on="trial", maintain_order="right").join(
            labels, on="example_id", maintain_order="left"
        )
        tables, summary = summarise(table, by)
        tables["steer_outputs"] = table.filter(pl.col("direction") <= 1).drop(
            "trial", "direction", "_by", "_group", strict=False
        )
        summary["measure"] = metric.words if run.kind.has_tokenizer else "the squared error"
        return Computed(tables, summary | {"stream_norm": float(np.linalg.norm(stored, axis=1).mean())})

    digests = (
        [digest(np.float32(each.values).tobytes()) for each in ready[1].values()]
        if ready
        else aim.digests(run.width)
    )
    chosen = [fingerprint(index, "example_id", "position"), digests]
    return experiment(SteerResult, run, options, work, params, chosen, [site] if ready else [])


def _metric(run: Run, options: SteerOptions) -> Metric:
    """Beside an answer that is given as text, so is the wrong one."""
    against = options.against
    if options.watch is None:
        if against is not None and against not in run.examples.columns:
            raise InputError(
                f"No label of an example is called {against!r}. To set two texts against each other, give --watch too."
            )
        return choose_metric(run, options.metric, options.answer or RIGHT_ANSWER, against)
    if options.answer is not None:
        raise InputError("Give --watch, for one text, or --answer, for a label; not both.")
    if options.metric == KL or callable(options.metric):
        raise InputError("This metric reads no answer, so it takes no --watch.")
    if against in run.examples.columns:
        remark(f"Beside --watch, --against is the text “{against}”, and not the label of that name.")
    return choose_metric(
        run, options.metric, Wanted.text(options.watch), None if against is None else Wanted.text(against)
    )


def _edits(
    streams: Streams, aim: Aim, index: pl.DataFrame, reference: pl.DataFrame, options: SteerOptions
) -> Edits:
    (site,), probe, shape = aim.sites, aim.probe, (index.height, streams.run.width)
    if probe and aim.sets_label:
        if aim.ablate:
            raise InputError("A reverse probe gives no one direction to ablate. Use a probe of another kind.")
        new = None
        if aim.value is not None:
            new = pl.Series([parse_value(aim.value, probe.summary["classes"])] * index.height)
        if (edit := set_label(probe, site, index, new, options.mode)).values.shape != shape:
            raise InputError(
                f"The probe has width {edit.values.shape[1]}, and the model has width {shape[1]}."
            )
        return {None: edit}
    if aim.ablate == "zero":
        return {None: SampleEdit(site, index, np.zeros(shape, np.float32), "set")}
    if not aim.given and reference.join(index, on="example_id", how="semi").height:
        remark("Means are taken over all examples, the steered ones included, since few others are left.")
    if aim.ablate == "mean":
        return {None: SampleEdit(site, index, np.broadcast_to(streams.mean(site, reference), shape), "set")}
    vectors = np.broadcast_to(aim.vector(streams, site, reference), shape)
    if aim.ablate:
        return {None: SampleEdit(site, index, vectors, "project")}
    return {each: SampleEdit(site, index, each * vectors) for each in parse_strengths(options.strengths)}


def _reference(run: Run, at: Names, steered: pl.DataFrame) -> pl.DataFrame:
    """The samples on which means and directions are measured: other examples than the steered, if there are enough."""
    every = one_per_prompt(run, choose_samples(run, at, None, []))
    key = "prompt_id" if run.samples_per_prompt > 1 else "example_id"
    others = every.join(steered.select(key), on=key, how="anti", maintain_order="left")
    return others if others["example_id"].n_unique() >= MIN_REFERENCE else every
