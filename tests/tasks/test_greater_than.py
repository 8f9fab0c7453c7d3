"""The greater-than task."""

import json

import pytest
from transformers import AutoTokenizer

from midstream.tasks.greater_than import NOUNS, YEARS, GreaterThan
from support import models


def test_the_answers_are_the_later_years_and_the_wrong_ones_the_rest():
    task = GreaterThan(sample=50)
    for labels in task.table.to_dicts():
        example = task.example(labels, None)
        first, century = (int(word) for word in example.prompt.split() if word.isdigit())
        later = [f"{end:02}" for end in range(100) if 100 * century + end > first]
        assert example.answers == later
        assert sorted(later + json.loads(labels["earlier"])) == [f"{end:02}" for end in range(100)]
        assert labels["corrupt"] == example.prompt.replace(str(first), f"{century}01")


@pytest.mark.slow
def test_gpt2_splits_every_year_after_its_century_and_no_noun():
    split = AutoTokenizer.from_pretrained(models.GPT2).tokenize
    years = [*map(str, YEARS), *{f"{year // 100}01" for year in YEARS}]
    assert [year for year in years if split(f" {year}") != [f"Ġ{year[:2]}", year[2:]]] == []
    assert [noun for noun in NOUNS.split() if len(split(f" {noun}")) > 1] == []
