"""The table `findings`."""

import shutil
from pathlib import Path

import pytest

from midstream.analyze import probe
from midstream.intervene import ablate
from midstream.store import open_store
from midstream.studies import evidence


def test_a_row_has_its_results_figures_and_sentence(store):
    run = open_store(store).run()
    probed = probe(run, target="operator2", at="op2", sites="resid_pre", layers=0)
    ablated = ablate(run, mlps=1, sample=6, controls=3, group="example_id")
    rows = {row["kind"]: row for row in open_store(store).sql("from findings").to_dicts()}
    figures, (chosen, random) = (
        ("estimate", "ci_low", "ci_high", "control", "p_value"),
        ablated.table.to_dicts(),
    )
    assert [rows["ablate"][name] for name in figures] == [
        *(chosen[name] for name in ("effect", "ci_low", "ci_high")),
        random["effect"],
        chosen["p_value"],
    ]
    assert (rows["ablate"]["passed"], rows["ablate"]["limited_by"]) == (None, "too few controls")
    assert (rows["probe"]["estimate"], rows["probe"]["sentence"]) == (pytest.approx(1), probed.sentence())


def test_the_steps_of_a_study_have_no_rows_of_their_own(store):
    evidence(open_store(store).run(), target="intermediate", layers=1, sample=10)
    assert open_store(store).sql("from analyses").height > 1
    assert open_store(store).sql("select kind from findings").item() == "evidence"


def test_a_result_that_was_saved_without_a_finding_is_named(tmp_path, cli):
    path = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2.zarr", tmp_path / "s")
    printed = cli("sql", path, "select count(*) from findings", "--format", "csv")
    assert printed.out.split()[-1] == "0"
    assert "saved with no finding" in printed.err and "--recompute" in printed.err
