"""What every analysis does with its run and its arguments first."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args, get_origin

from ...schemas.options import NARROWING, Options, options_of, require_sound
from ...schemas.sites import from_the_end, parse_names
from ...store.rounding import Ruined
from ...store.runs import Run
from ...system.errors import InputError, require_at_least
from ...system.inputs import is_step, recording
from ...system.terminal import caution
from .near_duplicates import NEAR_DUPLICATES, with_near_duplicates
from .samples import require_run

P = ParamSpec("P")
Given = TypeVar("Given", bound=Options)
Runs = TypeVar("Runs")
R = TypeVar("R")


def analysis(
    kind: Callable[P, Given],
) -> Callable[[Callable[[Runs, Given], R]], Callable[Concatenate[Runs, P], R]]:
    """Make `function(run, options)` one that takes the run and each option by name, and records what it reads.

    It is given the run with its labels as they are now. Where a label is named, it may be a SQL expression or a
    nested field, and the run then has a label of that name. With a `Narrowing` option, the run has only the
    examples that were sampled, from the first run if there are several.
    """

    def decorate(function: Callable[[Runs, Given], R]) -> Callable[Concatenate[Runs, P], R]:
        own = inspect.signature(function)
        first = next(iter(own.parameters.values())).replace(name="run")
        signature = own.replace(parameters=[first, *_parameters(kind)])
        compares = any(get_origin(each) is Sequence for each in get_args(first.annotation))

        @wraps(function)
        def call(run: Any, *args: P.args, **kwargs: P.kwargs) -> R:
            _require_fitting(function.__name__, signature, [run, *args], kwargs)
            options = kind(*args, **kwargs)
            require_sound(kind, vars(options))
            several = compares and isinstance(run, Sequence) and not isinstance(run, str)
            if not (runs := list(map(require_run, run if several else [run]))):
                raise InputError("Give at least one run.")
            with recording():
                runs, options = _ready(runs, options.settled())
                while True:
                    given: Any = runs if several else runs[0]
                    try:
                        return function(given, options)
                    except Ruined as ruined:
                        if (spared := [each.sparing(ruined.sites) for each in runs]) == runs:
                            raise
                        runs = spared

        vars(call)["__signature__"] = signature
        return call

    return decorate


def _parameters(kind: Any) -> list[inspect.Parameter]:
    """A class's own fields come before those that it inherits."""
    parameters = inspect.signature(kind).parameters
    names = dict.fromkeys(name for each in kind.__mro__ for name in inspect.get_annotations(each))
    return sorted((parameters[name] for name in names if name in parameters), key=lambda each: each.kind)


def _require_fitting(
    name: str, signature: inspect.Signature, args: list[Any], kwargs: dict[str, Any]
) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = list(signature.parameters)[1:]
        near = [each for wrong in kwargs.keys() - set(names) for each in get_close_matches(wrong, names, 1)]
        hint = (
            f"Did you mean {near[0]}=?" if near else f"After the run, name each: {'=, '.join(names[:5])}=, …"
        )
        raise TypeError(f"{name}(): {error}. {hint}") from None


def _ready(runs: list[Run], options: Given) -> tuple[list[Run], Given]:
    depths = {run.manifest.model.n_layers for run in runs}
    if len(depths) == 1:  # so that a result at -1 is the same as at the last layer
        named = {name: value for name, value in vars(options).items() if name in ("layer", "layers", "mlps")}
        options = replace(options, **{name: from_the_end(each, *depths) for name, each in named.items()})  # type: ignore[arg-type]
    labels, given, flags = options.labels(), vars(options), options_of(type(options))
    for run in runs:
        run.refresh()
        run.look_for(*labels)
        run.look_for_marks(name for each in options.named("MARKS") for name in parse_names(each))
    if any(option.flag is NARROWING for option in flags.values()) and given["sample"] is not None:
        require_at_least(1, sample=given["sample"])
        if sampled := runs[0].sampled(given["sample"], given["at"], given["where"], given["seed"]):
            runs = [run.narrowed(sampled) for run in runs]
    if not is_step():  # a step may be given names out of a store, and those are never run as SQL
        runs = [run.deriving(labels) for run in runs]
    label = given.get("target") or given.get("color")
    usual = "at" in flags and parse_names(given["at"]) == parse_names(flags["at"].default)
    if usual and label in labels and (marks := _marks_with(runs[0], str(label))):
        caution(f"The last token has no {label}, so this is at the marks that do: --at {marks}.")
        options = replace(options, at=marks)  # type: ignore[arg-type]
    if options.relates_samples and given["group"] in (None, NEAR_DUPLICATES) and not is_step():
        runs = with_near_duplicates(runs, vars(options))
    return runs, options


def _marks_with(run: Run, label: str) -> str:
    """The marks that have a label or all that it is made from, if `last` lacks it, as it does a part of speech."""
    own = [name for name in run.marks.columns[3:] if name not in run.derived]
    read = run.derived[label].read.labels.get(run.labels_of.name, {}) if label in run.derived else {}
    needed = [name for name in own if name == label or name.lower() in read]
    marks = run.marks.drop_nulls(needed)["mark"].unique(maintain_order=True).to_list()
    return "" if "last" in marks else ",".join(marks)
