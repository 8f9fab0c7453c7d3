"""A store from before answers were tokens opens, says which of its numbers that affects, and is renewed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from midstream.analyze import attribute
from midstream.extract import extract, load_model, rescore
from midstream.intervene import ablate
from midstream.store import open_store, verify
from midstream.studies import report
from midstream.system.atomic import write_sealed
from support import models
from support.files import contents

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = FIXTURES / "tiny-llama"


@pytest.fixture
def old(tmp_path):
    """`years` has 17 + 50, with an `ablate`. `words` has results on plain answers, a list and `next_token`."""
    return open_store(shutil.copytree(FIXTURES / "text-answers.zarr", tmp_path / "old.zarr"))


def outdated(store):
    query = "select run, kind, params->>'target', params->>'against', outdated from analyses where kind != 'label'"
    return {line[:4]: line[4] for line in store.sql(query).rows()}


def test_only_what_is_affected_is_marked(old, tmp_path, capsys):
    assert set(verify(old)["status"]) == {"ok"}
    runs = dict(old.sql("select run, outdated from runs").rows())
    assert runs["words"] is None and "space" in runs["years"]
    assert {key: reason and reason.split()[1] for key, reason in outdated(old).items()} == {
        ("years", "ablate", None, "wrong"): "space",
        ("words", "ablate", None, "others"): "list",
        ("words", "attribute", "next_token", None): "were",
        ("words", "attribute", "answer", "wrong"): None,
    }
    capsys.readouterr()
    old.sql("from examples, ablate_results")
    printed = capsys.readouterr().err
    assert "midstream rescore" in printed and "These results are outdated" in printed
    rows = [{"prompt": f"from 17{a} to 17", "answer": b, "wrong": a} for a, b in [(42, 50), (63, 65)]]
    extract(TINY, out=old.root.root, run="years", prompts=rows, answer_column="answer", sites="resid_post")
    assert re.search("already complete.*midstream rescore", capsys.readouterr().err, re.DOTALL)
    assert (
        report(old, out=tmp_path / "r.html").read_text().count("are left out of the conclusions, since") == 3
    )


def test_an_outdated_result_is_computed_again_and_a_sound_one_is_served(old):
    run = old.run("words")
    assert not attribute(run, target="answer", against="wrong").saved[0].record.answers_as_tokens
    assert attribute(run, target="next_token", at="all").saved[0].record.answers_as_tokens
    renewed = ablate(run, heads="0.1", mode="zero", controls=0, against="others", model=TINY)
    reasons = dict(old.sql("select analysis_id, outdated from analyses where run = 'words'").rows())
    assert not renewed.outdated and reasons[renewed.id] is None
    assert not [name for name, reason in reasons.items() if reason and name.startswith("attribute")]


def test_rescore_renews_the_answers_and_leaves_the_runs_files(old):
    run, files = old.run("years"), contents(old.root.root / "runs")
    rescore(run, against="wrong", model=TINY)
    model, encode = models.load(TINY), models.tokenizer().encode
    for line in old.run("years").examples.to_dicts():
        right, wrong = (
            models.logprob(model, encode(line["prompt"]), encode(str(line[each])))
            for each in ("answer", "wrong")
        )
        assert (line["answer_logprob"], line["against_logprob"]) == pytest.approx((right, wrong), abs=1e-4)
    assert old.sql("select outdated from runs")["outdated"].null_count() == 2
    assert contents(old.root.root / "runs") == files
    assert outdated(old)["years", "ablate", None, "wrong"]

    options = dict(
        prompts=run.examples["prompt", "answer", "wrong"], answer_column="answer", sites="resid_post"
    )
    new = extract(TINY, out=old.root.root, run="years", overwrite=True, **options).run()
    assert "preferred" not in new.examples.columns and not new.additions.records


def test_a_join_that_rescore_changes_outdates_earlier_results(old):
    rescore(old.run("words"), join="none", model=TINY)
    assert "space" in outdated(old)["words", "attribute", "answer", "wrong"]


def test_generated_answers_are_read_again_with_no_model(tmp_path, monkeypatch):
    model, tokenizer = models.saying("<think>", "7", "?", "</think>", "N", added=["<think>", "</think>"])
    options = dict(
        prompts=[{"prompt": "3 + 4", "sum": 7}], answer_column="sum", generate=9, answer_pattern=r"(\d)"
    )
    with monkeypatch.context() as patch:  # thoughts were read like any text
        patch.setattr("midstream.schemas.turns.THOUGHT_MARKERS", [])
        run = extract(load_model(model, tokenizer=tokenizer), out=tmp_path / "s", **options).run()
    manifest = json.loads(run.folder.path("manifest.json").read_text())
    del manifest["checksum"], manifest["task"]["answers"]
    write_sealed(run.folder.path("manifest.json"), manifest)
    store = open_store(tmp_path / "s")
    assert store.run().examples["correct"][0] and "thoughts" in store.sql("select outdated from runs").item()
    rescore(store.run())
    assert store.run().examples["prediction", "correct"].row(0) == (None, False)
    assert "answer" not in store.run().mark_names
