"""The pairs of a circuit, and their parts: some score the edges, some choose among circuits, and the rest test."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from ...analyze.common.statistics import FEWEST_TO_HALVE
from ...store.runs import Run
from ...system.errors import InputError, listed
from ...system.inputs import remark
from ...tasks.registry import task_class
from ..common.cases import Case, draw, load_cases, matching_ids
from ..common.pairs import Pairs, draw_pairs, group_label, require_having
from ..common.seen import unseen
from ..common.sources import Named, named_sources
from .options import CircuitOptions

SCORING, CHOOSING, TESTING = "scoring", "choosing", "testing"
SHARES = [SCORING, TESTING, SCORING, CHOOSING, SCORING, TESTING, SCORING, CHOOSING, SCORING, TESTING]
"""Of each ten groups."""


def corrupted_label(run: Run, options: CircuitOptions) -> str | None:
    return options.corrupted or task_class(run.manifest.task.name).corrupted


def choose(run: Run, options: CircuitOptions, seen: Collection[int] = ()) -> Pairs:
    """The base of each is its clean prompt, and the source its corrupted one, token for token.

    `seen` has the digests of the prompts that chose a saved circuit, which cannot test it.
    """
    ids = matching_ids(run, options.where)
    ids = unseen(run, ids, seen, options.group)
    if label := corrupted_label(run, options):
        named = named_sources(run, label)
        ids = require_having(ids, named, f"a second prompt, named by `{label}`")
    else:
        ids = list(named := _at_random(run, ids, options))
    pairs = draw_pairs(run, ids, named, options.sample, options.group, options.seed)
    even = [len(pair.base.tokens) == len(pair.source.tokens) for pair in pairs]
    pairs = _leaving_out(pairs, even, "differ in their number of tokens, so their positions do not line up")
    differ = [not np.array_equal(pair.base.tokens, pair.source.tokens) for pair in pairs]
    return _leaving_out(pairs, differ, "are the same")


def _leaving_out(pairs: Pairs, kept: list[bool], why: str) -> Pairs:
    others = pairs.where(np.logical_not(kept))
    ids = f"example{'s' * (len(others) > 1)} {listed(pair.base.id for pair in others)}"
    if not any(kept):
        raise InputError(f"In every pair the clean and the corrupted prompt {why}: {ids}.")
    if others:
        remark(f"Left out {len(others)} of {len(pairs)} pairs, whose two prompts {why}: {ids}.")
    return pairs.where(kept)


def _at_random(run: Run, ids: list[int], options: CircuitOptions) -> Named:
    """Each example is in one pair at most, so that the pairs are independent."""
    ids = draw(ids, options.sample and 4 * options.sample, options.seed)
    waiting, named = defaultdict[int, list[Case]](list), Named()
    answer = options.answer or run.answers.right
    for case in load_cases(run, np.random.default_rng([options.seed, 2]).permutation(ids).tolist()):
        alike = waiting[len(case.tokens)]
        unlike = (
            each
            for each in alike
            if not np.array_equal(each.tokens, case.tokens)
            and not (answer in case.labels and run.answers.same(each.labels[answer], case.labels[answer]))
        )
        if other := next(unlike, None):
            alike.remove(other)
            named[case.id] = other.id
        else:
            alike.append(case)
    if not named:
        raise InputError(
            "No two examples have the same number of tokens and different answers. Name each one's corrupted prompt "
            "with --corrupted."
        )
    remark(
        "Each corrupted prompt is another example of the same length, drawn at random, so the circuit is that of all "
        "that differs between prompts. To study one thing, name prompts that differ in that alone with --corrupted."
    )
    return named


def split(pairs: Pairs, options: CircuitOptions) -> tuple[Pairs, np.ndarray]:
    """The pairs with each one's part. No prompt of a group that tests is in another part, even as the corrupted one."""
    distinct, places = np.unique(pairs.groups, return_inverse=True)
    if len(distinct) < FEWEST_TO_HALVE:
        raise InputError(
            f"To find a circuit on some pairs and test it on others takes {FEWEST_TO_HALVE} groups of unrelated pairs, "
            f"and these {len(pairs)} pairs make {len(distinct)}. Use more examples, or another --group."
        )
    parts = np.array(SHARES)[
        np.random.default_rng(options.seed).permutation(len(distinct))[places] % len(SHARES)
    ]
    label = group_label(pairs[0].base.run, options.group, "last")
    tested = {pair.base.labels[label] for pair in pairs.where(parts == TESTING)}
    kept = (parts == TESTING) | [pair.source.labels[label] not in tested for pair in pairs]
    if not kept.all():
        remark(
            f"Left out {(~kept).sum()} pairs whose corrupted prompt is of a group that is held out for the test."
        )
    if not options.steps or not {SCORING, CHOOSING} <= set(parts[kept]):
        parts[parts == CHOOSING] = SCORING
    if SCORING not in parts[kept]:
        raise InputError(
            "Every corrupted prompt is of a group that is held out for the test, so no pair is left to score the "
            "edges. Use more examples, or another --group."
        )
    return pairs.where(kept), parts[kept]
