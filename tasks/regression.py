"""In-context linear regression, for the toy transformers."""

from typing import Any

import polars as pl

from ..schemas.examples import Example, Mark
from ..schemas.kinds import NUMBERS
from .base import Labels, Task
from .sequences import SPLITS, sequences


class Regression(Task):
    """The marks `x` and `y` carry `context`: how many whole pairs the model has seen by then."""

    name = "regression"
    description = (
        "In-context linear regression. A small transformer sees pairs x, y with y = w·x, and should predict each y "
        "from its x. The slope w is new in every sequence, so the model has to work it out from the earlier pairs. "
        "For example, after 0.4, 0.2, −0.6, −0.3 and 0.8, the slope is 0.5 and the right answer is 0.4."
    )
    meanings = {"w": "the sequence's slope"}
    places = {"x": "each x", "y": "each y"}
    kind = NUMBERS
    groups = {"*": "example_id"}
    answer_mark = "x"
    inputs = ("input",)

    def __init__(self, *, split: str = "test") -> None:
        slopes, self._inputs = sequences(split)
        self._first = SPLITS[split].start
        super().__init__(pl.DataFrame({"example_id": SPLITS[split], "w": slopes.astype(float)}), split=split)
        if split != "test":
            self.title = f"{self.name}-{split}"
        self._marks = [
            Mark("xy"[position % 2], (position, position + 1), {"context": (position + 1) // 2})
            for position in range(self._inputs.shape[1])
        ]

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        inputs = self._inputs[labels["example_id"] - self._first].tolist()
        expected = [value for y in inputs[1::2] for value in (y, None)]
        return Example(inputs=inputs, marks=self._marks, expected=expected)

    @staticmethod
    def counterfactual(target: str, labels: Labels, value: Any) -> float | None:
        return value * labels["input"] if target == "w" and labels.get("mark") == "x" else None
