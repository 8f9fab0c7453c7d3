"""The arithmetic set: every expression of three digits and two operators of different precedence."""

import itertools
import operator
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import polars as pl

from ..schemas.examples import Example, Mark, Verdict
from ..system.errors import require_at_least
from .base import Labels, Task

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
LETTERS = {"+": "p", "-": "s", "*": "m", "/": "d"}
PAIRS = [pair for low, high in itertools.product("+-", "*/") for pair in ((low, high), (high, low))]
LEFT, RIGHT, BARE = "(a o b) o c", "a o (b o c)", "a o b o c"
FORMS = {LEFT: "({} {} {}) {} {}", RIGHT: "{} {} ({} {} {})", BARE: "{} {} {} {} {}"}
SHOTS = ["(10 + 2) * 3 = 36", "20 - 12 / 4 = 17", "2 * (11 - 4) = 14"]
NUMBER = re.compile(r"-?[0-9]+(?:[.,/][0-9]+)*")


def _apply(symbol: str, left: Any, right: Any) -> Fraction | None:
    if left is None or right is None or (symbol == "/" and right == 0):
        return None
    return OPERATIONS[symbol](Fraction(left), Fraction(right))


def _whole(value: Fraction | None, signed: bool = False) -> int | None:
    return int(value) if value is not None and value.denominator == 1 and (signed or value >= 0) else None


def _left_first(labels: Labels) -> bool:
    return labels["form"] == LEFT or (labels["form"] == BARE and labels["operator1"] in "*/")


def _second_step(labels: Labels, left_first: bool, intermediate: Any) -> int | None:
    if left_first:
        return _whole(_apply(labels["operator2"], intermediate, labels["c"]))
    return _whole(_apply(labels["operator1"], labels["a"], intermediate))


def _expressions(operands: range) -> Iterator[dict[str, Any]]:
    """The labels of each expression whose result is whole and not negative."""
    for (a, b, c), (first, second), form in itertools.product(
        itertools.product(operands, repeat=3), PAIRS, FORMS
    ):
        labels: dict[str, Any] = {"expression": FORMS[form].format(a, first, b, second, c), "form": form}
        labels |= {"a": a, "b": b, "c": c, "operator1": first, "operator2": second}
        left_first = _left_first(labels)
        steps = [(a, first, b), (b, second, c)]
        right, wrong = steps if left_first else steps[::-1]
        intermediate, swapped = (_apply(symbol, x, y) for x, symbol, y in (right, wrong))
        if (answer := _second_step(labels, left_first, intermediate)) is not None:
            yield labels | {
                "subexpression": "{} {} {}".format(*right),
                "intermediate": _whole(intermediate, signed=True),
                "intermediate_overlaps": intermediate in (a, b, c, answer),
                "answer": answer,
                "swapped_intermediate": _whole(swapped, signed=True),
                "swapped_answer": _second_step(labels, not left_first, swapped),
            }


@cache
def _table() -> pl.DataFrame:
    return pl.DataFrame([{"example_id": i, **labels} for i, labels in enumerate(_expressions(range(1, 10)))])


def _worked_examples(count: int) -> list[str]:
    """The same for every prompt. Each has an operand above 9, so none is in the set."""
    if count <= len(SHOTS):
        return SHOTS[:count]
    pool = [labels for labels in _expressions(range(2, 14)) if max(labels[name] for name in "abc") > 9]
    # A large prime stride mixes forms, operators and operands.
    lines = (f"{(e := pool[i * 7919 % len(pool)])['expression']} = {e['answer']}" for i in range(count))
    return list(dict.fromkeys([*SHOTS, *lines]))[:count]


def expression_marks(labels: Labels, start: int) -> list[Mark]:
    """The marks of an expression that begins at this character of a prompt."""
    expression = labels["expression"]
    numbers, operators = (
        [(start + match.start(), start + match.end()) for match in re.finditer(pattern, expression)]
        for pattern in (r"\d", r"[-+*/]")
    )
    marks = [Mark(f"num{place}", span) for place, span in enumerate(numbers, 1)]
    for place, span in enumerate(operators, 1):
        order = 1 if (place == 1) == _left_first(labels) else 2
        label = f"{place}{LETTERS[labels[f'operator{place}']]}{order}"
        evaluated = "first" if order == 1 else "second"
        marks.append(Mark(f"op{place}", span, {"evaluated": evaluated, "operator_label": label}))
    return marks


class Arithmetic(Task):
    name = "arithmetic"
    groups = {"last": "subexpression", "mean": "subexpression"}
    inputs = ("a", "b", "c", "operator1", "operator2", "form")
    strata = ("form", "operator1", "operator2")

    def __init__(self, *, shots: int = 0) -> None:
        require_at_least(0, shots=shots)
        super().__init__(_table(), shots=shots)
        self.preamble = "".join(f"{line}\n" for line in _worked_examples(shots))
        self._space_ends_prompt: dict[int, bool] = {}

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        expression, start = labels["expression"], len(self.preamble)
        marks = expression_marks(labels, start)
        before, after = (" ", "") if self._spells_space_apart(tokenizer) else ("", " ")
        prompt = f"{self.preamble}{expression} ={before}"
        return Example(prompt, marks=marks, answer=f"{after}{labels['answer']}", content=(start, len(prompt)))

    @staticmethod
    def judge(answer: str | None, generated: str, ended: bool) -> Verdict | None:
        text = generated.lstrip(" ")
        number = NUMBER.match(text)
        could_go_on = text[number.end() :] in ("", ".", ",", "/") if number else text in ("", "-")
        if (could_go_on or text.endswith("\ufffd")) and not ended:  # or a character lacks some bytes
            return None
        if not number:
            return Verdict(text, False)
        return Verdict(number[0], re.sub(r"\.0+$", "", number[0]) == str(answer).strip())

    @staticmethod
    def counterfactual(target: str, labels: Labels, value: Any) -> int | None:
        return _second_step(labels, _left_first(labels), value) if target == "intermediate" else None

    def _spells_space_apart(self, tokenizer: Any) -> bool:
        """Whether ` 23` is a space and then digits. If it is one token, the prompt must not end in a space."""
        if id(tokenizer) not in self._space_ends_prompt:
            prompt, both = tokenizer(["4 = ", "4 = 23"], add_special_tokens=False)["input_ids"]
            self._space_ends_prompt[id(tokenizer)] = both[: len(prompt)] == prompt
        return self._space_ends_prompt[id(tokenizer)]
