"""The tasks by name."""

import inspect
from collections.abc import Mapping
from typing import Any

from ..system.errors import InputError, require_choice
from .arithmetic import Arithmetic
from .base import Task
from .greater_than import GreaterThan
from .ioi import IndirectObjects
from .prompts import Prompts
from .regression import Regression

TASKS: dict[str, type[Task]] = {
    "arithmetic": Arithmetic,
    "ioi": IndirectObjects,
    "greater-than": GreaterThan,
    "regression": Regression,
    "prompts": Prompts,
}


def task_class(name: str) -> type[Task]:
    require_choice("task", name, TASKS)
    return TASKS[name]


def make_task(options: Mapping[str, Any]) -> Task:
    """The task that the options of `extract` ask for. One that is for another task is refused."""
    given = {name: value for name, value in options.items() if value is not None}
    task = task_class(
        options["task"] or ("prompts" if {"prompts", "dataset"} & given.keys() else "arithmetic")
    )
    own = _arguments(task)
    others = set().union(*map(_arguments, TASKS.values())) - own - {"sample", "seed", "join"}
    if misplaced := sorted(others & given.keys()):
        raise InputError(f"--{misplaced[0].replace('_', '-')} does not apply to the {task.name} task.")
    return task(**{name: given[name] for name in own & given.keys()})


def _arguments(task: type[Task]) -> set[str]:
    return set(inspect.signature(task).parameters)
