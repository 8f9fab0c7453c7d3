"""A short, seeded run of benchmarks/faults.py."""

import random

import faults
import pytest

from midstream.cli.commands import COMMANDS
from midstream.store.disk.folder import Folder
from support.cases import usually

pytestmark = pytest.mark.slow


def test_every_command_that_saves_a_result_has_a_trial():
    assert {each.name for each in COMMANDS if "chart" in each.extras} <= set(faults.SCENARIOS)


@pytest.mark.parametrize("names", usually(["overwrite,probe"], ["overwrite,probe", "pull,label,export"]))
def test_no_fault_gives_a_wrong_number_or_loses_work(names):
    counts = faults.run(kills=len(names := names.split(",")), fills=1, readers=1, damages=2, names=names)
    assert [counts[name] for name in faults.FAILURES] == [0, 0, 0]
    assert (counts["kills"], counts["damaged files"]) == (len(names), 2)
    assert counts["clear refusals"] and counts["answers compared"]


def test_the_script_sees_a_wrong_number_and_lost_work(tmp_path, monkeypatch):
    trials = faults.Trials(tmp_path, random.Random(0))
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "read", lambda self, name, _: self.path(name).read_bytes())
        trials.damage(next(trials.base.glob("readouts/*")).relative_to(trials.base), "flip")
    assert trials.counts["wrong numbers"] == 1 and not trials.counts["lost work"]

    trials.interrupt(
        "lens", lambda command: (command.wait(), faults.shutil.rmtree(trials.out / "analyses")), trials.out
    )
    assert trials.counts["lost work"]
    trials.hub.shutdown()
