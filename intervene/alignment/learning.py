"""Learning subspaces at a run's sites, and interchanging them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...analyze.common.samples import codes
from ...analyze.common.subspaces import Bases, marks_of, project
from ...schemas.sites import Site
from ...store.runs import Run
from ...system.errors import InputError
from ..common.pairs import Pairs
from ..common.sample_edits import SampleEdit
from ..counterfactuals.scoring import SCORING, Counterfactuals

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

EXAMPLES, DONORS = 128, 4
"""Training has up to this many examples, with this many donors each."""
STEPS, RATE = 150, 0.1
AXES, MAX_ROWS = 128, 4096


def interchange(
    run: Run, site: Site, index: pl.DataFrame, pairs: Pairs, bases: Bases | None = None
) -> SampleEdit:
    """Each sample takes its donor's part within the subspace of its mark; or with no `bases`, all."""
    samples, donors = pairs.samples(index)
    moves = run.values(site, donors) - run.values(site, samples)
    return SampleEdit(site, samples, project(moves, samples, bases) if bases else moves)


@dataclass(frozen=True)
class Learned:
    bases: Bases
    start: Bases | None
    """The random subspaces from which training began; None if there was only one subspace to choose."""
    losses: list[float]
    loss: float
    """The mean over the last pass through the pairs."""


class Learner:
    """Learns from one set of pairs, at any site."""

    def __init__(self, editor: "Editor", index: pl.DataFrame, pairs: Counterfactuals, seed: int) -> None:
        from ...extract.engine.subspaces import Lesson, SubspaceTrainer

        self.run, self.index, self.pairs, self.seed = editor.run, index, pairs, seed
        edited = pairs.samples(index)[0].group_by("_pair", maintain_order=True).agg("position")["position"]
        found = SCORING[self.run.kind].lessons(editor, pairs)
        lessons = [
            Lesson(inputs, own, *rest) for (inputs, *rest), own in zip(found, edited.to_list(), strict=True)
        ]
        self.trainer = SubspaceTrainer(editor, lessons)

    def learn(
        self, site: Site, rank: int, steps: int = STEPS, rate: float = RATE, pairs: Pairs | None = None
    ) -> Learned:
        """`pairs` may have other donors than the learner's own."""
        from sklearn.utils.extmath import randomized_svd

        whole = interchange(self.run, site, self.index, pairs or self.pairs)
        samples, gaps = whole.samples, whole.values
        marks, rng = codes(marks_of(samples)), np.random.default_rng([self.seed, 8])
        names = marks_of(samples).unique().sort().to_list()
        count = min(max(AXES, 2 * rank), self.run.width, int(np.bincount(marks).min()))
        if count < rank:
            raise InputError(f"A rank of {rank} needs as many pairs to learn from, and there are {count}.")
        rows = [
            rng.permutation(np.flatnonzero(marks == mark))[: max(MAX_ROWS, count)]
            for mark in range(len(names))
        ]
        found = [randomized_svd(gaps[each], count, random_state=self.seed % 2**32)[1:] for each in rows]
        # Writing where the stream never varies would show nothing about what it holds.
        count = max(rank, *(np.count_nonzero(sizes > 1e-5 * sizes[0]) for sizes, _ in found))
        axes = np.stack([each[:count].T for _, each in found])
        start = rng.standard_normal((len(names), count, rank))
        bases, losses = self.trainer.train(site, gaps, marks, axes, start, steps, rate)
        random = (axes @ np.linalg.qr(start).Q).astype(np.float32)
        loss = float(np.mean(losses[-self.trainer.n_batches :]))
        began = dict(zip(names, random, strict=True)) if count > rank else None
        return Learned(dict(zip(names, bases, strict=True)), began, losses, loss)
