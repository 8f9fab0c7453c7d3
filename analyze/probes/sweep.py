"""`probe`: how well a label can be read from each site, and how far to trust that."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, Site, format_numbers, parse_names
from ...schemas.tables import TABLES
from ...store.labels.expressions import NEXT_TOKEN
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_choice
from ...system.terminal import track
from ..common.asking import analysis
from ..common.result import Findings, fingerprint
from ..common.samples import (
    by_column,
    choose_samples,
    codes,
    default_group,
    drop_missing,
    require_apart_from_heads,
    row_keys,
    slices,
    with_site,
)
from ..common.subspaces import Subspaces
from .cautions import Sheets, cautions
from .controls.baselines import baselines
from .features import site_features, unit_of
from .folds import make_folds
from .question import Question
from .result import ProbeResult, array_name, best_table, results_table
from .scoresheet import KINDS, Scoresheet, with_p_values

MAX_CLASSES = 256
MAX_DEGREE = 8


@analysis
def probe(
    run: Run | Sequence[Run],
    *,
    target: Annotated[str, Flag("The label to read.", "LABEL")],
    at: o.At = "last",
    where: o.Where = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    kind: Annotated[
        str | None, Flag("linear, logistic, means, taylor or reverse. Default: by the target.")
    ] = None,
    degree: Annotated[int | None, Flag("The highest power. Default: 5 for taylor, 2 for reverse.")] = None,
    given: Annotated[
        Names | None, Flag("Score only what these labels do not explain.", "LABELS", listed=True)
    ] = None,
    by: o.By = None,
    group: Annotated[str | None, Flag("Keep each value of this label within one fold.", "LABEL")] = None,
    cv: Annotated[str, Flag("grouped, or random for an 80/20 split.")] = "grouped",
    test_where: Annotated[str | None, Flag("Hold out the samples for which this holds.", "SQL")] = None,
    subspace: o.Subspace = None,
    seed: o.Seed = 0,
    recompute: o.Recompute = False,
) -> ProbeResult:
    """Fit a probe at each site and score it on samples that it has not seen.

    Each score comes with an interval, a p-value, a control, a baseline and a ceiling. Several runs are
    compared on their common examples, with the same folds. docs/probes.md describes each option.
    """
    runs: list[Any] = list(run) if isinstance(run, Sequence) and not isinstance(run, str) and run else [run]
    require_choice("cv", cv, ("grouped", "random"))
    if test_where is not None and cv == "random":
        raise InputError("--test-where and --cv random each choose the test samples. Give one.")
    notes: list[str] = []
    labels = [target, *parse_names(given), by, group]
    indexes = _common(
        [drop_missing(choose_samples(each, at, where, labels), labels, notes) for each in runs], notes
    )
    if in_text := _is_running_text(runs[0], indexes[0], target):
        indexes = _without_shared_starts(indexes, by, notes)
    first = indexes[0]
    if within := Subspaces.find(runs[0], subspace):
        if len(runs) > 1:
            raise InputError("A subspace belongs to one model, so --subspace takes one run.")
        sites, layers = within.defaults(sites, layers)
        notes.append(within.note)
    if by and not all(index[by].equals(first[by]) for index in indexes):
        raise InputError(f"The runs differ in {by}, so --by cannot split them alike. Probe each run alone.")
    kind, degree = choose_kind(first[target], kind, degree)
    held_out = None if test_where is None else runs[0].store.matches(first, test_where).to_numpy()
    if test_where and any(
        (runs[0].store.matches(index, test_where).to_numpy() != held_out).any() for index in indexes[1:]
    ):
        raise InputError("--test-where holds out different samples in the runs. Probe each run alone.")
    keep_together = group or _default_group(runs[0], first, at, target, held_out, in_text, notes)
    rows = [row_keys(each, index) for each, index in zip(runs, indexes, strict=True)]
    keys = rows + ([codes(first[keep_together])] if keep_together else [])
    strata = codes(first[target])  # of the first run, so that the runs have the same folds

    def compute(run: Run, index: pl.DataFrame, rows: np.ndarray, chosen: list[Site]) -> Findings:
        classes = choose_classes(index[target], kind)
        unit = 1.0 if classes else unit_of(index[target].cast(pl.Float64).to_numpy())
        question = Question(target, kind, classes, degree, parse_names(given), keep_together, seed, unit)
        sheets, parts = [], list(slices(first, by))
        for number, (value, lines) in enumerate(parts):
            own = None if held_out is None else held_out[lines]

            deal = partial(make_folds, [key[lines] for key in keys], cv=cv, held_out=own, seed=seed)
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
                raise type(error)(f"Where {by} is {value}: {error}" if by else str(error)) from None
        bases = {site: within.basis(site, at) for site in chosen} if within else {}
        found = _sweep(run, index, chosen, sheets, by, bases)
        found.summary |= {"group": keep_together, "n_layers": run.manifest.model.n_layers}
        found.notes += notes + cautions(sheets, rows, cv, found.summary)
        return found

    asked = saved_arguments(probe, locals(), apart=["subspace"])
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
            chosen += [keep_together] * in_text
            swept = each.sweep_heads(sites, kept, heads)
            require_apart_from_heads(by, swept)
            work = partial(compute, each, index, own_rows, swept)
            results.append(ProbeResult.obtain(each, params, chosen, work, recompute, swept))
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
    own = {*TABLES["examples"], *TABLES["tokens"], "mark", "mean_row", "output", "error", NEXT_TOKEN}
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


def _is_running_text(run: Run, index: pl.DataFrame, target: str) -> bool:
    """Whether the samples are many tokens or words of each text, with labels of their own."""
    if not run.kind.has_tokenizer or index.n_unique(["example_id", target]) == index["example_id"].n_unique():
        return False
    return "mark" not in index.columns or index.select("example_id", "mark").is_duplicated().any()


def _without_shared_starts(
    indexes: list[pl.DataFrame], by: str | None, notes: list[str]
) -> list[pl.DataFrame]:
    """Texts that start alike share rows, which would tie them all into one group. The first keeps such a row."""
    over = list(dict.fromkeys(["row_id", by or "row_id"]))
    is_first = pl.col("example_id") == pl.col("example_id").first().over(over)
    keep = np.all([index.select(is_first).to_series().to_numpy() for index in indexes], axis=0)
    if not keep.all():
        notes.append(
            f"Left out {(~keep).sum():,} of {len(keep):,} samples whose text so far is that of an earlier example, "
            "and so has the same activation."
        )
    return [index.filter(keep) for index in indexes]


def choose_kind(target: pl.Series, kind: str | None, degree: int | None) -> tuple[str, int]:
    kind = kind or ("linear" if target.dtype.is_numeric() else "logistic")
    require_choice("kind", kind, KINDS)
    if kind in ("linear", "taylor") and not (target.dtype.is_numeric() or target.dtype == pl.Boolean):
        raise InputError(
            f"A {kind} probe needs numbers, and {target.name!r} holds {target.dtype}. Use --kind logistic."
        )
    if degree is not None and (kind not in ("taylor", "reverse") or not 1 <= degree <= MAX_DEGREE):
        raise InputError(f"--degree is for taylor and reverse probes, and runs from 1 to {MAX_DEGREE}.")
    return kind, degree or {"taylor": 5, "reverse": 2}.get(kind, 1)


def choose_classes(target: pl.Series, kind: str) -> list[Any]:
    if kind in ("linear", "taylor") or (kind == "reverse" and target.dtype.is_numeric()):
        return []
    classes = target.unique().sort().to_list()
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{target.name!r} has {len(classes):,} different values; a probe takes up to {MAX_CLASSES} classes."
        )
    return classes


def _default_group(
    run: Run,
    index: pl.DataFrame,
    at: Names | None,
    target: str,
    held_out: np.ndarray | None,
    in_text: bool,
    notes: list[str],
) -> str | None:
    group = default_group(run, at)
    if group and group != "example_id" and held_out is not None:
        values = codes(index[group])
        share = np.isin(values[held_out], values[~held_out]).sum() / max(held_out.sum(), 1)
        notes.append(
            f"{share:.0%} of the held-out samples have a {group} that is also in training; --group {group} bars that."
        )
        return None
    if group:
        return group
    if in_text and held_out is None:
        notes.append("Folds keep the tokens of each example together. For larger units, see --group.")
        return "example_id"
    examples = index["example_id"].n_unique()
    if examples < index.height and index.n_unique(["example_id", target]) == examples:
        notes.append(
            "Samples of one example share their label, so folds keep examples together. See --group."
        )
        return "example_id"
    notes.append(
        "No group is known for these samples, so folds keep only identical rows together. If examples are "
        "related (paraphrases, a shared topic), name that column with --group, or scores may be too high."
    )
    return None


def _sweep(
    run: Run,
    index: pl.DataFrame,
    sites: list[Site],
    sheets: Sheets,
    by: str | None,
    bases: dict[Site, np.ndarray],
) -> Findings:
    question = sheets[0][2].question
    for _, _, sheet in track(sheets, "Fitting baselines"):
        for name, features in baselines(run, sheet.index, question.seed):
            sheet.add_baseline(name, features)
    keys = [{"target": question.target, **({by_column(by): value} if by else {})} for value, _, _ in sheets]
    scored, predictions, arrays = [], [], {}
    for site in track(sites, f"Probing {run.name}"):
        for part, features in enumerate(site_features(run, site, index, [each for _, each, _ in sheets])):
            sheet = sheets[part][2]
            found, fit = sheet.probe(site, features.within(bases[site]) if bases else features)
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
    summary = {"classes": question.classes, "by_values": [value for value, _, _ in sheets]}
    trained = [
        sheet.index.filter(sheet.folds.mask(sheet.folds.final))["example_id"] for _, _, sheet in sheets
    ]
    arrays["trained_on"] = pl.concat(trained).unique().sort().to_numpy()
    tables = {
        "probe_results": results,
        "probe_best": best_table(results_table(best), results, by),
        "probe_predictions": pl.concat(predictions, how="diagonal"),
    }
    return Findings(tables, json.loads(json.dumps(summary, default=str)), arrays=arrays)
