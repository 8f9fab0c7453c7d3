"""What a probe chooses when it is not told: its kind, its classes, and which samples stay together."""

from typing import Any

import numpy as np
import polars as pl

from ...schemas.sites import Names
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ..common.near_duplicates import NEAR_DUPLICATES
from ..common.samples import codes, default_group
from .scoresheet import KINDS

MAX_CLASSES = 256
MAX_DEGREE = 8


def has_two_numbers(target: pl.Series) -> bool:
    """Such as 0 and 1. They are classes."""
    return target.dtype.is_numeric() and target.drop_nulls().n_unique() == 2


def is_measured(target: pl.Series) -> bool:
    """Whether it is taken as a number, and not as classes."""
    return target.dtype.is_numeric() and not has_two_numbers(target)


def choose_kind(target: pl.Series, kind: str | None, degree: int | None) -> tuple[str, int]:
    kind = kind or ("linear" if is_measured(target) else "logistic")
    require_choice("kind", kind, KINDS)
    if kind in ("linear", "taylor") and not (target.dtype.is_numeric() or target.dtype == pl.Boolean):
        raise InputError(
            f"A {kind} probe needs numbers, and {target.name!r} holds {target.dtype}. Use --kind logistic."
        )
    if degree is not None and (kind not in ("taylor", "reverse") or not 1 <= degree <= MAX_DEGREE):
        raise InputError(f"--degree is for taylor and reverse probes, and runs from 1 to {MAX_DEGREE}.")
    return kind, degree or {"taylor": 5, "reverse": 2}.get(kind, 1)


def choose_classes(target: pl.Series, kind: str) -> list[Any]:
    if kind in ("linear", "taylor") or (kind == "reverse" and target.dtype.is_numeric()):
        return []
    classes = target.unique().sort().to_list()
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{target.name!r} has {len(classes):,} different values; a probe takes up to {MAX_CLASSES} classes."
        )
    return classes


def is_running_text(run: Run, index: pl.DataFrame, target: str) -> bool:
    """Whether the samples are many tokens or words of each text, with labels of their own."""
    if (
        not run.kind.has_tokenizer
        or index.n_unique(list({"example_id", target})) == index["example_id"].n_unique()
    ):
        return False
    return "mark" not in index.columns or index.select("example_id", "mark").is_duplicated().any()


def without_shared_starts(
    indexes: list[pl.DataFrame], by: str | None, notes: list[str]
) -> list[pl.DataFrame]:
    """Texts that start alike share rows, which would tie them all into one group. The first keeps such a row."""
    over = list(dict.fromkeys(["row_id", by or "row_id"]))
    is_first = pl.col("example_id") == pl.col("example_id").first().over(over)
    keep = np.all([index.select(is_first).to_series().to_numpy() for index in indexes], axis=0)
    if not keep.all():
        notes.append(
            f"Left out {(~keep).sum():,} of {len(keep):,} samples whose text so far is that of an earlier example, "
            "and so has the same activation."
        )
    return [index.filter(keep) for index in indexes]


def _parts_unlike_twins(index: pl.DataFrame, target: str, held_out: np.ndarray) -> bool:
    """Whether --test-where parts near-duplicates that do not share their label, as a statement and its negation."""
    sets, label = codes(index[NEAR_DUPLICATES]), codes(index[target])
    if label.max() >= MAX_CLASSES and not index[target].dtype.is_numeric():
        return False
    values = label[:, None] / 1.0 if index[target].dtype.is_numeric() else np.eye(label.max() + 1)[label]
    sums = np.zeros((2, sets.max() + 1, values.shape[1]))
    for side, lines in zip(sums, (held_out, ~held_out), strict=True):
        np.add.at(side, sets[lines], values[lines] - values[lines].sum(0) / max(lines.sum(), 1))
    agreement = (sums[0] * sums[1]).sum(1)
    return bool(agreement.any() and agreement.sum() < 1.64 * np.linalg.norm(agreement))


def usual_group(
    run: Run,
    index: pl.DataFrame,
    at: Names | None,
    target: str,
    held_out: np.ndarray | None,
    in_text: bool,
    notes: list[str],
) -> str | None:
    if held_out is not None and NEAR_DUPLICATES in index and _parts_unlike_twins(index, target, held_out):
        notes.append(
            f"Some held-out prompts have near-duplicates in training. Those stay, since their {target} agrees no more "
            "often than by chance."
        )
        return "example_id"
    if group := default_group(run, at):
        return group
    if in_text:
        notes.append("Folds keep the tokens of each example together. For larger units, see --group.")
        return "example_id"
    examples = index["example_id"].n_unique()
    if examples < index.height and index.n_unique(list({"example_id", target})) == examples:
        notes.append(
            "Samples of one example share their label, so folds keep examples together. See --group."
        )
        return "example_id"
    notes.append(
        "No group is known for these samples, so folds keep only identical rows together. If examples are "
        "related (paraphrases, a shared topic), name that column with --group, or scores may be too high."
    )
    return None
