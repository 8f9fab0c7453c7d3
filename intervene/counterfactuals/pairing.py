"""Finding donors for examples, within either half of the groups."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from ...analyze.common.samples import codes, drop_missing
from ...analyze.common.statistics import held_out_sql
from ...schemas.options import split_key
from ...schemas.sites import Names
from ...schemas.tables import SCORED
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...tasks.registry import task_class
from ..common.cases import load_cases
from ..common.pairs import Pairs
from ..common.sources import stored_partners
from .contrast import ContrastScoring
from .rules import Line, find_rule
from .scoring import SCORING, Counterfactuals, Expected

MIN_CASES = 10
CONTRASTED = 8
"""With no more, an edit is judged by which of two answers leads."""
DONOR_TRIES = 50
OWN_TRIES = 2000
"""The search ends after this many examples in a row have found no donor."""


class TooFewCases(InputError):
    """Too few examples have a donor."""


class Pairing:
    """Finds donors among the examples of `index`, which has the samples that may be edited.

    A donor has the same marks as its example, and is of like difficulty. Those of `only_donors` are never edited.
    """

    def __init__(
        self,
        run: Run,
        index: pl.DataFrame,
        target: str,
        group: str,
        seed: int,
        *,
        given: Sequence[str] = (),
        donor: str | None = None,
        counterfactual: str | None = None,
        against: str | None = None,
        only_donors: Sequence[int] = (),
    ) -> None:
        self.run, self.target, self.seed, self.scoring = run, target, seed, SCORING[run.kind]
        self.asked = self.scoring.asked(run, index)
        if self.asked.is_empty():
            raise TooFewCases("No answer that can be scored follows the chosen samples. Use a wider --where.")
        self.spans = dict(self.asked.with_row_index("_line").group_by("example_id").agg("_line").rows())
        self.lines = self.asked.unique("example_id", keep="last", maintain_order=True)
        self.ids = self.lines["example_id"].to_numpy()
        self.named = stored_partners(run, donor) if donor else None
        self.rule = find_rule(run, self.lines, target, given, counterfactual, against)
        answer = self.scoring.answer_label(run) if run.kind.has_tokenizer else None
        count = self.lines[answer].n_unique() if answer else np.inf
        contrasts = (
            self.rule.alone
            or self.rule.two_sided
            or count <= CONTRASTED
            or self.scoring.inability(self.asked)
        )
        if contrasts := bool(answer and contrasts):
            self.scoring = ContrastScoring()
        self.few_answers = count <= 3 and not self.rule.alone
        """Then an edit that goes too far, or only the right way, gives the same answer as one that is right."""
        lines = self.lines.join(_shapes(run, index), on="example_id", maintain_order="left")
        self.shape = codes(lines["_shape"])
        self.stratum = codes(
            lines.select(pl.struct("_shape", *task_class(run.manifest.task.name).strata)).to_series()
        )
        self.group, self.value = codes(lines[group]), codes(lines[target])
        self.held_out = run.scoped_sql().matches(lines, held_out_sql(group, seed)).to_numpy()
        run.look_for(*SCORED)
        self.wrong = lines["correct"].not_().fill_null(False).to_numpy() & (not contrasts)
        self.takes = ~np.isin(self.ids, only_donors)
        # So the hardest donors are taken: those whose number is nearest to the example's.
        ordered = self.few_answers and lines[target].dtype.is_numeric()
        self.numbers = lines[target].cast(pl.Float64).to_numpy() if ordered else np.zeros(lines.height)

    def find(
        self,
        held_out: bool,
        count: int,
        *,
        donors: int = 1,
        allowed: Callable[[Line, Line], bool] = lambda mine, theirs: True,
        values: str | None = None,
    ) -> Counterfactuals:
        """Up to `count` examples, each with some donors whose value would change its answer.

        With `values`, the counterfactuals are those of a donor's value of that label.
        """
        label = values or self.target

        def grade(mine: Line, theirs: Line) -> int:
            if theirs[label] in (None, mine[self.target]) or not allowed(mine, theirs):
                return 0
            if values and theirs[values] == theirs[self.target]:
                return 0
            return self.scoring.grade(self._expected(mine, theirs, label))

        return self._pairs(held_out, count, donors, grade, label)

    def telling(self, count: int) -> Counterfactuals:
        """Pairs of the choosing half in which the donor's answer is neither the example's nor the counterfactual."""

        def grade(mine: Line, theirs: Line) -> int:
            told = self.scoring.tells(self._expected(mine, theirs, self.target))
            return told and 1 + (theirs[self.target] != mine[self.target])

        return self._pairs(False, count, 1, grade, self.target, same_value=True)

    def shuffled(self, pairs: Counterfactuals) -> Counterfactuals:
        """The same counterfactuals, with donors that have nothing to do with them."""
        shapes = self.shape[np.searchsorted(self.ids, [pair.source.id for pair in pairs])]
        others, noise = np.empty(len(pairs), int), np.random.default_rng([self.seed, 5]).random(len(pairs))
        others[np.argsort(shapes, kind="stable")] = np.argsort(shapes + noise)
        shuffled = (
            pair._replace(source=pairs[other].source) for pair, other in zip(pairs, others, strict=True)
        )
        return Counterfactuals(shuffled, pairs.expected)

    def _expected(self, mine: Line, theirs: Line, label: str) -> Expected:
        if self.rule.alone and self.rule.general and (answer := self.scoring.answer_label(self.run)):
            whole = self.run.answers.whole(answer)  # all the answers of a value count alike
            mine, theirs = (
                each | {whole: self.rule.answer(each, each[self.target])} for each in (mine, theirs)
            )
        same = theirs[label] == mine[self.target]
        goal = self.scoring.answer(self.run, mine) if same else self.rule.answer(mine, theirs[label])
        return self.scoring.expected(self.run, goal, theirs[label], mine, theirs)

    def _candidates(self, held_out: bool, same_value: bool) -> Iterator[tuple[int, list[int]]]:
        """Lines of examples, each with those of some donors to try. Those that the model gets right come first,
        if its own words are judged.
        """
        rng = np.random.default_rng([self.seed, held_out])
        half = np.flatnonzero(self.held_out == held_out)
        alike: dict[Any, list[int]] = defaultdict(list)
        for line in half.tolist():
            alike[self.stratum[line]].append(line)
            alike[self.stratum[line], self.value[line]].append(line)
        pools = {key: np.array(lines) for key, lines in alike.items()}
        places = {example_id: line for line, example_id in enumerate(self.ids.tolist())}

        def draw(key: Any, own: int) -> list[int]:
            pool = pools.get(key, half[:0])
            drawn = rng.choice(pool, min(len(pool), DONOR_TRIES), replace=False).tolist()
            return sorted(
                drawn, key=lambda each: (self.wrong[each], abs(self.numbers[each] - self.numbers[own]))
            )

        for own in sorted(rng.permutation(half[self.takes[half]]).tolist(), key=self.wrong.__getitem__):
            if self.named is None:
                others = draw(self.stratum[own], own)
            else:
                other = places.get(self.named.get(self.ids[own], -1), int(own))
                fits = other != own and self.shape[other] == self.shape[own]
                # Nothing is chosen or learned from a group that is scored.
                others = [other] if fits and (held_out or not self.held_out[other]) else []
            yield own, others + (draw((self.stratum[own], self.value[own]), own) if same_value else [])

    def _pairs(
        self,
        held_out: bool,
        count: int,
        donors: int,
        grade: Callable[[Line, Line], int],
        label: str,
        same_value: bool = False,
    ) -> Counterfactuals:
        """`grade` is 0 for a pair that will not do, 1 for one that will, and 2 for one that cannot be bettered."""
        chosen: dict[int, list[int]] = {}
        failures = 0
        for own, others in self._candidates(held_out, same_value):
            mine, graded = self.lines.row(own, named=True), defaultdict(list)
            for other in others:
                graded[grade(mine, self.lines.row(other, named=True))].append(other)
                if len(graded[2]) == donors:
                    break
            if found := (graded[2] + graded[1])[:donors]:
                chosen[own] = found
            failures = 0 if found else failures + 1
            if len(chosen) == count or failures == OWN_TRIES:
                break
        if len(chosen) < MIN_CASES:
            raise TooFewCases(
                f"Only {len(chosen)} examples in one half of the groups have a donor whose {label} would change "
                f"their answer, and {MIN_CASES} are needed. Use more examples, a wider --where or a finer --group."
            )
        own, other = np.array([(own, other) for own, found in chosen.items() for other in found]).T
        expected = [
            {"pair": pair, "position": mine["position"], **self._expected(mine, theirs, label).columns()}
            for pair, lines in enumerate(zip(own, other, strict=True))
            for mine, theirs in zip(*(self._asked(line) for line in lines), strict=True)
        ]
        bases, sources = (load_cases(self.run, self.ids[each].tolist()) for each in (own, other))
        return Counterfactuals(
            Pairs.of(bases, sources, self.group[own]), pl.DataFrame(expected, infer_schema_length=None)
        )

    def _asked(self, line: int) -> list[Line]:
        return self.asked[self.spans[self.ids[line]]].to_dicts()


def check_donor_flags(run: Run, donor: str | None, counterfactual: str | None) -> None:
    if counterfactual is not None and donor is None:
        raise InputError(
            "--counterfactual goes with --donor, which names the example to take the new value from."
        )
    if donor is not None:
        require_choice("label", split_key(donor)[0], run.examples.columns)


def with_donors(
    run: Run, index: pl.DataFrame, marks: Names, labels: Sequence[str | None], donor: str | None
) -> tuple[pl.DataFrame, list[int]]:
    """The index with the samples of named donors that `--where` left out, and those donors. They need `labels`."""
    if donor is None:
        return index, []
    named, chosen = stored_partners(run, donor), set(index["example_id"])
    outside = sorted({named[each] for each in chosen if each in named} - chosen)
    added = run.samples(at=marks).filter(pl.col("example_id").is_in(outside))
    return drop_missing(pl.concat([index, added]), labels, []).sort(
        "example_id", maintain_order=True
    ), outside


def _shapes(run: Run, index: pl.DataFrame) -> pl.DataFrame:
    """Equal for examples whose samples pair off: by mark, and in a toy by position too."""
    place = pl.col("position") * (not run.kind.has_tokenizer)
    parts = pl.concat_str(pl.col("^mark$"), place, separator=" ")
    return index.group_by("example_id").agg(_shape=parts.sort().str.join("\0"))
