"""The examples that a result was fitted on or chosen by, which no later test of it may use."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import polars as pl
import xxhash

from ...schemas.manifest import Analysis
from ...store.runs import Run
from ...system.errors import InputError
from .samples import row_keys

SEEN = "seen"
"""The result's array with their digests."""


def digests_of(prompts: Iterable[object]) -> np.ndarray:
    """What tells each prompt in another run, whose ids are not these. A toy's sequence is told by its number."""
    return np.array([xxhash.xxh3_64_intdigest(str(each).encode()) for each in prompts], np.uint64)


def seen_array(run: Run, samples: pl.DataFrame) -> dict[str, np.ndarray]:
    return {SEEN: np.unique(digests_of(samples[run.kind.example_column].unique()))}


def were_seen(run: Run, samples: pl.DataFrame, seen: Collection[int]) -> pl.Series:
    names = samples[run.kind.example_column]
    distinct = names.unique()
    return names.is_in(distinct.filter(np.isin(digests_of(distinct), np.fromiter(seen, np.uint64))).implode())


def were_fitted_on(
    run: Run, index: pl.DataFrame, record: Analysis, arrays: Mapping[str, np.ndarray]
) -> pl.Series:
    """For each sample, whether a result was fitted on its example, or on another that has the same row."""
    if SEEN not in arrays and record.run_id == run.id:
        raise InputError(
            f"{record.id} was fitted on this run, and does not record on which examples. Run its command again."
        )
    lines = pl.DataFrame({SEEN: were_seen(run, index, arrays.get(SEEN, ())), "row": row_keys(run, index)})
    return lines.select(pl.col(SEEN).any().over("row")).to_series()


def held_out_from(name: str, index: pl.DataFrame, fitted_on: pl.Series, notes: list[str]) -> pl.DataFrame:
    """The samples that the result of that `name` was not fitted on."""
    if fitted_on.all():
        raise InputError(
            f"{name} was fitted on all of these {index.height:,} samples, so it cannot be scored on them. Choose "
            "others, or extract more."
        )
    if count := fitted_on.sum():
        notes.append(f"Left out {count:,} of {index.height:,} samples that {name} was fitted on.")
    return index.filter(~fitted_on)
