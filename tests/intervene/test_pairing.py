"""Which examples are paired with which donors."""

import numpy as np
import polars as pl
import pytest
from simulations import circuits
from simulations.mechanisms import MECHANISMS, Sums

from midstream.intervene import align
from midstream.intervene.counterfactuals.pairing import Pairing
from midstream.schemas import InputError
from midstream.studies import evidence
from midstream.studies.evidence_test import verdicts

OPTIONS = dict(target="intermediate", group="operands", layers=0, sample=20)


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    """Examples with an odd c name a donor with an even one. The mark `large` is on b where that is over 4."""
    sums = Sums(MECHANISMS["uses it"], 0)
    table, out = sums.table(), tmp_path_factory.mktemp("pairing") / "s"
    drawn = np.random.default_rng(0).choice(np.flatnonzero(sums.c % 2 == 0), table.height)
    table = table.with_columns(source=drawn, half=pl.col("intermediate") / 2)
    options = dict(prompts=table, mark=["second=/(?<=^. . )./", r"large=/[5-9](?= \+)|(?<=[1-4] \+ )./"])
    model = circuits.build(sums)
    sums.run(model, out, run="narrow", layers=1, at="second", **options)
    return sums.run(model, out, **options)


@pytest.fixture
def no_probes(monkeypatch):
    lines = [dict(criterion=number, test="a probe", verdict="not tested") for number in (1, 2, 3)]
    monkeypatch.setattr(verdicts, "describe", lambda *_: lines)


def test_nothing_is_learned_from_a_named_donor_that_is_held_out(sums):
    run, _ = sums
    pairing = Pairing(run, run.samples(at="last"), "intermediate", "operands", 0, donor="source")
    pairs = pairing.find(False, 100)
    bases, sources = [pair.base.id for pair in pairs], [pair.source.id for pair in pairs]
    assert not pairing.held_out[bases + sources].any()
    assert sources == run.examples["source"][bases].to_list()


def test_where_chooses_the_examples_and_not_their_named_donors(sums, no_probes):
    run, model = sums
    options = OPTIONS | dict(at="last", donor="source", where="c = 1 or c = 3", model=model)
    assert evidence(run, **options).summary["conclusion"] == "used"
    scored = align(run, steps=1, **options | {"sample": 486}).table
    assert scored["whole"][0] == 1 and scored["n"][0] < 486 / 3 * 0.7


def test_marks_pair_off_by_name_and_each_position_is_edited_once(sums):
    run, _ = sums
    index = run.samples(at="second,large")
    own, donors = Pairing(run, index, "intermediate", "operands", 0).find(True, 100).samples(index)
    assert own["mark"].equals(donors["mark"])
    assert not own["position"].equals(donors["position"])
    assert 100 < own.height == own.n_unique(["_pair", "position"]) < 200


def test_what_stands_in_the_way_is_named(sums, no_probes):
    run, model = sums
    summary = evidence(run, rival="half", model=model, **OPTIONS).summary
    assert summary["conclusion"] == "not testable" and "disagrees with their half" in summary["reason"]
    with pytest.raises(InputError, match="'narrow' lacks"):
        evidence(run, untrained="narrow", **OPTIONS)
    summary = evidence(run, at="all", model=model, **OPTIONS).summary
    assert summary["conclusion"] == "not testable" and "Name marks" in summary["reason"]


def test_the_stored_mark_is_searched_when_the_last_token_is_not_stored(sums, no_probes):
    run, model = sums
    narrow = type(run).open(run.store, "narrow")
    result = evidence(narrow, model=model, **OPTIONS | {"layers": 1})
    assert set(result["evidence_sites"]["at"]) == {"second"}
