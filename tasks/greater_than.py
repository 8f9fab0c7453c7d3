"""Greater-than: after a period's first year, the sentence goes on with a later one."""

import json
import random
from collections.abc import Mapping
from itertools import product
from typing import Any

import polars as pl

from ..schemas.examples import Example, Mark
from ..system.errors import InputError
from .base import Labels, Task
from .judging import judge_words
from .marking import Template

TEMPLATE = Template("The {noun} lasted from the year {century}{start} to the year {century}")
NOUNS = """alliance campaign conflict construction decline dispute drought dynasty empire exile expedition famine feud
friendship journey marriage occupation pilgrimage plague rebellion reign rivalry siege struggle treaty trial truce
voyage war"""
# Each noun is one token in GPT-2, and each of these years two: its century, and the rest.
YEARS = [year for year in range(1200, 1800) if 10 <= year % 100 <= 98 and year not in (1280, 1440)]
SIZE = 300


def _labels(noun: str, year: int) -> dict[str, Any]:
    century, start = divmod(year, 100)
    endings = [f"{each:02}" for each in range(100)]
    return {
        "noun": noun,
        "year": year,
        "century": century,
        "start": start,
        "answer": endings[start + 1],
        "answer_accepted": json.dumps(endings[start + 1 :]),
        "earlier": json.dumps(endings[: start + 1]),
        "corrupt": TEMPLATE.fill({"noun": noun, "century": str(century), "start": "01"})[0],
    }


class GreaterThan(Task):
    name = "greater-than"
    description = (
        "Greater-than. Each prompt gives the year in which something began, and the century in which it ended. The "
        "model should go on with two digits that make the end later than the start."
    )
    meanings = {
        "start": "the last two digits of the first year",
        "answer": "any two digits that make a later year",
        "earlier": "the two digits that would not",
        "corrupt": "the same prompt with a first year that ends in 01, which almost any year can follow",
    }
    places = {"start": "the end of the first year"}
    groups = {"*": "year"}
    inputs = ("noun", "century", "start")
    corrupted = "corrupt"
    judge = staticmethod(judge_words)

    def __init__(self, *, sample: int = SIZE, seed: int = 0, against: str | None = None) -> None:
        every = list(product(NOUNS.split(), YEARS))
        if sample > len(every):
            raise InputError(f"--sample is too large: {sample:,}. This task has {len(every):,} prompts.")
        lines = [
            {"example_id": i, **_labels(*every[i])}
            for i in random.Random(seed).sample(range(len(every)), sample)
        ]
        super().__init__(pl.DataFrame(lines).sort("example_id"), against=against)

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        prompt, spans = TEMPLATE.fill({name: str(labels[name]) for name in TEMPLATE.fields})
        answers = json.loads(labels["answer_accepted"])
        return Example(prompt, marks=[Mark("start", spans["start"][0])], answers=answers)

    @staticmethod
    def against_label(options: Mapping[str, Any]) -> str | None:
        return options.get("against", "earlier")
