"""The prompts that a result was fitted on or chosen by, which no later test of it may use."""

from collections.abc import Collection, Iterable

import numpy as np
import polars as pl
import xxhash

SEEN = "seen"
"""The result's array with their digests."""


def digests_of(prompts: Iterable[str]) -> np.ndarray:
    """What tells each prompt in another run, whose ids are not these."""
    return np.array([xxhash.xxh3_64_intdigest(each.encode()) for each in prompts], np.uint64)


def were_seen(examples: pl.DataFrame, seen: Collection[int]) -> pl.Series:
    return pl.Series(np.isin(digests_of(examples["prompt"]), np.fromiter(seen, np.uint64)))
