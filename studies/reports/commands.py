"""The command that repeats a run or a result."""

import json
import shlex
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from ...analyze.common.result import Result
from ...schemas.options import options_of
from ...store import Run


def _public_functions() -> dict[str, Callable[..., Any]]:
    folders = [import_module(f"...{name}", __package__) for name in ("analyze", "intervene", "studies")]
    return {name: getattr(folder, name) for folder in folders for name in folder.__all__}


def result_kinds() -> dict[str, type[Result]]:
    """Every kind of result. Each registers itself when the function that makes it is imported."""
    _public_functions()
    return Result.kinds


def command(words: list[str], options: Mapping[str, Any]) -> str:
    words = list(words)
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, dict):
            words += [f"--{flag}", json.dumps(value)]
        elif isinstance(value, list):
            for each in value:
                words += [f"--{flag}", str(each)]
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)


def result_command(result: Result, store: str, run: Run) -> str:
    """A result that no public function makes has none, and nor has one whose metric was a function."""
    if not (function := _public_functions().get(result.function_name)):
        return ""
    if str(result.params.get("metric")).startswith("(the function "):
        return ""
    options = {
        "run": result.params["run"]
        if result.kind in ("compare", "transfer") and "run" in result.params
        else run.name
    }
    for name, option in options_of(function).items():
        if name in result.params and result.params[name] != option.default:
            options[name] = result.params[name]
    return command(["midstream", result.function_name.replace("_", "-"), store], options)
