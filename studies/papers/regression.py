"""The linear-regression study (Kantamneni et al.): train the grid, then ask whether each model uses w."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import polars as pl

from ...analyze import ProbeResult, apply_probe, probe
from ...analyze.common.result import Computed
from ...intervene import align
from ...schemas import InputError, ModelError
from ...schemas import options as o
from ...schemas.options import Flag
from ...store import Run
from ...system.terminal import hushed, say, track
from ..reports.report import report as write_report
from .regression_edits import set_w
from .regression_result import RegressionResult

CHOOSING, SCORING = "example_id % 2 = 0", "example_id % 2 = 1"
EVEN_CONTEXTS = "context > 0 and context % 8 = 0"
CURVE_CONTEXTS = f"(context in (1, 2, 4) or {EVEN_CONTEXTS})"
SITES = "attn_out,resid_mid,mlp_out,resid_post"
MIN_SAMPLE = 40

by_context = partial(probe, target="w", at="x", by="context")


def study_regression(
    *,
    out: o.OutStore,
    models: Annotated[
        str | os.PathLike[str] | None, Flag("The checkpoints' folder. Default: beside the store.")
    ] = None,
    preset: o.Preset = "quick",
    depths: o.Depths = "1-5",
    widths: o.Widths = "2,4,8,16,32",
    seeds: o.Seeds = "0",
    steps: o.Steps = None,
    sample: o.SampleOrAll = None,
    device: o.Device = None,
    report: o.ReportFile = None,
    train: Annotated[bool, Flag("Train the grid's missing models. Without it, they are left out.")] = True,
) -> RegressionResult:
    """Train, extract, probe and intervene, resuming wherever it stopped, then write the report.

    For `out="toys.zarr"`, the models are in `toys/` and the report is `toys.html`, unless told otherwise.
    """
    from ...extract import extract
    from ...extract.toys import grid, trainer
    from ...store.disk.layout import require_destination

    out = Path(out)
    require_destination(out)
    if sample is not None and sample < MIN_SAMPLE:
        raise InputError(f"The study needs a --sample of at least {MIN_SAMPLE} sequences.")
    folder = Path(models or (out.with_suffix("") if out.suffix else f"{out}-models"))
    recipe, wanted = grid.choose_recipe(preset, steps), grid.grid_of(folder, depths, widths, seeds)
    if train:
        grid.train(
            out=folder, preset=preset, depths=depths, widths=widths, seeds=seeds, steps=steps, device=device
        )
    if not (toys := [each for each in wanted if trainer.finished(each, recipe)]):
        raise ModelError(
            "Every model of the grid diverged, so there is nothing to study."
            if train
            else f"{folder} holds no finished model of the grid. Name the checkpoints' folder with --models."
        )
    if len(toys) < len(wanted):
        say(f"Studying {len(toys)} of the grid's {len(wanted)} models: the others have no whole checkpoint.")
    run_all = partial(extract, toys, out=out, task="regression", sample=sample, device=device)
    with hushed():
        trained, saved = run_all(), []
        controls = run_all(random_init=True).extracted, run_all(split="ood", at="x").extracted
    with trained.one_refresh(), hushed():
        for names in track(list(zip(trained.extracted, *controls, strict=True)), "Studying the models"):
            runs = [trained.run(name) for name in names]
            params = {"preset": preset, "steps": steps, "sample": sample}
            work = partial(_study_model, *runs, device=device)
            saved += RegressionResult.obtain(runs[0], params, [run.id for run in runs], work, False).saved
    with hushed():
        write_report(trained, out=report or out.with_name(f"{out.stem}.html"))
    return RegressionResult(saved)


def _means(result: ProbeResult, **only: Any) -> pl.DataFrame:
    """Each site's mean scores over evenly spaced contexts, best first."""
    table = result.table.filter(pl.col("context") % 8 == 0, **only)
    means = table.group_by("site", "layer", maintain_order=True).agg(
        pl.col("score", "control", "baseline").mean()
    )
    return means.sort("score", descending=True, nulls_last=True, maintain_order=True)


def _best(result: ProbeResult, **only: Any) -> dict[str, Any]:
    site, layer = _means(result, **only).select("site", "layer").row(0)
    return {"sites": site, "layers": layer}


def _study_model(run: Run, untrained: Run, ood: Run, device: str | None) -> Computed:
    """Every site is chosen on the even sequences, and scored on the odd ones."""
    from ...extract.engine.editor import Editor

    parts: list[str] = []

    def kept(result: Any) -> Any:
        parts.append(result.id)
        return result

    choosing, scoring = f"{CHOOSING} and {EVEN_CONTEXTS}", f"{SCORING} and {EVEN_CONTEXTS}"
    line: dict[str, Any] = {
        **run.manifest.columns,
        "width": run.width,
        "ood_mse": ood.manifest.columns["mse"],
    }
    options = {
        each: kept(by_context(each, kind="taylor", degree=2, sites=SITES, where=choosing))
        for each in (run, untrained)
    }
    curves = pl.DataFrame()
    for degree, name in ((1, "linear"), (2, "quadratic")):
        site = _best(options[run], degree=degree)
        scored = kept(
            by_context(run, kind="taylor", degree=5, where=f"{SCORING} and {CURVE_CONTEXTS}", **site)
        )
        control = kept(
            by_context(
                untrained, kind="taylor", degree=2, where=scoring, **_best(options[untrained], degree=degree)
            )
        )
        best = _means(scored, degree=degree).row(0, named=True)
        line |= {f"{name}_r2": best["score"], f"{name}_site": f"{best['site']} {best['layer']}"}
        line |= {
            f"{name}_baseline": best["baseline"],
            f"{name}_untrained": _means(control, degree=degree)["score"][0],
        }
        line["degree5_r2"] = _means(scored, degree=5)["score"][0]
        curves = scored.table.select("context", "degree", "ci_low", "ci_high", "baseline", r2="score")

    linear = kept(by_context(run, kind="linear", where=scoring, **_best(options[run], degree=1)))
    line["ood_r2"] = _means(kept(apply_probe(ood, probe=linear, where=EVEN_CONTEXTS)))["score"][0]

    errors = run.samples(at="x", where=SCORING).group_by("context").agg(mse=(pl.col("error") ** 2).mean())
    curves = curves.join(errors, on="context", maintain_order="left")
    together = curves.filter(degree=2).select(pl.corr("r2", "mse")).item()
    line["tracking_r"] = -together if together is not None and np.isfinite(together) else None

    reverse = kept(by_context(run, kind="reverse", sites=SITES, where=choosing))
    best = _means(
        kept(by_context(run, kind="reverse", where=scoring, **_best(reverse, metric="variance_explained"))),
        metric="variance_explained",
    ).row(0, named=True)
    line |= {
        "variance": best["score"],
        "variance_control": best["control"],
        "variance_site": f"{best['site']} {best['layer']}",
    }

    with Editor(run, device=device) as editor:
        edited, tables = set_w(
            editor, run.sweep(SITES, run.choose_layers(None)), CHOOSING, SCORING, line["mse"]
        )
    line |= edited

    learned = kept(
        align(
            run,
            target="w",
            rank=min(2, run.width // 2) or 1,
            sites="resid_mid",
            layers=run.choose_layers(None)[:2],
            untrained=untrained.name,
            device=device,
        )
    )
    best = learned.table.row(by_predicate=pl.col("chosen"), named=True)
    line |= {
        f"align_{name}": best[name] for name in ("rank", "score", "ci_low", "ci_high", "decoy", "untrained")
    }
    line["align_site"] = f"{best['site']} {best['layer']}"
    table = pl.DataFrame([line], schema_overrides={"tracking_r": pl.Float64, "steps": pl.Int64})
    return Computed(
        {"regression_models": table, "regression_curves": curves, **tables},
        {"parts": parts},
    )
