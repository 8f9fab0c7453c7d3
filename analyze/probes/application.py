"""`apply_probe`: a saved probe on other examples, or on another run."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import Names, Site
from ...store.run_sql import Access, UnknownColumn
from ...store.runs import Run
from ...store.selecting import token_columns_in
from ...system.errors import InputError
from ...system.terminal import track
from ..common.asking import analysis
from ..common.fitted_on import FITTED_ON, were_fitted_on
from ..common.near_duplicates import NEAR_DUPLICATES, with_near_duplicates
from ..common.pooling import Texts
from ..common.result import Computed, fingerprint
from ..common.samples import (
    by_column,
    choose_samples,
    codes,
    drop_missing,
    link,
    row_keys,
    slices,
)
from .cautions import of_the_groups
from .features import Features, unit_of
from .findings import HEADLINES
from .fitted import FittedProbe
from .fitting import with_source
from .folds import Folds
from .inputs import Reader, autoencoders_of
from .metrics import log_odds
from .question import Question
from .result import NOT_HELD_OUT, SCHEMA, ProbeResult, results_table, source_keys
from .scoresheet import Scored, Scoresheet, with_p_values
from .solvers.fits import Fit
from .solvers.logistic import NEVER

SavedProbe = Annotated[ProbeResult | str, Flag("A saved probe's analysis_id.", "ID")]
ProbesMarks = Annotated[Names | None, Flag("Marks. Default: the probe's own.", "MARKS", listed=True)]


class ApplicationOptions(Options):
    probe: SavedProbe
    at: ProbesMarks = None
    where: o.Where = None
    other_model: o.OtherModel = False


@analysis(ApplicationOptions)
def apply_probe(run: Run, options: ApplicationOptions) -> ProbeResult:
    """Predict with a saved probe, fitting nothing. Samples that have its target are also scored."""
    at = options.at
    source = ProbeResult.to_apply(run, options.probe, options.other_model)
    if "probe" in source.params:
        raise InputError(
            f"{source.id} is itself an application of a probe. Give that one: {source.params['probe']}"
        )
    params, by, classes = source.params, source.params["by"], source.summary["classes"]
    target, kind, at = params["target"], params["kind"], at or params["at"]
    if kind in ("taylor", "reverse"):
        raise InputError(
            f"A {kind} probe does not predict its target. Use its result's `fitted` from Python."
        )
    notes: list[str] = []
    for label in filter(None, (target, by, source.summary["group"])):
        with suppress(UnknownColumn):  # this run may lack what an expression needs
            run = run.deriving([label], Access.OWN_TABLES)
    if source.summary["group"] in (None, NEAR_DUPLICATES):
        (run,) = with_near_duplicates([run], {"at": at, "where": options.where, "target": target, "by": by})
    if source.pooled:
        index, tokens = _texts(run, source, at, options.where, notes)
    else:
        index, tokens = choose_samples(run, at, options.where, [by]), None
    index = drop_missing(index, [by], notes)
    if labelled := target in index.columns and index[target].null_count() < index.height:
        index = drop_missing(index, [target], notes)
        if not classes and not (index[target].dtype.is_numeric() or index[target].dtype == pl.Boolean):
            raise InputError(f"The probe predicts a number, and here {target!r} holds {index[target].dtype}.")
    unseen = sorted(set(index[target]) - set(classes), key=str) if labelled and classes else []
    if unseen and type(unseen[0]) is not type(classes[0]):
        raise InputError(
            f"The probe's classes are such as {classes[0]!r}, and here {target!r} is such as {unseen[0]!r}."
        )
    group = source.summary["group"] if source.summary["group"] in index.columns else None
    group = NEAR_DUPLICATES if NEAR_DUPLICATES in run.derived else group
    unit = unit_of(index[target].cast(pl.Float64).to_numpy()) if labelled and not classes else 1.0
    question = Question(target, kind, classes + unseen, 1, [], group, params["seed"], unit)
    positive = source.summary.get("positive", 1) if len(classes) == 2 else None
    question = replace(question, positive=positive, fpr=params.get("fpr"))
    sites = [site for site in source.sites if site.is_added or site.layer in run.layers]
    if not sites:
        raise InputError(f"The run {run.name!r} has none of the probe's layers, {params['layers']}.")
    require_same_features(run, source, sites)

    def compute() -> Computed:
        parts, rows = list(slices(index, by)), row_keys(run, index)
        keys, sheets = [rows] + ([codes(index[group])] if group else []), []
        for number, (_, lines) in enumerate(parts if labelled else []):
            folds = Folds(np.zeros(len(lines), int), (0,), link([key[lines] for key in keys]))
            settings = {"sliced": True, "part": (number, len(parts)), "fitting": False}
            sheets.append(
                Scoresheet(question, index[lines], rows[lines], lambda _, own=folds: own, None, **settings)
            )
        scored, predictions = [], []
        texts = None if tokens is None else Texts.of(run, tokens, index)
        reader = Reader(run, index, [lines for _, lines in parts], texts)
        for place in track([each for each in source.sources if each.site in sites], f"Applying {source.id}"):
            probes = [source.fitted(*place.site, by=value, pool=place.pool) for value, _ in parts]
            for part, features in enumerate(reader.whole(place, [each.query for each in probes])):
                (value, lines), fitted = parts[part], probes[part]
                if place.site.name == "pattern":
                    fitted = _for_length(fitted, run.width_of(place.site))
                fit, threshold = _predict(question, fitted, features), fitted.threshold
                leads = None if threshold is None else log_odds(fit.predicted[:, 0])[:, positive or 0]
                if labelled:
                    fit.actual, control = (each[:, None] for each in sheets[part].problem.targets)
                    own = sheets[part].lines(fit, replace(fit, actual=control))
                    if (alarms := sheets[part].alarms) and threshold is not None and leads is not None:
                        own += alarms.at(threshold, leads)
                    found = Scored(own, sheets[part].agreement(fit, features))
                else:
                    line = {
                        "metric": "accuracy" if classes else "r2",
                        **dict.fromkeys(SCHEMA),
                        "n": len(lines),
                    }
                    found = Scored([line], None)
                scored.append(
                    found.placed(
                        {"target": target, **({by_column(by): value} if by else {}), **place.columns}
                    )
                )
                columns = question.describe(fit, np.zeros(len(lines), int), labelled)
                columns |= {} if leads is None else {"flagged": leads > threshold}
                samples = with_source(index[lines].select("example_id", "position"), place)
                predictions.append(samples.with_columns(**columns))
        notes.extend(of_the_groups(sheets) if labelled else [])
        if not labelled:
            notes.append(
                f"These samples have no {target}, so nothing is scored. See the table probe_predictions."
            )
        if unseen:
            notes.append(
                f"Classes that the probe never saw count as errors: {', '.join(map(str, unseen[:10]))}."
            )
        if labelled and (trained := _trained_on(run, index, source)):
            notes.append(
                f"The probe was fitted on the examples of {trained:,} of these {index.height:,} samples, "
                f"{NOT_HELD_OUT}. To test it, leave those out with --where."
            )
        table = results_table(with_p_values(scored))
        tables = {"probe_results": table, "probe_predictions": pl.concat(predictions, how="diagonal")}
        if labelled:
            tables["probe_best"] = _at_the_best_site(table, source)
        return Computed(tables, source.summary | {"n_layers": run.manifest.model.n_layers}, notes)

    own = options.saved(at=at) | {"probe": source.id}
    own |= {name: params[name] for name in ("target", "kind", "by")}
    own |= {name: params[name] for name in ("pool", "fpr") if params.get(name)}
    chosen = fingerprint(index if tokens is None else tokens, "example_id", "position")
    return ProbeResult.obtain(run, own, chosen, compute, options.recompute, sites).announce()


def require_same_features(run: Run, source: ProbeResult, sites: Sequence[Site]) -> None:
    for name, weights in autoencoders_of(run, sites).items():
        if weights != source.summary["autoencoders"][name]:
            raise InputError(
                f"{name} of {run.name!r} is not made by the autoencoder that {source.id} was fitted on."
            )


def _texts(
    run: Run, source: ProbeResult, at: Names, where: str | None, notes: list[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each is pooled over the same tokens as in training."""
    reading, by = source.summary["reading"], source.params["by"]
    if reading["token_filter"] and not token_columns_in(run, where):
        raise InputError(
            f"{source.id} was pooled over the tokens where `{source.params['where']}`. Say with "
            "--where which those are here."
        )
    index, tokens = Texts.choose(run, at, where, [by])
    tokens = tokens.filter(pl.col("position") >= (first := reading["first_position"] or 0))
    if (long := index.filter(pl.col("position") >= first)).is_empty():
        raise InputError(f"{source.id} pools from position {first} on, and these texts end before it.")
    if long.height < index.height:
        notes.append(
            f"Left out {index.height - long.height:,} texts that end before position {first}, where the pool starts."
        )
    return long, tokens


def _for_length(fitted: FittedProbe, length: int) -> FittedProbe:
    """A pattern is as wide as its run's longest prompt. Positions that the probe never saw get no weight."""
    missing = max(length - len(fitted.weights), 0)
    return replace(fitted, weights=np.pad(fitted.weights[:length], ((0, missing), (0, 0))))


def _predict(question: Question, fitted: FittedProbe, features: Features) -> Fit:
    """With nothing yet for the actual values. Classes that the probe never saw come last."""
    predicted = np.full((features.n, 1, max(len(question.classes), 1)), NEVER)
    for lines, values in features.blocks():
        predicted[lines, 0, : fitted.weights.shape[1]] = fitted(values).reshape(len(lines), -1)
    fit = Fit(np.zeros((features.n, 1)), predicted if question.classes else predicted[..., 0] / question.unit)
    if fitted.log_prior is not None:
        fit.log_priors = np.pad(fitted.log_prior, (0, len(question.classes) - len(fitted.classes)))[
            None, None
        ]
    return fit


def _at_the_best_site(table: pl.DataFrame, source: ProbeResult) -> pl.DataFrame:
    """The lines of the site that the probe's finding names; or if it was not applied there, of the best other."""
    by = [by_column(source.params["by"])] if source.params["by"] else []
    keys = [*by, *source_keys(table)]
    own = source.table.filter(pl.col("metric").is_in(list(HEADLINES))).join(
        table, on=source_keys(table), how="semi", nulls_equal=True, maintain_order="left"
    )
    if "probe_best" in source.tables:
        named = source.best.join(own, on=keys, how="semi", nulls_equal=True).with_columns(score=math.inf)
        own = pl.concat([named, own], how="diagonal_relaxed")
    chosen = own.sort("score", descending=True, nulls_last=True, maintain_order=True).unique(
        ["metric", *by], keep="first", maintain_order=True
    )
    chosen = chosen.select(pl.col(key).cast(table.schema[key], strict=False) for key in keys)
    lines = table.join(chosen, on=keys, how="semi", nulls_equal=True, maintain_order="left")
    return lines.with_columns(chosen_by=1.0).drop("penalty", "polynomial")


def _trained_on(run: Run, index: pl.DataFrame, source: ProbeResult) -> int:
    """How many samples have an example that the probe was fitted on, if its run is in this store; or its subspace."""
    record, arrays = source.saved[0].record, source.saved[0].arrays()
    fitted = (
        were_fitted_on(run, index, record, arrays) if FITTED_ON in arrays else np.zeros(index.height, bool)
    )
    if record.run in run.store.runs:
        column, own = run.kind.example_column, Run.open(run.store, record.run)
        own.look_for()
        trained = own.examples.filter(pl.col("example_id").is_in(arrays["trained_on"]))
        fitted |= index[column].is_in(trained[column].implode()).to_numpy()
    return int(fitted.sum())
