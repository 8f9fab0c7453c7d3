"""Fitting the probes of a sweep, and putting their tables together."""

import json
from typing import Any

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ...system.terminal import track
from ..common.pooling import FIXED
from ..common.result import Computed
from ..common.samples import by_column, with_site
from .cautions import Sheets
from .controls.baselines import EMBEDDING, baselines
from .controls.permutations import MAX_ROWS
from .inputs import Input, Reader, Source, is_sparse
from .result import array_name, best_table, results_table
from .scoresheet import Scoresheet, with_p_values
from .solvers.fits import Fit


def with_source(frame: pl.DataFrame, source: Source) -> pl.DataFrame:
    frame = with_site(frame, source.site)
    return frame.with_columns(pool=pl.lit(source.pool)) if source.pool else frame


def fit_sweep(
    reader: Reader,
    sources: list[Source],
    sheets: Sheets,
    by: str | None,
    bases: dict[Site, np.ndarray],
    best_k: int | None,
) -> Computed:
    run, question = reader.run, sheets[0][2].question
    _add_baselines(reader, sources, [sheet for _, _, sheet in sheets])
    keys = [{"target": question.target, **({by_column(by): value} if by else {})} for value, _, _ in sheets]
    scored, predictions, arrays, chosen = [], [], {}, []
    drawn = np.cumsum([min(len(lines), sheet.most_rows) for _, lines, sheet in sheets])
    for source in track(sources, f"Probing {run.name}"):
        for part, given in enumerate(reader.to_fit(source, best_k, question.seed)):
            sheet, basis, place = sheets[part][2], bases.get(source.site), keys[part] | source.columns
            features = given.features if basis is None else given.features.within(basis)
            found, fit = sheet.probe(source, features, given.learn)
            if drawn[part] > MAX_ROWS:
                sheet.forget_draws()
            if not question.given:
                _widen(fit, given, basis, run.width_of(source.site), question.kind == "reverse")
            scored += [each.placed(place) for each in found]
            predictions.append(with_source(sheet.predictions(source, fit), source))
            arrays |= {array_name(source, part, name): each for name, each in question.arrays(fit).items()}
            ranked = enumerate(fit.arrays["chosen"].tolist() if best_k else (), 1)
            chosen += [place | {"rank": rank, "feature": each} for rank, each in ranked]
    best = [
        key | line for key, (_, _, sheet) in zip(keys, sheets, strict=True) for line in sheet.best_lines()
    ]
    results, best = results_table(with_p_values(scored)), results_table(best)
    # Samples that share a row may differ in an array of the user's own, so nothing bounds its score.
    own = [each.site.name for each in sources if each.site.is_added and not is_sparse(run, each.site)]
    ceiling = pl.when(~pl.col("site").is_in(own)).then("ceiling").alias("ceiling")
    results, best = (each.with_columns(ceiling) for each in (results, best))
    summary: dict[str, Any] = {"classes": question.classes, "by_values": [value for value, _, _ in sheets]}
    if question.vectors is not None:
        summary["dimensions"] = question.vectors.shape[1]
    if question.positive is not None:
        summary["positive"] = question.positive
    trained = [
        sheet.index.filter(sheet.folds.mask(sheet.folds.final))["example_id"] for _, _, sheet in sheets
    ]
    arrays["trained_on"] = pl.concat(trained).unique().sort().to_numpy()
    tables = {
        "probe_results": results,
        "probe_best": best_table(best, results, by),
        "probe_predictions": pl.concat(predictions, how="diagonal"),
    }
    tables |= {"probe_features": pl.DataFrame(chosen, infer_schema_length=None)} if chosen else {}
    return Computed(tables, json.loads(json.dumps(summary, default=str)), arrays=arrays)


def _add_baselines(reader: Reader, sources: list[Source], sheets: list[Scoresheet]) -> None:
    for sheet in track(sheets, "Fitting baselines"):
        for name, features in baselines(reader.run, sheet.index, sheet.question.seed):
            sheet.add_baseline(name, features)
    if reader.texts and reader.run.has(EMBEDDING):
        pools = {each.pool if each.pool in FIXED else "mean" for each in sources} - {"last"}
        for pool in sorted(filter(None, pools)):
            for sheet, features in zip(sheets, reader.whole(Source(EMBEDDING, pool)), strict=True):
                sheet.add_baseline(f"{pool} of the embeddings", features)


def _widen(fit: Fit, given: Input, basis: np.ndarray | None, width: int, reverse: bool) -> None:
    """So that the saved probe applies to whole activations."""
    arrays = fit.arrays
    if basis is not None:
        arrays["weights"] = basis @ arrays["weights"]
        if reverse:
            mean = given.features.mean()
            arrays["bias"] = mean + basis @ (arrays["bias"] - mean @ basis)
    if given.columns is not None:
        for name in ("weights", "bias")[: 1 + reverse]:
            whole = np.zeros((width, *arrays[name].shape[1:]))
            whole[given.columns], arrays[name] = arrays[name], whole
        if "chosen" in arrays:
            arrays["chosen"] = given.columns[arrays["chosen"]]
