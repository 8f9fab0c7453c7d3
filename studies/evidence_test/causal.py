"""The fourth criterion: does setting the quantity change the output as it should?"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ...analyze import ProbeResult
from ...analyze.common.intervals import Bootstrap, interval, wilson
from ...extract.engine.editor import Editor
from ...extract.engine.variants import Variant
from ...intervene.cases import load_cases, partners
from ...intervene.experiment import answer_label, says
from ...intervene.steering.changes import Change, set_label
from ...intervene.steering.trials import try_changes, with_control
from ...schemas import Edit
from ...schemas.examples import as_text
from ...schemas.sites import Site
from ...store import Run
from ...tasks.registry import task_class
from .inquiry import METHODS, NOT_SHOWN, PASSES, Inquiry, line

OUTCOMES = ["counterfactual", "donor's answer", "new value itself", "unchanged", "other"]
MIN_CASES = 10
DONOR_TRIES = 50


@dataclass(frozen=True)
class Cases:
    """Samples to edit, each beside its donor's. `expected` has what each outcome would look like."""

    index: pl.DataFrame
    donors: pl.DataFrame
    expected: pl.DataFrame


def find_cases(
    inquiry: Inquiry,
    held_out: bool,
    count: int,
    donor: str | None,
    counterfactual: str | None,
    classes: Sequence[Any] = (),
) -> Cases | None:
    """Up to `count` examples with donors, such that no two of the outcomes coincide."""
    run, target = inquiry.run, inquiry.target
    task, rng = task_class(run.manifest.task.name), np.random.default_rng([inquiry.seed, held_out])
    index = inquiry.samples(held_out).drop_nulls(target)
    pool = run.samples(at=inquiry.at).drop_nulls(target) if donor else index
    if classes:  # the reverse probe knows only those of the choosing half
        index, pool = (each.filter(pl.col(target).is_in(list(classes))) for each in (index, pool))
    spans = dict(pool.with_row_index("_line").group_by("example_id", maintain_order=True).agg("_line").rows())
    firsts = {
        row["example_id"]: row for row in pool[[lines[-1] for lines in spans.values()]].iter_rows(named=True)
    }
    alike: dict[Any, list[int]] = defaultdict(list)
    for example_id, row in firsts.items():
        alike[tuple(row[name] for name in task.strata)].append(example_id)
    named, answer = partners(run, donor) if donor else {}, answer_label(run) or "prediction"

    def outcomes(own: int, other: int) -> list[dict[str, Any]]:
        lines, value = [], firsts[other][target]
        pairs = zip(*(pool[spans[each]].iter_rows(named=True) for each in (own, other)), strict=True)
        for mine, theirs in list(pairs)[0 if run.manifest.is_toy else -1 :]:
            goal = mine[counterfactual] if counterfactual else task.counterfactual(target, mine, value)
            rest = (
                (theirs["expected"], value, mine["output"])
                if run.manifest.is_toy
                else (theirs[answer], value, mine["prediction"] or mine[answer])
            )
            if goal is not None and _distinct(run, [goal, *rest]):
                seen = [goal, *rest] if run.manifest.is_toy else map(as_text, [goal, *rest])
                lines.append(
                    {
                        "example_id": own,
                        "position": mine["position"],
                        **dict(zip(OUTCOMES, seen, strict=False)),
                    }
                )
        return lines

    # An edit says most where the model was right without it.
    ids = rng.permutation(index["example_id"].unique().sort().to_numpy()).tolist()
    chosen: dict[int, int] = {}
    expected: list[dict[str, Any]] = []
    for own in sorted(ids, key=lambda each: firsts[each]["correct"] is False):
        similar = alike[tuple(firsts[own][name] for name in task.strata)]
        for other in [named.get(own, -1)] if donor else rng.choice(similar, DONOR_TRIES).tolist():
            if (
                other in firsts
                and len(spans[other]) == len(spans[own])
                and firsts[other][target] != firsts[own][target]
                and (found := outcomes(own, other))
            ):
                chosen[own] = other
                expected += found
                break
        if len(chosen) == count:
            break
    if len(chosen) < MIN_CASES:
        return None
    own_lines, donor_lines = (
        [n for each in side for n in spans[each]] for side in zip(*sorted(chosen.items()), strict=True)
    )
    return Cases(pool[own_lines], pool[donor_lines], pl.DataFrame(expected))


def _distinct(run: Run, values: list[Any]) -> bool:
    if None in values:
        return False
    if run.manifest.is_toy:
        return min(abs(one - other) for one, other in itertools.combinations(values, 2)) > 0.1
    return len({as_text(value).casefold() for value in values}) == len(values)


def _count(run: Run, outputs: pl.DataFrame, expected: pl.DataFrame) -> pl.DataFrame:
    """Each output's outcome. A toy model's is the one within 0.05 of it."""
    if run.manifest.is_toy:
        table = outputs.join(expected, on=["example_id", "position"], maintain_order="left")
        near = [
            pl.when((pl.col("output_after") - pl.col(name)).abs() < 0.05).then(pl.lit(name))
            for name in OUTCOMES[:-1]
        ]
        return table.with_columns(outcome=pl.coalesce(*near, pl.lit("other")))
    table = outputs.join(expected, on="example_id", maintain_order="left")

    def outcome(row: dict[str, Any]) -> str:
        if row["after"] == row["before"]:
            return "unchanged"
        return next((name for name in OUTCOMES[:3] if says(run, row["after"], row[name])), "other")

    return table.with_columns(outcome=pl.Series(map(outcome, table.iter_rows(named=True))))


def _change(method: str, inquiry: Inquiry, reverse: ProbeResult, site: Site, cases: Cases) -> Change:
    if method == METHODS[1]:
        return Change("set", inquiry.run.values(site, cases.donors))
    return set_label(reverse, site, cases.index, cases.donors[inquiry.target], "difference")


def _merits(editor: Editor, cases: Cases, trials: list[tuple[Site, Change]]) -> np.ndarray:
    """For each trial, how near it brings the model to the counterfactual answers. Nothing is generated."""
    if editor.run.manifest.is_toy:
        table = _count(editor.run, try_changes(editor, cases.index, trials), cases.expected)
        return (
            table.group_by("trial")
            .agg((pl.col("outcome") == OUTCOMES[0]).mean())
            .sort("trial")["outcome"]
            .to_numpy()
        )
    examples, ids = (
        load_cases(editor.run, cases.expected.sort("example_id")["example_id"].to_list()),
        cases.index["example_id"].to_numpy(),
    )
    goals, positions = (
        dict(cases.expected.select("example_id", OUTCOMES[0]).rows()),
        cases.index["position"].to_numpy(),
    )
    variants = [
        Variant(
            case.tokens,
            [
                case.place(
                    Edit(
                        site=site.name,
                        layer=site.layer,
                        at=positions[ids == case.id].tolist(),
                        operation=change.operation,
                        values=change.values[ids == case.id],
                    )
                )
            ],
            [case.spell(goals[case.id])],
        )
        for case in examples
        for site, change in trials
    ]
    found = editor.outcomes(variants, "Choosing sites")
    return np.exp([each.logprobs[0] for each in found]).reshape(len(examples), -1).mean(0)


def causal(
    editor: Editor, inquiry: Inquiry, reverse: ProbeResult, choosing: Cases, scoring: Cases
) -> tuple[list[dict[str, Any]], pl.DataFrame]:
    """Criterion 4's lines, and the count of each outcome."""
    run, sites = inquiry.run, reverse.sites
    candidates = [
        (site, _change(method, inquiry, reverse, site, choosing)) for method in METHODS for site in sites
    ]
    best = [
        sites[place] for place in _merits(editor, choosing, candidates).reshape(len(METHODS), -1).argmax(1)
    ]
    trials = []
    for method, site in zip(METHODS, best, strict=True):
        change = _change(method, inquiry, reverse, site, scoring)
        trials += [
            (site, change),
            (site, with_control(change, run.values(site, scoring.index), scoring.index, inquiry.seed)),
        ]
    expect = {row[0]: row[1:] for row in scoring.expected.select("example_id", *OUTCOMES[:4]).rows()}
    table = _count(run, try_changes(editor, scoring.index, trials, expect=expect), scoring.expected)

    def share(part: pl.DataFrame, outcome: str) -> dict[str, Any]:
        hits = (part["outcome"] == outcome).to_numpy()
        if part["example_id"].is_unique().all() or not hits.any():
            return wilson(int(hits.sum()), part["example_id"].n_unique())
        shares = Bootstrap(part["example_id"].to_numpy(), inquiry.seed).mean(hits)
        return {"share": shares[0], **interval(shares)}

    lines, counts = [], []
    for place, (method, site) in enumerate(zip(METHODS, best, strict=True)):
        edited, random = (table.filter(trial=2 * place + offset) for offset in (0, 1))
        counts += [
            {
                "method": method,
                "edit": name,
                "outcome": outcome,
                "count": int((part["outcome"] == outcome).sum()),
                **share(part, outcome),
            }
            for name, part in (("edit", edited), ("random", random))
            for outcome in OUTCOMES
        ]
        own, control = share(edited, OUTCOMES[0]), share(random, OUTCOMES[0])
        bounded = None not in (own["ci_low"], control["ci_high"])  # one example has no interval
        shown = (
            bounded
            and own["ci_low"] > control["ci_high"]
            and all(own["share"] > share(edited, rival)["share"] for rival in OUTCOMES[1:3])
        )
        figures = {
            "metric": "share counterfactual",
            "score": own.pop("share"),
            **own,
            "control": control["share"],
            "n": edited.height,
        }
        lines.append(
            line(
                4,
                method,
                PASSES if shown else NOT_SHOWN,
                site,
                **figures,
                detail="against a random edit of the same norm",
            )
        )
    return lines, pl.DataFrame(counts)
