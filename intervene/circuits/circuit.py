"""`circuit`: score every edge, keep the best, and test them on pairs that had no part in that."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...analyze.common.asking import analysis
from ...analyze.common.result import Computed
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ..common.cases import inner_of
from ..common.experiment import experiment
from ..common.metrics import KL, Metric, fitting, metric_between
from ..common.pairs import Pairs
from ..common.seen import SEEN, digest_of
from .mib import require_json
from .options import CircuitOptions
from .pairs import CHOOSING, SCORING, TESTING, choose, corrupted_label, split
from .result import CircuitResult
from .search import METHODS, refine, score, smallest_size, wins
from .setting import Setting
from .tables import pair_table, unit_tables
from .trials import FIRST, GIVEN, REFINED, Trials, distance, ladder, results

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor


@analysis(CircuitOptions)
def circuit(run: Run, options: CircuitOptions) -> CircuitResult:
    """Find the `edges` that give the gap between clean and `corrupted` prompts, and test them on held-out pairs.

    With `circuit`, test one that was saved. docs/reference/circuits.md describes the method.
    """
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    require_choice("method", options.method, METHODS)
    require_at_least(0, controls=options.controls, steps=options.steps)
    require_at_least(1, edges=options.edges, sample=options.sample)
    if options.metric == KL and options.method == "eap":
        raise InputError(
            "The KL divergence is least on the clean prompt, so its gradient there is 0. Use EAP-IG."
        )
    given = None if options.circuit is None else _given(run, options)
    if options.out is not None:
        require_json(options.out)
    pairs = choose(run, options, set(given.seen.tolist()) if given else ())
    metric = metric_between(run, pairs, options.metric, options.answer, options.against)
    pairs = fitting(pairs, metric, options.against)
    if given:
        work = partial(_test, given, pairs, metric, options)
    else:
        pairs, parts = split(pairs, options)
        work = partial(_find, pairs, parts, metric, options)
    params = options.saved(circuit=given and given.id, corrupted=corrupted_label(run, options))
    result = experiment(
        CircuitResult, run, options, work, params, [(pair.base.id, pair.source.id) for pair in pairs]
    )
    if options.out is not None:
        result.export(options.out)
    return result


def _given(run: Run, options: CircuitOptions) -> CircuitResult:
    usual = CircuitOptions()
    for name in ("edges", "nodes", "method", "steps"):
        if getattr(options, name) != getattr(usual, name):
            raise InputError(f"--circuit tests a circuit as it was saved, so it takes no --{name}.")
    given = CircuitResult.to_apply(run, options.circuit, options.other_model)
    shape = run.manifest.model.n_layers, inner_of(run, ["z"]).heads
    if (given.graph.n_layers, given.graph.n_heads) != shape:
        raise InputError(
            f"{given.id} is of a model with {given.graph.n_layers} layers of {given.graph.n_heads} heads, and this "
            f"one has {shape[0]} of {shape[1]}."
        )
    return given


def _find(
    pairs: Pairs, parts: np.ndarray, metric: Metric, options: CircuitOptions, editor: "Editor"
) -> Computed:
    setting = Setting(editor, pairs, metric, options.nodes)
    circuits, graph = setting.circuits, setting.graph
    if (options.edges or 0) > graph.n_free:
        raise InputError(f"--edges is too large: the model has {graph.n_free:,} {graph.units}.")
    setting.require_gap(clear=not options.edges)
    scoring = np.random.default_rng([options.seed, 4]).permutation(np.flatnonzero(parts == SCORING))
    couples = [setting.couples[each] for each in scoring]
    scores = score(circuits, couples, pairs.groups[scoring], options.method, -metric.worse)

    size = options.edges or smallest_size(scores, setting.trials(parts != TESTING))
    tried = {(FIRST, each): scores.circuit(each) for each in sorted({*ladder(graph), size})}
    chosen, first = (FIRST, size), tried[FIRST, size]
    if CHOOSING in parts and size < graph.n_free:
        circuits.forget()
        refined = refine(circuits, couples, scores, size, options.steps)
        if (refined != first).any():
            tried[REFINED, size] = refined
            chosen = (REFINED, size) if wins(refined, first, setting.trials(parts == CHOOSING)) else chosen

    testing = setting.trials(parts == TESTING)
    tables = results(testing, chosen, tried, options.controls, options.seed)
    mask, stability = tried[chosen], scores.stability(size, options.seed)
    tables |= unit_tables(graph, scores.means, mask, circuits.simplified(mask), first, stability)
    tables["circuit_pairs"] = pair_table(pairs, parts, testing, mask)
    used = [
        case.labels["prompt"] for pair in pairs.where(parts != TESTING) for case in (pair.base, pair.source)
    ]
    summary = _summary(setting, testing) | {"distance": distance(testing, scores.circuit)}
    return Computed(tables, summary, arrays={SEEN: np.array(sorted(set(map(digest_of, used))), np.uint64)})


def _test(
    given: CircuitResult, pairs: Pairs, metric: Metric, options: CircuitOptions, editor: "Editor"
) -> Computed:
    setting, parts = Setting(editor, pairs, metric, given.graph.of_nodes), np.full(len(pairs), TESTING)
    if setting.graph != given.graph:
        raise InputError(f"{given.id} is of a model whose MLPs read other edges than this one's.")
    setting.require_gap(clear=False)
    chosen, testing = (GIVEN, int(given.mask.sum()) - given.graph.n_fixed), setting.trials(parts == TESTING)
    tables = results(testing, chosen, {chosen: given.mask}, options.controls, options.seed)
    for name in ("circuit_edges", "circuit_nodes"):
        if name in given.tables:
            tables[name] = given[name].drop("run", "analysis_id")
    tables["circuit_pairs"] = pair_table(pairs, parts, testing, given.mask)
    return Computed(tables, _summary(setting, testing), arrays={SEEN: given.seen})


def _summary(setting: Setting, testing: Trials) -> dict[str, Any]:
    return {
        "measure": setting.metric.words,
        "graph": asdict(setting.graph),
        "width": setting.circuits.editor.run.width,
        "empty_kl": float(testing.divergences(testing.ends[1:]).mean()),
    }
