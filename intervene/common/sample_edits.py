"""An edit with a vector for each stored sample, and its control: as far along fixed random directions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from ...analyze.common.samples import distinct_rows
from ...schemas.edits import Edit
from ...schemas.sites import Site
from ...system.inputs import remark
from .pairs import Pair

MIN_ROWS, MAX_ROWS = 20, 4096


@dataclass(frozen=True)
class SampleEdit:
    """A condition. Its `samples` are in the order of their `_pair`, or if they have none, of their example."""

    site: Site
    samples: pl.DataFrame
    values: np.ndarray
    operation: str = "add"

    def __call__(self, pair: Pair) -> list[Edit]:
        key = pair.number if "_pair" in self.samples else pair.base.id
        keys, positions = self._columns
        rows = slice(*np.searchsorted(keys, [key, key + 1]))
        name, layer = self.site
        return [
            Edit(
                site=name, layer=layer, at=positions[rows], operation=self.operation, values=self.values[rows]
            )
        ]

    @cached_property
    def _columns(self) -> tuple[np.ndarray, list[int]]:
        keys = self.samples["_pair" if "_pair" in self.samples else "example_id"]
        return keys.to_numpy(), self.samples["position"].to_list()

    def adding(self, values: np.ndarray) -> "SampleEdit":
        """Another edit of the same samples."""
        return replace(self, values=values, operation="add")

    def moves(self, stored: np.ndarray) -> np.ndarray:
        """What it adds to each sample."""
        if self.operation == "project":
            return -self.values * ((stored * self.values).sum(1) / (self.values**2).sum(1))[:, None]
        return self.values - stored if self.operation == "set" else self.values

    def norms(self, stored: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.moves(stored), axis=1)

    def along(self, directions: np.ndarray, stored: np.ndarray, way: float = 1) -> list["SampleEdit"]:
        """For each unit vector, an edit that moves every sample as far as this one does.

        A sample moves backward where this goes against its own main direction, and all do if `way` is negative.
        """
        moves = self.moves(stored) * way
        distances = way * np.where(moves @ main_direction(moves) < 0, -1, 1) * self.norms(stored)
        return [self.adding(distances[:, None] * each) for each in directions]


def random_directions(
    read: Callable[[Site, pl.DataFrame], np.ndarray],
    site: Site,
    reference: pl.DataFrame,
    count: int,
    seed: int,
) -> np.ndarray:
    """(count, width), of length 1, drawn with the covariance of the reference samples.

    That is the shape of a difference of means between random labels. The stream lies mostly in few
    directions, and one that is drawn evenly from all would be a weak control.
    """
    rng = np.random.default_rng([seed, 4])
    values = read(site, reference[rng.permutation(reference.height)[:MAX_ROWS]]).astype(float)
    if (distinct := len(distinct_rows(values)[0])) >= MIN_ROWS:
        drawn = rng.standard_normal((count, len(values))) @ (values - values.mean(0))
    else:
        remark(
            f"The run has only {distinct} distinct activations here, so the random directions are drawn evenly "
            "from all, and not shaped like the stream. That is a weaker control."
        )
        drawn = rng.standard_normal((count, values.shape[1]))
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)


def main_direction(moves: np.ndarray) -> np.ndarray:
    main = moves[np.abs(moves).sum(1).argmax()]
    for _ in range(10):  # power iteration
        main = moves.T @ (moves @ main)
        main /= np.linalg.norm(main) or 1
    return main
