"""`probe`: how well a label can be read from each site, and how far to trust that."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ...schemas.examples import as_text
from ...schemas.sites import Site, format_numbers, is_every_token, parse_labels
from ...store.runs import Run
from ...store.selecting import token_columns_in
from ...system.atomic import digest
from ...system.errors import InputError
from ...system.terminal import caution
from ..common import fitted_on
from ..common.aligning import common_samples
from ..common.asking import analysis
from ..common.pooling import Texts, grouped_as
from ..common.result import Computed, fingerprint
from ..common.samples import (
    choose_samples,
    codes,
    drop_missing,
    require_apart_from_heads,
    require_run,
    row_keys,
    slices,
)
from ..common.subspaces import Subspaces
from .alarms import negatives_needed, positive_class
from .cautions import cautions
from .choices import (
    choose_classes,
    choose_kind,
    has_two_numbers,
    is_running_text,
    usual_group,
    without_shared_starts,
)
from .controls.baselines import knows_embeddings
from .exporting import require_probe_file
from .features import unit_of
from .fitting import fit_sweep
from .folds import make_folds
from .inputs import Reader, Source, autoencoders_of
from .options import ProbeOptions
from .question import Question
from .result import ProbeResult
from .scoresheet import Scoresheet
from .vector_targets import VectorTarget, holds_lists


@analysis(ProbeOptions)
def probe(run: Run | Sequence[Run], options: ProbeOptions) -> ProbeResult:
    """Fit a probe at each site and score it on samples that it has not seen.

    Each score comes with an interval, a p-value, a control, a baseline and a ceiling. Several runs are
    compared on their common examples, with the same folds. docs/reference/probes.md describes each option.
    """
    sites, layers, kind, degree = options.sites, options.layers, options.kind, options.degree
    runs: list[Any] = list(run) if isinstance(run, Sequence) and not isinstance(run, str) and run else [run]
    options.check()
    pools = options.pools
    notes: list[str] = []
    labels, tokens = [options.target, *parse_labels(options.given), options.by, options.group], {}
    if vector := VectorTarget.find(require_run(runs[0]), options.target, kind, options.target_run):
        if len(runs) > 1 or options.given or options.subspace or pools or kind not in (None, "linear"):
            raise InputError(
                f"{options.target} is a vector: it takes a linear probe of one run, and no --given, --pool or "
                "--subspace."
            )
        index = choose_samples(runs[0], options.at, options.where, labels[1:])
        indexes = [vector.numbered(index, options.at, notes)]
    elif pools:
        indexes, own = zip(
            *(Texts.choose(each, options.at, options.where, labels) for each in runs), strict=True
        )
        tokens = {each.name: found for each, found in zip(runs, own, strict=True)}
    else:
        indexes = [choose_samples(each, options.at, options.where, labels) for each in runs]
    indexes = common_samples(runs, [drop_missing(index, labels, notes) for index in indexes], notes)
    if in_text := is_running_text(runs[0], indexes[0], options.target):
        indexes = without_shared_starts(indexes, options.by, notes)
    if within := Subspaces.find(runs[0], options.subspace, options.other_model):
        if len(runs) > 1:
            raise InputError("A subspace belongs to one model, so --subspace takes one run.")
        sites, layers = within.defaults(sites, layers)
        indexes = [fitted_on.held_out(runs[0], indexes[0], within.record, within.arrays)]
    first = indexes[0]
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
        runs[0], first, grouped_as(options.at, bool(pools)), options.target, held_out, in_text, notes
    )
    rows = [row_keys(each, index) for each, index in zip(runs, indexes, strict=True)]
    keys = rows + ([codes(first[keep_together])] if keep_together else [])
    strata = codes(first[options.target])  # of the first run, so that the runs have the same folds

    def compute(run: Run, index: pl.DataFrame, rows: np.ndarray, chosen: list[Site]) -> Computed:
        classes = choose_classes(index[options.target], kind)
        unit = 1.0 if classes or vector else unit_of(index[options.target].cast(pl.Float64).to_numpy())
        positive = positive_class(classes, options.target, options.positive, bool(options.fpr))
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
            positive,
            options.fpr,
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
        texts = Texts.of(run, tokens[run.name], index) if pools else None
        reader = Reader(run, index, [lines for _, lines in parts], texts)
        sources = [Source(site, pool) for site in chosen for pool in pools or [None]]
        found = fit_sweep(reader, sources, sheets, options.by, bases, options.best_k)
        if within and fitted_on.FITTED_ON in within.arrays:  # so it is the probe's training data too
            found.arrays[fitted_on.FITTED_ON] = within.arrays[fitted_on.FITTED_ON]
        found.summary |= {"group": keep_together, "n_layers": run.manifest.model.n_layers}
        found.summary |= {
            "embeddings": knows_embeddings(run),
            "reading": _reading(run, texts, options),
            "autoencoders": autoencoders_of(run, chosen),
        }
        if (found.tables["probe_best"]["margin_low"] > 0).any() and not knows_embeddings(run):
            found.notes.append(
                "The run lacks the embeddings of some tokens, so the inputs alone may score too low. For the strictest "
                "comparison, store resid_pre of layer 0 at every token, as `extract` does by default."
            )
        if len(sheets) + len(runs) > 2 and not all(
            sheet.cuts[sources[0]] for _, _, sheet in sheets if sheet.alarms
        ):
            found.notes.append(
                "Some of these have too few negatives for a threshold: it takes "
                f"{negatives_needed(options.fpr or 1):,}."
            )
        found.notes += notes + cautions(sheets, rows, options.cv, found.summary)
        return found

    asked = options.saved("subspace", sites=sites, layers=layers, kind=kind, degree=degree)
    if within:
        asked["subspace"] = within.name
    asked["degree"] = degree if kind in ("taylor", "reverse") else None
    asked["positive"] = None if options.positive is None else as_text(options.positive)
    if options.out is not None:
        require_probe_file(options.out, asked, len(runs))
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
            chosen += [fingerprint(tokens[each.name], "row_id")] if pools else []
            swept = each.sweep_heads(sites, kept, options.heads)
            swept = vector.others(swept) if vector else swept
            require_apart_from_heads(options.by, swept)
            options.require_fitting(kind, each, swept)
            work = partial(compute, each, index, own_rows, swept)
            results.append(ProbeResult.obtain(each, params, chosen, work, options.recompute, swept))
    together = ProbeResult([result.saved[0] for result in results])
    together.notes = list(dict.fromkeys(note for result in results for note in result.notes))
    if options.out is not None:
        together.save(options.out)
    return together.announce()


def _reading(run: Run, texts: Texts | None, options: ProbeOptions) -> dict[str, Any]:
    """What it takes to give the probe new text in the same way."""
    reading = {"bos": run.manifest.task.bos, "chat": bool(run.manifest.task.options.get("chat"))}
    if not texts:
        return reading
    filters = token_columns_in(run, options.where)
    first = texts.first_position if is_every_token(options.at) and filters <= {"position"} else None
    return reading | {"first_position": first, "token_filter": bool(filters) and first is None}
