"""The prompts that a user names: stored examples, or an expression of the arithmetic set that the run left out."""

import re

import polars as pl

from ...analyze.common.samples import find_examples
from ...schemas.examples import Example
from ...schemas.sites import Numbers
from ...store.runs import Run
from ...system.errors import InputError
from ...tasks.arithmetic import Arithmetic, expression_marks
from ..common.cases import Case, load_cases


def named_cases(run: Run, example: Numbers | None, prompt: str | None) -> list[Case]:
    from ...extract.pipeline.encoder import run_encoder

    task = run.manifest.task
    try:
        return load_cases(run, find_examples(run, example, prompt))
    except InputError:
        if (
            example is not None or task.name != Arithmetic.name or "operands" in task.options
        ):  # or has other ids
            raise
    wanted = re.sub(r"[\s=]", "", str(prompt))
    found = Arithmetic().table.filter(pl.col("expression").str.replace_all(" ", "") == wanted)
    if found.is_empty():
        raise InputError(
            f"{prompt!r} is neither in the run nor in the arithmetic set, so it has no marks or labels. "
            "Extract it with --prompts and --mark."
        )
    labels, stored = found.row(0, named=True), run.examples.row(0, named=True)
    before, _, after = stored["prompt"].rpartition(stored["expression"])
    text, marks = before + labels["expression"] + after, expression_marks(labels, len(before))
    new = run_encoder(run, None, None, 0).encode(
        Example(text, marks=marks, templated=bool(task.options.get("chat")))
    )
    places = {mark.name: [position] for mark, position in zip(marks, new.marks, strict=True)}
    labels |= dict.fromkeys([*run.additions.labels_of("examples"), *run.derived]) | {"prompt": text}
    return [Case(run, labels, new.tokens, places | {"last": [len(new.tokens) - 1]})]
