"""What could mislead in a probe's result."""

from typing import Any

import numpy as np

from ...system.errors import InputError
from .scoresheet import Scoresheet

FEW_GROUPS = 10
RARE = 0.5
"""A class is rare with under this much of an equal share."""

Sheets = list[tuple[Any, np.ndarray, Scoresheet]]
"""For each slice, its value of `by`, its lines and its sheet."""


def cautions(sheets: Sheets, rows: np.ndarray, cv: str, summary: dict[str, Any]) -> list[str]:
    """The figures of a random split also go into `summary`."""
    notes = _of_the_target(sheets) + of_the_groups([sheet for _, _, sheet in sheets])
    if places := list(dict.fromkeys(name for _, _, sheet in sheets for name in sheet.unconverged)):
        notes.append(f"The solver did not converge for {_listed(places)}. Those scores may be too low.")
    if absent := sorted({str(value) for _, _, sheet in sheets for value in sheet.absent_classes()}):
        notes.append(
            f"{len(absent)} classes are absent from a fold's training samples, and count as errors there: "
            f"{_listed(absent)}."
        )
    first = sheets[0][2]
    for label in (name for name in first.question.given if not first.index[name].dtype.is_numeric()):
        share = np.concatenate([sheet.unseen(label) for _, _, sheet in sheets]).mean()
        if share > 0.5:
            raise InputError(
                f"--given {label} cannot be allowed for: {share:.0%} of test samples have a value of "
                "it that training lacks. Choose another --group."
            )
        if share:
            notes.append(
                f"For {share:.1%} of test samples, {label} has a value that training lacks, and is not allowed for."
            )
    if unused := sum(int((sheet.folds.fold < 0).sum()) for _, _, sheet in sheets):
        notes.append(
            f"Left {unused:,} samples out of training, since they share a row or a group with held-out ones."
        )
    if cv == "random":
        twins = _share_in_training([(rows[lines], sheet.tested) for _, lines, sheet in sheets])
        related = _share_in_training([(sheet.folds.group, sheet.tested) for _, _, sheet in sheets])
        summary |= {"twin_share": twins, "group_share": related}
        also = f", and {related:.0%} share a {summary['group']} with it" if summary["group"] else ""
        notes.append(
            f"Under this random split, {twins:.0%} of the test samples have a duplicate in training{also}."
        )
    return notes


def _share_in_training(slices: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """Given each slice's keys and which samples it tests, the share of those whose key is also trained on."""
    return float(np.concatenate([np.isin(keys[tested], keys[~tested]) for keys, tested in slices]).mean())


def _listed(names: list[str]) -> str:
    return ", ".join(names[:10]) + (", …" if len(names) > 10 else "")


def _of_the_target(sheets: Sheets) -> list[str]:
    question = sheets[0][2].question
    values = np.concatenate([sheet.problem.targets[0] for _, _, sheet in sheets])
    if (
        question.kind in ("logistic", "means")
        and (shares := np.bincount(values) / len(values)).min() * len(shares) < RARE
    ):
        return [
            f"The classes are unequal: always guessing the commonest has an accuracy of {shares.max():.2f}. "
            "Go by balanced_accuracy or auroc."
        ]
    return []


def of_the_groups(sheets: list[Scoresheet]) -> list[str]:
    if (fewest := min(sheet.jack.count for sheet in sheets)) >= FEW_GROUPS:
        return []
    return [
        f"The tested samples form only {fewest} independent group{'s' if fewest > 1 else ''}. With under {FEW_GROUPS}, "
        "intervals are rough or missing, and a p-value can be large however good the score."
    ]
