"""`steer`: set a label, add a direction or ablate, beside a random direction of the same norm."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.intervals import Bootstrap, interval, number
from ...analyze.common.result import Findings, Result, fingerprint
from ...analyze.common.samples import by_column, choose_samples, require_run, slices
from ...analyze.common.sentences import figure, highest, named_site, with_interval
from ...analyze.probes.result import ProbeResult
from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, Site, format_numbers
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_choice
from ..cases import edited_samples
from ..experiment import Loading, experiment
from .changes import Change, find_direction, mean_values, parse_value, set_label

if TYPE_CHECKING:
    import altair as alt

    from ...extract.engine.editor import Editor

MIN_REFERENCE = 20


class SteerResult(Result):
    kind = "steer"
    title = "Steering"
    caption = (
        "The edit's effect on the output. Only the gap from the random direction is due to the direction "
        "itself."
    )
    order = 6
    shown = ("steer_results",)

    def displays(self) -> list[pl.DataFrame]:
        outputs = self["steer_outputs"]
        if "after" not in outputs.columns:
            return super().displays()
        some = outputs.filter(pl.col("example_id").is_in(outputs["example_id"].unique().sort()[:3].implode()))
        return [
            *super().displays(),
            some.pivot("edit", index=["example_id", "prompt", "strength", "before"], values="after"),
        ]

    def sentence(self) -> str:
        table = self.table.with_columns(random=pl.col("effect").shift(-1), size=pl.col("effect").abs())
        best = highest(table.filter(edit="steered"), "size")
        strength = "" if best["strength"] is None else f" at strength {best['strength']:g}"
        if best["effect"] is None:
            changed = figure(best.get("changed"), ".0%")
            return f"Editing {named_site(self.params)}{strength} changes {changed} of answers."
        watched = "the right answer" if self.params["watch"] is None else f"“{self.params['watch']}”"
        what = "the squared error" if "mse_after" in best else f"the log-probability of {watched}"
        return (
            f"Editing {named_site(self.params)}{strength} changes {what} by "
            f"{with_interval(best, 'effect', '.3g')}; a random direction by {figure(best['random'], '.3g')}."
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import steer_chart

        return steer_chart(self.table, self.params)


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
    place, notes = Site(site, layer), []
    index = edited_samples(run, at, where, example, prompt, sample, seed)
    stored = run.values(place, index)
    saved = None if probe is None else ProbeResult.find(run, probe)
    if by:
        require_choice("label of an example", by, run.examples.columns)
    if ablate is not None:
        require_choice("--ablate", ablate, ("zero", "mean", "direction"))
    if (saved is not None) + (direction is not None) + (ablate in ("zero", "mean")) != 1:
        raise InputError("Give one of --probe, --direction, --ablate zero and --ablate mean.")
    params = saved_arguments(
        steer, locals(), apart=("prompt", "example", "sample", "direction", "mode", "strengths")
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
        reference = _reference(run, at, index, notes)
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

    def work(editor: "Editor") -> Findings:
        from .trials import try_changes, with_control

        trials = [
            (place, each)
            for change in changes
            for each in (change, with_control(change, stored, index, seed))
        ]
        settings = pl.DataFrame(
            [
                (i, each.strength, ("steered", "random")[i % 2], float(each.norms(stored).mean()))
                for i, (_, each) in enumerate(trials)
            ],
            {"trial": pl.Int64, "strength": pl.Float64, "edit": pl.String, "norm": pl.Float64},
            orient="row",
        )
        outputs = settings.join(try_changes(editor, index, trials, watch), on="trial", maintain_order="right")
        labels = run.examples.select("example_id", "prompt", *([pl.col(by).alias("_by")] if by else []))
        outputs = outputs.join(labels, on="example_id", maintain_order="left")
        results = _summarise(outputs, by, seed)
        summary = {"stream_norm": float(np.linalg.norm(stored, axis=1).mean())}
        return Findings(
            {"steer_results": results, "steer_outputs": outputs.drop("trial", "_by", strict=False)},
            summary,
            notes,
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


def _reference(run: Run, at: Names, steered: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """The samples on which means and directions are measured: other examples than the steered, if there are enough."""
    every = choose_samples(run, at, None, [])
    others = every.join(steered.select("example_id"), on="example_id", how="anti", maintain_order="left")
    if others["example_id"].n_unique() >= MIN_REFERENCE:
        return others
    notes.append("Means are taken over all examples, the steered ones included, since few others are left.")
    return every


def _summarise(outputs: pl.DataFrame, by: str | None, seed: int) -> pl.DataFrame:
    """`effect` is the mean change in the watched answer's log-probability, or in a toy model's squared error."""
    col = pl.col
    if "after" in outputs.columns:
        effect = col("logprob_after") - col("logprob_before")
        means = {
            "changed": col("after") != col("before"),
            "correct_before": col("correct_before"),
            "correct_after": col("correct_after"),
        }
    else:
        means = {
            f"mse_{when}": (col(f"output_{when}") - col("expected")) ** 2 for when in ("before", "after")
        }
        effect = means["mse_after"] - means["mse_before"]
    lines = []
    for value, rows in slices(outputs, by and "_by"):
        for part in outputs[rows].partition_by("trial"):
            ids, effects = part["example_id"], part.select(effect).to_series()
            boot = Bootstrap(ids.to_numpy(), seed)
            scores = boot.mean(effects.fill_null(0).to_numpy(), effects.is_not_null().to_numpy())
            lines.append(
                ({by_column(by): value} if by else {})
                | part.select("strength", "edit", "norm").row(0, named=True)
                | {"n": ids.n_unique(), "effect": number(scores[0]), **interval(scores)}
                | part.select(**{name: each.mean() for name, each in means.items()}).row(0, named=True)
            )
    return pl.DataFrame(
        lines, schema_overrides=dict.fromkeys(("strength", "effect", "ci_low", "ci_high", *means), pl.Float64)
    )
