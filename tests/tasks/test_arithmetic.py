from fractions import Fraction

import polars as pl
import pytest
from transformers import AutoTokenizer

from midstream.tasks.arithmetic import Arithmetic
from support import models


def labels(expression):
    return Arithmetic().table.filter(expression=expression).row(0, named=True)


def test_the_set_has_the_papers_counts():
    table = Arithmetic().table
    counts = table.group_by("form", pl.col("operator1").is_in(["+", "-"])).len()
    assert {(form, low): n for form, low, n in counts.rows()} == {
        ("(a o b) o c", True): 1521,
        ("(a o b) o c", False): 1657,
        ("a o (b o c)", True): 1197,
        ("a o (b o c)", False): 1318,
        ("a o b o c", True): 1197,
        ("a o b o c", False): 1657,
    }
    assert table["example_id"].to_list() == list(range(8547))
    assert (table["answer"].sum(), table["intermediate"].sum()) == (211_245, 133_368)
    assert table["intermediate_overlaps"].sum() == 2683
    assert table["subexpression"].n_unique() == 230
    assert table.filter(pl.col("swapped_answer") != pl.col("answer"), form="a o b o c").height == 1799


def test_labels_agree_with_pythons_own_precedence():
    def evaluate(text):
        return eval("".join(f"F({c})" if c.isdigit() else c for c in text), {"F": Fraction})

    for row in Arithmetic().table.iter_rows(named=True):
        assert evaluate(row["expression"]) == row["answer"]
        assert evaluate(row["subexpression"]) == row["intermediate"]
        assert Arithmetic.counterfactual("intermediate", row, row["intermediate"]) == row["answer"]


def test_the_wrong_order_and_the_counterfactual():
    row = labels("3 + 4 * 5")
    assert (row["swapped_intermediate"], row["swapped_answer"]) == (7, 35)
    assert Arithmetic.counterfactual("intermediate", row, 12) == 15


def test_marks_carry_the_order_of_evaluation():
    example = Arithmetic(shots=3).example(labels("2 * (3 + 4)"), models.tokenizer())
    assert example.prompt == "(10 + 2) * 3 = 36\n20 - 12 / 4 = 17\n2 * (11 - 4) = 14\n2 * (3 + 4) = "
    marks = {mark.name: (example.prompt[slice(*mark.span)], *mark.labels.values()) for mark in example.marks}
    assert marks == {
        "num1": ("2",),
        "num2": ("3",),
        "num3": ("4",),
        "op1": ("*", "second", "1m2"),
        "op2": ("+", "first", "2p1"),
    }


def test_many_worked_examples_are_right_and_outside_the_set():
    task = Arithmetic(shots=20)
    prompt = task.example(task.table.row(0, named=True), models.tokenizer()).prompt
    lines = dict(line.split(" = ") for line in prompt.splitlines()[:-1])
    assert len(lines) == 20 and not set(lines) & set(task.table["expression"])
    assert all(eval(expression) == pytest.approx(int(answer)) for expression, answer in lines.items())


@pytest.mark.parametrize(("name", "end", "answer"), [(models.SMOL, "= ", "23"), (models.GPT2, "=", "23")])
def test_the_final_space_follows_the_tokenizer(name, end, answer):
    example = Arithmetic().example(labels("3 + 4 * 5"), AutoTokenizer.from_pretrained(name))
    assert (example.prompt, example.answers) == (f"3 + 4 * 5 {end}", [answer])


@pytest.mark.parametrize(
    "text", ["23", "23.", " 23\n", "23, so", "23.0 ", "2", "235", "23.5", "-23", "23,000", "x"]
)
def test_the_whole_number_is_judged(text):
    assert Arithmetic().judge("23", text, True).correct == (text in ("23", "23.", " 23\n", "23, so", "23.0 "))


@pytest.mark.parametrize("text", ["", "-", "2", "23", "23."])
def test_a_number_that_could_go_on_asks_for_another_token(text):
    assert Arithmetic().judge("23", text, False) is None
