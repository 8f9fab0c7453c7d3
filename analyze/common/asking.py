"""What every analysis does with its run and its arguments first."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ...schemas.options import NARROWING, Option, options_of, require_sound
from ...schemas.sites import parse_names
from ...store.rounding import Ruined
from ...store.runs import Run
from ...system.errors import require_at_least
from ...system.inputs import is_step, recording
from ...system.terminal import caution
from .near_duplicates import NEAR_DUPLICATES, with_near_duplicates

P = ParamSpec("P")
R = TypeVar("R")


def analysis(function: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments, pass on the run with its labels as they are now, and record what the analysis reads.

    Where a label is named, it may be a SQL expression or a nested field. The run then has a label of that name.
    With a `Narrowing` option, it has only the examples that were sampled, from the first run if there are several.
    """
    signature, options = inspect.signature(function), options_of(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        require_sound(function, given)
        several = isinstance(given["run"], Sequence) and not isinstance(given["run"], str)
        runs: list[Any] = list(given["run"]) if several else [given["run"]]
        if not runs or not all(isinstance(each, Run) for each in runs):
            return function(*bound.args, **bound.kwargs)  # which says what it takes
        with recording():
            runs = _ready(runs, options, given)
            while True:
                given["run"] = runs if several else runs[0]
                try:
                    return function(*bound.args, **bound.kwargs)
                except Ruined as ruined:
                    if (spared := [each.sparing(ruined.sites) for each in runs]) == runs:
                        raise
                    runs = spared

    return call


def _ready(runs: list[Run], options: Mapping[str, Option], given: dict[str, Any]) -> list[Run]:
    def named(*kinds: str) -> list[Any]:
        return [given[name] for name, option in options.items() if option.flag.metavar in kinds]

    labels = [each for each in named("LABEL") if isinstance(each, str)]
    labels += [name for each in named("LABELS") for name in parse_names(each)]
    for run in runs:
        run.refresh()
        run.look_for(*labels)
        run.look_for_marks(name for each in named("MARKS") for name in parse_names(each))
    if any(option.flag is NARROWING for option in options.values()) and given["sample"] is not None:
        require_at_least(1, sample=given["sample"])
        if sampled := runs[0].sampled(given["sample"], given["at"], given["where"], given["seed"]):
            runs = [run.narrowed(sampled) for run in runs]
    if not is_step():  # a step may be given names out of a store, and those are never run as SQL
        runs = [run.deriving(labels) for run in runs]
    label = given.get("target") or given.get("color")
    usual = "at" in given and parse_names(given["at"]) == parse_names(options["at"].default)
    if usual and label in labels and (marks := _marks_with(runs[0], str(label))):
        caution(f"The last token has no {label}, so this is at the marks that do: --at {marks}.")
        given["at"] = marks
    if "group" in given and given["group"] in (None, NEAR_DUPLICATES) and not is_step():
        runs = with_near_duplicates(runs, given)
    return runs


def _marks_with(run: Run, label: str) -> str:
    """The marks that have a label or all that it is made from, if `last` lacks it, as it does a part of speech."""
    own = [name for name in run.marks.columns[3:] if name not in run.derived]
    read = run.derived[label].read.labels.get(run.labels_of.name, {}) if label in run.derived else {}
    needed = [name for name in own if name == label or name.lower() in read]
    marks = run.marks.drop_nulls(needed)["mark"].unique(maintain_order=True).to_list()
    return "" if "last" in marks else ",".join(marks)
