"""The command that repeats a run or a result."""

import json
import shlex
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from ...analyze.common.result import Result
from ...schemas.options import options_of
from ...schemas.sites import format_numbers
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
    """Only a result that a user's own class made has none."""
    if not (function := _public_functions().get(result.function_name)):
        return ""
    options = {"run": run.name}
    for name, option in options_of(function).items():
        if name in result.params and result.params[name] != option.default:
            options[name] = result.params[name]
    return command(["midstream", result.function_name.replace("_", "-"), store], options)


def extract_command(run: Run, store: str) -> str:
    manifest = run.manifest
    model, task, settings = manifest.model, manifest.task, manifest.settings
    options: dict[str, Any] = {"model": model.name, "revision": model.revision, "out": store, "run": run.name}
    options |= {
        "task": task.name if manifest.is_toy else None,
        **{k: v for k, v in task.options.items() if v},
    }
    options["choices"] = ",".join(options.get("choices", ())) or None
    options |= {"sample": task.sample, "seed": task.seed or None, "bos": task.bos, "dtype": settings.dtype}
    options["layers"] = format_numbers(settings.layers) if len(settings.layers) < model.n_layers else None
    options["at"] = None if settings.at == ["all"] else ",".join(settings.at)
    return command(
        ["extract"],
        options | {"predict": None if settings.predict else False, "random_init": model.random_init or None},
    )
