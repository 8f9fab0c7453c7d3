"""The circuit that takes the middle operand, which is always in the part to be worked out first, to the answer."""

from typing import Any

import polars as pl

from ...intervene import circuit
from ...store import Run
from ...tasks.arithmetic import Arithmetic

PAIRS = 40
SAME = ["form", "a", "c", "operator1", "operator2"]


def add_other_operand(run: Run) -> None:
    """Label each example with a prompt that has another middle operand, and with its answer, which differs."""
    every = Arithmetic().table.select(*SAME, other="expression", other_answer="answer")
    others = run.examples.select("example_id", "prompt", "expression", "answer", *SAME).join(every, on=SAME)
    others = others.filter(pl.col("other_answer") != pl.col("answer")).sort("example_id", "other")
    others = (
        others.sample(fraction=1, shuffle=True, seed=0).unique("example_id", keep="first").sort("example_id")
    )
    prompts = [
        other.join(prompt.rsplit(expression, 1))
        for prompt, expression, other in others["prompt", "expression", "other"].rows()
    ]
    run.add_labels(others.select("example_id", "other_answer", other_prompt=pl.Series(prompts)))


def operand_circuit(run: Run, model: Any, where: str | None) -> None:
    """Without refining, which would take several times as long on a large model."""
    if "other_prompt" not in run.examples.columns:
        add_other_operand(run)
    circuit(
        run,
        corrupted="other_prompt=prompt",
        against="other_answer",
        where=where,
        sample=PAIRS,
        steps=0,
        controls=19,
        model=model,
    )
