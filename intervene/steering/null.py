"""Steering's null: the same edit along fixed random directions, and the real one's rank among them."""

import numpy as np
import polars as pl

from ...analyze.common.samples import distinct_rows
from ...schemas.sites import Site
from ...store.runs import Run
from .changes import Change
from .streams import Streams

MIN_ROWS, MAX_ROWS = 20, 4096
ALIKE = 0.5


def random_directions(
    source: Run | Streams, site: Site, reference: pl.DataFrame, count: int, seed: int, notes: list[str]
) -> np.ndarray:
    """(count, width), of length 1, drawn with the covariance of the reference samples.

    That is the shape of a difference of means between random labels. The stream lies mostly in few
    directions, and one that is drawn evenly from all would be a weak control.
    """
    rng = np.random.default_rng([seed, 4])
    values = source.values(site, reference[rng.permutation(reference.height)[:MAX_ROWS]]).astype(float)
    if (distinct := len(distinct_rows(values)[0])) >= MIN_ROWS:
        drawn = rng.standard_normal((count, len(values))) @ (values - values.mean(0))
    else:
        notes.append(
            f"The run has only {distinct} distinct activations here, so the random directions are drawn evenly "
            "from all, and not shaped like the stream. That is a weaker control."
        )
        drawn = rng.standard_normal((count, values.shape[1]))
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)


def _main_direction(moves: np.ndarray) -> np.ndarray:
    main = moves[np.abs(moves).sum(1).argmax()]
    for _ in range(10):  # power iteration
        main = moves.T @ (moves @ main)
        main /= np.linalg.norm(main) or 1
    return main


def distances(change: Change, stored: np.ndarray) -> np.ndarray:
    """How far a change moves each sample, with a minus where it goes against the change's main direction."""
    way = np.sign(change.strength or 1)
    moves = change.moves(stored) * way
    return way * np.where(moves @ _main_direction(moves) < 0, -1, 1) * change.norms(stored)


def overlap_notes(null: np.ndarray, changes: list[Change], stored: np.ndarray) -> list[str]:
    cosine = max(np.median(np.abs(null @ _main_direction(each.moves(stored)))) for each in changes)
    if cosine < ALIKE:
        return []
    return [
        f"The stream here varies mostly along the edit's own direction, so the random directions are much like it "
        f"(median cosine {cosine:.2f}). A large p-value then says little against it."
    ]
