"""The command that repeats a run or a result."""

import inspect
import json
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from ...analyze import apply_probe, lens, probe, umap
from ...analyze.common.result import Result
from ...intervene import patch, steer, swap
from ...schemas.sites import format_numbers
from ...store import Run
from ..evidence_test.verdicts import evidence

FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (lens, probe, umap, swap, patch, steer, evidence)
}


def command(words: list[str], options: Mapping[str, Any]) -> str:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words = [*words, f"--{flag}" if value else f"--no-{flag}"]
        elif isinstance(value, dict):
            words = [*words, f"--{flag}", json.dumps(value)]
        elif name == "choices" and value:
            words = [*words, "--choices", ",".join(value)]
        elif value is not None:
            words = [
                *words,
                *(
                    word
                    for each in (value if isinstance(value, list) else [value])
                    for word in (f"--{flag}", str(each))
                ),
            ]
    return shlex.join(words)


def result_command(result: Result, store: str, run: Run) -> str:
    function = apply_probe if result.kind == "probe" and "probe" in result.params else FUNCTIONS[result.kind]
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    if result.kind != "umap":
        defaults["layers"] = format_numbers(run.layers)
    options = {
        name: value for name, value in result.params.items() if name in defaults and value != defaults[name]
    }
    return command(["midstream", function.__name__.replace("_", "-"), store], {"run": run.name} | options)


def extract_command(run: Run, store: str) -> str:
    manifest = run.manifest
    model, task, settings = manifest.model, manifest.task, manifest.settings
    options: dict[str, Any] = {"model": model.name, "revision": model.revision, "out": store, "run": run.name}
    options |= {
        "task": task.name if manifest.is_toy else None,
        **{k: v for k, v in task.options.items() if v},
    }
    options |= {"sample": task.sample, "seed": task.seed or None, "bos": task.bos, "dtype": settings.dtype}
    options["layers"] = format_numbers(settings.layers) if len(settings.layers) < model.n_layers else None
    options["at"] = None if settings.at == ["all"] else ",".join(settings.at)
    return command(
        ["extract"],
        options | {"predict": None if settings.predict else False, "random_init": model.random_init or None},
    )
