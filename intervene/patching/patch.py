"""`patch`: activation patching, of a site, a head or a neuron and a position at a time."""

import math
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.result import Computed
from ...schemas.sites import choose_layers, format_numbers, parse_names
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.inputs import remark
from ..common.effects import activations, gaps
from ..common.experiment import experiment
from ..common.metrics import (
    KL,
    MIN_GAP,
    Divergence,
    Metric,
    OfAnswers,
    Predictions,
    choose_metric,
    fitting,
    metric_between,
)
from ..common.pairs import Pairs
from .cells import Cells, choose_cells
from .options import PatchOptions
from .places import Places, align, choose, position_names, with_noise
from .result import PatchResult
from .shares import Cell, Shares, agreement
from .sweeps import Sweep

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MOST_CELLS = {"exact": 500_000, "gradient": 20_000_000}
"""Over all pairs: those that are a pass each, and those that are a row of a table each."""
CANDIDATES = 3


@analysis(PatchOptions)
def patch(run: Run, options: PatchOptions) -> PatchResult:
    """Patch between each example and its `corrupted` prompt, or from one `source` into one `target`.

    The effect is the change in the `metric`, as a share of the gap between the two prompts: 0 as in the prompt that
    takes the patch, and 1 as in the one that gives it. docs/reference/patching.md describes each option.
    """
    require_choice("direction", options.direction, ("restore", "corrupt"))
    require_choice("method", options.method, MOST_CELLS)
    require_at_least(0, top=options.top)
    if not 0 < options.noise_scale < math.inf:
        raise InputError(f"--noise-scale must be positive, not {options.noise_scale}.")
    if options.metric == KL and options.method == "gradient":
        raise InputError(
            "The KL divergence is least with no patch, so its gradient there is 0. Use --method exact."
        )
    cells, pairs = choose_cells(run, options), choose(run, options)
    asked = options.metric, options.answer, options.against
    metric = choose_metric(run, *asked) if options.noise else metric_between(run, pairs, *asked)
    pairs = fitting(pairs, metric, options.against)
    places = align(pairs, parse_names(options.at))
    site = cells.units[0].site
    if not (all_features := site.is_added and options.features is None):
        _require_few(cells, places, options.method)

    def work(model: "Editor") -> Computed:
        model.open_up([each for each in (*cells.by_site, *cells.receivers) if not each.is_added])
        own = with_noise(model, pairs, options) if options.noise else pairs
        some = cells
        if all_features:
            some = _firing(model, cells, own, places)
            _require_few(some, places, options.method)
        return _patch(model, some, own, places, metric, options)

    named = options.layers is not None or all(
        each is None for each in (options.heads, options.neurons, options.into)
    )
    layers = (
        run.layers
        if options.layers is None
        else choose_layers(options.layers, range(run.manifest.model.n_layers))
    )
    params = options.saved(
        layers=format_numbers(layers) if named and not site.is_added else None,
        sites=site.name if site.is_added else options.sites,
        features=None
        if options.features is None
        else format_numbers(unit.number or 0 for unit in cells.units),
        source=None if options.source is None else pairs[0].source.id,
        target=None if options.target is None else pairs[0].base.id,
    )
    return experiment(
        PatchResult, run, options, work, params, [(pair.source.id, pair.base.id) for pair in pairs]
    )


def _require_few(cells: Cells, places: list[Places], method: str) -> None:
    if (count := len(cells.units) * sum(map(len, places))) > MOST_CELLS[method]:
        quicker = ", or estimate them with --method gradient" if method == "exact" else ""
        units = "--features" if cells.units[0].site.is_added else "--layers, --heads, --neurons"
        raise InputError(f"That is {count:,} patches. Choose fewer with --at, {units} or --sample{quicker}.")


def _firing(model: "Editor", cells: Cells, pairs: Pairs, places: list[Places]) -> Cells:
    """A feature that is silent in both prompts has nothing to patch."""
    site, fires = cells.units[0].site, np.zeros(len(cells.units), bool)
    for pair, own in zip(pairs, places, strict=True):
        for side, found in enumerate(activations(model, [pair.source, pair.base], [site])):
            fires |= found[site][[position for both in own.values() for position in both[side]]].any(0)
    if not fires.any():
        raise InputError(f"No feature of {site} fires at these tokens.")
    remark(f"Of the {len(fires):,} features, the {fires.sum():,} that fire at these tokens are patched.")
    return Cells(list(compress(cells.units, fires)), {})


def _patch(
    model: "Editor", cells: Cells, pairs: Pairs, places: list[Places], metric: Metric, options: PatchOptions
) -> Computed:
    """The pairs come with the corrupted prompt as the base."""
    restoring, positions = options.direction == "restore", position_names(pairs, places[0])
    ends = gaps(model, pairs if restoring else pairs.reversed(), metric)
    gap, sizes = ends.change[:, 0], np.maximum(abs(ends.before), abs(ends.before + ends.change[:, 0]))
    rounding = metric.rounding(model, sizes)
    if not (kept := np.abs(gap) > MIN_GAP * rounding).any():
        raise InputError(
            f"The two prompts give the same value of {metric.words}, so there is no effect to measure."
        )
    if not kept.all():
        remark(f"Left out {(~kept).sum()} pairs whose two prompts give the same value of {metric.words}.")
    pairs, gap, rounding = pairs.where(kept), gap[kept], rounding[kept]
    places = list(compress(places, kept))
    if not restoring:
        pairs, places = pairs.reversed(), [{name: (b, a) for name, (a, b) in each.items()} for each in places]

    # The sign that each gap should have. A toy's predictions lie either way, and a function's is not known.
    way = np.sign(gap) if isinstance(metric, Predictions) else np.full(len(gap), np.sign(gap.mean()) or 1)
    if isinstance(metric, OfAnswers):
        way = np.full(len(gap), 1 if restoring else -1)
    sweep = Sweep(model, cells, pairs, places, metric)

    def shares(changes: np.ndarray) -> Shares:
        return Shares(changes * way[:, None, None], gap * way, pairs.groups)

    informative, summary, of_cells, of_pairs = sweep.informative(), dict[str, Any](), {}, {}
    if options.method == "exact":
        changes, eligible = sweep.exact(np.ones_like(informative)), informative
    else:
        estimates = sweep.estimated()
        checked, eligible = _to_check(shares(estimates), informative, options)
        changes = np.where(checked, sweep.exact(checked), estimates) if checked.any() else estimates
        of_cells = {"estimate": shares(estimates).over()[0], "exact": checked}
        of_pairs = {"estimate": estimates / gap[:, None, None], "exact": checked}
        summary["agreement"] = agreement(shares(changes).over()[0][checked], of_cells["estimate"][checked])
        remark(
            "An estimate is of first order. It can miss a cell whose effect saturates, and is poor for large "
            "patches, such as of the whole stream. Its interval allows for the pairs drawn, and not for that."
        )
    found = shares(changes)
    (effect, low, high), held_out, wrong = found.over(), found.held_out(options.seed), gap * way < 0
    _remark_on(found, low, informative, wrong, options)

    def named(cell: Cell) -> dict[str, Any]:
        return cells.table.row(cell[0], named=True) | {"place": sweep.names[cell[1]]}

    best, largest = found.ranked(held_out, eligible)[0], found.ranked(None, informative)[0]
    if largest != best and informative[largest] and np.isfinite(effect[largest]):
        exact = bool(of_cells["exact"][largest]) if of_cells else None
        summary["largest"] = named(largest) | {"effect": float(effect[largest]), "exact": exact}
    summary |= {
        "measure": metric.words,
        "divergence": isinstance(metric, Divergence),
        "wrong_sign": int(wrong.sum()),
        "best": named(best) | found.score(best, held_out),
        "pairs": len(pairs),
        "gap": float(gap.mean()),
        "prompts": [pairs[0].source.labels["prompt"], pairs[0].base.labels["prompt"]],
        "positions": positions,
    }
    counts = {"n": found.has.sum(0), "wrong_sign": found.has[wrong].sum(0)}
    results = _rows(
        cells, sweep.names, {"effect": effect, "ci_low": low, "ci_high": high} | counts | of_cells
    )
    starts = [[each[name][1][0] if name in each else -1 for name in sweep.names] for each in places]
    ids = np.array([(pair.base.id, pair.source.id) for pair in pairs]).T[..., None, None]
    gap, rounding = gap[:, None, None], rounding[:, None, None]
    columns = {
        "example_id": ids[0],
        "source_id": ids[1],
        "position": np.array(starts)[:, None],
        "change": changes,
    }
    columns |= {"gap": gap} | of_pairs | {"rounding": rounding / abs(gap), "effect": changes / gap}
    each_pair = _rows(cells, sweep.names, columns).drop_nulls("change")
    each_pair = each_pair.select("example_id", "source_id", pl.exclude("example_id", "source_id"))
    return Computed({"patch_results": results, "patch_pairs": each_pair}, summary)


def _to_check(
    estimates: Shares, informative: np.ndarray, options: PatchOptions
) -> tuple[np.ndarray, np.ndarray]:
    """The cells to patch exactly, and those among which the sentence chooses."""
    held_out, checked, promising = estimates.held_out(options.seed), *np.zeros((2, *informative.shape), bool)
    for cell in estimates.ranked(held_out, informative)[:CANDIDATES]:
        promising[cell] = informative[cell] or not informative.any()
    for cell in estimates.ranked(None)[: options.top]:
        checked[cell] = True
    checked |= promising & bool(options.top)
    # Where other pairs score the choice, it is among cells that they had no part in picking.
    return checked, checked & informative if held_out is None and options.top else promising


def _remark_on(
    found: Shares, low: np.ndarray, informative: np.ndarray, wrong: np.ndarray, options: PatchOptions
) -> None:
    if wrong.any():
        cause = (
            "the answer does better with the noise"
            if options.noise
            else ("the clean prompt's answer does better in the corrupted one")
        )
        cause = "it is against the mean gap" if callable(options.metric) else cause
        remark(
            f"In {wrong.sum()} of {len(wrong)} pairs the gap has the wrong sign: {cause}. They count in the means "
            "as they are."
        )
    if len(set(found.groups)) > 1 and np.isnan(low).any():
        remark(
            "The pairs' mean gap cannot be told from zero, so effects that are shares of it have no interval, "
            "and can be far off. Choose more pairs, or ones that the model tells apart."
        )
    if informative.any() and not informative.all():
        remark(
            "Some cells give the other prompt's output by construction, as the last layer does at the last token. "
            "The sentence leaves those out."
        )


def _rows(cells: Cells, places: list[str], columns: dict[str, np.ndarray]) -> pl.DataFrame:
    """A row for each entry of some arrays whose last axes are the units and the places, or broadcast to them."""
    unit, place, *arrays = np.broadcast_arrays(
        *np.indices((len(cells.units), len(places))), *columns.values()
    )
    figures = pl.DataFrame({name: each.ravel() for name, each in zip(columns, arrays, strict=True)}).fill_nan(
        None
    )
    return cells.table[unit.ravel()].with_columns(place=pl.Series(places)[place.ravel()]).hstack(figures)
