"""The list of commands, and how a user's mistake ends one."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from ..system.errors import MidstreamError
from . import analysing, extracting, intervening, stores, studying

SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}
COMMANDS: list[Callable[..., None]] = [
    extracting.extract,
    extracting.train,
    stores.info,
    stores.sql,
    stores.verify,
    analysing.lens,
    analysing.probe,
    analysing.apply_probe,
    analysing.umap,
    intervening.swap,
    intervening.patch,
    intervening.steer,
    studying.evidence,
    studying.report,
    stores.push,
    stores.pull,
    extracting.restore,
    stores.export,
]

app = typer.Typer(
    help="Run a transformer once, keep its residual stream, and study it without the model.",
    no_args_is_help=True,
    **SETTINGS,
)
for command in COMMANDS:
    app.command()(command)
study = typer.Typer(help="Reproduce a paper, from the model to the report.", no_args_is_help=True, **SETTINGS)
study.command("precedence")(studying.study_precedence)
study.command("regression")(studying.study_regression)
app.add_typer(study, name="study")


def _run(program: typer.Typer, name: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack a prompt's characters
    try:
        program(prog_name=name)
    except BrokenPipeError:
        os._exit(0)
    except (MidstreamError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


def main() -> None:
    _run(app, "midstream")


def extract_main() -> None:
    program = typer.Typer(**SETTINGS)
    program.command()(extracting.extract)
    _run(program, "extract")
