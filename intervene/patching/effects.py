"""Patching's effect over pairs: the mean change, over the mean gap."""

from typing import Any

import numpy as np
import polars as pl

from ...analyze.common.intervals import Jackknife, number

CELL = ["site", "layer", "place"]


def _couples(table: pl.DataFrame) -> np.ndarray:
    """A pair and its reverse have one gap, and so count as one."""
    ends = np.sort(table.select("example_id", "source_id").to_numpy(), axis=1)
    return np.unique(ends, axis=0, return_inverse=True)[1].ravel()


def ratio_of_means(table: pl.DataFrame) -> dict[str, Any]:
    """With Fieller's 95% interval. It has no bounds where the mean gap cannot be told from zero."""
    jack = Jackknife(_couples(table))
    changes, gaps = (jack.mean((table[name] * table["_way"]).to_numpy()) for name in ("change", "gap"))
    line = {
        "effect": changes[0] / gaps[0] if gaps[0] else None,
        "ci_low": None,
        "ci_high": None,
        "n": table.height,
    }
    of_changes, of_gaps, of_sums = (
        jack.reach**2 * jack.variance(each) for each in (changes, gaps, changes + gaps)
    )
    # The effects e for which changes - e * gaps could have a mean of zero: a e² - 2 b e + c ≤ 0.
    a, c = gaps[0] ** 2 - of_gaps, changes[0] ** 2 - of_changes
    b = changes[0] * gaps[0] - (of_sums - of_changes - of_gaps) / 2
    if a > 0:
        half = np.sqrt(max(b * b - a * c, 0))
        line |= {"ci_low": number((b - half) / a), "ci_high": number((b + half) / a)}
    return line


def average(table: pl.DataFrame) -> pl.DataFrame:
    """`_way` is the sign that each pair's gap should have."""
    lines = [
        dict(zip(CELL, cell, strict=True))
        | ratio_of_means(part)
        | {"wrong_sign": int((part["gap"] * part["_way"] < 0).sum())}
        for cell, part in table.partition_by(CELL, as_dict=True).items()
    ]
    return pl.DataFrame(lines, schema_overrides=dict.fromkeys(("effect", "ci_low", "ci_high"), pl.Float64))


def best_cell(table: pl.DataFrame) -> dict[str, Any]:
    """Each pair's effect in the cell that does most for the other pairs, and the cell most often chosen."""
    table = table.with_columns(_couple=_couples(table))
    sums = [(pl.col(name) * pl.col("_way")).sum() for name in ("change", "gap")]
    if (couples := table["_couple"].n_unique()) > 1:
        sums = [each.over(CELL) - each.over(*CELL, "_couple") for each in sums]
    else:
        sums = [each.over(CELL) for each in sums]
    ranked = table.with_columns(_merit=(sums[0] / sums[1]).fill_nan(None)).sort(
        "_merit", descending=True, nulls_last=True, maintain_order=True
    )
    chosen = ranked.unique(["example_id", "source_id"], keep="first", maintain_order=True)
    votes = chosen.group_by(CELL, maintain_order=True).len().sort("len", descending=True, maintain_order=True)
    cell = votes.select(*CELL, chosen_by=pl.col("len") / chosen.height).row(0, named=True)
    return cell | ratio_of_means(chosen) | {"couples": couples}
