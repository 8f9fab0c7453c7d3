"""`circuit`: score every edge, keep the best, and test them on pairs that had no part in that."""

from dataclasses import asdict
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.result import Computed
from ...analyze.common.statistics import mean_interval
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.inputs import remark
from ..common.cases import inner_of
from ..common.effects import gaps, unedited
from ..common.experiment import experiment
from ..common.metrics import KL, MIN_GAP, Function, Metric, fitting, metric_between
from ..common.pairs import Pairs
from .mib import require_json
from .options import CircuitOptions
from .pairs import CHOOSING, SCORING, TESTING, choose, corrupted_label, digest_of, parts_of, unseen
from .result import CircuitResult
from .search import METHODS, POOLS, refine, score, smallest_size, wins
from .tables import unit_tables
from .trials import FIRST, GIVEN, REFINED, Trials, distance, ladder, results

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

BYTES_PER_UNIT = 16 * POOLS + 400
"""Its pooled scores and their copies, its masks, and its row of a table."""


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
    pairs = choose(run, options)
    metric = metric_between(run, pairs, options.metric, options.answer, options.against)
    pairs = fitting(pairs, metric, options.against)
    if given:
        pairs = unseen(pairs, set(given.seen.tolist()), given.id)
        work = partial(_test, given, pairs, metric, options)
    else:
        work = partial(_find, pairs, parts_of(pairs, options.seed), metric, options)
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


class _Model:
    """The run's model as a graph, with the pairs ready to run on it."""

    def __init__(self, editor: "Editor", pairs: Pairs, metric: Metric, of_nodes: bool) -> None:
        from ...extract.engine.edges import Circuits, Couple

        self.pairs, self.metric = pairs, metric
        self.couples = list(
            map(Couple, unedited(editor, pairs, metric), (pair.source.tokens for pair in pairs))
        )
        self.circuits = Circuits(editor, of_nodes, self.couples, BYTES_PER_UNIT)
        self.graph = self.circuits.graph

    def trials(self, among: np.ndarray) -> Trials:
        self.circuits.forget()
        return Trials(self.circuits, list(compress(self.couples, among)), self.pairs.groups[among])

    def require_gap(self, clear: bool) -> None:
        """Faithfulness is a share of the gap between the two prompts. To choose a size by it, that must be `clear`."""
        editor, metric = self.circuits.editor, self.metric
        ends = gaps(editor, self.pairs, metric)
        gap, low, high = mean_interval(-ends.change[:, 0], self.pairs.groups)
        if (np.abs(ends.change[:, 0]) <= MIN_GAP * metric.rounding(editor, ends.before)).all():
            raise InputError(
                f"The two prompts of each pair give the same value of {metric.words}, so there is nothing for a "
                "circuit to explain."
            )
        if gap is None or low is None or high is None or low <= 0 <= high:
            if clear:
                raise InputError(
                    f"The clean and the corrupted prompts are not shown to differ in {metric.words}: the mean gap is "
                    f"{gap:.2g} in {len(self.pairs)} pairs. Faithfulness is a share of that gap, so it cannot choose "
                    "a size. Use more pairs, or ones that the model tells apart; or give --metric kl or --edges."
                )
        elif gap * metric.worse > 0 and not isinstance(metric, Function):
            remark(
                f"The corrupted prompts do better than the clean ones by {metric.words}, so this is the circuit of "
                "a change for the worse."
            )

    def computed(
        self, trials: Trials, parts: np.ndarray, mask: np.ndarray, tables: dict[str, pl.DataFrame], seen: Any
    ) -> Computed:
        values = np.full((len(self.pairs), 4), np.nan)
        values[parts == TESTING] = np.hstack(
            [trials.run([*trials.ends, mask])[0], trials.divergences([mask])]
        )
        ids = {
            "example_id": [pair.base.id for pair in self.pairs],
            "source_id": [pair.source.id for pair in self.pairs],
        }
        columns = (
            ids | {"part": parts} | dict(zip(("clean", "corrupted", "circuit", "kl"), values.T, strict=True))
        )
        summary = {
            "measure": self.metric.words,
            "graph": asdict(self.graph),
            "width": self.circuits.editor.run.width,
        }
        summary["empty_kl"] = float(trials.divergences(trials.ends[1:]).mean())
        if self.graph.of_nodes:
            tables["circuit_results"] = tables["circuit_results"].rename({"edges": "nodes"})
        tables["circuit_pairs"] = pl.DataFrame(columns).fill_nan(None)
        return Computed(tables, summary, arrays={"seen": np.array(sorted(seen), np.uint64)})


def _find(
    pairs: Pairs, parts: np.ndarray, metric: Metric, options: CircuitOptions, editor: "Editor"
) -> Computed:
    model = _Model(editor, pairs, metric, options.nodes)
    circuits, graph = model.circuits, model.graph
    if (options.edges or 0) > graph.n_free:
        raise InputError(f"--edges is too large: the model has {graph.n_free:,} {graph.units}.")
    model.require_gap(clear=not options.edges)
    scoring = np.random.default_rng([options.seed, 4]).permutation(np.flatnonzero(parts == SCORING))
    couples = [model.couples[each] for each in scoring]
    scores = score(circuits, couples, pairs.groups[scoring], options.method, -metric.worse)

    size = options.edges or smallest_size(scores, model.trials(parts != TESTING))
    tried = {(FIRST, each): scores.circuit(each) for each in sorted({*ladder(graph), size})}
    chosen = FIRST, size
    if options.steps and size < graph.n_free:
        circuits.forget()
        tried[REFINED, size] = refined = refine(circuits, couples, scores, size, options.steps)
        chosen = (REFINED, size) if wins(refined, tried[chosen], model.trials(parts == CHOOSING)) else chosen

    testing = model.trials(parts == TESTING)
    tables = results(testing, chosen, tried, options.controls, options.seed)
    tables |= unit_tables(
        graph, scores.means, tried[chosen], tried[FIRST, size], scores.stability(size, options.seed)
    )
    used = [case for pair in pairs.where(parts != TESTING) for case in (pair.base, pair.source)]
    found = model.computed(testing, parts, tried[chosen], tables, set(map(digest_of, used)))
    found.summary["distance"] = distance(testing, scores.circuit)
    return found


def _test(
    given: CircuitResult, pairs: Pairs, metric: Metric, options: CircuitOptions, editor: "Editor"
) -> Computed:
    model = _Model(editor, pairs, metric, given.graph.of_nodes)
    if model.graph != given.graph:
        raise InputError(f"{given.id} is of a model whose MLPs read other edges than this one's.")
    model.require_gap(clear=False)
    mask, testing = given.mask, model.trials(np.ones(len(pairs), bool))
    chosen = GIVEN, int(mask.sum()) - model.graph.n_fixed
    tables = results(testing, chosen, {chosen: mask}, options.controls, options.seed)
    for name in filter(given.tables.__contains__, ("circuit_edges", "circuit_nodes")):
        tables[name] = given[name].drop("run", "analysis_id")
    remark(f"The scores and their stability are those of {given.id}, and were not measured on these pairs.")
    return model.computed(testing, np.full(len(pairs), TESTING), mask, tables, given.seen)
