"""Tokens whose activations are tens of times larger than others, as a text's first often is."""

import numpy as np
import polars as pl

OUTSIZED = 5


def outsized(values: np.ndarray, usual: float | None = None) -> np.ndarray:
    """Which of some vectors are over `OUTSIZED` times the `usual` length, by default their own."""
    lengths = np.linalg.norm(values, axis=1)
    return lengths > OUTSIZED * (usual_length(lengths) if usual is None else usual)


def usual_length(lengths: np.ndarray) -> float:
    return float(np.quantile(lengths, 0.5, method="lower"))


def first_token_note(index: pl.DataFrame, squares: np.ndarray, place: str) -> list[str]:
    """A caution, if a few first tokens hold most of the variance. `squares` are the samples' parts of it."""
    first = (index["position"] == 0).fill_null(False).to_numpy()
    if first.mean() > 0.25 or squares[first].sum() <= squares.sum() / 2:
        return []
    return [
        f"First tokens are {first.mean():.0%} of the samples, and hold most of the variance of {place}, so these "
        'figures are mostly about them. Leave them out with --where "position > 0".'
    ]
