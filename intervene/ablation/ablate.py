"""`ablate`: knock out a set of heads, MLPs or neurons, or all but that set; and likewise random sets of its size."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.intervals import number
from ...analyze.common.result import Computed
from ...analyze.common.statistics import mean_interval, rank_p_value, ratio_intervals
from ...schemas import options as o
from ...schemas.edits import Edit
from ...schemas.options import Flag
from ...schemas.sites import Names, Numbers, Site, format_numbers, parse_names
from ...store.answers import wrong_label
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.inputs import remark
from ..common.cases import Case, draw, load_cases, matching_ids, require_in_prompt
from ..common.effects import Condition, effects
from ..common.experiment import MetricOptions, experiment
from ..common.metrics import LOGIT_DIFF, MIN_GAP, Metric, choose_metric, tells_apart
from ..common.pairs import Pair, Pairs, draw_pairs, require_having
from ..common.seen import unseen
from ..common.sources import named_sources
from .features import FeatureSet
from .replacements import replacements
from .result import VERBS, AblationResult
from .sets import Pool, SavedCircuit, UnitSet, choose_set, in_words, listing, name_of, size_of

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Values

REFERENCES = 200
"""The most examples that a mean is taken over, or that sources are drawn from."""


class AblationOptions(MetricOptions):
    heads: o.Heads = None
    mlps: Annotated[Numbers | None, Flag("The MLPs of these layers: 8-11.", "RANGES")] = None
    neurons: o.Neurons = None
    features: o.Features = None
    sites: o.FeatureSite = None
    circuit: Annotated[Any, Flag("Or the heads and MLPs of a saved circuit.", "ID")] = None
    other_model: o.OtherModel = False
    keep: Annotated[bool, Flag("Keep these, and ablate all others of their kinds.")] = False
    mode: Annotated[
        str | None,
        Flag("zero, mean or resample. Default: mean; for features zero; with --corrupted resample."),
    ] = None
    corrupted: o.Corrupted = None
    at: Annotated[Names, Flag("Marks, or all.", "MARKS", listed=True)] = "all"
    where: o.Where = None
    sample: o.Sample = 20
    group: o.Group = None
    reference: Annotated[
        str | None, Flag("Take means and sources from these examples. Default: all.", "SQL")
    ] = None
    donor: o.Donor = None
    controls: Annotated[int, Flag("How many random sets to try.", "N")] = 39
    layers: Annotated[
        Numbers | None,
        Flag("The layers of the random sets, and of what --keep ablates. Default: all.", "RANGES"),
    ] = None


@analysis(AblationOptions)
def ablate(run: Run, options: AblationOptions) -> AblationResult:
    """Replace some `heads`, `mlps`, `neurons` or `features`, or with `keep` all others, and measure the change.

    The run need not store them. docs/reference/patching.md describes each option.
    """
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    mode = options.mode or (
        "resample" if options.corrupted else "mean" if options.features is None else "zero"
    )
    require_choice("mode", mode, VERBS)
    require_at_least(0, controls=options.controls)
    if options.donor is not None and (mode != "resample" or options.reference or options.corrupted):
        raise InputError(
            "--donor goes with --mode resample, and takes the place of --reference and --corrupted."
        )
    if options.corrupted is not None and (mode == "zero" or options.reference):
        raise InputError(
            "--corrupted gives the values to put in, so it cannot go with --reference or --mode zero."
        )
    heads, mlps, circuit = options.heads, options.mlps, None
    if options.circuit is not None:
        if any(each is not None for each in (heads, mlps, options.neurons)):
            raise InputError("--circuit takes the place of --heads, --mlps and --neurons.")
        circuit = SavedCircuit.find(run, options.circuit, options.other_model)
        heads, mlps = circuit.heads, circuit.mlps
    if options.features is None and options.sites is None:
        target = choose_set(run, heads, options.neurons, mlps, options.layers, both=bool(circuit))
        chosen, pool = target
        named = {f"{kind.lower()}s": listing(kind, units) for kind, units in chosen.items()}
        named = ({"circuit": circuit.id} if circuit else named) | {"layers": format_numbers(pool.layers)}
        _require_others(chosen, pool, options)
    elif options.features is None or any(
        each is not None for each in (heads, mlps, options.neurons, options.layers)
    ):
        raise InputError(
            "--sites goes with --features, which takes the place of --heads, --mlps, --neurons and --layers."
        )
    else:
        target = FeatureSet.choose(run, options.sites, options.features, options.keep)
        named = {"sites": target.site.name, "features": format_numbers(target.numbers)}
    usual = LOGIT_DIFF if circuit and wrong_label(run) else None  # as in `circuit`
    metric = choose_metric(run, options.metric or usual, options.answer, options.against)
    ids = unseen(run, matching_ids(run, options.where), circuit.seen if circuit else (), options.group)
    pairs, references = _choose_pairs(run, ids, metric, mode, options)

    def work(model: "Editor") -> Computed:
        values, rng = (
            partial(replacements, model, mode, references, options.at),
            np.random.default_rng([options.seed, 1]),
        )
        if isinstance(target, FeatureSet):
            own = options.at, options.keep, options.controls, rng
            sets, conditions = target.conditions(model, pairs, values([target.site]), *own)
            order, words = np.arange(len(conditions)), f"{in_words(sets[0])} of {target.site}"
            others = f"{target.added.width - len(target.numbers):,} features"
        else:
            sets, conditions, order = _unit_conditions(*target, values, options, rng)
            within = f" of layers {format_numbers(target[1].layers)}" * (options.layers is not None)
            words, others = in_words(sets[0]), in_words(target[1].without(sets[0]), counted=True) + within
        found = effects(model, pairs, [conditions[each] for each in order], metric, "Ablating")
        changes = found.change[:, np.argsort(order)]
        summary: dict[str, Any] = {"measure": metric.words, "set": words} | (
            {"others": others} if options.keep else {}
        )
        if len(sets) > 1:
            summary["random_size"] = sum(map(size_of, sets[1].values()))
        if len(metric.wanted) > 1:
            summary["preferred"] = [
                int((each > 0).sum()) for each in (found.before, found.before + changes[:, 0])
            ]
        rounding = MIN_GAP * float(metric.rounding(model, found.before).mean())
        return Computed(_tables(pairs, sets, found.before, changes, options.keep, rounding), summary)

    params = options.saved(**named, mode=mode)
    ids = [[case.id for case in each] for each in ([pair.base for pair in pairs], references)]
    return experiment(AblationResult, run, options, work, params, ids)


def _require_others(chosen: UnitSet, pool: Pool, options: AblationOptions) -> None:
    if options.keep and not any(pool.without(chosen).values()):
        raise InputError("With --keep, that leaves nothing to ablate.")
    for kind, others in pool.without(chosen).items():
        if options.controls and not others and len(chosen) > 1:
            remark(f"The set has every {kind}, and so does each random set. They differ only in the rest.")


def _unit_conditions(
    chosen: UnitSet,
    pool: Pool,
    replacing: Callable[[list[Site]], Callable[[Pair], "Values"]],
    options: AblationOptions,
    rng: np.random.Generator,
) -> tuple[list[UnitSet], list[Condition], np.ndarray]:
    """The set and random ones, their edits, and the order to run those in. With `keep`, a last edit keeps nothing."""
    sets = [chosen, *(pool.at_random(chosen, rng) for _ in range(options.controls))]
    places = [
        dict(pool.dimensions(each)) for each in (map(pool.without, [*sets, {}]) if options.keep else sets)
    ]
    values = replacing(sorted(set[Site]().union(*places)))

    def ablation(dimensions: dict[Site, list[int] | None], pair: Pair) -> list[Edit]:
        put_in = partial(Edit, at=pair.base.positions(options.at), operation="set")
        return [
            put_in(site=site.name, layer=site.layer, values=values(pair)[site], dimensions=some)
            for site, some in dimensions.items()
        ]

    # A batch skips the layers below its edits.
    order = np.argsort([min(site.layer for site in each) for each in places], kind="stable")
    return sets, [partial(ablation, each) for each in places], order


def _marked(run: Run, ids: list[int], marks: list[str]) -> list[int]:
    """Those that have every mark."""
    having = set(ids)
    for mark in () if marks == ["all"] else marks or [""]:
        require_choice("mark", mark, [*run.marks["mark"].unique(maintain_order=True), "all"])
        require_in_prompt(run, run.marks.filter(mark=mark))
        having &= set(run.marks.filter(mark=mark)["example_id"])
    return sorted(having)


def _choose_pairs(
    run: Run, ids: list[int], metric: Metric, mode: str, options: AblationOptions
) -> tuple[Pairs, list[Case]]:
    """The pairs, and the prompts that give means or sources."""
    marks, label = parse_names(options.at), options.corrupted or options.donor
    named, columns = (
        named_sources(run, label) if label else None,
        [run.examples[str(each.label)] for each in metric.wanted],
    )
    scored = {
        each
        for each, *answers in zip(run.examples["example_id"], *columns, strict=True)
        if tells_apart(run, answers)
    }
    ids = require_having(ids, scored, metric.needs)
    ids = require_having(ids, set(_marked(run, ids, marks)), f"the marks {','.join(marks)}")
    ids = require_having(ids, named, f"a second prompt, named by `{label}`")
    pairs = draw_pairs(run, ids, named, options.sample, options.group, options.seed, marks)
    if mode == "zero":
        return pairs, []
    if named:
        references = [pair.source for pair in pairs if set(marks) - {"all"} <= pair.source.marks.keys()]
    else:
        ids = draw(_marked(run, matching_ids(run, options.reference), marks), REFERENCES, options.seed + 1)
        references = [] if len(pairs) == 1 and ids == [pairs[0].base.id] else load_cases(run, ids)
    if not references:
        raise InputError(
            f"No other prompt gives values at {','.join(marks)} to put in. See --reference and --corrupted, or use "
            "--mode zero."
        )
    if mode == "mean":
        return pairs, references
    pairs = pairs if named else pairs.at_random(references, marks, options.seed)
    lined_up = [
        pair.source.shape(marks) == pair.base.shape(marks)
        and not np.array_equal(pair.source.tokens, pair.base.tokens)
        for pair in pairs
    ]
    alike = "of the same length" if marks == ["all"] else "with the same marks"
    if not any(lined_up):
        raise InputError(
            f"No example has another prompt {alike} to take from. Choose marks with --at, or use --mode mean."
        )
    if not all(lined_up):
        remark(
            f"Left out {len(pairs) - sum(lined_up)} examples that have no other prompt {alike} to take from."
        )
    return pairs.where(lined_up), references


def _tables(
    pairs: Pairs, sets: list[UnitSet], before: np.ndarray, changes: np.ndarray, keep: bool, rounding: float
) -> dict[str, pl.DataFrame]:
    """With `keep`, the last column of `changes` is that of keeping nothing."""
    means, names = changes.mean(0), np.array(list(map(name_of, sets)))
    shared = {"size": sum(map(size_of, sets[0].values())), "n": len(pairs), "before": before.mean()}

    def row(name: str, units: str | None, effect: Any, low: Any, high: Any) -> dict[str, Any]:
        figures = {
            "after": before.mean() + effect,
            "effect": effect,
            "ci_low": low,
            "ci_high": high,
            "p_value": None,
        }
        return {"set": name, "units": units} | shared | figures

    rows = [row("chosen", str(names[0]), *mean_interval(changes[:, 0], pairs.groups))]
    ids = [pair.base.id for pair in pairs]
    tables = {
        "ablate_examples": pl.DataFrame(
            {"example_id": ids, "before": before, "after": before + changes[:, 0]}
        )
    }
    if len(random := means[1 : len(sets)]):
        # The same set, drawn again, differs by rounding alone, and is a tie. A set that is kept should change least.
        sizes = np.abs(np.where(names == names[0], means[0], means[: len(sets)]))
        rows[0]["p_value"] = rank_p_value(-sizes if keep else sizes)
        rows.append(row("random", None, random.mean(), *np.quantile(random, [0.025, 0.975])))
        tables["ablate_null"] = pl.DataFrame({"units": names[1:], "effect": random})
    if keep:
        rows.append(row("none", None, *mean_interval(changes[:, -1], pairs.groups)) | {"size": 0})
        _, low, high = ratio_intervals(changes[:, :1], changes[:, -1], pairs.groups)[:, 0]
        whole = rows[-1]["effect"]  # a share of it means nothing if it could be zero
        known = abs(whole) > rounding and (np.isfinite(low) or len(set(pairs.groups)) == 1)
        for each in rows:
            each["faithfulness"] = 1 - each["effect"] / whole if known else None
        ends = (number(1 - high), number(1 - low)) if known else (None, None)
        rows[0] |= {"faithfulness_low": ends[0], "faithfulness_high": ends[1]}
    table = pl.DataFrame(rows).with_columns(pl.selectors.by_dtype(pl.Null).cast(pl.Float64))
    return {"ablate_results": table} | tables
