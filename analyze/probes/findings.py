"""What a probe's best rows support, in words."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from ...schemas.examples import as_text
from ...schemas.findings import Finding, Support
from ...schemas.sites import STREAM, format_numbers
from ..common.samples import by_column
from ..common.sentences import (
    LEVEL,
    figure,
    highest,
    interval_text,
    named_site,
    p_text,
    scope,
    short_site,
    span,
    with_interval,
)
from .alarms import negatives_needed
from .thresholds import INVERTED, SHIFTED, best_threshold, misreading

Row = dict[str, Any]
HEADLINES = {
    "r2": "R²",
    "balanced_accuracy": "a balanced accuracy of",
    "variance_explained": "a share of variance of",
}
"""The metrics that a sentence or a verdict rests on. Plain accuracy would reward unequal classes."""
NAMES = {
    "r2": "R²",
    "balanced_accuracy": "balanced accuracy",
    "variance_explained": "share of variance explained",
}
ALIKE = 0.015
"""Scores that differ by less are about the same."""
SERIES = {"score": "probe", "baseline": "inputs alone", "control": "shuffled labels", "ceiling": "ceiling"}


def above_chance(row: Row) -> bool:
    return (
        None not in (row["p_value"], row["ci_low"])
        and row["p_value"] <= LEVEL
        and row["ci_low"] > row["chance"]
    )


def _untested(row: Row) -> str | None:
    if row["chance"] == 1:
        return "These samples are all of one class, so that cannot be told from a constant guess."
    if row["p_value"] is None:
        return "With one group of samples, it cannot be tested."
    return None


def judge(row: Row, against_inputs: bool = True) -> str:
    """What a row's p-value, interval and margin support."""
    if untested := _untested(row):
        return untested
    if row["ci_high"] is not None and row["ci_high"] < row["chance"]:
        return f"That is below chance, {row['chance']:.2f}: what the probe learns does not carry over to these samples."
    if row["p_value"] > LEVEL:
        return f"That is not distinguishable from noise ({p_text(row['p_value'])}; chance is {row['chance']:.2f})."
    if not above_chance(row):
        return (
            f"That is not shown to be above chance, {row['chance']:.2f}. A more sensitive test finds that the label is "
            f"related to the activations ({p_text(row['p_value'])}), so more samples might let a probe read it."
        )
    text = f"That is above chance ({row['chance']:.2f}; {p_text(row['p_value'])})"
    if not against_inputs or row["margin_low"] is None:
        return f"{text}."
    inputs = f"the inputs alone, which give {row['baseline']:z.3f} ({row['baseline_kind']})"
    if row["margin_low"] > 0:
        margin = f"{row['margin_low']:#.2g} to {row['margin_high']:#.2g}"
        return f"{text}, and better than {inputs}, by a margin of {margin}."
    return f"{text}, but {'no better' if row['margin'] <= 0 else 'not shown to be better'} than {inputs}."


def _subject(params: Row) -> str:
    article = "A saved" if "probe" in params else "A"
    at = f"{'pooled over' if params.get('pool') else 'at'} {params['at']}"
    at += f", from the best {params['best_k']}," if params.get("best_k") else ""
    target = params["target"] + (f" of {params['target_run']}" if params.get("target_run") else "")
    return f"{article} {params['kind']} probe for {target} {at}{scope(params)}"


def _pooling(row: Row, params: Row) -> str:
    return f", with {row['pool']} pooling" if params.get("pool") else ""


def _label(params: Row) -> str:
    whose = f" of {params['target_run']}" if params.get("target_run") else ""
    return f"`{params['target']}`{whose}" + (f", beyond `{params['given']}`," if params.get("given") else "")


def _measure(row: Row, params: Row) -> str:
    if params.get("cv") == "random":
        return f"{NAMES[row['metric']]} on a random split, where duplicates can flatter it"
    return f"{NAMES[row['metric']]} on {'these' if 'probe' in params else 'held-out'} samples"


def of_slices(best: pl.DataFrame, params: Row, runs: int) -> Finding:
    """Of several runs, or values of `by`."""
    rows, parts = best.drop_nulls("score").to_dicts(), [f"{runs} runs"] * (runs > 1)
    if by := params["by"]:
        parts.append(f"{best[by_column(by)].n_unique()} values of {by}")
    above, over = list(filter(above_chance, rows)), " and ".join(parts)
    tally = f"above chance in {len(above)} of {best.height}"
    if params["kind"] != "reverse" and any(row["margin_low"] is not None for row in above):
        tally += f", and better than the inputs alone in {sum((row['margin_low'] or 0) > 0 for row in above)}"
    if unscored := best.height - len(rows):
        tally += f"; {unscored} cannot be scored"
    return Finding(
        f"{_subject(params)} scores {HEADLINES[rows[0]['metric']]} {span(best['score'])} over {over}. It is shown to "
        f"be {tally}.",
        Support.DESCRIBED,
        f"Over {over}, a probe for {_label(params)} is shown to be {tally}.",
        span(best["score"]),
        f"is its {_measure(rows[0], params)}",
    )


def _of_the_sweep(row: Row, sweep: pl.DataFrame) -> list[str]:
    """What the other sites' scores say of the one that was chosen."""
    said, peak = [], highest(sweep, "score")
    layers = set(sweep.filter(pl.col("score") >= row["score"] - ALIKE)["layer"]) | {row["layer"]}
    if len(layers) > 1 and row["site"] in STREAM:
        said.append(
            f"Layers {format_numbers(layers)} do about as well, so make little of layer {row['layer']}."
        )
    if peak["score"] - row["score"] >= ALIKE:
        said.append(
            f"The highest score by site is {figure(peak['score'])}, but the best of many is too high. Quote "
            f"{figure(row['score'])}, for which the site was chosen on other samples."
        )
    return said


def of_one(row: Row, auroc: Row | None, sweep: pl.DataFrame, params: Row) -> Finding:
    """`auroc` is given for two classes on another set, and `sweep` has each site's row."""
    place, caveats = named_site(row) + _pooling(row, params), []
    if sweep.height > 1:
        how = "did best where it was fitted" if "probe" in params else "does best on other samples"
        place = f"the site that {how} ({'most often ' * (row['chosen_by'] < 1)}{place})"
    sentence = f"{_subject(params)} scores {HEADLINES[row['metric']]} {with_interval(row)} at {place}."
    of = f"is its {_measure(row, params)}{interval_text(row)}; chance is {row['chance']:.2f}"
    if params["kind"] != "reverse" and row["baseline"] is not None:
        of += f", and the inputs alone give {row['baseline']:z.{3 if 0.99 < row['baseline'] < 1 else 2}f}"
    verdict, misread = judge(row, params["kind"] != "reverse"), misreading(row["score"], auroc)
    if auroc and misread == INVERTED:
        verdict = f"The probe is inverted there: its AUROC is {with_interval(auroc)}, where chance is 0.50."
        caveats.append(verdict)
    elif auroc and misread == SHIFTED:
        caveats.append(
            f"Its AUROC is {with_interval(auroc)}, so its threshold has moved: another would score at least "
            f"{best_threshold(auroc['score']):.2f} on these samples."
        )
        verdict = f"{verdict} {caveats[0]}" if above_chance(row) else caveats[0]
    caveats += _of_the_sweep(row, sweep) if above_chance(row) else []
    found = partial(
        Finding,
        f"{sentence} {verdict}",
        figure=figure(row["score"]),
        of=of,
        measure=row["metric"],
        estimate=row["score"],
        control=row["chance"],
        caveat=" ".join(caveats),
        **{name: row[name] for name in ("ci_low", "ci_high", "p_value")},
    )
    if untested := _untested(row):
        headline = f"A probe for {_label(params)} could not be tested."
        return found(Support.DESCRIBED, headline, limited_by="one class or one group", caveat=untested)
    return found(*_claim(row, misread, params))


def on_its_training_samples(best: pl.DataFrame, params: Row) -> Finding:
    """A probe fits even noise there, so its score shows nothing."""
    metric, scores = best["metric"][0], span(best["score"])
    return Finding(
        f"{_subject(params)} scores {HEADLINES[metric]} {scores}. That is no test, since it was fitted on "
        "examples that are among these.",
        Support.DESCRIBED,
        f"A probe for {_label(params)} is not tested here, since it was fitted on examples that are among these.",
        scores,
        f"is its {_measure(best.row(0, named=True), params)}",
        limited_by="not held out",
    )


def with_chosen(found: Finding, features: list[int]) -> Finding:
    some = ", ".join(map(str, features[:10])) + ", …" * (len(features) > 10)
    text = f"The saved probe reads {some}. Each fold chose its own, on its training samples."
    return replace(found, caveat=f"{text} {found.caveat}".strip())


def with_rates(found: Finding, rates: dict[str, Row], params: Row, positive: Any) -> Finding:
    """What it catches at its threshold takes the place of the score."""
    caught, alarms, rate = rates["tpr"], rates["fpr"], f"{100 * params['fpr']:.3g}%"
    if caught["threshold"] is None:
        text = (
            f"The negatives are too few to set a threshold for a false-positive rate of {rate}: that takes "
            f"{negatives_needed(params['fpr']):,} independent held-out ones, and the {alarms['n']:,} "
            "here come to fewer."
        )
        return replace(found, sentence=f"{found.sentence} {text}", caveat=f"{text} {found.caveat}".strip())
    form = f".{max(1 - math.floor(math.log10(100 * params['fpr'])), 1)}%"
    flags = (
        f"flags {figure(alarms['score'], form)} of the {alarms['n']:,} others{interval_text(alarms, form)}"
    )
    how = (
        f"its saved threshold, which here {flags}"
        if "probe" in params
        else f"a threshold set for {rate}, which {flags}"
    )
    of = (
        f"of the {caught['n']:,} samples with `{params['target']}` = {as_text(positive)} are caught"
        f"{interval_text(caught, '.0%')} at {how}"
    )
    share = figure(caught["score"], ".0%")
    return replace(
        found,
        sentence=f"{found.sentence} {share} {of}.",
        figure=share,
        of=of,
        measure="tpr",
        estimate=caught["score"],
        ci_low=caught["ci_low"],
        ci_high=caught["ci_high"],
        control=alarms["score"],
        caveat=f"{found.figure} {found.of}. {found.caveat}".strip(),
    )


def _claim(row: Row, misread: str | None, params: Row) -> tuple[Support, str]:
    label, site, at = _label(params), short_site(row) + _pooling(row, params), f"at `{params['at']}`"
    if params.get("pool"):
        at = "from the whole text" if params["at"] == "all" else f"from the tokens {at}"
    if params.get("best_k"):
        site = f"{params['best_k']} of {site}"
    there = f"where `{params['test_where']}`" if params.get("test_where") else "on these samples"
    if misread == INVERTED:
        return Support.NOT_SHOWN, f"A probe for {label} is inverted {there}: it reads the label backwards."
    if not above_chance(row):
        if misread == SHIFTED:
            return (
                Support.NOT_SHOWN,
                f"A probe for {label} ranks the samples {there}, but its threshold has moved.",
            )
        return (
            Support.NOT_SHOWN,
            f"No probe is shown to read {label} {there if params.get('test_where') else at}.",
        )
    if params["kind"] == "reverse":
        return Support.READ, f"Part of how {site} varies follows {label} {at}."
    words = f"A probe reads {label} {at} in {site}" + f", also {there}" * bool(params.get("test_where"))
    if row["margin_low"] is None:
        return Support.READ, f"{words}."
    if row["margin_low"] > 0:
        inputs = "the inputs" if params.get("embeddings", True) else "the tokens' ids"
        return Support.READ, f"{words}, better than from {inputs} alone."
    how = "no better" if row["margin"] <= 0 else "is not shown to do so better"
    return Support.NOT_SHOWN, f"{words}, but {how} than from the inputs alone."
