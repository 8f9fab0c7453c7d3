"""`report`: one file that leads with a store's conclusions, and holds every analysis behind them."""

import json
import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import polars as pl

from ...analyze.common.drawing import save_chart
from ...analyze.common.overview import Overview
from ...analyze.common.result import Result
from ...analyze.common.sentences import scope
from ...schemas import InputError
from ...schemas.kinds import TEXT
from ...schemas.options import Flag
from ...schemas.sites import Numbers, format_numbers, parse_numbers
from ...store import Run, Store, open_store
from ...store.added_sites import AddedSite
from ...store.catalog import of_runs
from ...store.currency import Currency
from ...store.disk.results import Saved
from ...store.introductions import in_short
from ...store.labels.added import KIND, RESCORED
from ...store.outdated import Outdated
from ...store.stores import StoreLike
from ...system.atomic import write_bytes
from ...system.errors import StoreError
from ...system.terminal import caution, format_bytes, say, status
from ...tasks.regression import Regression
from ..papers.claims import COLUMNS, PRECEDENCE, REGRESSION, precedence_rows, regression_rows
from ..papers.regression_result import RegressionResult
from .commands import command, result_command, result_kinds
from .comparisons import comparable, comparison_chart
from .explorer import explorer_data, saved_data
from .feature_pages import feature_pages
from .opening import opening, terms
from .page import Page
from .questions import Question, questions_of

LEADING, EXPLORED = 5, 3
MISREAD = (
    "These numbers are left out of the conclusions, since {}. The command below renews them, after `rescore` if the "
    "run itself is outdated."
)
OUTDATED = (
    "An earlier version of this method made these numbers, and its controls and intervals can mislead. They are "
    "left out of the conclusions. The command below renews them."
)


def report(
    store: StoreLike,
    *,
    out: Annotated[str | os.PathLike[str], Flag("The page to write.", "FILE")] = "report.html",
    figures: Annotated[
        str | os.PathLike[str] | None, Flag("Also save each chart here: SVG, PNG and PDF.", "DIR")
    ] = None,
    example: Annotated[Numbers | None, Flag("The examples for the explorer. Default: some.", "IDS")] = None,
    features: Annotated[
        Numbers | None, Flag("The features that get a page. Default: some.", "RANGES")
    ] = None,
) -> Path:
    """Write a page that opens offline. With `figures`, also save each chart there as SVG, PNG and PDF."""
    store, out = open_store(store), Path(out)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"The report is a web page, so --out must be a file that ends in .html, not {out}.")
    name = store.location if "://" in store.location else store.root.root.name
    runs = [run for run in store.all_runs() if run.manifest.complete]
    wanted = None if example is None else parse_numbers(example, "example")
    if missing := wanted and set(wanted).difference(*(run.examples["example_id"] for run in runs)):
        raise InputError(f"No run has an example {format_numbers(missing)}.")
    paged = None if features is None else parse_numbers(features, "features")
    widths = [AddedSite(each) for run in runs for each in run.additions.sites.values()]
    if paged and paged[-1] >= max((each.width for each in widths if each.is_sparse), default=0):
        raise InputError(f"No run has a feature {paged[-1]}.")
    page = Page(f"midstream report: {name}")
    results, regression = _results(page, store, runs)
    questions = questions_of(results)
    own = {
        run.name: [each for each in questions if each.lead.saved[0].record.run == run.name] for run in runs
    }
    shown = [
        run for run in runs if own[run.name] or (run.kind == TEXT and not run.manifest.model.random_init)
    ]

    if shown:
        opening(page, shown[:LEADING], own)
    elif regression:
        page.heading("The task")
        page.text(Regression.description, "task")
        page.text(
            f"{regression.table.height} such models, of different sizes, were trained and studied. "
            f"{regression.learned} of them learned the task well, with a mean squared error under 0.001."
        )
    _conclusions(page, questions, regression, several=len(shown) > 1)
    terms(page)
    explored = sorted((run for run in shown if run.kind == TEXT), key=lambda run: -len(own[run.name]))
    for run in explored[:EXPLORED]:
        _explorer(
            page,
            run,
            [result for each in own[run.name] for result in each.results if not result.outdated],
            wanted,
            len(explored) > 1,
        )
    if regression:
        _regression(page, regression, name)
    for run in shown:
        _run(page, run, own[run.name], name)
        feature_pages(page, [result for each in own[run.name] for result in each.results], paged)
    if groups := comparable([each for each in results if not each.outdated]):
        page.heading("Runs compared")
        caption = "Each run is scored on its own samples; its controls are in its own section."
        for group in groups:
            page.figure(f"compared-{group[0].kind}", partial(comparison_chart, group), caption)
    page.heading("Runs")
    columns = "run, model, task, dtype, n_layers as layers, width, n_examples as examples, complete"
    listing = Overview("", store.sql(f"select {columns} from runs order by run"))
    page.table(listing, fold=f"{len(runs)} runs" * (len(runs) > 6))

    out.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(out, page.html().encode())
    for title, draw in page.charts.items() if figures else ():
        chart = draw()
        for format in ("svg", "png", "pdf"):
            save_chart(chart, Path(figures or "", f"{title}.{format}"))
    say(f"Wrote {out} ({format_bytes(out.stat().st_size)}).")
    return out


def _results(page: Page, store: Store, runs: list[Run]) -> tuple[list[Result], RegressionResult | None]:
    """All but the inner steps of others, and those that have been renewed. The regression study comes apart."""
    currency = store.currency(runs)
    saved = [each for each in store.analyses(runs, currency) if each.record.kind != KIND]
    inner = {part for each in saved for part in each.record.summary.get("parts", ())}
    kinds, results = result_kinds(), []
    outdated = {run.name: Outdated(run, currency.added(run.name)) for run in runs}
    for note in (note for each in outdated.values() for note in each.notes(Path(str(store)).name)):
        page.text(note, "note")
    _withdrawn(page, currency, runs, saved)
    for each in sorted(saved, key=lambda each: json.dumps(list(each.record.params.values()))):
        record = each.record
        if record.id not in inner and record.kind != RegressionResult.kind:
            kind = kinds.get(record.kind) or _plain_kind(record.kind, saved)
            results.append(kind([each]).judged_by(outdated[record.run]))
    studied = [each for each in saved if each.record.kind == RegressionResult.kind]
    newest = {each.record.run: each for each in sorted(studied, key=lambda each: each.record.version)}
    kept = [each for each in studied if each.record.version == newest[each.record.run].record.version]
    return [each for each in results if not _renewed(each, results)], RegressionResult(kept) if kept else None


def _plain_kind(name: str, saved: Sequence[Saved]) -> type[Result]:
    """For a result whose own class is not imported. It has its finding and its tables, and no chart."""
    version = max(each.record.version for each in saved if each.record.kind == name)
    plain = type("PlainResult", (Result,), {"title": name, "version": version})
    plain.kind = name  # set afterwards, so that it is not registered
    return plain


def _withdrawn(page: Page, currency: Currency, runs: list[Run], current: list[Saved]) -> None:
    """Say which questions have lost their answers, and have not been asked again."""

    def question(saved: Saved) -> str:
        used = {
            name: value
            for name, value in saved.record.params.items()
            if value is not None and value is not False
        }
        return json.dumps([saved.record.kind, saved.record.run, used], sort_keys=True)

    stale = [each for each in of_runs(currency.saved.values(), runs) if each.record.kind != KIND]
    inner = {part for each in stale for part in each.record.summary.get("parts", ())}
    asked = set(map(question, current))
    lost = {
        question(each): each for each in stale if each.record.id not in inner and question(each) not in asked
    }
    if reasons := sorted({str(currency.why_stale(each)) for each in lost.values()}):
        count = f"{len(lost):,} results are" if len(lost) > 1 else "One result is"
        page.text(f"{count} left out, since {'; '.join(reasons)}. The same command renews a result.", "note")


def _renewed(old: Result, results: Sequence[Result]) -> bool:
    """Whether an outdated result's question has been asked again of today's method."""
    return old.outdated and any(
        not new.outdated
        and (new.kind, new.saved[0].record.run) == (old.kind, old.saved[0].record.run)
        and all(new.params.get(name) == value for name, value in old.params.items())
        for new in results
    )


def _conclusions(
    page: Page, questions: list[Question], regression: RegressionResult | None, several: bool
) -> None:
    page.heading("Conclusions")
    cards = []
    for each in questions:
        if each.finding:
            run = [f"In {each.lead.saved[0].record.run}."] if several else []
            draw = each.lead.lead_chart if each.lead.has_chart else None
            cards.append((each.finding, run + each.remarks(), each.lead.id, each.lead.kind, draw))
    if regression and not regression.outdated:
        for name, finding in regression.conclusions().items():
            cards.append((finding, [], "regression", name, partial(regression.figure, name)))
    cards.sort(key=lambda card: card[0].support.rank)
    for finding, remarks, anchor, name, draw in cards[:LEADING]:
        status(finding.headline)
        with page.conclusion(finding, remarks, anchor):
            if draw:
                page.figure(f"conclusion-{name}", draw)
    if not cards:
        page.text("No result has a conclusion yet. Try `midstream probe`.")
    elif len(cards) > 1:
        more = (
            f"These are the strongest {LEADING} of {len(cards)}; all are listed below. "
            if len(cards) > LEADING
            else ""
        )
        page.text(f"{more}Each test stands alone: none allows for how many others were tried.", "help")


def _explorer(page: Page, run: Run, results: list[Result], wanted: list[int] | None, several: bool) -> None:
    """A remote store's arrays are not fetched for it."""
    data = None
    try:
        data = None if run.store.root.fetch else explorer_data(run, results, wanted)
    except StoreError as error:
        caution(f"The explorer of {run.name} cannot read its arrays. {error}")
    if data := data or saved_data(results):
        page.heading(f"Explorer: {run.name}" if several else "Explorer")
        page.text(
            "One prompt at a time. These are illustrations, and the conclusions do not rest on them.", "help"
        )
        page.explorer(data)


def _regression(page: Page, result: RegressionResult, store: str) -> None:
    models = result.table.sort("depth", "width", "seed")
    page.heading(f"{result.title} (outdated)" if result.outdated else result.title, "regression")
    if result.outdated:
        page.text(OUTDATED, "note")
    else:
        page.text(f"Beside {REGRESSION}. Models are named (layers, width).")
        page.rows(("Question", *COLUMNS), regression_rows(models, result["regression_curves"]))
        for number, (name, (_, caption)) in enumerate(result.figures().items(), 1):
            with page.folded(f"Figure {number}: {name}", anchor=f"regression-{name}"):
                page.figure(f"regression-{name}", partial(result.figure, name), caption)
    page.table(
        _whole(models.drop("run", "analysis_id")) if result.outdated else result.overview(),
        fold="The numbers",
    )
    axes = {f"{axis}s": models[axis].unique() for axis in ("depth", "width", "seed")}
    grid: dict[str, object] = {name: format_numbers(each) for name, each in axes.items()}
    if math.prod(map(len, axes.values())) > models.height:  # or the command would train the rest
        grid["train"] = False
    page.command(command(["midstream", "study", "regression"], {"out": store} | result.params | grid))


def _run(page: Page, run: Run, questions: Sequence[Question], store: str) -> None:
    page.heading(f"Details: {run.name}")
    if run.manifest.task.name == "arithmetic" and "operands" not in run.manifest.task.options:
        _beside_the_paper(
            page, run, [each for question in questions for each in question.results if not each.outdated]
        )
    left_out = 0
    for question in questions:
        if page.is_full:
            left_out += len(question.results)
            continue
        lead, *others = question.results
        mark, gist = (
            " (outdated)" if lead.outdated else "",
            question.finding.headline if question.finding else "",
        )
        with page.folded(question.subject + mark, " ".join([gist, *question.remarks()]), lead.id):
            _result(page, run, lead, store)
            for result, finding in zip(others, question.findings[1:], strict=True):
                if page.is_full:
                    left_out += 1
                    continue
                title = f"Also{scope(result.params)}{' (outdated)' if result.outdated else ''}"
                with page.folded(title, finding.headline if finding else ""):
                    _result(page, run, result, store)
    if left_out:
        page.text(f"The page has no room for {left_out:,} more results. The catalog has them all.", "note")
    with page.folded("How the run was made", anchor=f"run-{run.name}"):
        _making(page, run, store)


def _making(page: Page, run: Run, store: str) -> None:
    page.text(f"{in_short(run)}. Its width is {run.width}, in {run.manifest.settings.dtype}.")
    for note in run.manifest.task.notes:
        page.text(note, "note")
    if run.manifest.options:  # a run of format 1 recorded none
        page.command(command(["extract"], run.manifest.options | {"out": store}))
    for added in run.additions.records:
        if names := [name for name, holder in run.additions.current.items() if holder is added]:
            page.text(f"Added after extraction: {', '.join(names)}.")
            if added.record.summary.get("site"):
                continue
            options = {
                "from" if name == "source" else name: value for name, value in added.record.params.items()
            }
            verb = "rescore" if RESCORED in names else "label"
            page.command(command(["midstream", verb, store], {"run": run.name} | options))
    if text := run.additions.description:
        page.command(command(["midstream", "label", store], {"run": run.name, "description": text}))


def _beside_the_paper(page: Page, run: Run, results: list[Result]) -> None:
    first = pl.when(pl.col("operator1").is_in(["+", "-"])).then(pl.lit("+ or -")).otherwise(pl.lit("* or /"))
    forms = run.examples.drop_nulls("correct").group_by("form", first.alias("first operator"))
    accuracy = forms.agg(prompts=pl.len(), correct=pl.sum("correct"), accuracy=pl.mean("correct"))
    with page.folded(
        "Beside the paper", "Each of its claims, with our figure and its control.", f"paper-{run.name}"
    ):
        page.text(PRECEDENCE)
        page.rows(("Claim", *COLUMNS), precedence_rows(accuracy, results))
        page.subheading("Accuracy by form")
        page.table(Overview("", accuracy.sort("form", "first operator"), form=".0%"))


def _whole(frame: pl.DataFrame) -> Overview:
    """Its headings can break between words."""
    names = {name: name.replace("_", " ") for name in frame.columns if not name.startswith("ci_")}
    return Overview(
        "", frame.rename({old: new for old, new in names.items() if new not in frame.columns}), form=".3g"
    )


def _result(page: Page, run: Run, result: Result, store: str) -> None:
    if result.outdated:
        page.text(MISREAD.format(result.misread) if result.misread else OUTDATED, "note")
        # As they were saved, which may not be as its kind now expects.
        page.table(*map(_whole, Result.displays(result)), fold="The numbers")
    else:
        if sentence := result.sentence():
            page.text(sentence)
        subject = (result.about and result.params[result.about]) or "result"
        if result.has_chart:
            page.figure(f"{result.kind}-{subject}-{run.name}", result.chart, result.caption)
        if page.has_room:
            page.table(result.overview(), fold="The numbers")
            if frames := result.details():
                page.table(*map(_whole, frames), fold="More rows and columns")
    for note in result.notes:
        page.text(note, "note")
    if repeat := result_command(result, store, run):
        page.command(repeat)
