import html
import os
import re
import shlex

import numpy as np
import polars as pl
import pytest

from midstream.analyze import lens, probe, umap
from midstream.extract import extract, load_model
from midstream.extract.engine.editor import Editor
from midstream.intervene import patch, steer
from midstream.schemas import InputError, ModelError
from midstream.schemas.examples import Verdict
from midstream.schemas.sites import Site
from midstream.store import open_store
from midstream.studies import report, study_precedence, study_regression
from midstream.studies.papers import precedence, regression
from midstream.studies.papers.precedence_heads import order_heads
from midstream.studies.papers.regression_classes import classify
from midstream.studies.papers.regression_edits import _histogram, set_w
from support import models
from support.toys import hand_built

pytestmark = pytest.mark.slow
HOSTILE = "</script><img src=x onerror=alert(1)><b>\x16"


def test_the_precedence_study_draws_everything_and_its_commands_repeat_it(
    llama, tmp_path, monkeypatch, visit, cli
):
    monkeypatch.setattr(precedence, "ENOUGH_CORRECT", 0)
    monkeypatch.setattr(
        "midstream.tasks.arithmetic.Arithmetic.judge", staticmethod(lambda *_: Verdict("0", True))
    )
    path = study_precedence(llama, out=tmp_path / "s.zarr", sample=120)
    page = visit(path)
    assert page.locator("h2").first.inner_text() == "The task"
    assert (
        page.locator(".conclusion [data-chart]").count(),
        page.locator("details [data-chart]").count(),
    ) == (5, 16)
    text = page.text_content("main")
    assert "2,799 of 4,401" in text and "120 of 120" in text and "true and" not in text
    before = page.inner_text(".explorer table")
    page.select_option(".explorer select", index=3)
    assert page.inner_text(".explorer table") != before

    monkeypatch.chdir(tmp_path)
    saved = sorted(os.listdir("s.zarr/analyses"))
    commands = [
        shlex.split(html.unescape(each))
        for each in re.findall(r"<code>midstream (.*?)</code>", path.read_text())
    ]
    assert len(commands) + 1 == len(saved) == 16  # no command but the study finds the heads
    for command in commands:
        cli(*command)
    assert sorted(os.listdir("s.zarr/analyses")) == saved


def test_the_order_is_traced_to_the_one_head_that_writes(tmp_path):
    model = models.build()
    model.model.layers[0].self_attn.o_proj.weight.data[:, np.arange(32) // 8 != 2] = 0
    loaded = load_model(model, tokenizer=models.tokenizer())
    run = extract(loaded, out=tmp_path / "s", sample=80, layers=0, predict=False).run()
    result = order_heads(run, loaded, "form <> 'a o b o c'", {"sample": 80})
    np.testing.assert_allclose(result.table["share"], [0, 0, 1, 0], atol=1e-6)
    assert "1 of 4 heads" in result.sentence() and "0.2 (100%)" in result.sentence()
    assert result.table["n"][0] == 2 * (run.examples["form"] != "a o b o c").sum()
    assert open_store(tmp_path / "s").runs == [run.name]


def test_the_circuits_pairs_differ_in_the_middle_operand_alone(llama, tmp_path):
    store = extract(llama, out=tmp_path / "s", sample=60, shots=1, layers=0, predict=False)
    for prompt, other, b in store.sql(f"select prompt, {precedence.OTHER_OPERAND}, b from examples").rows():
        before, last = (re.findall(r"\d", each)[-3:] for each in (prompt, other))
        assert last == [before[0], str(b % 9 + 1), before[2]]
        assert sum(one != two for one, two in zip(prompt, other, strict=True)) == 1


def test_too_few_correct_answers_are_said_and_the_rest_still_runs(llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(precedence, "umap", lambda *_, **__: None)
    study_precedence(llama, out=tmp_path / "s.zarr", sample=60)
    kinds = open_store(tmp_path / "s.zarr").sql("select distinct kind from analyses order by all")["kind"]
    assert "shots=3" in capsys.readouterr().err and kinds.to_list() == [
        "circuit",
        "jacobian",
        "lens",
        "order_heads",
        "probe",
    ]


def test_users_text_stays_text(llama, tmp_path, visit):
    rows = [
        {"prompt": f"{HOSTILE} {i % 10} {i}", "digit": i % 10, f"a.b{HOSTILE}": HOSTILE + "ab"[i % 2]}
        for i in range(40)
    ]
    options = dict(out=tmp_path / "s", prompts=rows, answer_column="digit")
    run, label = extract(llama, **options).run(), f"a.b{HOSTILE}"
    other = extract(models.save(tmp_path / "deep", num_hidden_layers=4), **options).run()
    for each in (run, other):
        probe(each, target=label, sites="resid_post")
    lens(run, target="digit", by=label), lens(run, example="0-2", target="digit")
    patch(run, source=1, target=2), steer(run, layer=0, direction=label, by=label, sample=6)
    points = umap(run, color=label, layers=0, sites="resid_mid", where="example_id < 9")
    page = visit(report(run.store, out=tmp_path / "r.html", figures=tmp_path / "figures"))
    assert page.locator("img, main b").count() == 0 and "Runs compared" in page.inner_text("main")
    assert page.locator(".explorer option").first.text_content().startswith(f"0: {HOSTILE}")
    page.get_by_role("link", name="UMAP").click()
    page.locator("details [data-chart*=umap] .role-mark path").first.hover(force=True)
    assert "</script><img" in page.inner_text("#vg-tooltip-element")
    starts = {path.suffix: path.read_bytes()[:4] for path in (tmp_path / "figures").iterdir()}
    assert starts == {".svg": b"<svg", ".png": b"\x89PNG", ".pdf": b"%PDF"}
    points.save_chart(tmp_path / "chart.html")
    assert visit(tmp_path / "chart.html", "svg.marks").locator("img").count() == 0


def test_the_regression_study_runs_draws_and_resumes(tmp_path, visit, monkeypatch):
    options = dict(out=tmp_path / "toys.zarr", depths=1, widths=4, seeds="0,1", steps=30, sample=60)
    result = study_regression(**options)
    assert result.table["overwrite_class"].to_list() == ["fails"] * 2 and (tmp_path / "toys").is_dir()
    assert visit(tmp_path / "toys.html").locator("details [data-chart]").count() == 5
    monkeypatch.setattr(regression, "_study_model", lambda *_, **__: 1 / 0)
    assert study_regression(**options).table.equals(result.table)
    wider = options | dict(depths="1-3", train=False)
    assert study_regression(**wider).table.equals(result.table) and not list(tmp_path.glob("toys/L2*"))
    with pytest.raises(InputError, match='Give steps=30 and preset="quick"'):
        study_regression(**wider | dict(steps=None))
    with pytest.raises(ModelError, match="holds no finished model"):
        study_regression(**wider | dict(depths=2))


@pytest.mark.parametrize(("kind", "expected", "share"), [("uses", "succeeds", 1), ("ignores", "fails", 0.13)])
def test_the_authors_edit_sets_w_only_in_a_model_that_uses_it(kind, expected, share, tmp_path):
    """A share of 0.13 of the true slopes lie within 0.05 of ±0.5."""
    run = extract(model := hand_built(kind), out=tmp_path / "s", task="regression", sample=200).run()
    with Editor(run, model=model) as editor:
        line, tables = set_w(editor, [Site("attn_out", 0)], regression.CHOOSING, regression.SCORING, 0)
    assert line["overwrite_class"] == line["uncontrolled_class"] == expected and line["true_w_mse"] < 1e-3
    near = tables["regression_ratios"].filter((pl.col("ratio") - 0.5).abs() < 0.05)
    assert near.filter(edit="w set to 0.5")["share"].sum() == pytest.approx(share, abs=0.08)
    assert near.filter(edit="no edit")["share"].sum() == pytest.approx(0.13, abs=0.08)


def test_a_ratio_over_1_makes_no_peak_in_the_histogram():
    outputs = pl.DataFrame({"input": [0.5] * 4, "output_after": [-0.26, 3, 4, 5]})
    drawn = _histogram("edit", outputs, "output_after").filter(pl.col("share") > 0)
    assert drawn["share"].to_list() == [0.25] and drawn["ratio"].item() == pytest.approx(0.52, abs=0.02)


@pytest.mark.parametrize(
    ("edit", "mse", "true_w_mse", "expected"),
    [
        (lambda w: 0 * w + 0.48, 1e-4, 1e-4, "succeeds"),
        (lambda w: (w + 0.5) / 2, 1e-4, 1e-4, "partial"),
        (lambda w: 0.5 * np.sign(w), 1e-4, 1e-4, "partial, sign lost"),
        (lambda w: w, 1e-4, 1e-4, "fails"),
        (lambda w: 0 * w + 0.5, 0.034, 0.034, "fails"),
        (lambda w: 0 * w + 0.5, 1e-4, 0.03, "edit destructive"),
    ],
)
def test_each_class_follows_the_rule(edit, mse, true_w_mse, expected):
    w = np.linspace(-0.75, 0.7, 100)
    assert classify(pl.DataFrame({"w_before": w, "w_after": edit(w)}), mse, true_w_mse) == expected
