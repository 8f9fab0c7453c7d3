"""How the search for the target ranks among its controls."""

import numpy as np
import polars as pl


def rank_test(results: pl.DataFrame, control: str) -> dict[str, float | None]:
    """The chance that the target's search would beat so many controls, were it just one of them.

    A search beats another by succeeding with fewer dimensions. The counts are added over the prompts, and the
    distribution of that sum is exact. `least_p` is the p-value of a search that beat every control.
    """
    chances, beaten, least = np.ones(1), 0, 1.0
    for part in results.filter(pl.col("search").is_in(["influence", control])).partition_by("example_id"):
        ks = part["least_k"].cast(pl.Float64).fill_null(np.inf).to_numpy()
        if ks[0] > 0:  # otherwise the model gives the target with no swap
            wins = (ks[:, None] < ks).sum(1)
            chances, beaten = np.convolve(chances, np.bincount(wins) / len(ks)), beaten + wins[0]
            least /= len(ks)
    return {"p_value": min(float(chances[beaten:].sum()), 1.0), "least_p": least}
