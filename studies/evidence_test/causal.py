"""The fourth criterion: does setting the quantity change the output as it should?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
from ...intervene.counterfactuals.scoring import DONORS, MARGIN, OUTCOMES, VALUE, share_of
from ...intervene.counterfactuals.value_edits import ValueEdits, random_edits
from ...intervene.erasure.harm import Erasing
from ...schemas.sites import Site
from ...system.errors import Diverged
from .inquiry import ALIGNED, DESCRIBES, ERASURE, NOT_SHOWN, PASSES, PATCH, UNTESTED, VALUE_EDIT, line
from .search import CASES, Search, best

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

CONTROLS, FEW_CONTROLS = 39, 3
RANK = 8
USED, CARRIED, UNSHOWN, UNTESTABLE = "used", "carried", "not shown", "not testable"
FEW_ANSWERS = (
    "With so few answers, an edit that only moves the inputs the right way can pass, so this is weaker evidence of "
    "use. A question with more answers would test it better."
)


@dataclass
class Causal:
    conclusion: str
    reason: str | None
    lines: list[dict[str, Any]]
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    notes: Sequence[str] = ()


def untested(reason: str) -> Causal:
    return Causal(
        UNTESTABLE, reason, [line(4, method, UNTESTED, detail=reason) for method in (VALUE_EDIT, PATCH)]
    )


class CausalTest:
    """Making one finds the cases, and needs no model. It raises `TooFewCases`."""

    def __init__(
        self,
        pairing: Pairing,
        index: pl.DataFrame,
        group: str,
        covariates: Sequence[str],
        rival: str | None,
        sample: int,
    ) -> None:
        self.pairing, self.group, self.sample = pairing, group, sample
        self.run, self.scoring, target = pairing.run, pairing.scoring, pairing.target
        self.inputs = "prompt" if group == target else group
        values = ValueEdits(self.run, index, target, self.inputs, covariates, rival, pairing.seed)
        halves = (False, CASES), (True, sample)
        try:
            choosing, self.pairs = (pairing.find(*half, allowed=values.allows) for half in halves)
        except TooFewCases:
            choosing, self.pairs = (pairing.find(*half) for half in halves)
            values = None
        self.search = Search(pairing, index, values, choosing)
        self.unable = self.scoring.inability(pairing.asked)
        self._counts: list[dict[str, Any]] = []

    def conclude(self, editor: "Editor", marks: Sequence[str], sites: Sequence[Site]) -> Causal:
        tried = self.search.table(editor, marks, sites)
        edit, patch = best(tried, VALUE_EDIT), best(tried, PATCH)
        lines = [self._value_edit(editor, edit), self._patch(editor, patch)]
        if (place := edit or patch) and not self.unable:
            if all(each["verdict"] != PASSES for each in lines):
                lines.append(self._aligned(editor, place))
            lines.append(self._erasure(editor, place))
        tables = {"evidence_sites": tried}
        if self._counts:
            tables["evidence_outcomes"] = pl.DataFrame(
                self._counts, schema_overrides=dict.fromkeys(("share", "ci_low", "ci_high"), pl.Float64)
            )
        if lines[0]["verdict"] == PASSES:
            return Causal(USED, None, lines, tables, [FEW_ANSWERS] if self.search.few_answers else [])
        if any(each["verdict"] == PASSES for each in lines):
            return Causal(
                CARRIED, lines[0]["detail"] if lines[0]["verdict"] == UNTESTED else None, lines, tables
            )
        if self.unable:
            return Causal(UNTESTABLE, f"the model cannot do the task: {self.unable}", lines, tables)
        if lines[0]["verdict"] == UNTESTED:
            return Causal(UNTESTABLE, lines[0]["detail"], lines, tables)
        return Causal(UNSHOWN, None, lines, tables)

    def _nowhere(self, method: str) -> dict[str, Any]:
        if self.search.telling is None:
            return line(
                4,
                method,
                UNTESTED,
                detail="too few donors' answers differ from the counterfactual to show where the answer is formed",
            )
        return line(4, method, NOT_SHOWN, detail="the answer is already formed at every site tried")

    def _value_edit(self, editor: "Editor", place: dict[str, Any] | None) -> dict[str, Any]:
        if self.search.values is None:
            detail = f"too few of its values come with more than one {self.inputs}, and apart from any rival"
            return line(4, VALUE_EDIT, UNTESTED, detail=detail)
        if place is None:
            return self._nowhere(VALUE_EDIT)
        at, site, strength = place["at"], Site(place["site"], place["layer"]), place["strength"]
        trial = self.search.value_edit(at, site, self.pairs)
        beside = {"whole": learning.interchange(self.run, site, self.search.samples(at), self.pairs)}
        if (aims := self._next_values(self.search.values)) is not None:
            donors = trial.samples.with_columns(aims.gather(trial.samples["_pair"]))
            beside["near_miss"] = trial.adding(
                strength * self.search.values.moves(site, trial.samples, donors)
            )
        trial = trial.adding(strength * trial.values)
        return self._judge(editor, VALUE_EDIT, at, trial, CONTROLS, **beside) | {"strength": strength}

    def _next_values(self, values: ValueEdits) -> pl.Series | None:
        """For each pair, the number nearest to the donor's that would give another answer; or else its own.

        An edit that only pushes the inputs the right way hits the counterfactual about as often when aimed there.
        """
        pairing, target = self.pairing, self.pairing.target
        if values.basis.knots is not None or not pairing.lines[target].dtype.is_numeric():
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

    def _patch(self, editor: "Editor", place: dict[str, Any] | None) -> dict[str, Any]:
        if place is None:
            return self._nowhere(PATCH)
        site, index = Site(place["site"], place["layer"]), self.search.samples(place["at"])
        return self._judge(
            editor, PATCH, place["at"], learning.interchange(self.run, site, index, self.pairs), FEW_CONTROLS
        )

    def _aligned(self, editor: "Editor", place: dict[str, Any]) -> dict[str, Any]:
        site, index = Site(place["site"], place["layer"]), self.search.samples(place["at"])
        taught = self.pairing.find(False, learning.EXAMPLES, donors=learning.DONORS)
        try:
            learner = learning.Learner(editor, index, taught, self.pairing.seed)
            bases = learner.learn(site, min(RANK, max(self.run.width // 2, 1))).bases
        except Diverged as error:
            return line(4, ALIGNED, UNTESTED, detail=str(error))
        trial = learning.interchange(self.run, site, index, self.pairs, bases)
        return self._judge(editor, ALIGNED, place["at"], trial, FEW_CONTROLS)

    def _erasure(self, editor: "Editor", place: dict[str, Any]) -> dict[str, Any]:
        pairing, site, index = (
            self.pairing,
            Site(place["site"], place["layer"]),
            self.search.samples(place["at"]),
        )
        held_out = pl.col("example_id").is_in(pairing.ids[pairing.held_out].tolist())
        classes = choose_kind(index[pairing.target], None, None)[0] == "logistic"
        halves = index.filter(~held_out), index.filter(held_out)
        erasing = Erasing(self.run, *halves, pairing.target, self.group, classes, self.sample, pairing.seed)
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
        self, editor: "Editor", method: str, at: str, trial: SampleEdit, controls: int, **beside: SampleEdit
    ) -> dict[str, Any]:
        """An edit's line. A p-value is asked only of one with enough random edits to give it."""
        pairs, index, values = self.pairs, self.search.samples(at), self.search.values
        old, new = (each[self.pairing.target] for each in pairs.samples(index))
        changes = values.basis(new) - values.basis(old) if values else np.ones((len(old), 1))
        null = random_edits(self.run, index, trial, changes, controls, self.pairing.seed)
        outputs = self.scoring.outputs(editor, pairs, [trial, *null, *beside.values()])
        self._count(method, edit=outputs[0], random=outputs[1])
        scored = [self.scoring.score(pairs, each) for each in outputs]
        scores, others = np.split([each["score"] or 0.0 for each in scored], [1 + controls])
        figures = scored[0] | dict(zip(beside, others, strict=True))
        figures |= {"metric": self.scoring.metric, "control": scores[1:].mean(), "n": len(pairs)}
        if controls == CONTROLS:
            figures["p_value"] = rank_p_value(scores)
        mistaken = max(share_of(other, pairs, outputs[0])["score"] or 0 for other in (DONORS, VALUE))
        failure = _failure(figures, self.scoring.chance(pairs), mistaken)
        detail = failure or f"against {controls} random edits of the same norm"
        return line(4, method, NOT_SHOWN if failure else PASSES, trial.site, at=at, **figures, detail=detail)

    def _count(self, method: str, **outputs: pl.DataFrame) -> None:
        for (name, part), outcome in product(outputs.items(), OUTCOMES):
            share, count = share_of(outcome, self.pairs, part), int((part["outcome"] == outcome).sum())
            key = {"method": method, "edit": name, "outcome": outcome}
            self._counts.append(key | {"count": count, "share": share.pop("score")} | share)


def _failure(figures: dict[str, Any], chance: float, mistaken: float) -> str | None:
    """The first rule that an edit breaks."""
    score, low = figures["score"] or 0, (figures["ci_low"] or 0) - MARGIN
    broken = {
        "not shown to be above random edits": figures.get("p_value", 0) > LEVEL,
        f"not shown to be {MARGIN} above random edits": low <= figures["control"],
        f"not shown to be {MARGIN} above chance": low <= chance,
        f"not shown to be {MARGIN} above an edit aimed at the next value": low <= figures.get("near_miss", 0),
        "under half of what the donor's whole site does": score - chance
        < (figures.get("whole", 0) - chance) / 2,
        "no more often than the donor's answer or the new value itself": score <= mistaken,
    }
    return next((reason for reason, holds in broken.items() if holds), None)
