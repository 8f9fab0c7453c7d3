"""What a lens or a subspace was fitted on, where it can show what a site does not hold.

A sample is known by its inputs so far, and an example by all of them, so both are found again in any run.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl
import xxhash

from ...schemas.manifest import Analysis
from ...store.runs import Run
from ...system.errors import InputError
from ...system.inputs import remark
from .samples import input_spans

FITTED_ON = "fitted_on"
"""The result's array with those digests."""


def _digests(run: Run, samples: pl.DataFrame) -> np.ndarray:
    """(2, samples): of each sample, and of its example."""
    texts, ends = input_spans(run, samples)
    inputs = texts.tokens[run.kind.input_column].to_numpy().astype(run.kind.input_dtype)

    def of(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        spans = (inputs[start:stop].data for start, stop in zip(starts, stops, strict=True))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, spans), np.uint64)

    starts, first, example = np.unique(texts.starts, return_index=True, return_inverse=True)
    whole = of(starts, starts + texts.sizes[first])
    return np.stack([of(texts.starts, ends + 1), whole[example]])


def recorded(run: Run, samples: pl.DataFrame) -> dict[str, np.ndarray]:
    """For the arrays of a result that is fitted on these."""
    return {FITTED_ON: np.unique(_digests(run, samples))}


def were_fitted_on(
    run: Run, index: pl.DataFrame, record: Analysis, arrays: Mapping[str, np.ndarray]
) -> np.ndarray:
    """For each sample, whether a result was fitted on it or on its example. With no record, all of its own run were."""
    if FITTED_ON in arrays:
        sample, example = np.isin(_digests(run, index), arrays[FITTED_ON])
        return sample | example
    remark(f"{record.id} does not record what it was fitted on, so these samples may not be held out.")
    return np.full(index.height, record.run_id == run.id)


def held_out(
    run: Run, index: pl.DataFrame, record: Analysis, arrays: Mapping[str, np.ndarray]
) -> pl.DataFrame:
    if (fitted := were_fitted_on(run, index, record, arrays)).all():
        cure = (
            "Choose others, or extract more"
            if FITTED_ON in arrays
            else "To record which are, run its command again"
        )
        raise InputError(
            f"None of these {index.height:,} samples is known to be held out from fitting {record.id}. {cure}."
        )
    if fitted.any():
        remark(f"Left out {fitted.sum():,} of {index.height:,} samples that {record.id} was fitted on.")
    return index.filter(~fitted)
