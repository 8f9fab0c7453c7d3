"""Steering a run's own prompts: the effect on an answer, among those of random directions."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.result import Findings, fingerprint
from ...analyze.common.samples import choose_samples, default_group
from ...analyze.common.subspaces import Subspaces, marks_of, project
from ...schemas.sites import Names, format_numbers, parse_names
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_choice
from ..cases import edited_samples, one_per_prompt
from ..experiment import Loading, experiment
from .aim import Aim, parse_strengths
from .changes import Change, parse_value, set_label
from .null import distances, overlap_notes, random_directions
from .result import SteerResult, summarise
from .streams import Streams

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MIN_REFERENCE = 20
ANSWERED = 5
"""How many of the random directions generate answers, where the test needs only log-probabilities."""


def steer_answers(run: Run, aim: Aim, options: dict[str, Any], loading: Loading) -> SteerResult:
    (place,), notes, streams = aim.sites, list[str](), Streams(run)
    params = {name: options[name] for name in ("ablate", "where", "watch", "by", "controls", "seed", "group")}
    params |= aim.params | {"layer": place.layer, "at": ",".join(parse_names(options["at"])) or None}
    at, by, seed = options["at"], options["by"], options["seed"]
    index = edited_samples(
        run, at, options["where"], options["example"], options["prompt"], options["sample"], seed
    )
    group = options["group"] or default_group(run, at) or "example_id"
    require_choice("label of an example", group, run.examples.columns)
    reference, within = (
        _reference(run, at, index),
        Subspaces.find(run, options["subspace"], options["other_model"]),
    )
    for name, label, valid in (("label of an example", by, run.examples), ("label", aim.label, reference)):
        if label:
            require_choice(name, label, valid.columns)
    if options["example"] is None and options["prompt"] is None:
        params["sample"] = options["sample"]
    else:
        params["example"] = format_numbers(set(index["example_id"]))
    strengths = []
    if aim.probe and aim.probe.params["kind"] == "reverse":
        params["mode"] = options["mode"]
    elif not aim.ablate:
        strengths = parse_strengths(options["strengths"])
        params["strengths"] = ",".join(f"{each:g}" for each in strengths)
    if within:
        params["subspace"] = within.name
    if not run.has(place):
        reference = streams.fewer(reference, seed, notes)

    def prepare() -> tuple[np.ndarray, list[Change]]:
        stored = streams.values(place, index)
        changes = _changes(streams, aim, index, reference, options["mode"], strengths, notes)
        if within:
            bases = {mark: within.basis(place, mark) for mark in marks_of(index).unique()}
            changes = [
                Change("add", project(each.moves(stored), index, bases), each.strength) for each in changes
            ]
        return stored, changes

    ready = prepare() if run.has(place) else None

    def work(editor: "Editor") -> Findings:
        from .trials import try_changes

        streams.read(editor, [place], pl.concat([index, reference]))
        stored, changes = ready or prepare()
        null = random_directions(streams, place, reference, options["controls"], seed, notes)
        notes.extend(overlap_notes(null, changes, stored))
        trials, lines = [], []
        for change in changes:
            along, norm = distances(change, stored)[:, None], float(change.norms(stored).mean())
            for number, each in enumerate([change, *(Change("add", along * one) for one in null)]):
                lines.append((len(trials), number, change.strength, "random" if number else "steered", norm))
                trials.append((place, each))
        types = {"trial": pl.Int64, "direction": pl.Int64, "strength": pl.Float64, "edit": pl.String}
        settings = pl.DataFrame(lines, types | {"norm": pl.Float64}, orient="row")
        answered = set(settings.filter(pl.col("direction") <= ANSWERED)["trial"])
        found = try_changes(editor, index, trials, options["watch"], answered=answered)
        labels = run.examples.select(
            "example_id", "prompt", pl.col(group).alias("_group"), *([pl.col(by).alias("_by")] if by else [])
        )
        outputs = settings.join(found, on="trial", maintain_order="right").join(
            labels, on="example_id", maintain_order="left"
        )
        tables, summary = summarise(outputs, by)
        tables["steer_outputs"] = outputs.filter(pl.col("direction") <= 1).drop(
            "trial", "direction", "_by", "_group", strict=False
        )
        return Findings(
            tables, summary | {"stream_norm": float(np.linalg.norm(stored, axis=1).mean())}, notes
        )

    digests = (
        [digest(np.float32(each.values).tobytes()) for each in ready[1]] if ready else aim.digests(run.width)
    )
    chosen, reads = [fingerprint(index, "example_id", "position"), digests], [place] if ready else []
    return experiment(SteerResult, run, params, chosen, work, loading, options["recompute"], reads)


def _changes(
    streams: Streams,
    aim: Aim,
    index: pl.DataFrame,
    reference: pl.DataFrame,
    mode: str,
    strengths: list[float],
    notes: list[str],
) -> list[Change]:
    (place,), probe, shape = aim.sites, aim.probe, (index.height, streams.run.width)
    if probe and probe.params["kind"] == "reverse":
        if aim.ablate:
            raise InputError("A reverse probe gives no one direction to ablate. Use a probe of another kind.")
        new = None
        if aim.value is not None:
            new = pl.Series([parse_value(aim.value, probe.summary["classes"])] * index.height)
        change = set_label(probe, place, index, new, mode)
        if change.values.shape != shape:
            raise InputError(
                f"The probe has width {change.values.shape[1]}, and the model has width {shape[1]}."
            )
        return [change]
    if aim.ablate == "zero":
        return [Change("set", np.zeros(shape, np.float32))]
    if not aim.given and reference.join(index, on="example_id", how="semi").height:
        notes.append(
            "Means are taken over all examples, the steered ones included, since few others are left."
        )
    if aim.ablate == "mean":
        return [Change("set", np.broadcast_to(streams.mean(place, reference), shape))]
    vectors = np.broadcast_to(aim.vector(streams, place, reference, notes), shape)
    if aim.ablate:
        return [Change("project", vectors)]
    return [Change("add", strength * vectors, strength) for strength in strengths]


def _reference(run: Run, at: Names, steered: pl.DataFrame) -> pl.DataFrame:
    """The samples on which means and directions are measured: other examples than the steered, if there are enough."""
    every = one_per_prompt(run, choose_samples(run, at, None, []))
    key = "prompt_id" if run.samples_per_prompt > 1 else "example_id"
    others = every.join(steered.select(key), on=key, how="anti", maintain_order="left")
    return others if others["example_id"].n_unique() >= MIN_REFERENCE else every
