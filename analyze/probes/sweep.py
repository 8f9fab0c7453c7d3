"""`probe`: how well a label can be read from each site, and how far to trust that."""

import json
from collections.abc import Sequence
from dataclasses import field
from functools import partial
from typing import Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import Names, Site, format_numbers, parse_labels
from ...schemas.tables import PREFERENCE, TABLES
from ...schemas.turns import REPLY_PART
from ...store.labels.expressions import NEXT_TOKEN
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_choice
from ...system.terminal import caution, track
from ..common.asking import analysis
from ..common.near_duplicates import NEAR_DUPLICATES
from ..common.result import Computed, fingerprint
from ..common.samples import (
    by_column,
    choose_samples,
    codes,
    drop_missing,
    require_apart_from_heads,
    require_run,
    row_keys,
    slices,
    with_site,
)
from ..common.subspaces import Subspaces
from .cautions import Sheets, cautions
from .choices import (
    choose_classes,
    choose_kind,
    has_two_numbers,
    is_running_text,
    usual_group,
    without_shared_starts,
)
from .controls.baselines import baselines, knows_embeddings
from .controls.permutations import MAX_ROWS
from .features import site_features, unit_of
from .folds import make_folds
from .question import Question
from .result import ProbeResult, array_name, best_table, results_table
from .scoresheet import Scoresheet, with_p_values
from .vector_targets import VectorTarget, holds_lists


class ProbeOptions(Options):
    target: Annotated[str, Flag("The label to read; or a site, such as resid_post_8.", "LABEL")] = field(
        kw_only=False
    )
    at: o.At = "last"
    where: o.Where = None
    sites: o.Sites = None
    layers: o.Layers = None
    heads: o.Heads = None
    kind: Annotated[
        str | None, Flag("linear, logistic, means, taylor or reverse. Default: by the target.")
    ] = None
    degree: Annotated[int | None, Flag("The highest power. Default: 5 for taylor, 2 for reverse.")] = None
    given: Annotated[
        Names | None, Flag("Score only what these labels do not explain.", "LABELS", listed=True)
    ] = None
    by: o.By = None
    group: Annotated[str | None, Flag("Keep each value of this label within one fold.", "LABEL")] = None
    cv: Annotated[str, Flag("grouped, or random for an 80/20 split.")] = "grouped"
    test_where: Annotated[str | None, Flag("Hold out the samples for which this holds.", "SQL")] = None
    subspace: o.Subspace = None
    sample: o.Narrowing = None
    seed: o.Seed = 0
    other_model: o.OtherModel = False


@analysis(ProbeOptions)
def probe(run: Run | Sequence[Run], options: ProbeOptions) -> ProbeResult:
    """Fit a probe at each site and score it on samples that it has not seen.

    Each score comes with an interval, a p-value, a control, a baseline and a ceiling. Several runs are
    compared on their common examples, with the same folds. docs/reference/probes.md describes each option.
    """
    sites, layers, kind, degree = options.sites, options.layers, options.kind, options.degree
    runs: list[Any] = list(run) if isinstance(run, Sequence) and not isinstance(run, str) and run else [run]
    require_choice("cv", options.cv, ("grouped", "random"))
    if options.test_where is not None and options.cv == "random":
        raise InputError("--test-where and --cv random each choose the test samples. Give one.")
    notes: list[str] = []
    labels = [options.target, *parse_labels(options.given), options.by, options.group]
    if vector := VectorTarget.find(require_run(runs[0]), options.target, kind):
        if len(runs) > 1 or options.given or options.subspace or kind not in (None, "linear"):
            raise InputError(
                f"{options.target} is a vector: it takes a linear probe of one run, and no --given or --subspace."
            )
        indexes = [vector.numbered(choose_samples(runs[0], options.at, options.where, labels[1:]))]
    else:
        indexes = [choose_samples(each, options.at, options.where, labels) for each in runs]
    indexes = _common([drop_missing(index, labels, notes) for index in indexes], notes)
    if in_text := is_running_text(runs[0], indexes[0], options.target):
        indexes = without_shared_starts(indexes, options.by, notes)
    first = indexes[0]
    if within := Subspaces.find(runs[0], options.subspace, options.other_model):
        if len(runs) > 1:
            raise InputError("A subspace belongs to one model, so --subspace takes one run.")
        sites, layers = within.defaults(sites, layers)
        notes.append(within.note)
    if options.by and not all(index[options.by].equals(first[options.by]) for index in indexes):
        raise InputError(
            f"The runs differ in {options.by}, so --by cannot split them alike. Probe each run alone."
        )
    if kind is None and holds_lists(first[options.target]):
        caution(
            f"Each list in {options.target} is taken as a class. To read it as a vector, add --kind linear."
        )
    kind, degree = choose_kind(first[options.target], "linear" if vector else kind, degree)
    held_out = (
        None
        if options.test_where is None
        else runs[0].scoped_sql().matches(first, options.test_where).to_numpy()
    )
    if options.test_where and any(
        (each.scoped_sql().matches(index, options.test_where).to_numpy() != held_out).any()
        for each, index in zip(runs[1:], indexes[1:], strict=True)
    ):
        raise InputError("--test-where holds out different samples in the runs. Probe each run alone.")
    keep_together = options.group or usual_group(
        runs[0], first, options.at, options.target, held_out, in_text, notes
    )
    rows = [row_keys(each, index) for each, index in zip(runs, indexes, strict=True)]
    keys = rows + ([codes(first[keep_together])] if keep_together else [])
    strata = codes(first[options.target])  # of the first run, so that the runs have the same folds

    def compute(run: Run, index: pl.DataFrame, rows: np.ndarray, chosen: list[Site]) -> Computed:
        classes = choose_classes(index[options.target], kind)
        unit = 1.0 if classes or vector else unit_of(index[options.target].cast(pl.Float64).to_numpy())
        index, vectors = vector.read(index, notes) if vector else (index, None)
        question = Question(
            options.target,
            kind,
            classes,
            degree,
            parse_labels(options.given),
            keep_together,
            options.seed,
            unit,
            vectors,
        )
        sheets, parts = [], list(slices(first, options.by))
        for number, (value, lines) in enumerate(parts):
            own = None if held_out is None else held_out[lines]

            deal = partial(
                make_folds, [key[lines] for key in keys], cv=options.cv, held_out=own, seed=options.seed
            )
            try:
                sheet = Scoresheet(
                    question,
                    index[lines],
                    rows[lines],
                    deal,
                    strata[lines],
                    sliced=own is not None,
                    part=(number, len(parts)),
                )
                sheets.append((value, lines, sheet))
            except InputError as error:
                raise type(error)(
                    f"Where {options.by} is {value}: {error.message}" if options.by else error.message
                ) from None
        bases = {site: within.basis(site, options.at) for site in chosen} if within else {}
        found = _sweep(run, index, chosen, sheets, options.by, bases)
        found.summary |= {"group": keep_together, "n_layers": run.manifest.model.n_layers}
        if (found.tables["probe_best"]["margin_low"] > 0).any() and not knows_embeddings(run):
            found.notes.append(
                "The run lacks the embeddings of some tokens, so the inputs alone may score too low. For the strictest "
                "comparison, store resid_pre of layer 0 at every token, as `extract` does by default."
            )
        found.notes += notes + cautions(sheets, rows, options.cv, found.summary)
        return found

    asked = options.saved("subspace", sites=sites, layers=layers, kind=kind, degree=degree)
    if within:
        asked["subspace"] = within.name
    asked["degree"] = degree if kind in ("taylor", "reverse") else None
    results = []
    with runs[0].store.one_refresh():
        for each, index, own_rows in zip(runs, indexes, rows, strict=True):
            kept = each.choose_layers(layers)
            params = asked | {"layers": format_numbers(kept)}
            if len(runs) > 1:
                params["run"] = ",".join(other.name for other in runs)
            chosen = [fingerprint(index, "example_id", "position"), [other.id for other in runs]]
            chosen.append(digest(b"" if held_out is None else held_out.tobytes()))
            chosen += [keep_together] * (in_text or bool(options.test_where and not options.group))
            chosen += [kind] * has_two_numbers(first[options.target])
            swept = each.sweep_heads(sites, kept, options.heads)
            swept = vector.others(swept) if vector else swept
            require_apart_from_heads(options.by, swept)
            work = partial(compute, each, index, own_rows, swept)
            results.append(ProbeResult.obtain(each, params, chosen, work, options.recompute, swept))
    together = ProbeResult([result.saved[0] for result in results])
    together.notes = list(dict.fromkeys(note for result in results for note in result.notes))
    return together.announce()


def _common(indexes: list[pl.DataFrame], notes: list[str]) -> list[pl.DataFrame]:
    """The samples that all runs have, lined up. A mark's positions can differ between tokenizers."""
    if len(indexes) == 1:
        return indexes
    key = ["example_id", *(["mark"] if "mark" in indexes[0].columns else []), "_nth"]
    numbered = [index.with_columns(_nth=pl.int_range(pl.len()).over(key[:-1])) for index in indexes]
    shared = numbered[0].select(key)
    for index in numbered[1:]:
        shared = shared.join(index, on=key, how="semi", maintain_order="left")
    if shared.is_empty():
        raise InputError("The runs have no example in common.")
    aligned = [
        shared.join(index, on=key, how="left", maintain_order="left").drop("_nth") for index in numbered
    ]
    own = {
        *TABLES["examples"],
        *TABLES["tokens"],
        "mark",
        "mean_row",
        *PREFERENCE,
        REPLY_PART,
        "output",
        "error",
        NEXT_TOKEN,
        NEAR_DUPLICATES,
    }
    labels = [
        name for name in aligned[0].columns if name not in own and all(name in each for each in aligned)
    ]
    for name in labels or ["prompt"]:
        if not all(each[name].equals(aligned[0][name]) for each in aligned):
            raise InputError(
                f"The runs are not of the same examples: one example_id has different values of {name}."
            )
    notes.append(f"The runs are compared on the {shared.height:,} samples that they have in common.")
    return aligned


def _sweep(
    run: Run,
    index: pl.DataFrame,
    sites: list[Site],
    sheets: Sheets,
    by: str | None,
    bases: dict[Site, np.ndarray],
) -> Computed:
    question = sheets[0][2].question
    for _, _, sheet in track(sheets, "Fitting baselines"):
        for name, features in baselines(run, sheet.index, question.seed):
            sheet.add_baseline(name, features)
    keys = [{"target": question.target, **({by_column(by): value} if by else {})} for value, _, _ in sheets]
    scored, predictions, arrays = [], [], {}
    drawn = np.cumsum([min(len(lines), sheet.most_rows) for _, lines, sheet in sheets])
    for site in track(sites, f"Probing {run.name}"):
        for part, features in enumerate(site_features(run, site, index, [each for _, each, _ in sheets])):
            sheet = sheets[part][2]
            found, fit = sheet.probe(site, features.within(bases[site]) if bases else features)
            if drawn[part] > MAX_ROWS:
                sheet.forget_draws()
            if bases and not question.given:  # so that the saved probe applies to whole activations
                basis = bases[site]
                fit.arrays["weights"] = basis @ fit.arrays["weights"]
                if question.kind == "reverse":
                    mean = features.mean()
                    fit.arrays["bias"] = mean + basis @ (fit.arrays["bias"] - mean @ basis)
            scored += [each.placed(keys[part] | site.columns) for each in found]
            predictions.append(with_site(sheet.predictions(fit), site))
            arrays |= {array_name(site, part, name): each for name, each in question.arrays(fit).items()}
    results = results_table(with_p_values(scored))
    best = [
        key | line for key, (_, _, sheet) in zip(keys, sheets, strict=True) for line in sheet.best_lines()
    ]
    summary: dict[str, Any] = {"classes": question.classes, "by_values": [value for value, _, _ in sheets]}
    if question.vectors is not None:
        summary["dimensions"] = question.vectors.shape[1]
    trained = [
        sheet.index.filter(sheet.folds.mask(sheet.folds.final))["example_id"] for _, _, sheet in sheets
    ]
    arrays["trained_on"] = pl.concat(trained).unique().sort().to_numpy()
    tables = {
        "probe_results": results,
        "probe_best": best_table(results_table(best), results, by),
        "probe_predictions": pl.concat(predictions, how="diagonal"),
    }
    return Computed(tables, json.loads(json.dumps(summary, default=str)), arrays=arrays)
