"""The features that go with a label: chosen on half of the groups, and scored on the others."""

from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array
from scipy.stats import rankdata

from ...system.errors import InputError
from ..common.intervals import Jackknife, number, ratio
from ..common.shuffling import donors, varies_within
from ..common.statistics import family_p_values, held_out_half
from ..probes.cautions import FEW_GROUPS
from ..probes.controls.permutations import DRAWS
from ..probes.metrics import auroc

RANKED = 20


def rank_features(
    values: csr_array, labels: np.ndarray, groups: np.ndarray, examples: np.ndarray, seed: int
) -> tuple[pl.DataFrame, dict[str, int]]:
    """`labels` are booleans, for the AUROC, or numbers, for Spearman's correlation."""
    if (count := len(np.unique(groups))) < 2 * FEW_GROUPS:
        raise InputError(
            f"To choose features on some groups and score them on others takes {2 * FEW_GROUPS} groups, and these "
            f"samples form {count}. Choose more samples, a later mark or a finer --group."
        )
    held, classes = held_out_half(groups, seed), labels.dtype == bool
    if any(np.ptp(labels[side].astype(float)) == 0 for side in (held, ~held)):
        raise InputError(
            "In one half of the groups the label has only one value, so no feature can be ranked."
        )
    agreement = _agreement(values[~held], labels[~held])
    if not len(
        chosen := np.argsort(-np.abs(agreement), kind="stable")[: min(RANKED, np.count_nonzero(agreement))]
    ):
        raise InputError("No feature varies in these samples.")
    signs, tested, labels = np.sign(agreement[chosen]), values[held][:, chosen].toarray(), labels[held]
    jack, ranks, own = Jackknife(groups[held]), _centred_ranks(tested), _centred_ranks(labels)
    rng, by_size = np.random.default_rng([seed, 7]), varies_within(groups[held], labels)
    draws = np.vstack([own, own[donors(groups[held], examples[held], DRAWS, rng, by_size)]])
    p_values = family_p_values(np.nan_to_num(ratio(draws @ ranks * signs, np.linalg.norm(ranks, axis=0))).T)
    lines = []
    for place, feature in enumerate(chosen.tolist()):
        line: dict[str, Any] = {"rank": place + 1, "feature": feature, "sign": int(signs[place])}
        line["metric"], fires = "auroc" if classes else "spearman", tested[:, place] != 0
        line |= (
            _auroc(jack, labels, signs[place] * tested[:, place])
            if classes
            else _correlation(jack, own, ranks[:, place])
        )
        line["p_value"], higher = p_values[place], labels == (signs[place] > 0)
        sides = {"fires": higher, "fires_elsewhere": ~higher} if classes else {"fires": slice(None)}
        lines.append(line | {name: fires[side].mean() for name, side in sides.items()})
    floats: dict[str, Any] = dict.fromkeys(("score", "ci_low", "ci_high"), pl.Float64)
    counts = {"chosen_on": int((~held).sum()), "scored_on": int(held.sum())}
    return pl.DataFrame(lines, schema_overrides=floats), counts


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    return rankdata(values, axis=0) - (len(values) + 1) / 2


def _agreement(values: csr_array, labels: np.ndarray) -> np.ndarray:
    """Each feature's covariance with the label, in ranks. For two classes it orders as the AUROC does.

    Ranks are counted from that of 0, which keeps them sparse.
    """
    entries, count = values.tocoo(), len(labels)
    value, others = pl.col("value"), count - pl.len()
    ranks = value.rank() + (value > 0) * others - (value < 0).sum() - (others + 1) / 2
    own = (
        pl.DataFrame({"feature": entries.col, "value": entries.data})
        .select(ranks.over("feature"))
        .to_series()
    )
    return np.bincount(entries.col, own.to_numpy() * _centred_ranks(labels)[entries.row])


def _auroc(jack: Jackknife, positive: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """A few groups in which it never fires would give no width, so the variance allows for one in which it does."""
    areas = auroc(jack, positive, scores)
    fewest = min(len(np.unique(jack.group[side])) for side in (positive, ~positive))
    low, high = jack.share_bounds(
        areas[0], float(jack.variance(areas)) + (0.5 / fewest) ** 2 * (0 < areas[0] < 1)
    )
    return {"score": number(areas[0]), "ci_low": number(low), "ci_high": number(high)}


def _correlation(jack: Jackknife, one: np.ndarray, other: np.ndarray) -> dict[str, Any]:
    n, x, y, xx, yy, xy = jack.total(
        np.column_stack([np.ones(len(one)), one, other, one**2, other**2, one * other])
    ).T
    scores = ratio(xy - x * y / n, np.sqrt(np.maximum((xx - x**2 / n) * (yy - y**2 / n), 0)))
    even = np.arctanh(np.clip(scores, -1 + 1e-12, 1 - 1e-12))
    # The ranks are held fixed, though they vary from sample to sample too. This is Bonett and Wright's allowance.
    ends = jack.interval(even[0] + (even - even[0]) * np.sqrt(1 + scores[0] ** 2 / 2))
    return {"score": number(scores[0])} | {name: each and float(np.tanh(each)) for name, each in ends.items()}
