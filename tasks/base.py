"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl

from ..schemas.examples import Example, Verdict
from ..schemas.joining import is_parted, usual_join
from ..schemas.kinds import TEXT, ModelKind
from ..schemas.spelling import JOINS
from ..system.errors import require_choice

Labels = Mapping[str, Any]


def written_join(prompt: str, answer: str, join: str | None, tokenizer: Any) -> str:
    """The join in a worked example, which is part of the prompts, and so cannot wait for the model."""
    if join and not is_parted(prompt, answer):
        return JOINS[join]
    return usual_join(prompt, answer, tokenizer and partial(tokenizer.encode, add_special_tokens=False))


class Task(ABC):
    """A table of labels, a way to turn each line into an example, and a way to judge an answer."""

    name: str
    description = ""
    """What the model is asked, for a reader of the report."""
    meanings: Mapping[str, str] = {}
    """Of its labels."""
    places: Mapping[str, str] = {}
    """What token each of its marks is."""
    kind: ModelKind = TEXT
    """The models that it is for."""
    max_new_tokens = 8
    groups: Mapping[str, str] = {}
    """For a mark (or `*` for any), the label whose values a probe keeps within one fold."""
    sites: tuple[str, ...] = ()
    """What a run stores by default, if not just the stream."""
    answer_mark = "last"
    """Where the model gives its answer."""
    inputs: tuple[str, ...] = ()
    """The labels that state the input, which `evidence` takes as covariates."""
    strata: tuple[str, ...] = ()
    """Examples that agree in these labels are of like difficulty."""
    corrupted: str | None = None
    """The label with each example's corrupted prompt, which `circuit` takes by default."""

    def __init__(self, table: pl.DataFrame, against: str | None = None, **options: Any) -> None:
        if against is not None:
            require_choice("label", options.setdefault("against", against), table.columns)
        self.table = table
        """`example_id` and the labels."""
        self.options = options
        """What the manifest records, in order to repeat the run."""
        self.notes: list[str] = []
        self.title = self.name
        """What a run's default name calls the task."""

    @abstractmethod
    def example(self, labels: Labels, tokenizer: Any) -> Example:
        """The example for a line of `table`. Raises `InputError` if the line cannot give one."""

    @staticmethod
    def answer_label(options: Mapping[str, Any]) -> str | None:
        """The label that holds the right answer, in a run that recorded these options."""
        return "answer"

    @staticmethod
    def against_label(options: Mapping[str, Any]) -> str | None:
        """Likewise, the one with a wrong answer to set against it."""
        return options.get("against")

    def source(self, example_id: int) -> str:
        """Where the user can find an example."""
        return f"example {example_id}"

    def column(self, name: str) -> str:
        """The column that a user means."""
        require_choice("column", name, self.table.columns)
        return name

    def cell(self, example_id: int, column: str) -> Any:
        """As it was written."""
        return self.table[column][self.table["example_id"].search_sorted(example_id)]

    @staticmethod
    def judge(answer: str | None, generated: str, ended: bool) -> Verdict | None:
        """Read a greedy continuation, or return None to ask for another token, unless it has `ended`."""
        raise NotImplementedError("this task has no text to judge")

    @staticmethod
    def counterfactual(target: str, labels: Labels, value: Any) -> Any:
        """The answer that an example would have if its label `target` were `value`, or None if unknown."""
        return None
