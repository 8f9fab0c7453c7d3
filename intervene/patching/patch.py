"""`patch`: put one example's activations into another's pass, a site, head or neuron and a position at a time."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.result import Findings
from ...analyze.common.samples import require_run
from ...schemas import options as o
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, format_numbers, parse_numbers
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ..experiment import Loading, experiment
from .cells import Cells, choose_cells
from .effects import CELL, PAIR, Cell, Choice, agreement, average, candidates, couples_of, score_cell
from .measures import MEASURES
from .pairs import Pair, choose_ids, make_pairs, position_names
from .result import PatchResult

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from .sweeps import Sweep

MOST_CELLS = {"exact": 500_000, "gradient": 20_000_000}
"""Over all pairs: those that are a pass each, and those that are a line of a table each."""


@analysis
def patch(
    run: Run,
    *,
    source: Annotated[int | str | None, Flag("The clean example: an id or a prompt.")] = None,
    target: Annotated[int | str | None, Flag("The corrupted example.")] = None,
    pairs: Annotated[str | None, Flag("A label that names each example's source.", "LABEL[=KEY]")] = None,
    where: o.Where = None,
    sample: o.Sample = 20,
    at: Annotated[Names | None, Flag("Marks, or all. Default: each position.", "MARKS", listed=True)] = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    neurons: o.Neurons = None,
    into: Annotated[
        Names | None, Flag("Patch only the paths into these inputs: 8.6:v,9.9:q.", "HEADS", listed=True)
    ] = None,
    answer: o.Answer = None,
    against: o.Against = None,
    direction: Annotated[
        str, Flag("restore the target from the source, or corrupt the source from it.")
    ] = "restore",
    noise: Annotated[
        Names | None, Flag("Corrupt the source by noise on these marks.", "MARKS", listed=True)
    ] = None,
    noise_scale: Annotated[float, Flag("The noise's size, in standard deviations of the embeddings.")] = 3.0,
    method: Annotated[
        str, Flag("exact, or gradient to estimate every cell from one backward pass.")
    ] = "exact",
    top: Annotated[int, Flag("How many of the largest estimates to patch exactly.", "N")] = 10,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
) -> PatchResult:
    """Patch from `source` into `target` (each an id or a prompt), or over the `pairs` that a label names.

    The effect is the normalised logit difference between two answers: 0 as in the prompt that takes the patch,
    and 1 as in the one that gives it. docs/patching.md describes each option.
    """
    params = saved_arguments(patch, locals(), apart=("source", "target"))
    require_choice("direction", direction, ("restore", "corrupt"))
    require_choice("method", method, MOST_CELLS)
    require_at_least(0, top=top, seed=seed)
    if not 0 < noise_scale < math.inf:
        raise InputError(f"--noise-scale must be positive, not {noise_scale}.")
    cells, notes = choose_cells(require_run(run), sites, layers, heads, neurons, into), []
    ids, choosing = choose_ids(run, source, target, params, notes)
    params = {
        name: value for name, value in params.items() if name not in ("pairs", "where", "sample", "seed")
    }
    params |= choosing | {
        "layers": format_numbers(run.layers if layers is None else parse_numbers(layers, "layers"))
    }
    if layers is None and any(each is not None for each in (heads, neurons, into)):
        params["layers"] = None
    chosen = make_pairs(run, ids, params, notes)
    if (count := len(cells.units) * sum(len(pair.places) for pair in chosen)) > MOST_CELLS[method]:
        quicker = ", or estimate them with --method gradient" if method == "exact" else ""
        raise InputError(
            f"That is {count:,} patches. Choose fewer with --at, --layers, --heads, --neurons or --sample{quicker}."
        )

    def work(editor: "Editor") -> Findings:
        return _patch(editor, cells, chosen, params, notes)

    return experiment(
        PatchResult, run, params, ids, work, Loading(model, device, trust_remote_code), recompute
    )


def _patch(
    editor: "Editor", cells: Cells, pairs: list[Pair], params: dict[str, Any], notes: list[str]
) -> Findings:
    from .sweeps import Sweep, make_trials

    editor.open_up([*cells.by_site, *cells.receivers, *cells.frozen(cells.units[0].site)])
    if not (trials := make_trials(editor, pairs, params)):
        raise InputError(
            "The source and the target give the same logit difference, so there is no effect to measure."
        )
    if flat := len(pairs) - len(trials):
        notes.append(f"Left out {flat} pairs whose two examples give the same logit difference.")
    sweep, summary = Sweep(editor, cells, trials), {}
    seed, informative = params.get("seed", 0), sweep.informative()
    if params["method"] == "exact":
        every = [np.ones((len(cells.units), len(each.places)), bool) for each in trials]
        table = _lines(sweep, sweep.exact(every), params)
        results, choice = average(table), candidates(table, seed, informative)[0]
    else:
        table, results, choice = _estimate(sweep, params, seed, informative)
        summary["agreement"] = agreement(results)
        notes.append(
            "An estimate is of first order. It can miss a cell whose effect saturates, and is poor for large "
            "patches, such as of the whole stream. Its interval allows for the pairs drawn, and not for that."
        )
    if wrong := table.filter(pl.col("gap") * pl.col("_way") < 0).n_unique(PAIR):
        cause = "the source's answer does better in the target than in the source"
        if params["noise"]:
            cause = "the answer does better with the noise"
        notes.append(
            f"In {wrong} of {len(trials)} pairs the gap has the wrong sign: {cause}. They count in the means "
            "as they are."
        )
    best, units = score_cell(table, choice), cells.table()
    if couples_of(table).any() and results["ci_low"].null_count():
        notes.append(
            "The pairs' mean gap cannot be told from zero, so effects that are shares of it have no interval, "
            "and can be far off. Choose more pairs, or ones that the model tells apart."
        )
    eligible = results.filter(pl.Series([cell in informative for cell in results.select(CELL).rows()]))
    if 0 < eligible.height < results.height:
        notes.append(
            "Some cells give the other prompt's output by construction, as the last layer does at the last token. "
            "The sentence leaves those out."
        )
    largest = (
        eligible.drop_nulls("effect")
        .sort(pl.col("effect").abs(), descending=True, maintain_order=True)
        .head(1)
    )
    if largest.height and largest.select(CELL).row(0) != choice.cell:
        summary["largest"] = _named(largest, units).row(0, named=True)
    summary |= {
        "wrong_sign": wrong,
        "best": units.drop("_unit").row(best.pop("_unit"), named=True) | best,
        "pairs": len(trials),
        "gap": float(np.mean([each.gap for each in trials])),
        "prompts": [trials[0].giver.case.labels["prompt"], trials[0].taker.case.labels["prompt"]],
        "positions": position_names([each.pair for each in trials]),
    }
    table = table.with_columns(
        rounding=editor.noise_floor / pl.col("gap").abs(), effect=pl.col("change") / pl.col("gap")
    )
    tables = {"patch_results": _named(results, units), "patch_pairs": _named(table.drop("_way"), units)}
    return Findings(tables, summary, notes)


def _named(table: pl.DataFrame, units: pl.DataFrame) -> pl.DataFrame:
    """With the site, the layer and any head or neuron, in the place of `_unit`."""
    place = table.columns.index("_unit")
    named = table.join(units, on="_unit", maintain_order="left")
    return named.select(*table.columns[:place], *units.columns[1:], *table.columns[place + 1 :])


def _lines(sweep: "Sweep", changes: list[np.ndarray], params: dict[str, Any]) -> pl.DataFrame:
    """A line for each pair, unit and place."""
    frames = []
    for trial, own in zip(sweep.trials, changes, strict=True):
        units, places = (each.ravel() for each in np.indices(own.shape))
        frame = pl.DataFrame({"_unit": units}, {"_unit": pl.UInt32}).select(
            example_id=pl.lit(trial.taker.case.id, pl.Int64),
            source_id=pl.lit(trial.giver.case.id, pl.Int64),
            _unit="_unit",
            place=pl.Series(list(trial.places))[places],
            position=pl.Series([taken[0] for _, taken in trial.places.values()])[places],
            change=own.ravel(),
            gap=trial.gap,
        )
        frames.append(frame)
    way = MEASURES[sweep.editor.run.kind].right_sign(pl.col("gap"), params["direction"] == "restore")
    return pl.concat(frames).with_columns(_way=way)


def _estimate(
    sweep: "Sweep", params: dict[str, Any], seed: int, informative: set[Cell]
) -> tuple[pl.DataFrame, pl.DataFrame, Choice]:
    """Each pair's lines, each cell's, and the cell that does most. An exact effect replaces an estimate."""
    estimates = sweep.estimated()
    table = _lines(sweep, estimates, params)
    results, promising = average(table), candidates(table, seed, informative)
    largest = results.sort(pl.col("effect").abs(), descending=True, nulls_last=True, maintain_order=True)
    checked = (
        {*largest.head(params["top"]).select(CELL).rows(), *(each.cell for each in promising)}
        if params["top"]
        else set()
    )
    wanted = [np.zeros(each.shape, bool) for each in estimates]
    for trial, own in zip(sweep.trials, wanted, strict=True):
        for unit, place in checked:
            own[unit] |= np.array(list(trial.places)) == place
    exact = (
        np.concatenate([each.ravel() for each in sweep.exact(wanted)])
        if checked
        else np.full(table.height, np.nan)
    )
    table = table.with_columns(
        change=pl.Series(exact).fill_nan(None).fill_null(table["change"]),
        estimate=pl.col("change") / pl.col("gap"),
        exact=~np.isnan(exact),
    )
    # Where other pairs score the choice, it is among cells that they had no part in picking.
    eligible = (
        {each.cell for each in promising} if promising[0].chosen_on or not checked else checked & informative
    )
    choice = candidates(table, seed, eligible)[0]
    done = [cell in checked for cell in results.select(CELL).rows()]
    return table, average(table).with_columns(estimate=results["effect"], exact=pl.Series(done)), choice
