"""Patching's effect over pairs: the mean change, over the mean gap."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ...analyze.common.intervals import Jackknife

CELL = ["_unit", "place"]
PAIR = ["example_id", "source_id"]
FEWEST_TO_SPLIT = 6
CANDIDATES = 3
Cell = tuple[int, str]


def couples_of(table: pl.DataFrame) -> np.ndarray:
    """A pair and its reverse have one gap, and so count as one."""
    ends = pl.struct(pl.min_horizontal(PAIR).alias("low"), pl.max_horizontal(PAIR).alias("high"))
    return table.select(ends.rank("dense") - 1).to_series().to_numpy()


def _ratios(pairs: pl.DataFrame, changes_nk: np.ndarray) -> pl.DataFrame:
    """For each column of changes, with Fieller's 95% interval. It has no bounds where the mean gap could be zero."""
    jack, way = Jackknife(couples_of(pairs)), pairs["_way"].to_numpy()[:, None]
    changes_nk, gaps_n1 = changes_nk * way, pairs["gap"].to_numpy()[:, None] * way
    (change, of_changes), (gap, of_gaps), (_, of_sums) = map(
        jack.means, (changes_nk, gaps_n1, changes_nk + gaps_n1)
    )
    # The effects e for which changes - e * gaps could have a mean of zero: a e² - 2 b e + c ≤ 0.
    a, c = gap**2 - jack.reach**2 * of_gaps, change**2 - jack.reach**2 * of_changes
    b = change * gap - jack.reach**2 * (of_sums - of_changes - of_gaps) / 2
    half, a = np.sqrt(np.maximum(b * b - a * c, 0)), np.where(a > 0, a, np.nan)
    columns = {
        "effect": change / np.where(gap, gap, np.nan),
        "ci_low": (b - half) / a,
        "ci_high": (b + half) / a,
    }
    return pl.DataFrame(columns).fill_nan(None).with_columns(n=pl.lit(pairs.height, pl.Int64))


def ratio_of_means(table: pl.DataFrame) -> dict[str, Any]:
    return _ratios(table, table["change"].to_numpy()[:, None]).row(0, named=True)


def average(table: pl.DataFrame) -> pl.DataFrame:
    """A line for each cell. `_way` is the sign that each pair's gap should have.

    Each pair has a line for every unit at each of its places, in the units' order.
    """
    frames = []
    for part in table.partition_by("place"):
        pairs = part.filter(_unit=0)
        changes = part["change"].to_numpy().reshape(pairs.height, -1)
        cells = part.head(changes.shape[1]).select(CELL).hstack(_ratios(pairs, changes))
        frames.append(
            cells.with_columns(wrong_sign=pl.lit((pairs["gap"] * pairs["_way"] < 0).sum(), pl.Int64))
        )
    return pl.concat(frames).sort("_unit", maintain_order=True)


class Choice(NamedTuple):
    """The cell that does most, either way, and the pairs that may score it."""

    cell: Cell
    scoring: np.ndarray
    """For each line of the table."""
    chosen_on: int
    """How many pairs chose it, if those are others."""


def candidates(table: pl.DataFrame, seed: int, among: Collection[Cell] | None = None) -> list[Choice]:
    """Those of some cells that do most, either way, and the first most. Half of the pairs choose, and the others score.

    Were each left out in turn, all would make one lucky choice.
    """
    couples = couples_of(table)
    count, scoring = int(couples.max()) + 1, np.ones(table.height, bool)
    choosing = table
    if count >= FEWEST_TO_SPLIT and table.n_unique(CELL) > 1:
        half = np.random.default_rng(seed).permutation(count)[couples] >= count // 2
        others = table.filter(~half).join(table.filter(half), on="place", how="semi", maintain_order="left")
        if others.height:
            choosing, scoring = others, half
    change, gap = ((pl.col(name) * pl.col("_way")).sum() for name in ("change", "gap"))
    merits = choosing.group_by(CELL, maintain_order=True).agg(merit=(change / gap).abs().fill_nan(None))
    ranked = merits.sort("merit", descending=True, nulls_last=True, maintain_order=True).select(CELL).rows()
    ranked = [cell for cell in ranked if among is None or cell in among] or ranked
    chosen_on = 0 if scoring.all() else choosing.n_unique(PAIR)
    return [Choice(cell, scoring, chosen_on) for cell in ranked[:CANDIDATES]]


def score_cell(table: pl.DataFrame, choice: Choice) -> dict[str, Any]:
    """A cell that was chosen on the pairs that score it gets no interval."""
    cell = dict(zip(CELL, choice.cell, strict=True))
    lines = table.filter(choice.scoring, **cell)
    found = cell | ratio_of_means(lines) | {"chosen_on": choice.chosen_on}
    found["several"] = bool(couples_of(lines).any())
    found["tested"] = bool(choice.chosen_on) or (found["several"] and table.n_unique(CELL) == 1)
    return found if found["tested"] else found | {"ci_low": None, "ci_high": None}


def agreement(results: pl.DataFrame) -> dict[str, Any]:
    """How the estimates compare with the cells that were also patched exactly."""
    both = results.filter("exact").drop_nulls(["effect", "estimate"])
    exact, estimate = both["effect"].to_numpy(), both["estimate"].to_numpy()
    varies = both.height > 2 and exact.std() > 0 and estimate.std() > 0
    return {
        "cells": both.height,
        "correlation": float(np.corrcoef(exact, estimate)[0, 1]) if varies else None,
        "same_sign": int((np.sign(exact) == np.sign(estimate)).sum()),
        "largest_error": float(np.abs(exact - estimate).max(initial=0)),
    }
