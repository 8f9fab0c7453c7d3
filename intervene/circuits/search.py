"""Finding a circuit: scoring every unit, choosing a size, and refining."""

import base64
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...analyze.common.intervals import Bootstrap
from ...schemas.graphs import Graph
from ...system.terminal import progress
from .refining import first_state, next_state
from .trials import TOLERANCE, Trials, ladder

if TYPE_CHECKING:
    from ...extract.engine.edges import Circuits, Couple

METHODS = {"eap-ig": [0, 0.2, 0.4, 0.6, 0.8], "eap": [1]}
"""Where each takes gradients, as shares of the way from the corrupted embeddings to the clean."""
POOLS, RESAMPLES = 32, 200
"""Groups are pooled into so many sums at most, so that memory does not grow with the pairs."""
BATCH, STEPS_AT_ONCE, FINEST = 8, 20, 1.1


@dataclass(frozen=True)
class Scores:
    graph: Graph
    totals: np.ndarray
    """(pools, units): sums over the pairs of each pool."""
    count: int

    @cached_property
    def means(self) -> np.ndarray:
        return self.totals.sum(0) / self.count

    def circuit(self, size: int) -> np.ndarray:
        return self.graph.top(np.abs(self.means), size)

    def stability(self, size: int, seed: int) -> np.ndarray:
        """For each unit, the share of resamples of the pools whose circuit of that size has it."""
        weights = Bootstrap(np.arange(len(self.totals)), seed, RESAMPLES).weights[1:].astype(np.float32)
        counts = np.zeros(self.graph.size)
        for each in weights:
            counts += self.graph.top(np.abs(each @ self.totals), size)
        return counts / RESAMPLES


def _recalled(circuits: "Circuits", key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Lines of a number for each unit, which outlive a kill."""
    text = circuits.editor.recall(key, lambda: base64.b64encode(compute().astype("<f4").tobytes()).decode())
    return np.frombuffer(base64.b64decode(text), "<f4")


def score(
    circuits: "Circuits", couples: Sequence["Couple"], groups: np.ndarray, method: str, sign: int
) -> Scores:
    """With `sign`, a positive score is one that helps."""
    pools = np.unique(groups, return_inverse=True)[1] % POOLS
    with progress("Scoring", len(couples)) as advance:
        totals = _recalled(
            circuits, "scores", partial(circuits.scores, couples, pools, METHODS[method], advance)
        )
    return Scores(circuits.graph, sign * totals.reshape(pools.max() + 1, -1), len(couples))


def smallest_size(scores: Scores, trials: Trials) -> int:
    """The first of MIB's sizes that is faithful, and then a search by halves between it and the one before."""

    def faithful(size: int) -> bool:
        trials.run([*trials.ends, mask := scores.circuit(size)], f"Trying {size:,} {scores.graph.units}")
        return abs(1 - trials.faithfulness([mask])[0, 0]) <= TOLERANCE

    sizes = ladder(scores.graph)
    high = next(filter(faithful, sizes[:-1]), sizes[-1])
    low = max((each for each in sizes if each < high), default=0)
    while high > max(FINEST * low, low + 1):
        middle = min(max(round(math.sqrt(max(low, 1) * high)), low + 1), high - 1)
        low, high = (low, middle) if faithful(middle) else (middle, high)
    return high


def refine(
    circuits: "Circuits", couples: Sequence["Couple"], scores: Scores, size: int, steps: int
) -> np.ndarray:
    """A circuit of the same size, learned so that its output is near the model's."""
    graph, sizes = scores.graph, np.abs(scores.means)
    fixed = np.ones(graph.n_fixed)
    batches = [couples[start : start + BATCH] for start in range(0, len(couples), BATCH)]

    def slopes(batch: Sequence["Couple"], weights: np.ndarray) -> np.ndarray:
        return circuits.slopes(batch, np.concatenate([fixed, weights], dtype=np.float32))[len(fixed) :]

    def train(state: Any, first: int) -> np.ndarray:
        for step in range(first, min(first + STEPS_AT_ONCE, steps)):
            state = next_state(state, partial(slopes, batches[step % len(batches)]), step, steps, size)
            advance(1)
        return state

    state = first_state(sizes[len(fixed) :], size)
    with progress("Refining", steps) as advance:
        for first in range(0, steps, STEPS_AT_ONCE):
            state = _recalled(circuits, f"mask-{first}", partial(train, state, first)).reshape(3, -1)
    order = np.lexsort([sizes, np.concatenate([fixed, state[0]])])
    return graph.top(np.argsort(order), size)


def wins(refined: np.ndarray, first: np.ndarray, trials: Trials) -> bool:
    """Whether its KL divergence is lower, and its faithfulness within the tolerance or no further from 1."""
    divergences = trials.divergences([refined, first]).mean(0)
    errors = abs(1 - trials.faithfulness([refined, first])[0])
    return bool(divergences[0] < divergences[1] and errors[0] <= max(errors[1], TOLERANCE))
