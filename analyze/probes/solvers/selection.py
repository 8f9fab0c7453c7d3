"""Sparse probing: for each training set, the k dimensions that best tell its classes apart."""

from collections.abc import Sequence

import numpy as np

from ..features import Features
from .fits import Training, View
from .ridge import safe_scale


def best_dimensions(features: Features, k: int, trainings: Sequence[Training]) -> list[View]:
    """By the share of a dimension's variance that lies between the classes, which orders as the F statistic does."""
    classes = np.eye(1 + max(labels.max() for _, labels in trainings))
    members = np.stack([classes[labels] * mask[:, None] for mask, labels in trainings], 1)
    sums, squares = np.zeros((*members.shape[1:], features.width)), np.zeros((len(trainings), features.width))
    mean = features.mean()
    for lines, values in features.blocks():
        centred = values - mean
        sums += np.tensordot(members[lines], centred, (0, 0))
        squares += members[lines].sum(2).T @ np.square(centred)
    counts, whole = members.sum(0), np.square(sums.sum(1)) / members.sum((0, 2))[:, None]
    between = (np.square(sums) / np.maximum(counts, 1)[..., None]).sum(1) - whole
    chosen = np.argsort(-between / safe_scale(squares - whole, squares) ** 2, axis=1, kind="stable")[:, :k]
    needed, places = np.unique(chosen, return_inverse=True)
    held = np.empty((features.n, len(needed)), np.float32)
    for lines, values in features.blocks():
        held[lines] = values[:, needed]
    return [
        View(held[:, own], columns=each)
        for own, each in zip(places.reshape(chosen.shape), chosen, strict=True)
    ]
