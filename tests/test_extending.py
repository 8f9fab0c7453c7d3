"""The two files of docs/reference/extending.md: saved, resumed, controlled and reported as our own methods are."""

import ast
import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from midstream.analyze import Computed, Result, analysis, best_of
from midstream.extract import extract, load_model
from midstream.extract.engine import editor
from midstream.schemas import Finding, Options
from midstream.store import label, open_store
from midstream.studies import report
from midstream.studies.reports.commands import result_kinds
from support import models
from support.planted import planted

EXAMPLES = Path(__file__).parents[1] / "docs/examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(Result, "kinds", dict(result_kinds()))
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


@pytest.mark.parametrize("name", ["silence", "neighbours"])
def test_an_example_uses_only_public_names(name):
    nodes = ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_text()))
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and "midstream" in node.module]
    assert len(ours) > 2
    for node in ours:
        assert node.module.count(".") == 1
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


def sums(folder, writing):
    """A run whose answer is `two`. With `writing`, the last MLP writes that."""
    model, (two,) = models.build(tie_word_embeddings=False, mlp_bias=True), models.tokenizer().encode(" two")
    if writing:
        model.model.layers[2].mlp.down_proj.bias.data = 30 * model.lm_head.weight.data[two]
    loaded = load_model(model, tokenizer=models.tokenizer())
    rows = [{"prompt": f"{a} + {b} is", "answer": "two"} for a in range(4) for b in range(4)]
    return extract(
        loaded, prompts=rows, answer_column="answer", out=folder / "s", predict=False
    ).run(), loaded


def test_the_intervention_equals_plain_hooks_and_finds_a_planted_mlp(example, tmp_path, visit):
    (run, loaded), silence = sums(tmp_path, writing=True), example("silence")
    result = silence(run, group="prompt", model=loaded)

    def logprob(ids, change):
        with torch.no_grad():
            logits = models.hooked_logits(loaded.model, ids, "mlp_out", 1, change)[-1]
        return logits.log_softmax(0)[models.tokenizer().encode(" two")[0]].item()

    changes = [
        logprob(ids, lambda values: torch.cat([values[:-1], 0 * values[-1:]]))
        - logprob(ids, lambda values: values)
        for ids in models.token_ids(run).values()
    ]
    assert result.table["effect"][1] == pytest.approx(np.mean(changes), abs=1e-4)
    assert result.summary["layer"] == 2
    assert result.finding.passed
    assert silence(run, group="prompt").id == result.id  # this model cannot be loaded, so that was saved
    store = open_store(tmp_path / "s")
    assert store.sql("select effect from silence_results")["effect"].equals(result.table["effect"])
    page = visit(report(store, out=tmp_path / "r.html"))
    assert "Silencing MLP 2 does more than" in page.locator(".conclusion h3").inner_text()
    assert page.locator(".conclusion [data-chart]").count() == 1


def test_the_intervention_resumes(example, tmp_path, monkeypatch):
    (run, loaded), silence, batches = sums(tmp_path, writing=False), example("silence"), []
    real, most = editor.run_variants, 1

    def counted(engine, variants, packed):
        if any(each.measure for each in variants):
            if len(batches) == most:
                raise KeyboardInterrupt
            batches.append(len(variants))
        return real(engine, variants, packed)

    monkeypatch.setattr(editor, "run_variants", counted)
    with pytest.raises(KeyboardInterrupt):
        silence(run, group="prompt", model=loaded)
    most = None
    resumed = silence(run, group="prompt", model=loaded).table
    assert sum(batches) == 16 * 3 + 8 * 39 + 1  # and one for the noise floor
    assert resumed.equals(silence(run, group="prompt", model=loaded, recompute=True).table)


def test_the_analysis_tells_a_planted_label_from_noise_and_follows_its_label(example, tmp_path):
    rng, neighbours = np.random.default_rng(0), example("neighbours")
    values = rng.standard_normal((200, 16), np.float32)
    values[:100, 0] += 8
    run = planted(tmp_path / "s", values, first=np.arange(200) < 100, noise=rng.random(200) < 0.5)
    label(run, sql="not first as second")
    found, idle = (neighbours(run, target=each, site="resid_pre") for each in ("second", "noise::int"))
    assert found.finding.estimate == 1
    assert found.finding.control == pytest.approx(0.5, abs=0.03)
    store = open_store(tmp_path / "s")
    assert dict(store.sql("select analysis_id, passed from findings").rows()) == {
        found.id: True,
        idle.id: False,
    }

    del Result.kinds["neighbours"]  # as in `midstream report`, which does not import the user's file
    page = report(store, out=tmp_path / "r.html").read_text()
    assert found.sentence() in page
    label(run, sql="noise as second")
    assert open_store(tmp_path / "s").sql("from findings").is_empty()


def test_a_label_or_mark_that_a_users_code_reads_unannounced_is_followed(store, monkeypatch):
    monkeypatch.setattr(Result, "kinds", dict(result_kinds()))

    class Tally(Result):
        kind = "tally"

        def conclude(self):
            return Finding("A count.", estimate=self.table["n"].item())

    @analysis(Options)
    def tally(run, options):
        def compute():
            count = run.examples["x"].max() + run.marks.filter(mark="m")["position"].max()
            return Computed({"tally_results": pl.DataFrame({"n": [count]})})

        return Tally.of(run, options, compute)

    def served():
        tally(run)
        return open_store(store).sql("select estimate from findings").item()

    run = open_store(store).run()
    label(run, sql="10 as x"), label(run, mark="m=/^./")
    assert served() == 10
    label(run, sql="20 as x")
    assert served() == 20
    label(run, mark="m=/=/")
    assert served() == 20 + run.tokens.filter(pl.col("token").str.contains("="))["position"].max()
    Tally.version = 2
    assert served() > 20  # one row, of the two versions


def test_the_best_of_many_columns_is_scored_without_its_luck():
    rng, groups = np.random.default_rng(0), np.arange(40) // 2
    draws = [rng.standard_normal((20, 50))[groups] for _ in range(300)]
    idle = [best_of(each, groups)[1] for each in draws]
    assert 0.92 < np.mean([low < 0 < high for _, low, high in idle]) < 0.98
    assert {best_of(each + 3 * np.eye(50)[7], groups)[0] for each in draws} == {7}
