"""The two programs, and how a user's mistake ends one."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from ..system.arguments import on_command_line
from ..system.errors import MidstreamError
from ..system.terminal import WIDEST, say
from .commands import COMMANDS
from .flags import callback
from .help import Commands, Flags

SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
    "context_settings": {"max_content_width": WIDEST},
}


def make_app(wanted: Callable[[str], bool]) -> typer.Typer:
    """The program. Only the `wanted` commands get their flags, since reading those imports their libraries."""
    summary = (
        "Learn where a model holds a quantity, and whether it uses it. Start with `extract`, which saves every layer "
        "into a store; the other commands ask questions of that store. Each has --help, with examples."
    )
    app = typer.Typer(cls=Commands, help=summary, no_args_is_help=True, **SETTINGS)
    study = typer.Typer(
        cls=Commands,
        help="Reproduce a paper, from the model to the report.",
        no_args_is_help=True,
        **SETTINGS,
    )
    app.add_typer(study, name="study")
    for command in COMMANDS:
        group, _, name = command.name.rpartition(" ")
        register = (study if group else app).command(name, cls=Flags, help=command.summary)
        register(callback(command) if wanted(name) else lambda: None)
    return app


@on_command_line()
def _run(program: typer.Typer, name: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a prompt's characters
        # Windows would use its code page, and alter the line ends inside a CSV's cells.
        if not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    try:
        program(prog_name=name)
    except BrokenPipeError:
        os._exit(0)
    except (MidstreamError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        say("Error: Out of memory. Finished work is kept. Ask for less, with --sample, --where or --layers.")
        sys.exit(1)


def main() -> None:
    _run(make_app(lambda name: name in sys.argv[1:]), "midstream")


def extract_main() -> None:
    program = typer.Typer(**SETTINGS)
    command = next(each for each in COMMANDS if each.name == "extract")
    program.command(
        "extract", cls=Flags, help=command.summary, context_settings=SETTINGS["context_settings"]
    )(callback(command))
    _run(program, "extract")
