"""The fourth criterion: does setting the quantity change the output as it should?"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ...analyze import ProbeResult
from ...analyze.common.intervals import Bootstrap, interval, wilson
from ...extract.engine.editor import Editor
from ...intervene.cases import partners
from ...intervene.steering.changes import Change, set_label
from ...intervene.steering.trials import try_changes, with_control
from ...schemas.sites import Site
from ...tasks.registry import task_class
from .inquiry import METHODS, NOT_SHOWN, PASSES, Inquiry, line
from .outcomes import OUTCOMES, OUTCOMES_OF, Cases

MIN_CASES = 10
DONOR_TRIES = 50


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
    named, kind = partners(run, donor) if donor else {}, OUTCOMES_OF[run.kind]

    def outcomes(own: int, other: int) -> list[dict[str, Any]]:
        lines, value = [], firsts[other][target]
        pairs = zip(*(pool[spans[each]].iter_rows(named=True) for each in (own, other)), strict=True)
        for mine, theirs in list(pairs)[kind.answered]:
            goal = mine[counterfactual] if counterfactual else task.counterfactual(target, mine, value)
            if seen := kind.expected(run, goal, value, mine, theirs):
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


def _change(method: str, inquiry: Inquiry, reverse: ProbeResult, site: Site, cases: Cases) -> Change:
    if method == METHODS[1]:
        return Change("set", inquiry.run.values(site, cases.donors))
    return set_label(reverse, site, cases.index, cases.donors[inquiry.target], "difference")


def causal(
    editor: Editor, inquiry: Inquiry, reverse: ProbeResult, choosing: Cases, scoring: Cases
) -> tuple[list[dict[str, Any]], pl.DataFrame]:
    """Criterion 4's lines, and the count of each outcome."""
    run, sites, kind = inquiry.run, reverse.sites, OUTCOMES_OF[inquiry.run.kind]
    candidates = [
        (site, _change(method, inquiry, reverse, site, choosing)) for method in METHODS for site in sites
    ]
    best = [
        sites[place]
        for place in kind.merits(editor, choosing, candidates).reshape(len(METHODS), -1).argmax(1)
    ]
    trials = []
    for method, site in zip(METHODS, best, strict=True):
        change = _change(method, inquiry, reverse, site, scoring)
        trials += [
            (site, change),
            (site, with_control(change, run.values(site, scoring.index), scoring.index, inquiry.seed)),
        ]
    expect = {row[0]: row[1:] for row in scoring.expected.select("example_id", *OUTCOMES[:4]).rows()}
    table = kind.count(run, try_changes(editor, scoring.index, trials, expect=expect), scoring.expected)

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
