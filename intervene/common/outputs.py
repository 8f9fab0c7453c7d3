"""A table of what the model gives before and after edits of stored samples."""

from collections.abc import Container, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...store.runs import Run
from ...system.errors import InputError
from ...system.inputs import remark
from .answers import right_answer, says
from .effects import Effects, effects, said
from .experiment import MetricOptions
from .metrics import Metric, Predictions, Wanted
from .pairs import Pairs
from .sample_edits import SampleEdit

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

RIGHT_ANSWER = Wanted("the right answer", lambda pair: right_answer(pair.example))


def require_measurable(pairs: Pairs, metric: Metric, options: MetricOptions) -> None:
    """If no example has an answer, changed answers are counted instead, unless the user has asked for a metric."""
    fitting, needs = sum(map(metric.fits, pairs)), metric.needs
    if not fitting and (options.metric or options.answer or options.against):
        raise InputError(
            f"This metric needs {needs}, and no chosen example has that. See --answer and --against."
        )
    if 0 < fitting < len(pairs):
        remark(f"The effect is over the {fitting:,} of {len(pairs):,} examples that have {needs}.")


def outputs(
    model: "Editor", pairs: Pairs, edits: Sequence[SampleEdit], metric: Metric, answered: Container[int] = ()
) -> pl.DataFrame:
    """A row for each `trial`, which is an edit's place, and each example, with its `_group` and its `effect`.

    If the metric fits every example, only the trials in `answered` generate an answer.
    A toy model has a row for each prediction from the first edited position on, whose effect is on the squared error.
    """
    if not model.run.kind.has_tokenizer:
        return _of_numbers(model, pairs, edits)
    conditions = [lambda pair: [], *edits]
    found = effects(model, pairs, conditions, metric)
    every = np.isnan(found.before).any()
    cells = [cell for cell in found.outcomes if every or not cell[1] or cell[1] - 1 in answered]
    expect = {pair.base.id: [each.of(pair) for each in metric.wanted] for pair in pairs}
    texts, rows = said(model, pairs, conditions, expect, cells, found), []
    for pair, trial in product(pairs, range(len(edits))):
        outcome, right = found.outcomes[pair.number, trial + 1], right_answer(pair.base)
        before, after = texts[pair.number, 0], texts.get((pair.number, trial + 1))
        rows.append(
            {
                "trial": trial,
                "example_id": pair.base.id,
                "_group": pair.group,
                "before": before,
                "after": after,
            }
            | {
                "correct_before": _is_right(model.run, before, right),
                "correct_after": _is_right(model.run, after, right),
            }
            | {"logprob_before": next(iter(outcome.base.logprobs), None)}
            | {
                "logprob_after": next(iter(outcome.logprobs), None),
                "effect": found.change[pair.number, trial + 1],
            }
        )
    types: dict[str, Any] = dict.fromkeys(("correct_before", "correct_after"), pl.Boolean)
    types |= {"after": pl.String, "logprob_before": pl.Float64, "logprob_after": pl.Float64}
    return pl.DataFrame(rows, schema_overrides=types).fill_nan(None)


def _is_right(run: Run, text: str | None, right: Any) -> bool | None:
    return None if text is None or right is None else says(run, text, right)


def _of_numbers(model: "Editor", pairs: Pairs, edits: Sequence[SampleEdit]) -> pl.DataFrame:
    starts = pl.DataFrame(
        [(pair.number, pair.base.id, pair.group, min(edits[0](pair)[0].positions)) for pair in pairs],
        ["_pair", "example_id", "_group", "_first"],
        orient="row",
    )
    asked = model.run.tokens.drop_nulls("expected").join(starts, on="example_id", maintain_order="left")
    asked = asked.filter(pl.col("position") >= pl.col("_first"))
    if asked.is_empty():
        raise InputError("No prediction follows the edited position. Choose an earlier mark, such as --at x.")
    found = effects(model, pairs, edits, Predictions(dict(asked.group_by("_pair").agg("position").rows())))
    table = pl.concat(
        asked.select("example_id", "_group", "position", "input", "expected").with_columns(
            trial=pl.lit(trial, pl.Int64), output_before=before, output_after=after
        )
        for trial in range(len(edits))
        for before, after in [predicted(found, trial)]
    )
    before, after = ((pl.col(f"output_{when}") - pl.col("expected")) ** 2 for when in ("before", "after"))
    return table.with_columns(effect=after - before)


def predicted(found: Effects, condition: int) -> tuple[np.ndarray, np.ndarray]:
    """A toy model's predictions for all the pairs in turn, without a condition's edits and with them."""
    outcomes = [found.outcomes[pair, condition] for pair in range(found.shape[0])]
    return np.concatenate([each.base.values for each in outcomes]), np.concatenate(
        [each.values for each in outcomes]
    )
