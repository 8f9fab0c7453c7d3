"""From the rows of the edits to a verdict, with how far it goes and what limits it."""

from dataclasses import dataclass

import polars as pl

from ...analyze.common.near_duplicates import NEAR_DUPLICATES
from ...intervene.counterfactuals.scoring import GOAL, VALUE, share_of
from . import limits
from .causal import CausalTest, Edits, Row
from .inquiry import ELSEWHERE, NOT_SHOWN, PASSES, UNTESTED

USED, CARRIED, UNSHOWN, UNTESTABLE = "used", "carried", "not shown", "not testable"


@dataclass(frozen=True)
class Verdict:
    conclusion: str
    limit: str
    """What keeps it from going further."""
    reason: str | None = None
    """Why no value edit was tested."""
    scope: str | None = None


def untestable(reason: str) -> Verdict:
    return Verdict(UNTESTABLE, reason, reason)


def decide(test: CausalTest, edits: Edits, named: str | None, same: list[str]) -> Verdict:
    """A rival that the user has `named` must be ruled out. The labels that are the `same` as the target cannot be."""
    edit, target = edits.value, test.pairing.target
    if edit["verdict"] == PASSES:
        return _of_use(test, edits, named, same)
    carried = any(row["verdict"] == PASSES for row in edits.others)
    reason = edit["detail"] if edit["verdict"] == UNTESTED else None
    # Between two answers, a donor's activations can make one lead in a model that knows neither.
    if test.unable and (not carried or test.scoring.by_contrast):
        return untestable(f"the model cannot do the task: {test.unable}")
    if reason and not carried:
        return untestable(reason)
    if edit.get("_narrow"):
        limit = _too_few(test)
    else:
        tried = test.search.table
        limit = limits.left_out(tried) or limits.searched(tried, "all" in test.run.manifest.settings.at)
    if carried and (rivals := [*edits.apart, *same]):
        limit += f" What it carries may be {rivals[0]}, which goes with {target}."
    return Verdict(CARRIED if carried else UNSHOWN, limit, reason)


def _of_use(test: CausalTest, edits: Edits, named: str | None, same: list[str]) -> Verdict:
    target, doubts = (
        test.pairing.target,
        {rival: row for rival, row in edits.apart.items() if row and row["verdict"] != PASSES},
    )
    for rival, row in doubts.items():
        if row["verdict"] == NOT_SHOWN and not row["_narrow"]:
            return Verdict(UNSHOWN, f"The model may read {rival} instead. --target {rival} would test that.")
    said = [f"Too few groups tell it from the label `{rival}`. More could settle that." for rival in doubts]
    said += [
        f"The label `{name}` always goes with it here, so no edit can tell the two apart." for name in same
    ]
    if named in doubts:
        return (
            untestable(doubts[named]["detail"])
            if doubts[named]["verdict"] == UNTESTED
            else Verdict(UNSHOWN, " ".join(said))
        )
    scope = _scope(test, edits.value)
    said.append(limits.of_use(scope, target, test.search.alone, test.pairing.few_answers))
    for row in (each for each in edits.others if each["test"] == ELSEWHERE and each["_narrow"]):
        said.append(f"At {row['at']} the edit scored {row['score']:.0%}, and did not pass. {_too_few(test)}")
    said += [f"With no edit the model cannot do the task: {test.unable}."] * bool(test.unable)
    return Verdict(USED, " ".join(said), scope=scope)


def _too_few(test: CausalTest) -> str:
    unit = "sets of near-duplicates" if test.group == NEAR_DUPLICATES else f"values of {test.group}"
    return limits.too_few(len(test.pairs), len(set(test.pairs.groups)), unit)


def _scope(test: CausalTest, edit: Row) -> str:
    """It holds across questions if it also works where a new value's answer is not its commonest one."""
    if not test.scoring.can_move_answers:
        return limits.ACROSS
    others = edit["_outputs"].filter(pl.col(GOAL) != pl.col(GOAL).mode().sort().first().over(VALUE))
    share = share_of(GOAL, test.pairs, others)["ci_low"] or 0
    if not test.search.alone and share > max(test.scoring.chance(test.pairs), edit["control"]):
        return limits.ACROSS
    return limits.ANSWERING if test.search.answers_at(edit["at"]) else limits.EARLIER
