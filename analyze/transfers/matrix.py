"""`transfer`: does a probe that was trained on one set hold on the others?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import field
from itertools import combinations
from typing import Annotated, Any

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import Site, format_numbers
from ...store.runs import KEY, Run
from ...system.errors import InputError, listed, require_choice
from ...system.terminal import track
from ..common.asking import analysis
from ..common.result import Computed, fingerprint
from ..common.samples import choose_samples, codes, drop_missing, require_run, row_keys, site_keys
from ..probes.cautions import FEW_GROUPS
from ..probes.choices import (
    choose_classes,
    choose_kind,
    has_two_numbers,
    is_running_text,
    usual_group,
    without_shared_starts,
)
from ..probes.controls.baselines import baselines
from ..probes.features import Features, site_features, unit_of
from ..probes.question import Question
from .cells import Samples, Training, trainings
from .result import TransferResult

MAX_SETS = 32
SCHEMA: dict[str, Any] = dict.fromkeys(
    ("score", "ci_low", "ci_high", "chance", "baseline", "penalty"), pl.Float64
)


class TransferOptions(Options):
    target: Annotated[str, Flag("The label to read.", "LABEL")] = field(kw_only=False)
    across: Annotated[
        str | None, Flag("Each value of this label is a set. Default: each run is.", "LABEL")
    ] = None
    at: o.At = "last"
    where: o.Where = None
    sites: o.Sites = None
    layers: o.Layers = None
    heads: o.Heads = None
    kind: Annotated[str | None, Flag("linear, logistic or means. Default: by the target.")] = None
    center: Annotated[bool, Flag("First take each set's own mean from its activations.")] = False
    group: Annotated[str | None, Flag("Never train and test on one value of this label.", "LABEL")] = None
    seed: o.Seed = 0


@analysis(TransferOptions)
def transfer(run: Run | Sequence[Run], options: TransferOptions) -> TransferResult:
    """Train a probe on each value of `across`, or on each of several runs, and test it on every other.

    docs/reference/transfer.md says what each cell is.
    """
    kind = options.kind
    given = list(run) if isinstance(run, Sequence) and not isinstance(run, str) and run else [run]
    runs, notes = list(map(require_run, given)), []
    if (options.across is None) == (len(runs) == 1):
        raise InputError(
            "Name the sets in one way: by a label, with --across; or as several runs, with --run a,b."
        )
    if len({each.name for each in runs}) < len(runs) or len({each.store.root.root for each in runs}) > 1:
        raise InputError("The runs must be different runs of one store.")
    labels = [options.target, options.across, options.group]
    indexes = [
        drop_missing(choose_samples(each, options.at, options.where, labels), labels, notes) for each in runs
    ]
    if in_text := is_running_text(runs[0], indexes[0], options.target):
        indexes = [without_shared_starts([index], None, notes)[0] for index in indexes]
    together = options.group or usual_group(
        runs[0], indexes[0], options.at, options.target, None, in_text, notes
    )
    values = _stacked(runs, indexes, options.target)
    kind, _ = choose_kind(values, kind, None)
    require_choice("kind", kind, ("linear", "logistic", "means"))
    names, sets = _sets(runs, indexes, options.across)
    shared = sorted(set.intersection(*(set(each.choose_layers(options.layers)) for each in runs)))
    if not shared:
        raise InputError("The runs have no layer in common.")
    chosen = runs[0].sweep_heads(options.sites, shared, options.heads)
    if any(each.width_of(site) != runs[0].width_of(site) for each in runs for site in chosen):
        raise InputError("The runs differ in width, so a probe of one cannot be applied to another.")
    if len({each.manifest.settings.weights for each in runs}) > 1:
        notes.append(
            "The runs differ in their weights or dtype. Unrelated models have no directions in common."
        )
    params = options.saved(kind=kind) | {"layers": format_numbers(shared)}
    if len(runs) > 1:
        params["run"] = ",".join(each.name for each in runs)

    def compute() -> Computed:
        classes = choose_classes(values, kind)
        unit = 1.0 if classes else unit_of(values.cast(pl.Float64).to_numpy())
        question = Question(options.target, kind, classes, 1, [], together, options.seed, unit)
        actual = question.values(values.to_frame())
        if options.center and not classes:
            actual = _centred(actual, sets)
        probes = trainings(
            question, Samples(actual, sets, names, _keys(runs, indexes, options.target, together))
        )
        tables = _sweep(runs, indexes, chosen, probes, options.center)
        return Computed(tables, {"sets": names, "group": together}, notes + _cautions(probes, options.center))

    used = list(dict.fromkeys([*KEY, *filter(None, (options.target, options.group))]))
    key = [[each.id, fingerprint(index, *used)] for each, index in zip(runs, indexes, strict=True)]
    return TransferResult.obtain(
        runs[0],
        params,
        [key, together, *[kind] * has_two_numbers(values)],
        compute,
        options.recompute,
        chosen,
    ).announce()


def _stacked(runs: list[Run], indexes: list[pl.DataFrame], label: str) -> pl.Series:
    for run, index in zip(runs, indexes, strict=True):
        require_choice(f"label of {run.name}", label, index.columns)
    kinds = {"numbers" if index[label].dtype.is_numeric() else str(index[label].dtype) for index in indexes}
    if len(kinds) > 1:
        raise InputError(
            f"The runs hold {label!r} as {' and as '.join(sorted(kinds))}. Cast it with `label` and --sql."
        )
    return pl.concat([index[label].to_frame() for index in indexes], how="vertical_relaxed").to_series()


def _sets(runs: list[Run], indexes: list[pl.DataFrame], across: str | None) -> tuple[list[str], np.ndarray]:
    """Their names, and each sample's."""
    if across is None:
        return [each.name for each in runs], np.repeat(np.arange(len(runs)), list(map(len, indexes)))
    sets = codes(column := indexes[0][across])
    if not 2 <= (count := sets.max() + 1) <= MAX_SETS:
        raise InputError(f"--across needs a label with 2 to {MAX_SETS} values, and {across!r} has {count:,}.")
    return column.cast(pl.String)[np.unique(sets, return_index=True)[1]].to_list(), sets


def _keys(runs: list[Run], indexes: list[pl.DataFrame], target: str, group: str | None) -> list[np.ndarray]:
    """What relates samples: a row or a group. Between runs also a text; or an id, if their targets agree by id."""
    rows = [row_keys(run, index) for run, index in zip(runs, indexes, strict=True)]
    keys = [np.concatenate([own * len(runs) + place for place, own in enumerate(rows)])]
    if group:
        keys.append(codes(_stacked(runs, indexes, group)))
    if len(runs) > 1:
        keys.append(codes(_stacked(runs, indexes, runs[0].kind.example_column).hash()))
        firsts = [
            index.select("example_id", value=index[target]).group_by("example_id").first()
            for index in indexes
        ]
        pairs = (one.join(other, on="example_id") for one, other in combinations(firsts, 2))
        if any(both.height and (both["value"] == both["value_right"]).all() for both in pairs):
            keys.append(codes(_stacked(runs, indexes, "example_id")))
    return keys


def _centred(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    out = np.empty_like(values)
    for number in range(sets.max() + 1):
        out[sets == number] = values[sets == number] - values[sets == number].mean(0, dtype=float)
    return out


def _sweep(
    runs: list[Run], indexes: list[pl.DataFrame], sites: list[Site], probes: list[Training], center: bool
) -> dict[str, pl.DataFrame]:
    samples = probes[0].samples

    def whole(parts: list[Features]) -> np.ndarray:
        values = np.concatenate([each.dense() for each in parts])
        return _centred(values, samples.sets) if center else values

    known: dict[tuple[str, str, str], tuple[float, str]] = {}
    # Two runs' inputs are coded apart, so a baseline of one does not apply to the other.
    for name, features in baselines(runs[0], indexes[0], probes[0].question.seed) if len(runs) == 1 else ():
        values = whole([features])
        for line in (line for each in probes for line in each.score(each.fit(values))):
            if line["score"] is not None:
                cell = line["train"], line["test"], line["metric"]
                known[cell] = max(known.get(cell, (line["chance"], "constant guess")), (line["score"], name))

    results, best = [], []
    for site in track(sites, "Transferring"):
        pairs = zip(runs, indexes, strict=True)
        values = whole(
            [next(site_features(run, site, index, [np.arange(len(index))])) for run, index in pairs]
        )
        for each in probes:
            fit = each.fit(values, site)
            results += [site.columns | line | {"penalty": fit.penalty} for line in each.score(fit)]
    for each in probes:
        assert each.best
        site = Counter(each.best.sites.values()).most_common(1)[0][0]
        best += [site.columns | line for line in each.score(each.best.fit)]

    def table(lines: list[dict[str, Any]]) -> pl.DataFrame:
        for line in lines:
            cell = line["train"], line["test"], line["metric"]
            line["baseline"], line["baseline_kind"] = known.get(cell, (None, None))
        lines.sort(key=lambda line: (samples.names.index(line["train"]), samples.names.index(line["test"])))
        frame = pl.DataFrame(
            lines, schema_overrides=SCHEMA | {"baseline_kind": pl.String}, infer_schema_length=None
        )
        first = ["train", "test", *site_keys(frame)]
        return frame.select(*first, pl.exclude(first))

    return {"transfer_results": table(results), "transfer_best": table(best)}


def _cautions(probes: list[Training], center: bool) -> list[str]:
    notes, samples, classes = [], probes[0].samples, probes[0].question.classes
    if any(each.train.sum() < (samples.sets == each.source).sum() for each in probes):
        notes.append(
            "Some sets share prompts or groups. Half of those are only trained on, and the others only tested, so such "
            "a cell has fewer samples than the diagonal: see n_train and n."
        )
    if (fewest := min(jack.count for each in probes for jack in each.jacks.values())) < FEW_GROUPS:
        notes.append(
            f"Some cell is tested on only {fewest} independent groups, so its interval is rough or missing."
        )
    if not all(each.converged for each in probes):
        notes.append("The solver did not converge everywhere. Some scores may be too low.")
    if classes:
        counts = np.zeros((len(samples.names), len(classes)))
        np.add.at(counts, (samples.sets, samples.labels), 1)
        if lacking := [name for name, own in zip(samples.names, counts, strict=True) if not own.all()]:
            notes.append(f"These sets lack a class, which their probes can never give: {listed(lacking)}.")
        if center and np.ptp(counts / counts.sum(1, keepdims=True), axis=0).max() > 0.1:
            notes.append(
                "The sets differ in their shares of the classes, so centring shifts them apart. Go by auroc."
            )
    return notes
