"""`report`: one file that shows every analysis of a store, built from its tables alone."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import chart_of, colours, save_chart, titled, tooltips, with_depth
from ...analyze.common.result import Result
from ...analyze.common.samples import site_keys
from ...analyze.common.sentences import pooled, scope
from ...schemas import InputError
from ...schemas.kinds import TEXT
from ...schemas.options import Flag
from ...schemas.sites import format_numbers
from ...store import Run, open_store
from ...store.labels.added import KIND
from ...store.stores import StoreLike
from ...system.atomic import write_bytes
from ...system.terminal import format_bytes, say
from ..papers.claims import COLUMNS, PRECEDENCE, REGRESSION, precedence_rows, regression_rows
from ..papers.regression_result import RegressionResult
from .commands import command, extract_command, result_command, result_kinds
from .page import Page

OUTDATED = (
    "An earlier version of this method made these numbers, and its controls and intervals can mislead. They are "
    "left out of the findings. The command below renews them."
)


def report(
    store: StoreLike,
    *,
    out: Annotated[str | os.PathLike[str], Flag("The page to write.", "FILE")] = "report.html",
    figures: Annotated[
        str | os.PathLike[str] | None, Flag("Also save each chart here: SVG, PNG and PDF.", "DIR")
    ] = None,
) -> Path:
    """Write a page that opens offline. With `figures`, also save each chart there as SVG, PNG and PDF."""
    store, out = open_store(store), Path(out)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"The report is a web page, so --out must be a file that ends in .html, not {out}.")
    name = store.location if "://" in store.location else store.root.root.name
    runs = {run.name: run for run in store.all_runs() if run.manifest.complete}
    saved = [each for each in store.analyses(list(runs.values())) if each.record.kind != KIND]
    inner = {part for each in saved for part in each.record.summary.get("parts", ())}
    kinds, results = result_kinds(), []
    page = Page(f"midstream report: {name}")
    for each in sorted(saved, key=lambda each: json.dumps(list(each.record.params.values()))):
        record = each.record
        if record.kind not in kinds:
            page.text(f"{record.id} is not shown: this version of midstream does not know its kind.", "note")
        elif record.id not in inner and record.kind != RegressionResult.kind:
            results.append(kinds[record.kind]([each]))
    results = sorted((each for each in results if not _renewed(each, results)), key=lambda each: each.order)
    if studied := [each for each in saved if each.record.kind == RegressionResult.kind]:
        newest = {each.record.run: each for each in sorted(studied, key=lambda each: each.record.version)}
        kept = [each for each in studied if each.record.version == newest[each.record.run].record.version]
        _regression(page, RegressionResult(kept), name)
    for run in runs.values():
        own = [each for each in results if each.saved[0].record.run == run.name]
        if own or (run.kind == TEXT and not run.manifest.model.random_init):
            _run(page, run, own, name)
    _comparisons(page, [each for each in results if not each.outdated])
    page.heading("Runs")
    page.table(
        store.sql(
            "select run, model, task, dtype, n_layers, width, n_examples, n_rows, complete from runs order by run"
        ),
        folded=len(runs) > 6,
    )

    out.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(out, page.html().encode())
    for title, chart in page.charts.items() if figures else ():
        for format in ("svg", "png", "pdf"):
            save_chart(chart, Path(figures or "", f"{title}.{format}"))
    say(f"Wrote {out} ({format_bytes(out.stat().st_size)}).")
    return out


def _renewed(old: Result, results: Sequence[Result]) -> bool:
    """Whether an outdated result's question has been asked again of today's method."""
    return old.outdated and any(
        not new.outdated
        and (new.kind, new.saved[0].record.run) == (old.kind, old.saved[0].record.run)
        and all(new.params.get(name) == value for name, value in old.params.items())
        for new in results
    )


def _regression(page: Page, result: RegressionResult, store: str) -> None:
    models = result.table.sort("depth", "width", "seed")
    rows = list(regression_rows(models, result["regression_curves"]))
    for question, _, here, _ in [] if result.outdated else rows:
        page.finding("Linear regression in toy transformers", f"{question} {here[0].upper()}{here[1:]}.")
    page.heading(f"{result.title} (outdated)" if result.outdated else result.title)
    if result.outdated:
        page.text(OUTDATED, "note")
    page.text(f"Beside {REGRESSION}. Models are named (layers, width).")
    page.rows(("Question", *COLUMNS), rows)
    for name, (chart, caption) in result.figures().items():
        page.figure(f"regression-{name}", chart, caption)
    page.table(models.drop("run", "analysis_id"), folded=True)
    grid = {f"{axis}s": format_numbers(models[axis].unique()) for axis in ("depth", "width", "seed")}
    page.command(command(["midstream", "study", "regression"], {"out": store} | result.params | grid))


def _run(page: Page, run: Run, results: Sequence[Result], store: str) -> None:
    manifest, judged = run.manifest, run.examples.drop_nulls("correct")
    if judged.height:
        page.finding(
            run.name,
            f"The model answers {judged['correct'].sum():,} of {judged.height:,} prompts correctly "
            f"({judged['correct'].sum() / judged.height:.0%}).",
        )
    page.heading(run.name)
    page.text(
        f"{manifest.model.name}: {manifest.model.n_layers} layers of width {run.width}, in "
        f"{manifest.settings.dtype}, on {manifest.layout.n_examples:,} examples."
    )
    for note in manifest.task.notes:
        page.text(note, "note")
    page.command(extract_command(run, store))
    for added in run.additions.records:
        if names := [name for name, holder in run.additions.current.items() if holder is added]:
            page.text(f"Added after extraction: {', '.join(names)}.")
            options = {
                "from" if name == "source" else name: value for name, value in added.record.params.items()
            }
            page.command(command(["midstream", "label", store], {"run": run.name} | options))
    if manifest.task.name == "arithmetic" and "operands" not in manifest.task.options:
        first = (
            pl.when(pl.col("operator1").is_in(["+", "-"])).then(pl.lit("+ or -")).otherwise(pl.lit("* or /"))
        )
        accuracy = judged.group_by("form", first.alias("first operator")).agg(
            prompts=pl.len(), correct=pl.sum("correct"), accuracy=pl.mean("correct")
        )
        page.heading("Beside the paper", 3)
        page.text(PRECEDENCE)
        page.rows(
            ("Claim", *COLUMNS), precedence_rows(accuracy, [each for each in results if not each.outdated])
        )
        page.heading("Accuracy by form", 3)
        page.table(accuracy.sort("form", "first operator"))
    for result in results:
        _result(page, run, result, store)


def _result(page: Page, run: Run, result: Result, store: str) -> None:
    params = result.params
    finding, mark = (None, " (outdated)") if result.outdated else (result.sentence(), "")
    if finding:
        page.finding(run.name, finding)
    if "lens_grid" in result.tables:
        page.heading(f"Lens explorer{mark}", 3)
        page.text(
            "Choose a prompt to see the likeliest tokens at each site, last layer first. Darker is "
            "likelier; · is a space."
        )
        page.explorer(result.table, [label for label in (params["target"], params["against"]) if label])
    else:
        subject = result.about and params[result.about]
        page.heading((f"{result.title}: {subject}" if subject else result.title) + scope(params) + mark, 3)
        if result.outdated:
            page.text(OUTDATED, "note")
        else:
            page.text(finding or "")
        page.figure(
            f"{result.kind}-{subject or 'result'}-{run.name}",
            result.chart(),
            "" if result.outdated else result.caption,
        )
        for frame in result.displays():
            page.table(frame, folded=result.kind != "evidence")
    for note in result.notes:
        page.text(note, "note")
    if repeat := result_command(result, store, run):
        page.command(repeat)


def _comparisons(page: Page, results: Sequence[Result]) -> None:
    """Where several runs have had the same question, their answers on one axis."""
    alike: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_depth = (result.kind == "probe" and not result.params["by"]) or "lens_detection" in result.tables
        if by_depth and "head" not in site_keys(result.table):
            alike[
                json.dumps([result.kind, {k: v for k, v in result.params.items() if k != "layers"}])
            ].append(result)
    groups = [group for group in alike.values() if len({each.saved[0].record.run for each in group}) > 1]
    if groups:
        page.heading("Runs compared")
    for group in groups:
        first = group[0]
        frame = pl.concat(map(_by_relative_depth, group))
        chart = (
            chart_of(frame)
            .mark_line(point=True)
            .encode(
                alt.X("depth:Q", title="Relative depth (1 is the end of the last layer)"),
                alt.Y(
                    "value:Q",
                    title=first.table["metric"][0]
                    if first.kind == "probe"
                    else "Share with the target on top",
                ),
                alt.Color(
                    "run:N",
                    title="Run",
                    scale=colours(frame["run"].unique(maintain_order=True).to_list()),
                    legend=alt.Legend(labelLimit=320),
                ),
                tooltip=tooltips(frame, *frame.columns),
            )
        )
        title = f"{first.title}: {first.params['target']}{scope(first.params)}"
        caption = "Each run is scored on its own samples; its controls are in its own section."
        page.figure(f"compared-{first.kind}", titled(chart.properties(width=560, height=280), title), caption)


def _by_relative_depth(result: Any) -> pl.DataFrame:
    table = result.table
    if result.kind == "probe":
        table = table.filter(pl.col("degree").eq_missing(pl.col("degree").max()), metric=table["metric"][0])
    else:
        table = pooled(table).filter(within=1).rename({"share": "score"})
    return with_depth(table).select(
        "run", "site", "layer", pl.col("depth") / result.summary["n_layers"], value="score"
    )
