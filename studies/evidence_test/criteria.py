"""The three criteria that need no model: encoded, tracks performance, explains variance."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ...analyze import ProbeResult
from ...analyze.common.intervals import Bootstrap, interval, number, ratio
from ...analyze.common.samples import codes
from ...analyze.probes.scoresheet import NothingLeft
from ...schemas import InputError
from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.sites import Site
from ...store import Run
from .inquiry import DESCRIBES, FAILS, MIN_ERRORS, PASSES, UNTESTED, Inquiry, headline, line

MARGIN = 0.01
BINS = 10
FIGURES = ("metric", "score", "ci_low", "ci_high", "n")


def _beats(
    test: str, site: Site, scored: dict[str, Any], controls: dict[str, float | None]
) -> dict[str, Any]:
    against, control = max(
        ((name, value) for name, value in controls.items() if value is not None), key=lambda pair: pair[1]
    )
    verdict = PASSES if scored["ci_low"] is not None and scored["ci_low"] > control + MARGIN else FAILS
    return line(
        1,
        test,
        verdict,
        site,
        **{name: scored[name] for name in FIGURES},
        control=control,
        detail=f"against {against}",
    )


def encoded(
    inquiry: Inquiry, untrained: Run | None, given: list[str]
) -> tuple[list[dict[str, Any]], Site, ProbeResult]:
    """Criterion 1's lines, with the best site and the probe scored there."""
    site, _, result = inquiry.choose_and_score(inquiry.run)
    scored = headline(result).row(0, named=True)
    chance = 1 / len(classes) if (classes := result.summary["classes"]) else 0.0

    def rivals(own: dict[str, Any]) -> dict[str, float | None]:
        return {"the inputs alone": own["baseline"], "shuffled labels": own["control"], "chance": chance}

    lines = [_beats("beats the inputs", site, scored, rivals(scored))]
    if untrained:
        other, _, control = inquiry.choose_and_score(untrained)
        rival = {f"{untrained.name} at {other.name} {other.layer}": headline(control)["score"][0]}
        lines.append(_beats("beats an untrained model", site, scored, rival))
    else:
        lines.append(
            line(
                1,
                "beats an untrained model",
                UNTESTED,
                detail=("it needs a run extracted with --random-init, on these examples, layers and marks"),
            )
        )

    test = "adds to the inputs and the answer"
    if not given:
        return [*lines, line(1, test, UNTESTED, detail="name them with --given")], site, result
    try:
        beyond = headline(inquiry.probe(inquiry.run, site, given=given)).row(0, named=True)
    except NothingLeft:
        return (
            [*lines, line(1, test, FAILS, detail=f"it follows entirely from {', '.join(given)}")],
            site,
            result,
        )
    return [*lines, _beats(test, site, beyond, rivals(beyond))], site, result


def _correlation(boot: Bootstrap, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of two series that are already centred."""
    xy, xx, yy = boot.total(np.stack([x * y, x * x, y * y], axis=1)).T
    return ratio(xy, np.sqrt(xx * yy))


def _curve_correlation(boot: Bootstrap, contexts: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Between the means of x and of y at each context length."""
    curves = [
        np.stack([boot.mean(each, contexts == c) for c in np.unique(contexts)], axis=1) for each in (x, y)
    ]
    x, y = (each - np.nanmean(each, axis=1, keepdims=True) for each in curves)
    return ratio(np.nansum(x * y, 1), np.sqrt(np.nansum(x * x, 1) * np.nansum(y * y, 1)))


class Tracking(NamedTuple):
    scores: np.ndarray
    control: np.ndarray
    n: int
    detail: str


def _over_contexts(inquiry: Inquiry, samples: pl.DataFrame, strata: list[str]) -> Tracking | str:
    rng = np.random.default_rng(inquiry.seed)
    samples = samples.drop_nulls("error").filter(
        pl.col("context") > 0
    )  # with no context there is nothing to know
    if samples["context"].n_unique() < 3 or not (samples["error"].abs() > 1e-4).any():
        return "the model makes no errors here, or there are too few context lengths"
    boot, contexts = Bootstrap(codes(samples[inquiry.group]), inquiry.seed), samples["context"].to_numpy()
    own, model = samples["_probe"].to_numpy(), samples["error"].to_numpy() ** 2
    scores, control = (
        _curve_correlation(boot, contexts, own, each) for each in (model, rng.permutation(model))
    )
    detail = "over context lengths"
    return Tracking(scores, control, samples.height, detail)


def _over_examples(inquiry: Inquiry, samples: pl.DataFrame, strata: list[str]) -> Tracking | str:
    rng = np.random.default_rng(inquiry.seed)
    samples = samples.drop_nulls("answer_logprob")
    if (wrong := samples.filter(~pl.col("correct")).height) < MIN_ERRORS:
        return f"{wrong} errors with an answer_logprob, and {MIN_ERRORS} are needed"
    # Some values of the label are harder for probe and model alike, so it is a stratum too.
    values = codes(samples[inquiry.target])
    if samples[inquiry.target].dtype.is_numeric() and values.max() > 1:
        values = np.searchsorted(np.quantile(values, np.arange(1, BINS) / BINS), values)
    stratum = pl.struct(*strata, "_value")

    def centred_rank(column: pl.Expr) -> pl.Expr:
        return ((column.rank() - 0.5) / pl.len() - 0.5).over(stratum)

    ranked = samples.with_columns(_value=values, _noise=rng.random(samples.height)).select(
        x=centred_rank(pl.col("_probe")),
        y=centred_rank(-pl.col("answer_logprob")),
        shuffled=centred_rank(pl.col("_noise")),
    )
    boot = Bootstrap(codes(samples[inquiry.group]), inquiry.seed)
    scores, control = (
        _correlation(boot, ranked["x"].to_numpy(), ranked[name].to_numpy()) for name in ("y", "shuffled")
    )
    detail = f"of ranks, within {', '.join([*strata, inquiry.target])}"
    return Tracking(scores, control, samples.height, detail)


TRACKING = {TEXT: _over_examples, NUMBERS: _over_contexts}
"""Each correlates the probe's error with the model's, or says why it cannot."""


def tracks_performance(
    inquiry: Inquiry, site: Site, result: ProbeResult, strata: list[str]
) -> dict[str, Any]:
    """Whether the model does worse where the probe does worse."""
    test = "probe error follows model error"
    errors = result["probe_predictions"].select("example_id", "position", _probe="error")
    samples = inquiry.samples(True).join(
        errors, on=["example_id", "position"], nulls_equal=True, maintain_order="left"
    )
    found = TRACKING[inquiry.run.kind](inquiry, samples, strata)
    if isinstance(found, str):
        return line(2, test, UNTESTED, detail=found)
    scores, control, n, detail = found
    bounds = interval(scores)
    verdict = PASSES if (bounds["ci_low"] or 0) > 0 else FAILS
    figures = {"metric": "correlation", "score": number(scores[0]), **bounds, "control": number(control[0])}
    return line(2, test, verdict, site, **figures, n=n, detail=detail)


def explains_variance(inquiry: Inquiry) -> list[dict[str, Any]]:
    site, _, result = inquiry.choose_and_score(inquiry.run, kind="reverse")
    return [
        line(
            3,
            row["metric"].replace("_", " "),
            DESCRIBES,
            site,
            **{name: row[name] for name in (*FIGURES, "control")},
            detail="against shuffled labels",
        )
        for row in result.table.iter_rows(named=True)
    ]


def describe(
    inquiry: Inquiry, untrained: Run | None, given: list[str], strata: list[str]
) -> list[dict[str, Any]]:
    """The lines of all three. A label that no probe can take may still be edited."""
    try:
        lines, site, scored = encoded(inquiry, untrained, given)
        lines += [tracks_performance(inquiry, site, scored, strata), *explains_variance(inquiry)]
    except InputError as error:
        return [line(criterion, "a probe", UNTESTED, detail=error.message) for criterion in (1, 2, 3)]
    return [each | {"at": each["site"] and inquiry.at} for each in lines]
