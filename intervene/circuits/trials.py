"""Running circuits on some pairs: faithfulness and KL divergence, beside random circuits."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.intervals import Jackknife, number
from ...analyze.common.statistics import positive_mean_interval, rank_p_value, ratio_intervals
from ...schemas.graphs import Graph
from ...system.terminal import progress

if TYPE_CHECKING:
    from ...extract.engine.edges import Circuits, Couple

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
"""The sizes of the Mechanistic Interpretability Benchmark, as shares of the graph."""
TOLERANCE = 0.1
"""A circuit is faithful if its faithfulness is this near to 1."""
FIRST, REFINED, GIVEN, REMOVED = "first estimate", "refined", "given", "taken out"


def ladder(graph: Graph) -> list[int]:
    return sorted({int(each * graph.n_free) for each in FRACTIONS} - {0})


def faithfulness(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(3, circuits): (circuit − empty) / (whole − empty) of the mean metric, and the ends of its interval.

    `values` has a line for each pair, with the whole model's metric, the empty circuit's, and each circuit's.
    A circuit can fail on a rare kind of pair, which a sample tends to lack. So Fieller's interval is widened by
    what one more group would do that had a faithfulness of 0, or of 1.
    """
    whole, empty, own = values[:, :1], values[:, 1:2], values[:, 2:]
    share, low, high = ratio_intervals(own - empty, (whole - empty)[:, 0], groups)
    exact = (own == whole).all(0) | (own == empty).all(0)
    down, up = np.clip([share, 1 - share], 0, None) * ~exact / (Jackknife(groups).effective + 1)
    return np.stack([share, share - np.hypot(share - low, down), share + np.hypot(high - share, up)])


class Trials:
    """Some pairs, with what each circuit that has been run gave on them."""

    def __init__(self, circuits: "Circuits", couples: Sequence["Couple"], groups: np.ndarray) -> None:
        self.circuits, self.couples, self.groups, self.graph = circuits, couples, groups, circuits.graph
        self.ends = [np.ones(self.graph.size, bool), np.zeros(self.graph.size, bool)]
        self._known: dict[bytes, np.ndarray] = {}

    def run(self, masks: Sequence[np.ndarray], title: str | None = None) -> np.ndarray:
        """(2, pairs, masks): the metric, and the KL divergence."""
        live = list(map(self.circuits.simplified, masks))
        keys = [np.packbits(each).tobytes() for each in live]
        if new := {key: mask for key, mask in zip(keys, live, strict=True) if key not in self._known}:
            with progress(title, len(new) * len(self.couples)) as advance:
                found = self.circuits.outputs(self.couples, list(new.values()), advance)
            self._known.update(zip(new, np.moveaxis(found, -1, 0), strict=True))
        return np.stack([self._known[key] for key in keys], -1)

    def faithfulness(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        return faithfulness(self.run([*self.ends, *masks])[0], self.groups)

    def divergences(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """With every unit, what is left is rounding."""
        return self.run(masks)[1].clip(0) * [not each.all() for each in masks]


def results(
    trials: Trials,
    chosen: tuple[str, int],
    tried: Mapping[tuple[str, int], np.ndarray],
    controls: int,
    seed: int,
) -> dict[str, pl.DataFrame]:
    """`tried` has circuits by their name and size. That size of the `chosen` gets `controls`, and any other one."""
    graph, rng, size = trials.graph, np.random.default_rng([seed, 1]), chosen[1]
    counts = {each: controls if each == size else min(controls, 1) for _, each in tried}
    random = {
        each: [graph.top(rng.random(graph.size), each) for _ in range(count)]
        for each, count in counts.items()
    }
    rest = graph.top(~tried[chosen], graph.n_free - size)
    every = [*trials.ends, *tried.values(), rest, *(mask for each in random.values() for mask in each)]
    trials.run(every, "Testing")

    def row(name: str, count: int, mask: np.ndarray, others: list[np.ndarray]) -> dict[str, Any]:
        shares, divergences = trials.faithfulness([mask, *others]), trials.divergences([mask, *others])
        found = {
            "circuit": name,
            "nodes" if graph.of_nodes else "edges": count,
            "chosen": (name, count) == chosen,
        }
        found |= zip(("faithfulness", "ci_low", "ci_high"), map(number, shares[:, 0]), strict=True)
        found |= zip(
            ("kl", "kl_low", "kl_high"), positive_mean_interval(divergences[:, 0], trials.groups), strict=True
        )
        tested = others and found["chosen"] and found["ci_low"] is not None
        return found | {
            "control": number(shares[0, 1:].mean()) if others else None,
            "control_kl": divergences[:, 1:].mean() if others else None,
            "p_value": rank_p_value(-abs(1 - shares[0])) if tested else None,
            "metric": trials.run([mask])[0].mean(),
        }

    rows = [row(name, count, mask, random[count]) for (name, count), mask in tried.items()]
    table = pl.DataFrame([*rows, row(REMOVED, size, rest, [])], infer_schema_length=None)
    tables = {"circuit_results": table.with_columns(pl.selectors.by_dtype(pl.Null).cast(pl.Float64))}
    if controls:
        null = {
            "faithfulness": trials.faithfulness(random[size])[0],
            "kl": trials.divergences(random[size]).mean(0),
        }
        null["same"] = np.array([(each == tried[chosen]).all() for each in random[size]])
        tables["circuit_null"] = pl.DataFrame(null).fill_nan(None)
    return tables


def distance(trials: Trials, circuit: Callable[[int], np.ndarray]) -> float | None:
    """MIB's circuit-model distance of the circuits of each size: the area under |1 − faithfulness|."""
    masks = [circuit(int(each * trials.graph.n_free)) for each in FRACTIONS]
    shares, lows, _ = trials.faithfulness(masks)
    return None if np.isnan(lows).any() else float(np.trapezoid(abs(1 - shares), FRACTIONS))
