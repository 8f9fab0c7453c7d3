"""The pairs of a circuit, and their parts: some score the edges, some choose among circuits, and the rest test."""

from collections import defaultdict
from collections.abc import Container

import numpy as np
import xxhash

from ...analyze.common.statistics import FEWEST_TO_HALVE
from ...store.runs import Run
from ...system.errors import InputError, listed
from ...system.inputs import remark
from ...tasks.registry import task_class
from ..common.cases import Case, draw, load_cases, matching_ids
from ..common.pairs import Pairs, choose_pairs, draw_pairs
from .options import CircuitOptions

SCORING, CHOOSING, TESTING = "scoring", "choosing", "testing"
SHARES = [SCORING, TESTING, SCORING, CHOOSING, SCORING, TESTING, SCORING, CHOOSING, SCORING, TESTING]
"""Of each ten groups."""


def corrupted_label(run: Run, options: CircuitOptions) -> str | None:
    return options.corrupted or task_class(run.manifest.task.name).corrupted


def choose(run: Run, options: CircuitOptions) -> Pairs:
    """The base of each is its clean prompt, and the source its corrupted one, token for token."""
    if not (label := corrupted_label(run, options)):
        return _at_random(run, options)
    pairs = choose_pairs(
        run, label, where=options.where, sample=options.sample, group=options.group, seed=options.seed
    )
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


def _at_random(run: Run, options: CircuitOptions) -> Pairs:
    """Each example is in one pair at most, so that no prompt is on both sides of the test."""
    ids = draw(matching_ids(run, options.where), 4 * options.sample, options.seed)
    waiting, named = defaultdict[int, list[Case]](list), {}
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
    return draw_pairs(run, list(named), named, options.sample, options.group, options.seed)


def parts_of(pairs: Pairs, seed: int) -> np.ndarray:
    """For each pair, its group's part."""
    distinct, places = np.unique(pairs.groups, return_inverse=True)
    if len(distinct) < FEWEST_TO_HALVE:
        raise InputError(
            f"To find a circuit on some pairs and test it on others takes {FEWEST_TO_HALVE} groups of unrelated pairs, "
            f"and these {len(pairs)} pairs make {len(distinct)}. Use more examples, or another --group."
        )
    return np.array(SHARES)[np.random.default_rng(seed).permutation(len(distinct))[places] % len(SHARES)]


def digest_of(case: Case) -> int:
    """What tells a prompt in another run, whose ids are not these."""
    return xxhash.xxh3_64_intdigest(case.tokens.tobytes())


def unseen(pairs: Pairs, seen: Container[int], name: str) -> Pairs:
    """Without the groups of the prompts that chose a saved circuit."""
    used = [pair.group for pair in pairs if digest_of(pair.base) in seen]
    if not (kept := ~np.isin(pairs.groups, used)).any():
        raise InputError(f"All these prompts took part in choosing {name}. Extract others to test it on.")
    if used:
        remark(
            f"Left out {(~kept).sum()} pairs that took part in choosing {name}, or are related to one that did."
        )
    return pairs.where(kept)
