"""The fourth criterion: does setting the quantity change the output as it should?"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.sentences import LEVEL
from ...analyze.common.statistics import rank_p_value
from ...analyze.probes.choices import choose_kind
from ...intervene.alignment import learning
from ...intervene.common.metrics import choose_metric
from ...intervene.common.outputs import RIGHT_ANSWER
from ...intervene.common.sample_edits import SampleEdit
from ...intervene.counterfactuals.pairing import Pairing, TooFewCases
from ...intervene.counterfactuals.scoring import DONORS, MARGIN, VALUE, Counterfactuals, share_of
from ...intervene.counterfactuals.value_edits import ValueEdits, random_edits
from ...intervene.erasure.harm import Erasing
from ...schemas.sites import Site, site_of
from ...store.runs import KEY
from ...system.errors import Diverged
from .inquiry import (
    ALIGNED,
    APART,
    DESCRIBES,
    ELSEWHERE,
    ERASURE,
    NOT_SHOWN,
    PASSES,
    PATCH,
    UNTESTED,
    VALUE_EDIT,
    line,
)
from .search import CASES, Place, Search

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

CONTROLS, FEW_CONTROLS = 39, 3
RANK = 8
Row = dict[str, Any]
"""One of `evidence_results`. Its keys that start with _ are not saved."""


@dataclass(frozen=True)
class Edits:
    value: Row
    apart: dict[str, Row | None]
    """For each rival, the value edit without it, if that was tried."""
    others: list[Row]

    @property
    def rows(self) -> list[Row]:
        return [self.value, *filter(None, self.apart.values()), *self.others]


class CausalTest:
    """Making one finds the cases, and needs no model. It raises `TooFewCases`."""

    def __init__(
        self, pairing: Pairing, index: pl.DataFrame, group: str, covariates: Sequence[str], sample: int
    ) -> None:
        self.pairing, self.group, self.sample = pairing, group, sample
        self.run, self.scoring, target = pairing.run, pairing.scoring, pairing.target
        self.inputs = "prompt" if group == target else group
        adjusting = None if pairing.rule.alone and not covariates else covariates
        self.means = partial(ValueEdits, self.run, index, target, self.inputs, adjusting, seed=pairing.seed)
        values, halves = self.means(rival=None), ((False, CASES), (True, sample))
        try:
            choosing, self.pairs = (pairing.find(*half, allowed=values.allows) for half in halves)
        except TooFewCases:
            choosing, self.pairs = (pairing.find(*half) for half in halves)
            values = None
        self.search = Search(pairing, index, values, choosing, self.inputs)
        self.unable, self.unedited = self.scoring.inability(pairing.asked), None

    def edit(
        self, editor: "Editor", marks: Sequence[str], sites: Sequence[Site], rivals: Sequence[str]
    ) -> Edits:
        self.unedited, unable = self.scoring.unedited(editor, self.pairs)
        self.unable = self.unable or unable
        place, edit, others = self._best_value_edit(editor, marks, sites)
        apart: dict[str, Row | None] = dict.fromkeys(rivals)
        if place and edit["verdict"] == PASSES:
            apart = {rival: self._apart(editor, place, rival) for rival in rivals}
        else:
            other = self.search.find(editor, PATCH, marks, sites)
            place, patch = place or other, self._patch(editor, other) if other else self._nowhere(PATCH)
            others.insert(0, patch)
            # Training can make one of two answers lead without much help from the label.
            if place and patch["verdict"] != PASSES and not self.unable and not self.scoring.by_contrast:
                others.append(self._aligned(editor, place))
        if place and not self.unable:
            others.append(self._erasure(editor, place))
        return Edits(edit, apart, others)

    def tables(self, edits: Edits) -> dict[str, pl.DataFrame]:
        counts, tables = (
            [count for row in edits.rows for count in row.get("_counts", ())],
            {"evidence_sites": self.search.table},
        )
        if counts:
            floats: Row = dict.fromkeys(("share", "ci_low", "ci_high"), pl.Float64)
            tables["evidence_outcomes"] = pl.DataFrame(counts, schema_overrides=floats)
        return tables

    def _best_value_edit(
        self, editor: "Editor", marks: Sequence[str], sites: Sequence[Site]
    ) -> tuple[Place | None, Row, list[Row]]:
        """Its place and its row; and the rows of any other try, and if it passes, of the donor's whole site there.

        With one question, earlier tokens are tried first, and then the one that answers.
        """
        if self.search.values is None:
            detail = f"too few of its values come with more than one {self.inputs}"
            return None, line(4, VALUE_EDIT, UNTESTED, detail=detail), []
        tried, whole = list[tuple[Place, Row]](), []
        for late in (False, True):
            some = [at for at in marks if (self.search.alone and self.search.answers_at(at)) == late]
            if some and not whole and (place := self.search.find(editor, VALUE_EDIT, some, sites)):
                patch = self._patch(editor, place)
                tried.append((place, self._value_edit(editor, place, patch["score"])))
                whole = [patch] * (tried[-1][1]["verdict"] == PASSES)
        if not tried:
            return None, self._nowhere(VALUE_EDIT), []
        (place, edit), *rest = sorted(
            tried, key=lambda each: (each[1]["verdict"] != PASSES, -(each[1]["score"] or 0))
        )
        return (
            place,
            edit,
            whole + [row | {"test": ELSEWHERE, "_counts": []} for _, row in rest],
        )

    def _nowhere(self, method: str) -> dict[str, Any]:
        if self.search.telling is None and not self.search.alone:
            return line(
                4,
                method,
                UNTESTED,
                detail="too few donors' answers differ from the counterfactual to show where the answer is formed",
            )
        if self.search.alone and method == PATCH:
            return line(
                4, method, NOT_SHOWN, detail="where the model answers, it cannot be told from the answer"
            )
        return line(4, method, NOT_SHOWN, detail="the answer is already formed at every site tried")

    def _value_edit(self, editor: "Editor", place: Place, whole: float | None) -> Row:
        search, at, site, strength = self.search, place["at"], site_of(place), place["strength"]
        trial, beside = search.value_edit(at, site, self.pairs), {}
        trial = trial.adding(strength * trial.values)
        if search.values and (aims := self._next_values(search.values)) is not None:
            donors = trial.samples.with_columns(aims.gather(trial.samples["_pair"]))
            beside["near_miss"] = trial.adding(strength * search.values.moves(site, trial.samples, donors))
        if search.alone and search.answers_at(at):
            beside["direct"] = search.at_the_end(trial)
        return self._judge(
            editor,
            VALUE_EDIT,
            at,
            self.pairs,
            trial,
            CONTROLS,
            {"whole": whole or 0, "strength": strength},
            **beside,
        )

    def _apart(self, editor: "Editor", place: Place, rival: str) -> Row:
        """The same edit, without all that a rival could account for."""
        values, test = self.means(rival=rival), APART + rival
        try:
            pairs = self.pairing.find(True, self.sample, allowed=values.allows)
        except TooFewCases:
            return line(
                4,
                test,
                UNTESTED,
                detail=f"too few groups have a {self.pairing.target} that disagrees with their {rival}",
            )
        trial = self.search.value_edit(place["at"], site_of(place), pairs, values)
        trial = trial.adding(place["strength"] * trial.values)
        return self._judge(
            editor, test, place["at"], pairs, trial, FEW_CONTROLS, {"strength": place["strength"]}
        )

    def _next_values(self, values: ValueEdits) -> pl.Series | None:
        """For each pair, the number nearest to the donor's that would give another answer; or else its own.

        An edit that only pushes the inputs the right way hits the counterfactual about as often when aimed there.
        """
        pairing, target = self.pairing, self.pairing.target
        if (
            values.basis.knots is not None
            or pairing.rule.alone
            or not pairing.lines[target].dtype.is_numeric()
        ):
            return None
        own, donors = (each.to_dicts() for each in self.pairs.samples(pairing.lines))
        aims = []
        for mine, theirs in zip(own, donors, strict=True):
            new, answer = theirs[target], partial(pairing.rule.answer, mine)
            nearest = sorted(
                values.basis.places.keys() - {mine[target], new}, key=lambda each: (abs(each - new), each)
            )
            others = (each for each in nearest if not pairing.rule.general or answer(each) != answer(new))
            aims.append(next(others, mine[target]))
        return pl.Series(target, aims, pairing.lines[target].dtype)

    def _patch(self, editor: "Editor", place: Place) -> Row:
        trial = learning.interchange(self.run, site_of(place), self.search.samples(place["at"]), self.pairs)
        return self._judge(editor, PATCH, place["at"], self.pairs, trial, FEW_CONTROLS, {})

    def _aligned(self, editor: "Editor", place: dict[str, Any]) -> dict[str, Any]:
        site, index = site_of(place), self.search.samples(place["at"])
        taught = self.pairing.find(False, learning.EXAMPLES, donors=learning.DONORS)
        try:
            learner = learning.Learner(editor, index, taught, self.pairing.seed)
            bases = learner.learn(site, min(RANK, max(self.run.width // 2, 1))).bases
        except Diverged as error:
            return line(4, ALIGNED, UNTESTED, detail=error.message)
        trial = learning.interchange(self.run, site, index, self.pairs, bases)
        return self._judge(editor, ALIGNED, place["at"], self.pairs, trial, FEW_CONTROLS, {})

    def _erasure(self, editor: "Editor", place: dict[str, Any]) -> dict[str, Any]:
        pairing, site, index = (
            self.pairing,
            site_of(place),
            self.search.samples(place["at"]).unique(KEY, keep="first", maintain_order=True),
        )
        held_out = pl.col("example_id").is_in(pairing.ids[pairing.held_out].tolist())
        classes = choose_kind(index[pairing.target], None, None)[0] == "logistic"
        halves = index.filter(~held_out), index.filter(held_out)
        erasing = Erasing(self.run, *halves, pairing.target, self.group, classes, CASES, pairing.seed)
        erasers = erasing.erasers(site, erasing.shuffles(FEW_CONTROLS))
        found, _ = erasing.effect(editor, site, erasers, choose_metric(self.run, answer=RIGHT_ANSWER))
        figures = {name: found[name] for name in ("ci_low", "ci_high", "control", "n")}
        figures |= {
            "metric": found["measure"],
            "score": found["harm"],
            "detail": "against erasures of shuffled labels",
        }
        return line(4, ERASURE, DESCRIBES, site, at=place["at"], **figures)

    def _judge(
        self,
        editor: "Editor",
        test: str,
        at: str,
        pairs: Counterfactuals,
        trial: SampleEdit,
        controls: int,
        known: Row,
        **beside: SampleEdit,
    ) -> Row:
        """An edit's row. The random edits take only the first cases, and it is ranked among them on those."""
        scoring, index, values, few = (
            self.scoring,
            self.search.samples(at),
            self.search.values,
            pairs.first(CASES),
        )
        old, new = (each[self.pairing.target] for each in pairs.samples(index))
        changes = values.basis(new) - values.basis(old) if values else np.ones((len(old), 1))
        outputs, *others = scoring.outputs(editor, pairs, [trial, *beside.values()])
        figures = (
            known
            | scoring.score(pairs, outputs)
            | {
                "metric": scoring.metric,
                "n": len(pairs),
                "unedited": self.unedited if pairs is self.pairs else None,
            }
        )
        figures |= {
            name: scoring.score(pairs, each)["score"] or 0.0
            for name, each in zip(beside, others, strict=True)
        }
        chance = scoring.chance(pairs)
        controls = (
            controls if (figures["score"] or 0) > chance + MARGIN else FEW_CONTROLS
        )  # or it fails anyway
        within = self.pairing.target if self.search.alone else None
        null = random_edits(self.run, index, trial, changes, controls, self.pairing.seed, within)
        random = scoring.outputs(editor, few, list(null))
        scores = [
            scoring.score(few, each)["score"] or 0.0
            for each in (outputs.filter(pl.col("pair") < CASES), *random)
        ]
        figures |= {"control": np.mean(scores[1:])} | (
            {"p_value": rank_p_value(np.array(scores))} if controls == CONTROLS else {}
        )
        mistaken = max(share_of(other, pairs, outputs)["score"] or 0 for other in (DONORS, VALUE))
        failure = _failure(figures, figures["ci_low"] or 0, chance, mistaken)
        counts = [
            {
                "method": test,
                "edit": name,
                "outcome": outcome,
                "count": int((part["outcome"] == outcome).sum()),
            }
            | {"share": (share := share_of(outcome, pairs, part)).pop("score")}
            | share
            for (name, part), outcome in product(
                {"edit": outputs, "random": random[0]}.items(), scoring.outcomes
            )
        ]
        narrow = bool(failure) and not _failure(figures, figures["score"] or 0, chance, mistaken)
        figures |= {"_outputs": outputs, "_counts": counts, "_narrow": narrow}
        detail = failure or f"against {controls} random edits of the same norm"
        return line(4, test, NOT_SHOWN if failure else PASSES, trial.site, at=at, **figures, detail=detail)


def _failure(figures: Row, least: float, chance: float, mistaken: float) -> str | None:
    """The first rule that an edit breaks, if its score is at least `least`."""
    score, low = figures["score"] or 0, least - MARGIN
    broken = {
        "not shown to be above random edits": figures.get("p_value", 0) > LEVEL,
        f"not shown to be {MARGIN} above random edits": low <= figures["control"],
        f"not shown to be {MARGIN} above chance, which is {chance:.2f}": low <= chance,
        f"not shown to be {MARGIN} above an edit aimed at the next value": low <= figures.get("near_miss", 0),
        "under half of what the donor's whole site does": score - chance
        < (figures.get("whole", 0) - chance) / 2,
        "no more often than the donor's answer or the new value itself": score <= mistaken,
    }
    return next((reason for reason, holds in broken.items() if holds), None)
