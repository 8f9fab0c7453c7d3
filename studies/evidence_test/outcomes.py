"""What counts as each outcome of an edit, for a language model and for a toy."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...intervene.cases import load_cases
from ...intervene.experiment import answer_label, says
from ...intervene.steering.changes import Change
from ...schemas import Edit
from ...schemas.examples import as_text
from ...schemas.kinds import NUMBERS, TEXT
from ...schemas.sites import Site
from ...store import Run

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

OUTCOMES = ["counterfactual", "donor's answer", "new value itself", "unchanged", "other"]
Line = dict[str, Any]
Trials = list[tuple[Site, Change]]


@dataclass(frozen=True)
class Cases:
    """Samples to edit, each beside its donor's. `expected` has what each outcome would look like."""

    index: pl.DataFrame
    donors: pl.DataFrame
    expected: pl.DataFrame


class Outcomes(ABC):
    default_sites: str
    answered: slice
    """The samples of an example at which the model answers."""

    @abstractmethod
    def answer_label(self, run: Run) -> str | None: ...

    @abstractmethod
    def expected(self, run: Run, goal: Any, value: Any, mine: Line, theirs: Line) -> list[Any] | None:
        """What each of the first four outcomes would look like, unless two of them coincide."""

    @abstractmethod
    def count(self, run: Run, outputs: pl.DataFrame, expected: pl.DataFrame) -> pl.DataFrame:
        """`outputs`, with the `outcome` of each."""

    @abstractmethod
    def merits(self, editor: "Editor", cases: Cases, trials: Trials) -> np.ndarray:
        """For each trial, how near it brings the model to the counterfactual answers. Nothing is generated."""


class TextOutcomes(Outcomes):
    default_sites = "resid_post"
    answered = slice(-1, None)

    def answer_label(self, run: Run) -> str | None:
        return answer_label(run)

    def expected(self, run: Run, goal: Any, value: Any, mine: Line, theirs: Line) -> list[Any] | None:
        answer = answer_label(run) or "prediction"
        values = [goal, theirs[answer], value, mine["prediction"] or mine[answer]]
        if None in values or len({as_text(each).casefold() for each in values}) < len(values):
            return None
        return list(map(as_text, values))

    def count(self, run: Run, outputs: pl.DataFrame, expected: pl.DataFrame) -> pl.DataFrame:
        table = outputs.join(expected, on="example_id", maintain_order="left")

        def outcome(row: Line) -> str:
            if row["after"] == row["before"]:
                return "unchanged"
            return next((name for name in OUTCOMES[:3] if says(run, row["after"], row[name])), "other")

        return table.with_columns(outcome=pl.Series(map(outcome, table.iter_rows(named=True))))

    def merits(self, editor: "Editor", cases: Cases, trials: Trials) -> np.ndarray:
        from ...extract.engine.variants import Variant

        examples = load_cases(editor.run, cases.expected.sort("example_id")["example_id"].to_list())
        goals = dict(cases.expected.select("example_id", OUTCOMES[0]).rows())
        ids, positions = cases.index["example_id"].to_numpy(), cases.index["position"].to_numpy()
        variants = []
        for case in examples:
            own, goal = ids == case.id, [case.spell(goals[case.id])]
            for site, change in trials:
                edit = Edit(
                    site=site.name,
                    layer=site.layer,
                    at=positions[own].tolist(),
                    operation=change.operation,
                    values=change.values[own],
                )
                variants.append(Variant(case.tokens, [case.place(edit)], goal))
        found = editor.outcomes(variants, "Choosing sites")
        return np.exp([each.logprobs[0] for each in found]).reshape(len(examples), -1).mean(0)


class NumberOutcomes(Outcomes):
    default_sites = "attn_out,resid_post"
    answered = slice(None)

    def answer_label(self, run: Run) -> str | None:
        return "expected"

    def expected(self, run: Run, goal: Any, value: Any, mine: Line, theirs: Line) -> list[Any] | None:
        values = [goal, theirs["expected"], value, mine["output"]]
        if None in values or min(abs(one - other) for one, other in itertools.combinations(values, 2)) <= 0.1:
            return None
        return values

    def count(self, run: Run, outputs: pl.DataFrame, expected: pl.DataFrame) -> pl.DataFrame:
        """An output's outcome is the one within 0.05 of it."""
        table = outputs.join(expected, on=["example_id", "position"], maintain_order="left")
        near = [
            pl.when((pl.col("output_after") - pl.col(name)).abs() < 0.05).then(pl.lit(name))
            for name in OUTCOMES[:-1]
        ]
        return table.with_columns(outcome=pl.coalesce(*near, pl.lit("other")))

    def merits(self, editor: "Editor", cases: Cases, trials: Trials) -> np.ndarray:
        from ...intervene.steering.trials import try_changes

        table = self.count(editor.run, try_changes(editor, cases.index, trials), cases.expected)
        shares = table.group_by("trial").agg((pl.col("outcome") == OUTCOMES[0]).mean())
        return shares.sort("trial")["outcome"].to_numpy()


OUTCOMES_OF = {TEXT: TextOutcomes(), NUMBERS: NumberOutcomes()}
