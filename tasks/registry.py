"""The built-in tasks by name."""

import inspect
from typing import Any

from ..schemas.errors import InputError, require_choice
from .arithmetic import Arithmetic
from .base import Task
from .regression import Regression

TASKS: dict[str, type[Task]] = {"arithmetic": Arithmetic, "regression": Regression}


def make_task(name: str | None, **options: Any) -> Task:
    """A task with those of `options` that are not None. One that it does not take is refused."""
    given = {key: value for key, value in options.items() if value is not None}
    name = name or "arithmetic"
    require_choice("task", name, TASKS)
    for key in given.keys() - inspect.signature(TASKS[name]).parameters.keys():
        raise InputError(f"--{key.replace('_', '-')} does not apply to the {name} task.")
    return TASKS[name](**given)


def task_class(name: str) -> type[Task]:
    """The task of a stored run."""
    require_choice("task", name, TASKS)
    return TASKS[name]
