"""The arithmetic set: every expression of three operands and two operators of different precedence."""

import itertools
import operator
import random
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import polars as pl

from ..schemas.examples import Example, Mark, Verdict
from ..schemas.sites import Numbers, format_numbers, parse_numbers
from ..system.errors import InputError, require_at_least
from .base import Labels, Task, written_join
from .marking import Template

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
LETTERS = {"+": "p", "-": "s", "*": "m", "/": "d"}
PAIRS = [pair for low, high in itertools.product("+-", "*/") for pair in ((low, high), (high, low))]
LEFT, RIGHT, BARE = "(a o b) o c", "a o (b o c)", "a o b o c"
FORMS = {LEFT: "({} {} {}) {} {}", RIGHT: "{} {} ({} {} {})", BARE: "{} {} {} {} {}"}
SHAPES = list(itertools.product(PAIRS, FORMS))
SHOTS = {"(10 + 2) * 3": 36, "20 - 12 / 4": 17, "2 * (11 - 4)": 14}
DIGITS, TEMPLATE = list(range(1, 10)), "{expression} ="
MAX_LISTED, MAX_OPERAND = 30, 99_999
"""With more operands than the first, the set is too large to list, and is only sampled."""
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


def _labels(operands: Sequence[int], number: int) -> dict[str, Any] | None:
    """Those of one of all the expressions that there are, if its result is whole and not negative."""
    number, shape = divmod(number, len(SHAPES))
    ((first, second), form), n = SHAPES[shape], len(operands)
    a, b, c = operands[number // n**2], operands[number // n % n], operands[number % n]
    labels: dict[str, Any] = {"expression": FORMS[form].format(a, first, b, second, c), "form": form}
    labels |= {"a": a, "b": b, "c": c, "operator1": first, "operator2": second}
    left_first = _left_first(labels)
    steps = [(a, first, b), (b, second, c)]
    right, wrong = steps if left_first else steps[::-1]
    intermediate, swapped = (_apply(symbol, x, y) for x, symbol, y in (right, wrong))
    if (answer := _second_step(labels, left_first, intermediate)) is None:
        return None
    return labels | {
        "subexpression": "{} {} {}".format(*right),
        "intermediate": _whole(intermediate, signed=True),
        "intermediate_overlaps": intermediate in (a, b, c, answer),
        "answer": answer,
        "swapped_intermediate": _whole(swapped, signed=True),
        "swapped_answer": _second_step(labels, not left_first, swapped),
    }


def _expressions(operands: Sequence[int]) -> Iterator[dict[str, Any]]:
    return filter(None, (_labels(operands, number) for number in range(len(operands) ** 3 * len(SHAPES))))


@cache
def _table(operands: tuple[int, ...]) -> pl.DataFrame:
    lines = [{"example_id": i, **labels} for i, labels in enumerate(_expressions(operands))]
    return pl.DataFrame(lines, infer_schema_length=None)


def _drawn(operands: Sequence[int], sample: int | None, seed: int) -> pl.DataFrame:
    """An id is a place among all expressions, so it is the same in every sample."""
    total, most = len(operands) ** 3 * len(SHAPES), MAX_LISTED**3 * len(SHAPES) // 4
    if sample is None or sample > most:
        raise InputError(f"These operands make {total:,} expressions. Choose up to {most:,} with --sample.")
    rng, lines = random.Random(seed), {}
    while len(lines) < sample:
        if labels := _labels(operands, number := rng.randrange(total)):
            lines[number] = {"example_id": number, **labels}
    return pl.DataFrame(list(lines.values()), infer_schema_length=None).sort("example_id")


def _worked_examples(count: int) -> dict[str, int]:
    """The same for every prompt. Each has an operand above 9, so none is in the usual set."""
    worked = dict(SHOTS)
    if count > len(SHOTS):
        pool = [labels for labels in _expressions(range(2, 14)) if max(labels[name] for name in "abc") > 9]
        # A large prime stride mixes forms, operators and operands.
        worked |= {
            (e := pool[i * 7919 % len(pool)])["expression"]: e["answer"] for i in range(min(count, len(pool)))
        }
    return dict(list(worked.items())[:count])


def expression_marks(labels: Labels, start: int) -> list[Mark]:
    """The marks of an expression that begins at this character of a prompt."""
    expression = labels["expression"]
    numbers, operators = (
        [(start + match.start(), start + match.end()) for match in re.finditer(pattern, expression)]
        for pattern in (r"\d+", r"[-+*/]")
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
    description = (
        "Operator precedence. Each prompt is an expression of three numbers and two operators, and the model should "
        "give its value. That takes working out the right part first."
    )
    meanings = {
        "answer": "the value of the whole expression",
        "subexpression": "the part to be worked out first",
        "intermediate": "the value of the part to be worked out first",
        "swapped_intermediate": "that of the other part, which is the wrong one to start with",
        "swapped_answer": "the value of the whole, if the wrong part is worked out first",
        "intermediate_overlaps": "whether the intermediate equals one of the numbers or the answer",
        "form": "where the parentheses are, if any",
        "evaluated": "whether an operator is to be applied first or second",
        "operator_label": "an operator's place, its initial (plus, subtract, multiply, divide) and its turn",
    }
    places = {"op1": "the first operator", "op2": "the second operator"}
    groups = {"last": "subexpression", "mean": "subexpression"}
    inputs = ("a", "b", "c", "operator1", "operator2", "form")
    strata = ("form", "operator1", "operator2")

    def __init__(
        self,
        *,
        shots: int = 0,
        template: str | None = None,
        operands: Numbers | None = None,
        sample: int | None = None,
        seed: int = 0,
        against: str | None = None,
        join: str | None = None,
    ) -> None:
        require_at_least(0, shots=shots)
        self.template = Template(TEMPLATE if template is None else template)
        if self.template.fields != ["expression"]:
            raise InputError(
                "The arithmetic task's --template has the field {expression}, once, and no other: "
                "'What is {expression}? Answer:'. For your own columns, give --prompts."
            )
        numbers = DIGITS if operands is None else parse_numbers(operands, "operands")
        if numbers[-1] > MAX_OPERAND:
            raise InputError(f"An operand can be at most {MAX_OPERAND:,}.")
        table = _table(tuple(numbers)) if len(numbers) <= MAX_LISTED else _drawn(numbers, sample, seed)
        worked, options = _worked_examples(shots), {} if template is None else {"template": template}
        if numbers != DIGITS:
            options["operands"] = format_numbers(numbers)
            table = table.filter(
                ~pl.col("expression").is_in(pl.Series(list(worked), dtype=pl.String).implode())
            )
        super().__init__(table, against, shots=shots, **options)
        self.join = join
        self.title += f"-{options['operands']}" if "operands" in options else ""
        self._worked = {
            self.template.fill({"expression": each})[0]: answer for each, answer in worked.items()
        }
        self._gap = "\n\n" if "\n" in (template or "") else "\n"
        self._space_ends_prompt: dict[int, bool] = {}

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        text, spans = self.template.fill({"expression": labels["expression"]})
        answer = str(labels["answer"])
        space = written_join(text, answer, self.join, tokenizer)
        preamble = "".join(f"{asked}{space}{right}{self._gap}" for asked, right in self._worked.items())
        if space and self._spells_space_apart(tokenizer):
            text += " "
        prompt, marks = preamble + text, expression_marks(labels, len(preamble) + spans["expression"][0][0])
        return Example(prompt, marks=marks, answers=[answer], content=(len(preamble), len(prompt)))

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
