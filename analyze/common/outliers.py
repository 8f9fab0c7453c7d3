"""The first token of a text, whose activation is often tens of times larger than any other."""

import numpy as np
import polars as pl

OUTSIZED = 5


def outsized(values: np.ndarray) -> np.ndarray:
    """Which of some vectors are over `OUTSIZED` times the usual length."""
    lengths = np.linalg.norm(values, axis=1)
    return lengths > OUTSIZED * np.quantile(lengths, 0.5, method="lower")


def first_token_note(index: pl.DataFrame, squares: np.ndarray, place: str) -> list[str]:
    """A caution, if a few first tokens hold most of the variance. `squares` are the samples' parts of it."""
    first = (index["position"] == 0).fill_null(False).to_numpy()
    if first.mean() > 0.25 or squares[first].sum() <= squares.sum() / 2:
        return []
    return [
        f"First tokens are {first.mean():.0%} of the samples, and hold most of the variance of {place}, so these "
        'figures are mostly about them. Leave them out with --where "position > 0".'
    ]
