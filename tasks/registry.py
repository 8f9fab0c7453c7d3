"""The tasks by name."""

import inspect
from typing import Any

from ..system.errors import InputError, require_choice
from .arithmetic import Arithmetic
from .base import Task
from .prompts import Prompts
from .regression import Regression

TASKS: dict[str, type[Task]] = {"arithmetic": Arithmetic, "regression": Regression, "prompts": Prompts}


def task_class(name: str) -> type[Task]:
    require_choice("task", name, TASKS)
    return TASKS[name]


def make_task(name: str | None, sample: int | None, seed: int, **options: Any) -> Task:
    """A task with those of `options` that are not None. One that it does not take is refused."""
    given = {key: value for key, value in options.items() if value is not None}
    task = task_class(name or ("prompts" if {"prompts", "dataset"} & given.keys() else "arithmetic"))
    taken = inspect.signature(task).parameters
    for key in sorted(given.keys() - taken.keys()):
        raise InputError(f"--{key.replace('_', '-')} does not apply to the {task.name} task.")
    return task(**given, **({"sample": sample, "seed": seed} if "sample" in taken else {}))
