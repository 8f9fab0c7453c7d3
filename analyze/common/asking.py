"""What every analysis does with its run and its arguments first."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ...schemas.options import NARROWING, options_of, require_sound
from ...schemas.sites import parse_names
from ...store.labels.added import mentioned
from ...store.runs import Run
from ...system.errors import require_at_least
from ...system.terminal import caution

P = ParamSpec("P")
R = TypeVar("R")


def analysis(function: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments, and pass on the run with its labels as they are now.

    Where a label is named, it may be a SQL expression or a nested field. The run then has a label of that name.
    With a `Narrowing` option, it has only the examples that were sampled, from the first run if there are several.
    """
    signature, options = inspect.signature(function), options_of(function)
    single, listed = (
        [name for name, option in options.items() if option.flag.metavar == kind]
        for kind in ("LABEL", "LABELS")
    )
    narrows = any(option.flag is NARROWING for option in options.values())

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        require_sound(function, given)
        labels = [given[name] for name in single if isinstance(given[name], str)]
        labels += [each for name in listed for each in parse_names(given[name])]

        sampled: list[int] = []

        def ready(run: Any) -> Any:
            if not isinstance(run, Run):
                return run
            run.refresh_labels()
            if narrows and given["sample"] is not None:
                require_at_least(1, sample=given["sample"])
                sampled[:] = sampled or run.sampled(
                    given["sample"], given["at"], given["where"], given["seed"]
                )
                run = run.narrowed(sampled) if sampled else run
            return run.deriving(labels)

        several = isinstance(given["run"], Sequence) and not isinstance(given["run"], str)
        given["run"] = list(map(ready, given["run"])) if several else ready(given["run"])
        first = next(iter(given["run"]), None) if several else given["run"]
        label = given.get("target") or given.get("color")
        usual = "at" in given and parse_names(given["at"]) == parse_names(options["at"].default)
        if usual and isinstance(first, Run) and label in labels and (marks := _marks_with(first, str(label))):
            caution(f"The last token has no {label}, so this is at the marks that do: --at {marks}.")
            given["at"] = marks
        return function(*bound.args, **bound.kwargs)

    return call


def _marks_with(run: Run, label: str) -> str:
    """The marks that have a label or all that it is made from, if `last` lacks it, as it does a part of speech."""
    own = [name for name in run.marks.columns[3:] if name not in run.derived]
    needed = (
        mentioned({"label": label}, own) if label in run.derived else [name for name in own if name == label]
    )
    marks = run.marks.drop_nulls(needed)["mark"].unique(maintain_order=True).to_list()
    return "" if "last" in marks else ",".join(marks)
