"""Folds that keep twins and groups together."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np

from ...system.errors import InputError
from ..common.samples import link

N_FOLDS = 5
Subset = tuple[int, ...]


@dataclass(frozen=True)
class Folds:
    """A sample is predicted in five versions. Version 0 leaves its own fold out of training, and is its score.

    Version j also leaves out the fold j places on. So a test fold's penalty and site can be chosen on all the
    other folds, and the versions of one sample show how much depends on the training set.
    """

    fold: np.ndarray
    """Each sample's fold, or -1 if it is not used."""
    tested: Subset
    group: np.ndarray
    """Samples that are not independent of each other have the same number."""

    def mask(self, subset: Subset) -> np.ndarray:
        chosen = np.zeros(N_FOLDS + 1, bool)
        chosen[list(subset)] = True
        return chosen[self.fold]

    def without(self, *folds: int) -> Subset:
        return tuple(fold for fold in range(N_FOLDS) if fold not in folds)

    @property
    def final(self) -> Subset:
        """The folds that the saved probe is fitted on."""
        return self.without() if len(self.tested) > 1 else self.without(*self.tested)

    @cached_property
    def lines(self) -> list[np.ndarray]:
        """Each fold's samples."""
        return [np.flatnonzero(self.fold == fold) for fold in range(N_FOLDS)]

    @cached_property
    def outer(self) -> dict[tuple[int, int], Subset]:
        """The training set of version 0, by fold and version."""
        return {(fold, 0): self.without(fold) for fold in self.tested}

    @cached_property
    def inner(self) -> dict[tuple[int, int], Subset]:
        """The training sets of the other versions that are needed."""
        return {
            (fold, (other - fold) % N_FOLDS): self.without(fold, other)
            for fold, other in permutations(range(N_FOLDS), 2)
            if fold in self.tested or other in self.tested
        }

    @cached_property
    def subsets(self) -> list[Subset]:
        return sorted({*self.outer.values(), *self.inner.values(), self.final})

    def validated(self, totals: np.ndarray) -> np.ndarray:
        """From totals by fold and version, each fold's sum over the others, as predicted without it."""
        return np.sum([np.roll(totals[:, j], j, axis=0) for j in range(1, N_FOLDS)], axis=0)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From (samples, ...) to (folds, ...)."""
        return np.stack([values[lines].sum(0) for lines in self.lines])


def _deal(
    group: np.ndarray, classes: np.ndarray | None, folds: Subset, rng: np.random.Generator
) -> np.ndarray:
    """Deal whole groups to folds in a random order, class by class, so that folds get like shares of each."""
    _, first, inverse = np.unique(group, return_index=True, return_inverse=True)
    if len(first) < len(folds):
        raise InputError(
            f"The samples form only {len(first)} independent groups, and {len(folds)} folds need {len(folds)}. "
            "Samples that share a row or a value of --group count as one group: choose more samples, a later "
            "mark or a finer --group."
        )
    order = rng.permutation(len(first))
    if classes is not None:
        order = order[np.argsort(classes[first][order], kind="stable")]
    return np.array(folds)[np.argsort(order) % len(folds)][inverse]


def make_folds(
    keys: list[np.ndarray], classes: np.ndarray | None, cv: str, held_out: np.ndarray | None, seed: int
) -> Folds:
    rng, group = np.random.default_rng(seed), link(keys)
    every = tuple(range(N_FOLDS))
    if held_out is not None:
        if held_out.all() or not held_out.any():
            raise InputError(f"--test-where holds out {'all' if held_out.any() else 'none'} of the samples.")
        train = ~np.any([np.isin(key, key[held_out]) for key in keys], axis=0)
        if not train.any():
            raise InputError(
                "Every other sample shares a row or a group with those that --test-where holds out. If they may "
                "share the group, name a finer one with --group, such as example_id."
            )
        fold = np.where(held_out, 0, -1)
        inner = link([key[train] for key in keys])
        fold[train] = _deal(inner, None if classes is None else classes[train], every[1:], rng)
        return Folds(fold, (0,), group)
    if cv == "random":
        return Folds(_deal(np.arange(len(group)), classes, every, rng), (0,), group)
    return Folds(_deal(group, classes, every, rng), every, group)
