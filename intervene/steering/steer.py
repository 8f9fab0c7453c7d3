"""`steer`: set a label, add a direction or ablate, beside random directions of the same norm."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.result import Findings, fingerprint
from ...analyze.common.samples import choose_samples, require_run
from ...analyze.common.subspaces import Subspaces, marks_of, project
from ...analyze.probes.result import ProbeResult
from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import SITES, Names, Site, format_numbers, require_site
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_at_least, require_choice
from ..cases import edited_samples
from ..experiment import Loading, experiment
from .changes import Change, find_direction, mean_values, parse_value, set_label
from .null import distances, overlap_notes, random_directions
from .result import SteerResult, summarise

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MIN_REFERENCE = 20
ANSWERED = 5
"""How many of the random directions generate answers, where the test needs only log-probabilities."""


def steer(
    run: Run,
    *,
    layer: o.OneLayer,
    site: o.OneSite = "resid_post",
    at: Annotated[
        Names, Flag("The marks to edit, such as last or op1,op2; or all.", "MARKS", listed=True)
    ] = "last",
    probe: Annotated[ProbeResult | str | None, Flag("A saved probe's analysis_id.", "ID")] = None,
    direction: Annotated[Any, Flag("A label, for its difference of means; or a .npy file.")] = None,
    value: Annotated[Any, Flag("The value to set, or the class to move toward.")] = None,
    mode: Annotated[str, Flag("With a reverse probe: difference or overwrite.")] = "difference",
    strengths: Annotated[str | Sequence[float], Flag("The multiples of a direction to add.")] = "-2,-1,1,2",
    ablate: Annotated[str | None, Flag("zero, mean or direction.")] = None,
    prompt: o.Prompt = None,
    example: o.ExampleIds = None,
    where: o.Where = None,
    sample: o.Sample = 50,
    watch: Annotated[str | None, Flag("Follow this answer. Default: the right one.", "TEXT")] = None,
    by: o.By = None,
    controls: Annotated[int, Flag("How many random directions to rank the edit among.")] = 39,
    subspace: o.Subspace = None,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
) -> SteerResult:
    """Edit one site, and report the model's outputs before and after.

    A reverse `probe` sets its label to `value`. Any other probe, or a `direction` (a label, for its
    difference of means, or a vector), is added at each of `strengths`. `ablate` is zero, mean or
    direction. docs/interventions.md describes each option.
    """
    require_run(run).choose_layers(layer)
    require_at_least(1, controls=controls)
    require_at_least(0, seed=seed)
    require_site(site, SITES)
    place, notes = Site(site, layer), []
    index = edited_samples(run, at, where, example, prompt, sample, seed)
    stored, reference = run.values(place, index), _reference(run, at, index)
    saved = None if probe is None else ProbeResult.find(run, probe)
    if by:
        require_choice("label of an example", by, run.examples.columns)
    if ablate is not None:
        require_choice("--ablate", ablate, ("zero", "mean", "direction"))
    if (saved is not None) + (direction is not None) + (ablate in ("zero", "mean")) != 1:
        raise InputError("Give one of --probe, --direction, --ablate zero and --ablate mean.")
    params = saved_arguments(
        steer, locals(), apart=("prompt", "example", "sample", "direction", "mode", "strengths", "subspace")
    )
    params |= {"probe": saved and saved.id, "value": None if value is None else str(value)}
    if example is None and prompt is None:
        params["sample"] = sample
    else:
        params["example"] = format_numbers(set(index["example_id"]))
    if str(direction).endswith(".npy"):
        params["direction"] = Path(direction).name
    elif direction is not None:
        params["direction"] = direction if isinstance(direction, str) else "(a vector)"

    if saved and saved.params["kind"] == "reverse":
        if ablate:
            raise InputError("A reverse probe gives no one direction to ablate. Use a probe of another kind.")
        new = (
            None
            if value is None
            else pl.Series([parse_value(value, saved.summary["classes"])] * index.height)
        )
        changes = [set_label(saved, place, index, new, mode)]
        params["mode"] = mode
    elif ablate == "zero":
        changes = [Change("set", np.zeros_like(stored))]
    else:
        if reference.join(index, on="example_id", how="semi").height:
            notes.append(
                "Means are taken over all examples, the steered ones included, since few others are left."
            )
        vector = (
            mean_values(run, place, reference)
            if ablate == "mean"
            else find_direction(run, place, reference, saved, direction, value, notes)
        )
        vectors = np.broadcast_to(vector, stored.shape)
        if ablate:
            changes = [Change("set" if ablate == "mean" else "project", vectors)]
        else:
            changes = [
                Change("add", strength * vectors, strength) for strength in _parse_strengths(strengths)
            ]
            params["strengths"] = ",".join(f"{change.strength:g}" for change in changes)
    if changes[0].values.shape != stored.shape:
        raise InputError(
            f"The probe has width {changes[0].values.shape[1]}, and the model has width {run.width}."
        )
    if within := Subspaces.find(run, subspace):
        params["subspace"] = within.name
        bases = {mark: within.basis(place, mark) for mark in marks_of(index).unique()}
        changes = [
            Change("add", project(each.moves(stored), index, bases), each.strength) for each in changes
        ]

    def work(editor: "Editor") -> Findings:
        from .trials import try_changes

        null = random_directions(run, place, reference, controls, seed, notes)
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
        found = try_changes(editor, index, trials, watch, answered=answered)
        labels = run.examples.select("example_id", "prompt", *([pl.col(by).alias("_by")] if by else []))
        outputs = settings.join(found, on="trial", maintain_order="right").join(
            labels, on="example_id", maintain_order="left"
        )
        tables, summary = summarise(outputs, by)
        tables["steer_outputs"] = outputs.filter(pl.col("direction") <= 1).drop(
            "trial", "direction", "_by", strict=False
        )
        return Findings(
            tables, summary | {"stream_norm": float(np.linalg.norm(stored, axis=1).mean())}, notes
        )

    chosen = [
        fingerprint(index, "example_id", "position"),
        [digest(np.float32(each.values).tobytes()) for each in changes],
    ]
    return experiment(
        SteerResult, run, params, chosen, work, Loading(model, device, trust_remote_code), recompute, [place]
    )


def _parse_strengths(strengths: str | Sequence[float]) -> list[float]:
    try:
        numbers = sorted(
            {
                float(each)
                for each in (strengths.split(",") if isinstance(strengths, str) else np.ravel(strengths))
            }
        )
    except ValueError:
        numbers = []
    if not numbers or not np.isfinite(numbers).all():
        raise InputError(f"Cannot read the strengths {strengths!r}. Write numbers, such as -2,1,4.")
    return numbers


def _reference(run: Run, at: Names, steered: pl.DataFrame) -> pl.DataFrame:
    """The samples on which means and directions are measured: other examples than the steered, if there are enough."""
    every = choose_samples(run, at, None, [])
    others = every.join(steered.select("example_id"), on="example_id", how="anti", maintain_order="left")
    return others if others["example_id"].n_unique() >= MIN_REFERENCE else every
