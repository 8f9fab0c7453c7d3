"""The samples, sites, groups and classes that experiments on stored samples take by default."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from ...analyze.common.samples import choose_samples, default_group, drop_missing
from ...schemas.examples import as_text
from ...schemas.sites import SITES, Names, parse_names, sweep
from ...store.runs import Run
from ...system.errors import InputError, unknown
from ...tasks.registry import task_class
from .cases import one_per_prompt, require_in_prompt


def usual_group(run: Run, marks: str) -> str:
    return (
        default_group(run, marks)
        or default_group(run, task_class(run.manifest.task.name).answer_mark)
        or "prompt"
    )


def sites_to_edit(run: Run, sites: Names | None, layers: list[int], usual: str) -> str:
    """Those named; or else the usual ones, if the run has them; or else those that it has."""
    has_usual = all(map(run.has, sweep(usual, layers)))
    stored = [name for name in run.manifest.settings.sites if name in SITES]
    return ",".join(parse_names(sites or (stored if stored and not has_usual else usual)))


def editable_samples(
    run: Run, marks: str, where: str | None, target: str, labels: Sequence[str | None], notes: list[str]
) -> pl.DataFrame:
    """The samples that have the target, each position once. The run must have `labels` too."""
    index = drop_missing(choose_samples(run, marks, where, [target, *labels]), [target], notes)
    require_in_prompt(run, index)
    return one_per_prompt(run, index).unique(["example_id", "position"], keep="first", maintain_order=True)


def parse_value(value: Any, classes: list[Any]) -> Any:
    """A label's value from the command line: one of the classes, or else a number."""
    if classes:
        matches = [each for each in classes if as_text(each) == as_text(value)]
        matches = matches or [each for each in classes if as_text(each).lower() == as_text(value).lower()]
        if len(matches) != 1:
            raise unknown("class", value, classes)
        return matches[0]
    try:
        return float(value)
    except ValueError:
        raise InputError(f"--value must be a number, not {value!r}.") from None


def class_toward(classes: list[Any], label: str, value: Any) -> Any:
    """The class to move toward: by default the last of two."""
    if len(classes) < 2:
        raise InputError(f"{label!r} has only one class, so it gives no direction.")
    if value is None and len(classes) > 2:
        raise InputError(f"{label!r} has {len(classes)} values. Name the one to move toward with --value.")
    return classes[-1] if value is None else parse_value(value, classes)
