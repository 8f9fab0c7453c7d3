"""Folds that keep twins and groups together, and the permutation that is a probe's control."""

from dataclasses import dataclass

import numpy as np

from ...system.errors import InputError
from ..common.samples import link

N_FOLDS = 5
Subset = tuple[int, ...]


@dataclass(frozen=True)
class Folds:
    fold: np.ndarray
    """Each sample's fold, or -1 if it is not used."""
    tested: Subset
    group: np.ndarray
    """Samples that are not independent of each other have the same number."""

    def mask(self, subset: Subset) -> np.ndarray:
        return np.isin(self.fold, subset)

    def without(self, *folds: int) -> Subset:
        return tuple(fold for fold in range(N_FOLDS) if fold not in folds)

    def validation(self, test: int) -> int:
        """The fold on which the penalty for `test` is chosen. Folds pair up, and so share an inner fit."""
        return test ^ 1 if test ^ 1 < N_FOLDS else 0

    @property
    def final(self) -> Subset:
        """The folds that the saved probe is fitted on."""
        return self.without() if len(self.tested) > 1 else self.without(*self.tested)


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
                "Every other sample shares a row or a --group with those that --test-where holds out."
            )
        fold = np.where(held_out, 0, -1)
        inner = link([key[train] for key in keys])
        fold[train] = _deal(inner, None if classes is None else classes[train], every[1:], rng)
        return Folds(fold, (0,), group)
    if cv == "random":
        return Folds(_deal(np.arange(len(group)), classes, every, rng), (0,), group)
    return Folds(_deal(group, classes, every, rng), every, group)


def permutation(values: np.ndarray, rows: np.ndarray, group: np.ndarray | None, seed: int) -> np.ndarray:
    """For each sample, the sample whose label it takes in the control.

    Labels move within a group where they vary there, and whole groups trade labels where they do not.
    With no group, rows trade labels, so that twins still agree and a probe that memorises shows it.
    """
    rng = np.random.default_rng([seed, 1])
    unit = np.unique(rows if group is None else group, return_inverse=True)[1]
    shuffled = np.lexsort((rng.random(len(unit)), unit))
    sizes = np.bincount(unit)
    starts = np.cumsum(sizes) - sizes
    varies = np.bincount(unit, values != values[shuffled[starts]][unit]) > 0
    trading = np.flatnonzero(~varies if group is not None else np.ones(len(sizes), bool))
    partner = np.arange(len(sizes))
    partner[trading] = rng.permutation(trading)
    place = np.argsort(np.argsort(unit, kind="stable")) - starts[unit]
    return shuffled[starts[partner[unit]] + place % sizes[partner[unit]]]
