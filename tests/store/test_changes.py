"""What follows when a label, a run or a file changes."""

import json
import shutil

import numpy as np
import polars as pl
import pytest

from midstream.analyze import probe, transfer
from midstream.extract import extract
from midstream.intervene import apply_probe, direction, steer
from midstream.schemas import InputError, StoreError
from midstream.store import verify
from midstream.studies import evidence, report
from midstream.system.atomic import write_sealed
from support import models

ONE = dict(layers=1, sites="resid_post")
WORDS = ["cat", "dog", "sun", "ten", "two", "six"]
FACTS = pl.DataFrame(
    [(f"{a} is {b} or {n}", a, len(b) + n) for a in WORDS for b in WORDS for n in (1, 2)],
    ["text", "first", "own"],
    orient="row",
)
SCORES = [n * 7 % 10 for n in range(72)]


@pytest.fixture
def again(llama, tmp_path):
    def extracted(prompts=FACTS, model=llama, run="r", **options):
        options = dict(out=tmp_path / "s", run=run, predict=False, overwrite=True) | options
        return extract(model, prompts=prompts, **options).run(run)

    return extracted


@pytest.fixture
def run(again):
    (found := again()).add_labels({"text": FACTS["text"], "score": SCORES})
    return found


def served(run):
    return set(run.store.sql("select analysis_id from analyses").to_series())


def undo(run):
    shutil.rmtree(run.store.run(run.name).additions.records[-1].folder.path())


def test_a_label_made_by_sql_is_withdrawn_with_its_results_and_comes_back_on_undo(run, capsys, tmp_path):
    run.add_labels(sql="score > 4 as high")
    run.add_labels(sql="not high as low")
    result = probe(run, target="low", **ONE)
    run.add_labels(sql="9 - score as score")
    told = capsys.readouterr().err
    assert "high is withdrawn" in told and "label --sql 'score > 4 as high'" in told and result.id in told
    assert {"high", "low"}.isdisjoint(run.examples.columns) and result.id not in served(run)
    assert "One result is left out" in report(run.store, out=tmp_path / "r.html").read_text()
    undo(run)
    assert run.store.run().examples["low"].to_list() == [each <= 4 for each in SCORES]
    assert result.id in served(run)


def test_results_and_labels_that_do_not_say_what_they_read_are_judged_by_their_parameters(run, again):
    again(run="other").add_labels({"text": FACTS["text"], "score": SCORES})
    run.add_labels(sql="score > 4 as high")
    by_high, by_own = (probe(run, target=name, **ONE) for name in ("high", "own"))
    both = transfer([run, run.store.run("other")], target="score", **ONE)
    run.add_labels(sql="select example_id, score as theirs from examples where run = 'other'")
    for saved in run.store.saved():
        record = saved.folder.sealed("analysis.json")
        write_sealed(
            saved.folder.path("analysis.json"),
            {k: v for k, v in record.items() if k not in ("read", "model")},
        )
    assert {by_high.id, by_own.id, both.id} <= served(run) and "high" in run.store.run("r").examples.columns
    assert "theirs" in run.store.run("r").examples.columns
    run.store.run("other").add_labels(sql="own as score")
    assert "theirs" not in run.store.run("r").examples.columns
    assert {by_high.id, by_own.id, both.id} & served(run) == {by_high.id, by_own.id}
    run.add_labels(sql="own as score")
    assert {by_high.id, by_own.id} & served(run) == {by_own.id} and "high" not in run.examples.columns


def test_a_result_over_two_runs_follows_both(run, again):
    other = again(run="other")
    other.add_labels({"text": FACTS["text"], "score": SCORES})
    for change in (lambda: other.add_labels(sql="own as score"), lambda: again(run="other")):
        result = transfer([run, run.store.run("other")], target="score", **ONE)
        assert result.id in served(run)
        change()
        assert result.id not in served(run)


def test_a_file_that_is_edited_takes_its_result_along(run, tmp_path):
    np.save(path := tmp_path / "v.npy", np.ones(32))
    result = steer(run, layer=1, direction=path, sample=3, controls=1, watch="a")
    assert result.id in served(run)
    np.save(path, -np.ones(32))
    assert result.id not in served(run)
    path.unlink()  # what is merely gone contradicts nothing
    assert result.id in served(run)


def test_a_verdict_that_lacked_a_label_is_computed_again_once_it_is_there(again):
    sums = pl.DataFrame(
        [
            (f"{a} {b} {c} =", 100 + a + b, (a + b + c) % 10)
            for a in range(5)
            for b in range(5)
            for c in range(5)
        ],
        ["prompt", "sum", "answer"],
        orient="row",
    )
    run, options = again(sums, answer_column="answer"), dict(target="sum", at="last", layers=1, sample=10)
    before = evidence(run, **options)
    assert "no counterfactual is known" in before["evidence_results"].write_json()
    run.add_labels(sql="example_id % 5 as c")
    assert before.id not in served(run)
    assert "no counterfactual" not in evidence(run, **options)["evidence_results"].write_json()


def test_an_open_run_that_was_replaced_serves_and_saves_nothing(run, again):
    probe(run, target="score", **ONE)
    again()
    for use in (lambda: probe(run, target="score", **ONE), lambda: run.add_labels(sql="1 as one")):
        with pytest.raises(StoreError, match="replaced"):
            use()


def test_overwrite_carries_labels_to_the_examples_that_are_unchanged(run, again, tmp_path, capsys):
    run.add_labels(sql="score + own as total")
    run.add_labels(sql="random() as drawn")
    run.add_labels(mark="verb=/ is/")
    run.add_labels({"example_id": [1, 2], "position": [0, 1], "flag": [1, 2]})
    run.add_labels({"example_id": [1, 2], "position": [1, 0], "mark": ["here", "here"], "tag": ["p", "q"]})
    before = run.examples
    changed = FACTS.reverse().with_columns(
        pl.col("text").replace(FACTS["text"][0], "new is text"), own=pl.col("own") * 2
    )
    new = again(changed, models.save(tmp_path / "other", seed=1))
    found = new.examples.reverse()
    assert found["score"].to_list() == [None, *SCORES[1:]] and found["drawn"][1:].equals(before["drawn"][1:])
    assert found["total"][1:].equals(found["score"][1:] + 2 * FACTS["own"][1:])
    assert new.samples(at="verb")["token"].to_list() == [" is"] * 72
    assert new.tokens.drop_nulls("flag").select("example_id", "position", "flag").rows() == [
        (69, 1, 2),
        (70, 0, 1),
    ]
    assert new.samples(at="here").select("example_id", "position", "tag").rows() == [
        (69, 0, "q"),
        (70, 1, "p"),
    ]
    assert "1 examples that had the label score are gone or changed" in capsys.readouterr().err
    assert set(verify(new.store)["status"]) == {"ok"}

    with_bos = again(changed.with_columns(score=1), models.save(tmp_path / "bos", bos=True))
    assert set(with_bos.examples["score"]) == {1} and "flag" not in with_bos.tokens.columns
    assert "here" not in with_bos.mark_names and "verb" in with_bos.mark_names
    told = capsys.readouterr().err
    assert (
        "lacks the label score that `label` added. The new run has its own" in told and "same tokens" in told
    )


@pytest.mark.parametrize(
    ("rows", "carried"), [([0, 1, 2, 3, 4], "pqrst"), ([1, 2, 3, 4], "---t"), ([1, 0, 2, 3, 4], "--rst")]
)
def test_a_repeated_text_never_gets_another_examples_label(rows, carried, again):
    prompts = pl.DataFrame({"text": ["a b ", "a b ", "c d ", "c d ", "e f "], "who": list("pqrst")})
    again(prompts).add_labels({"example_id": range(5), "copy": list("pqrst")})
    assert "".join(again(prompts[rows], chat=True).examples["copy"].fill_null("-")) == carried


def test_a_random_draw_does_not_keep_old_values_of_what_it_was_drawn_with(run, again):
    run.add_labels(sql="own * 2 as double, own + random() as noisy")
    new = again(FACTS.with_columns(own=100)).examples
    assert set(new["double"]) == {200} and "noisy" not in new.columns


def test_an_earlier_value_does_not_stand_in_for_one_that_cannot_be_carried(run, again):
    run.add_labels(sql="own as score")
    assert "score" not in again(FACTS.drop("own")).examples.columns


@pytest.mark.parametrize(
    "target",
    [
        "(select content from read_text('{path}'))",
        "(select max(column0) from '{path}')",
        "(select max(x) from query('select content as x from read_text(''{path}'')'))",
        "(select max(file) from glob('{folder}/*'))",
        "getenv('SECRET')",
        "current_setting('temp_directory') || current_setting('secret_directory')",
        "(select max(value) from duckdb_settings() where value like '%/%')",
        "(select max(first) from examples where run = 'private')",
    ],
)
def test_sql_in_a_strangers_result_reads_nothing_but_its_run(target, run, again, tmp_path, monkeypatch):
    (path := tmp_path / "hidden.csv").write_text("swordfish\n")
    monkeypatch.setenv("SECRET", "swordfish")
    again(FACTS.with_columns(first=pl.lit("swordfish")), run="private")
    saved = probe(run, target="first", **ONE).saved[0]
    record, sql = saved.folder.sealed("analysis.json"), target.format(path=path, folder=tmp_path)
    record["params"] |= {"target": sql, "where": f"error({sql})"}
    record["summary"]["group"] = sql
    write_sealed(saved.folder.path("analysis.json"), record)
    uses = (
        lambda: apply_probe(run, probe=saved.record.id),
        lambda: steer(run, layer=1, probe=saved.record.id, sample=2, controls=1, watch="a"),
    )
    for use in uses:
        try:
            result = use()
            said = json.dumps(
                [result.summary, result.notes, *(result[each].write_json() for each in result.tables)]
            )
        except InputError as error:
            said = str(error)
        assert not any(each in said.replace(sql, "") for each in ("swordfish", "/root", "/home", "runs/r/"))
        assert "hidden.csv" not in said or "hidden" in sql


def test_a_subquery_sees_its_own_run_unless_it_names_another(run, again):
    where = "example_id in (select example_id from examples where own > 4)"
    again(FACTS.with_columns(own=9), run="other")
    assert run.samples(at="last", where=where).height == (FACTS["own"] > 4).sum() < 72
    assert run.samples(where=f"position = 0 and {where}").height == (FACTS["own"] > 4).sum()
    assert run.samples(at="last", where=where[:-1] + " and run = 'other')").height == 72
    run.add_labels(sql="(select max(own) from examples) as most")
    run.add_labels(sql="select example_id, count(*) as n from examples group by all")
    assert run.examples.select("most", "n").unique().rows() == [(FACTS["own"].max(), 1)]


def test_our_own_columns_need_no_quotes_and_a_documents_id_is_not_an_examples(again):
    run = again(FACTS.with_columns(order="own"), window=2)
    early = run.examples.filter(pl.col("window") < 1, pl.col("order") > 4).height
    assert run.samples(at="last", where="window < 1 and order > 4").height == early
    assert run.samples(where="window < 1 and order > 4 and position = 0").height == early
    assert (
        run.store.sql("select window from examples where window < 1 and order > 4 order by order").height
        == early
    )
    run.add_labels(sql="window + 1 as nth")
    for rows in (
        {"example_id": range(72), "x": SCORES},
        {"example_id": range(72), "text": FACTS["text"], "x": SCORES},
    ):
        with pytest.raises(InputError, match='key="example_id=document_id"'):
            run.add_labels(rows)
    run.add_labels({"example_id": range(72), "x": SCORES}, key="example_id=document_id")
    assert run.examples["x"].to_list() == [SCORES[each] for each in run.examples["document_id"]]


def test_what_was_made_on_another_model_needs_a_flag(run, again, llama, tmp_path):
    fitted, vector = (
        probe(run, target="score", **ONE),
        direction(run, target="own > 4", layers=1, out=tmp_path / "d.safetensors"),
    )
    other, same = (
        again(model=models.save(tmp_path / "m/llama", seed=1), run="other"),
        again(run="same", dtype="bfloat16"),
    )
    few = dict(layer=1, sample=2, controls=1, watch="a")

    uses = [
        lambda run, **flag: apply_probe(run, probe=fitted.id, **flag),
        lambda run, **flag: apply_probe(run, probe=fitted, prompt="two", **flag),
        lambda run, **flag: steer(run, probe=fitted.id, **few, **flag),
        lambda run, **flag: steer(run, direction=vector.id, **few, **flag),
        lambda run, **flag: steer(run, direction=tmp_path / "d.safetensors", **few, **flag),
    ]
    for use in uses:
        assert "another model" not in " ".join(use(same).notes)
        assert "another model" in " ".join(use(other, other_model=True).notes)
        with pytest.raises(InputError, match="other_model=True"):
            use(other)
