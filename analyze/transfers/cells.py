"""The cells of a transfer map. Each is one probe: fitted on one set, and scored on another."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...schemas.sites import Site
from ...system.errors import InputError
from ..common.intervals import Jackknife, number
from ..common.samples import link
from ..common.statistics import held_out_half
from ..probes.controls.uncertainty import score_interval
from ..probes.features import Features
from ..probes.folds import make_folds
from ..probes.metrics import chance
from ..probes.question import Question
from ..probes.scoresheet import KINDS, Best, scores_of
from ..probes.solvers.fits import Fit, Problem


@dataclass(frozen=True)
class Samples:
    """Those of all the sets, stacked."""

    labels: np.ndarray
    sets: np.ndarray
    """Each sample's set, as its place in `names`."""
    names: list[str]
    keys: list[np.ndarray]
    """Samples with an equal value of any of these are related."""

    def groups(self, among: np.ndarray) -> np.ndarray:
        return link([key[among] for key in self.keys])

    def split(self, source: int, other: int, half: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those to train on and to test. A group that both sets have is tested if in `half`, and else trained on."""
        train, test = self.sets == source, self.sets == other
        groups = np.full(len(train), -1)
        groups[train | test] = self.groups(train | test)
        shared = np.isin(groups, np.intersect1d(groups[train], groups[test]))
        return train & ~(shared & half), test & ~(shared & ~half)


class Training:
    """One probe for each site, and the samples of each set that test it. On its own set, it is cross-validated."""

    def __init__(
        self,
        question: Question,
        samples: Samples,
        source: int,
        train: np.ndarray,
        tests: dict[int, np.ndarray],
    ) -> None:
        self.question, self.samples, self.source, self.train, self.tests = (
            question,
            samples,
            source,
            train,
            tests,
        )
        if not (train.any() and all(test.any() for test in tests.values())):
            raise InputError("It has too few groups apart from those of another set. Choose a finer --group.")
        if len(np.unique(samples.labels[train])) < 2:
            raise InputError(f"The target {question.target!r} has one value in the training samples.")
        self.lines = np.flatnonzero(np.any([train, *tests.values()], axis=0))
        labels, keys = samples.labels[self.lines], [key[self.lines] for key in samples.keys]
        held_out = None if source in tests else ~train[self.lines]
        self.folds = make_folds(
            keys, labels if question.classes else None, "grouped", held_out, question.seed
        )
        self.problem = Problem(self.folds, [labels], len(question.classes))
        self.jacks = {other: Jackknife(samples.groups(test)) for other, test in tests.items()}
        self.best: Best | None = None
        self.converged = True

    def fit(self, values: np.ndarray, site: Site | None = None) -> Fit:
        """`values` has a line for every sample. A `site` joins those that the best is chosen from."""
        ((fit,),) = KINDS[self.question.kind](Features.of(values[self.lines]), self.problem)
        if site:
            self.converged &= fit.converged
            self.best = self.best or Best(deepcopy(fit), dict.fromkeys(self.folds.tested, site))
            self.best.consider(site, fit, self.folds)
        return fit

    def score(self, fit: Fit) -> list[dict[str, Any]]:
        """A line for each tested set and metric."""
        lines, names = [], self.samples.names
        for other, test in self.tests.items():
            jack, labels = self.jacks[other], self.samples.labels[test]
            for metric, scores in scores_of(self.question, fit, self.folds, test[self.lines], jack).items():
                lines.append(
                    {
                        "train": names[self.source],
                        "test": names[other],
                        "metric": metric,
                        "score": number(scores[0, 0]),
                    }
                    | score_interval(jack, metric, scores, crossed=other == self.source)
                    | {"chance": chance(metric, labels), "n": len(labels), "n_train": int(self.train.sum())}
                )
        return lines


def trainings(question: Question, samples: Samples) -> list[Training]:
    """Cells that train on the same samples share one."""
    groups, found = link(samples.keys), []
    half = held_out_half(groups, [question.seed, 9])
    for source, name in enumerate(samples.names):
        own, across = samples.sets == source, {}
        for other in range(len(samples.names)):
            if other != source:
                train, test = samples.split(source, other, half)
                across.setdefault(train.tobytes(), (train, {}))[1][other] = test
        try:
            found += [
                Training(question, samples, source, *each)
                for each in [(own, {source: own}), *across.values()]
            ]
        except InputError as error:
            raise InputError(f"In the set {name!r}: {error}") from None
    return found
