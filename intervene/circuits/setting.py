"""A run's model as a graph, with the pairs that are to run on it."""

from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from ...analyze.common.statistics import mean_interval
from ...system.errors import InputError
from ...system.inputs import remark
from ..common.effects import gaps, unedited
from ..common.metrics import MIN_GAP, Function, Metric
from ..common.pairs import Pairs
from .search import POOLS
from .trials import Trials

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

BYTES_PER_UNIT = 16 * POOLS + 400
"""Its pooled scores and their copies, its masks, and its row of a table."""


class Setting:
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
