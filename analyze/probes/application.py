"""`apply_probe`: a saved probe on other examples, or on another run."""

from typing import Annotated

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names
from ...store.runs import Run
from ...system.errors import InputError
from ...system.terminal import track
from ..common.result import Findings, fingerprint
from ..common.samples import (
    by_column,
    choose_samples,
    codes,
    drop_missing,
    link,
    require_run,
    row_keys,
    slices,
)
from .features import site_features
from .folds import Folds
from .result import SCHEMA, ProbeResult
from .scoresheet import Question, Scoresheet, describe
from .solvers.fits import Fit


def apply_probe(
    run: Run,
    *,
    probe: Annotated[ProbeResult | str, Flag("A saved probe's analysis_id.", "ID")],
    at: Annotated[Names | None, Flag("Marks. Default: the probe's own.", "MARKS", listed=True)] = None,
    where: o.Where = None,
    recompute: o.Recompute = False,
) -> ProbeResult:
    """Predict with a saved probe, fitting nothing. Samples that have its target are also scored."""
    source = ProbeResult.find(require_run(run), probe)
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
    index = drop_missing(choose_samples(run, at, where, [by]), [by], notes)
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
    question = Question(target, kind, classes + unseen, 1, [], group, params["seed"])
    sites = [site for site in source.sites if site.layer in run.layers]
    if not sites:
        raise InputError(f"The run {run.name!r} has none of the probe's layers, {params['layers']}.")

    def compute() -> Findings:
        parts, rows = list(slices(index, by)), row_keys(run, index)
        keys = [rows] + ([codes(index[group])] if group else [])
        sheets = [
            Scoresheet(
                question,
                index[lines],
                rows[lines],
                Folds(np.zeros(len(lines), int), (0,), link([key[lines] for key in keys])),
                True,
                fitting=False,
            )
            for _, lines in (parts if labelled else [])
        ]
        results, predictions = [], []
        for site in track(sites, f"Applying {source.id}"):
            for part, features in enumerate(site_features(run, site, index, [lines for _, lines in parts])):
                value, lines = parts[part]
                fitted = source.fitted(*site, by=value)
                predicted = np.empty((len(lines), len(classes)) if classes else len(lines))
                for block, values in features.blocks():
                    predicted[block] = fitted(values)
                if unseen:
                    predicted = np.pad(predicted, ((0, 0), (0, len(unseen))), constant_values=-1e30)
                place = {
                    "target": target,
                    **({by_column(by): value} if by else {}),
                    "site": site.name,
                    "layer": site.layer,
                }
                actual, control = sheets[part].problem.targets if labelled else (None, None)
                if actual is None or control is None:
                    results.append(
                        place
                        | {
                            "metric": "accuracy" if classes else "r2",
                            **dict.fromkeys(SCHEMA),
                            "n": len(lines),
                        }
                    )
                else:
                    results += [
                        place | line
                        for line in sheets[part].lines(Fit(actual, predicted), Fit(control, predicted))
                    ]
                columns = {
                    "site": pl.lit(site.name),
                    "layer": pl.lit(site.layer, pl.Int64),
                    **describe(question, predicted, actual),
                }
                predictions.append(index[lines].select("example_id", "position").with_columns(**columns))
        if not labelled:
            notes.append(
                f"These samples have no {target}, so nothing is scored. See the table probe_predictions."
            )
        if unseen:
            notes.append(
                f"Classes that the probe never saw count as errors: {', '.join(map(str, unseen[:10]))}."
            )
        if share := _trained_share(run, index, source):
            notes.append(
                f"The probe was fitted on {share:.0%} of these examples, so the scores are not held out."
            )
        table = pl.DataFrame(results, schema_overrides=SCHEMA, infer_schema_length=None)
        summary = source.summary | {"n_layers": run.manifest.model.n_layers}
        return Findings({"probe_results": table, "probe_predictions": pl.concat(predictions)}, summary, notes)

    own = saved_arguments(apply_probe, locals()) | {"probe": source.id}
    own |= {name: params[name] for name in ("target", "kind", "by")}
    return ProbeResult.obtain(
        run, own, fingerprint(index, "example_id", "position"), compute, recompute, sites
    ).announce()


def _trained_share(run: Run, index: pl.DataFrame, source: ProbeResult) -> float:
    """The share of samples whose example the probe was fitted on, if its run is in this store."""
    name = source.saved[0].record.run
    if name not in run.store.runs:
        return 0
    column = run.kind.example_column
    trained = Run.open(run.store, name).examples.filter(
        pl.col("example_id").is_in(source.saved[0].arrays()["trained_on"])
    )
    return float(index[column].is_in(trained[column].implode()).to_numpy().mean())
