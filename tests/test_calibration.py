"""A short, seeded run of benchmarks/calibration.py. With so few trials it sees only gross faults."""

from pathlib import Path

import calibration
import numpy as np
import pytest

from midstream.analyze.probes import scoresheet
from support.cases import usually

pytestmark = pytest.mark.slow
TRIALS = 12
LEAST_FINDS = {
    "linear probe, n = 60, in groups of 6": 6,
    "means probe, n = 60": 6,
    "lens, n = 60": 6,
    "steering along a label's difference of means": 6,
    "patching, 20 pairs with small gaps": 0,  # it has intervals only
}


@pytest.mark.parametrize(
    "name", usually(LEAST_FINDS.keys() - {"linear probe, n = 60, in groups of 6"}, LEAST_FINDS)
)
def test_a_claim_is_rarely_made_of_noise_and_often_of_a_planted_effect(name):
    rates = calibration.run_cell(name, TRIALS, seed=0)
    assert rates.alarms or rates.intervals
    assert sum(rates.alarms) <= 3  # at a true 5%, more has a chance of 0.2%
    assert sum(rates.finds) >= LEAST_FINDS[name]
    if rates.intervals:
        assert np.mean(list(rates.coverage().values())) > 0.8


def test_the_script_sees_a_test_that_is_too_eager(monkeypatch):
    monkeypatch.setattr(scoresheet, "family_p_values", lambda tests: [0.01] * len(tests))
    rates = calibration.run_cell("reverse probe, n = 60", 2, seed=0)
    assert rates.alarms == [True, True] and rates.misses()[0]


def test_the_docs_have_a_line_for_every_cell():
    page = (Path(__file__).parents[1] / "docs/calibration.md").read_text()
    assert [name for name in calibration.CELLS if f"| {name} |" not in page] == []
