"""A command's flags, made from its function's signature."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from ..schemas.options import Flag, Option, options_of
from ..system.errors import InputError
from ..system.terminal import cautions
from .commands import Command

STORE = Option(
    str,
    Parameter.empty,
    Flag("A store: a folder, hf://datasets/user/name or s3://bucket/path.", positional=True),
)
RUN = Option(str, None, Flag("The run's name. A store with one run needs none.", "NAME"))
RUNS = Option(str, None, Flag("The run's name, or several to compare: a,b.", "NAMES"))
EXTRAS = {
    "chart": Option(Path, None, Flag("Save the chart: .html, .svg, .png or .pdf.", "FILE")),
    "full": Option(bool, False, Flag("Print the statistics and the whole tables, in place of one screen.")),
    "results": Option(Path, None, Flag("Keep results in this folder, and only read the store.", "DIR")),
    "format": Option(Literal["table", "csv", "json", "xlsx"], "table", Flag("How to print the table.")),
}


def _typed_as(option: Option) -> Any:
    """What the command line makes of a value. All but numbers and switches arrive as text."""
    if option.flag.repeated:
        return list[str]
    if get_origin(option.kind) is Literal:
        return option.kind
    return next((kind for kind in (bool, int, float, Path) if option.kind in (kind, kind | None)), str)


def _parameter(name: str, option: Option) -> Parameter:
    flag = option.flag
    if flag.positional:
        declared = typer.Argument(help=flag.help, metavar=name.upper())
    else:
        names = ["--" + name.replace("_", "-")] if option.default is False else []  # it needs no --no-…
        names += [f"--{flag.name}"] if flag.name else []
        metavar = flag.metavar or {int: "N", float: "X", str: "TEXT"}.get(_typed_as(option))
        declared = typer.Option(*names, help=flag.help, metavar=metavar)
    annotation: Any = Annotated[_typed_as(option), declared]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)


def callback(command: Command) -> Callable[..., None]:
    """What typer calls. A function that starts with a store or a run is given it opened."""
    function = command.function
    options, first = options_of(function), next(iter(inspect.signature(function).parameters.values()))
    opens = None if first.name in options else first.name
    compares = any(get_origin(kind) is Sequence for kind in get_args(first.annotation))

    def call(**flags: Any) -> None:
        if flags.get("chart"):  # a bad name should not wait for the long work
            from ..analyze.common.drawing import chart_format

            chart_format(flags["chart"])
        if flags.get("format") == "xlsx" and sys.stdout.isatty():
            raise InputError("A workbook is not for the terminal. End the command with: > table.xlsx")
        arguments = {name: flags[name] for name in options}
        with cautions.holding() if "full" in flags else nullcontext():
            if opens:
                arguments[opens] = _open(flags, compares)
            command.show(function(**arguments), flags)

    declared = {"store": STORE} if opens else {}
    if opens == "run":
        declared["run"] = RUNS if compares else RUN
    declared |= options | {name: EXTRAS[name] for name in command.extras}
    parameters = [_parameter(name, option) for name, option in declared.items()]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call


def _open(flags: dict[str, Any], compares: bool) -> Any:
    from ..store import open_store

    store = open_store(flags["store"], results=flags.get("results"))
    if "run" not in flags:
        return store
    if compares and "," in (flags["run"] or ""):
        return [store.run(name.strip()) for name in flags["run"].split(",")]
    return store.run(flags["run"])
