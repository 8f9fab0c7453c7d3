import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pytest
from sklearn.metrics import silhouette_score

from midstream.analyze import lens, probe, umap
from midstream.analyze.probes import sweep as probing
from midstream.extract import extract
from midstream.schemas import DamageError, StoreError
from midstream.store import open_store, verify
from support.files import contents, damage
from support.planted import SITE, planted

QUICK = dict(target="answer", layers=0, sites="resid_mid")


def test_asking_again_returns_the_saved_result(store, monkeypatch):
    run = open_store(store).run()
    first = probe(run, **QUICK)
    monkeypatch.setattr(probing, "fit_sweep", lambda *_: 1 / 0)
    assert probe(run, **QUICK | {"layers": "0-0"}).table.equals(first.table)
    for change in (dict(recompute=True), dict(seed=1)):
        with pytest.raises(ZeroDivisionError):
            probe(run, **QUICK | change)
    kind, params, score = run.store.sql(
        "select kind, params, score from analyses join probe_results using (analysis_id)"
    ).row(0)
    assert (kind, json.loads(params)["target"], score) == ("probe", "answer", first.table["score"][0])


def test_a_replaced_run_never_serves_old_results(store, llama):
    old = probe(open_store(store).run(), **QUICK)
    replaced = extract(llama, out=store, sample=200, overwrite=True)
    assert replaced.sql("select count(*) from probe_results").item() == 0
    assert probe(replaced.run(), **QUICK).id != old.id


def test_a_damaged_result_is_reported_and_recomputed(store):
    first = probe(open_store(store).run(), **QUICK).table
    damage(next(store.glob("analyses/*/probe_results.parquet")), "flip")
    for read in (verify, lambda path: open_store(path).sql("from probe_results")):
        with pytest.raises(DamageError, match="probe_results.parquet"):
            read(store)
    assert probe(open_store(store).run(), **QUICK).table.equals(first)


def test_analyses_at_once_and_an_open_client_lose_nothing(store):
    with duckdb.connect(store / "catalog.duckdb"), ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda seed: probe(open_store(store).run(), seed=seed, **QUICK).id, [0, 1, 1, 2]))
    with duckdb.connect(store / "catalog.duckdb") as client:
        assert {each for (each,) in client.sql("select analysis_id from probe_results").fetchall()} == ids


def test_a_read_only_store_is_analysed_with_a_results_folder(store, tmp_path, monkeypatch):
    before, real = contents(store), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: str(store) not in str(path) and real(path, mode))
    with pytest.raises(StoreError, match="results=DIR"):
        probe(open_store(store).run(), **QUICK)
    probe(open_store(store, results=tmp_path / "mine").run(), **QUICK)
    assert open_store(store, results=tmp_path / "mine").sql("from probe_results").height == 1
    assert contents(store) == before


@pytest.mark.slow
def test_umap_embeds_each_distinct_vector_once_and_scores_the_original_space(tmp_path):
    rng = np.random.default_rng(0)
    kinds, rows = np.arange(60) % 3, np.arange(180) % 60
    values = (rng.standard_normal((60, 16)) + 8 * np.eye(16)[kinds]).astype(np.float32)
    run = planted(tmp_path / "s", values, rows, kind=kinds[rows])
    result = umap(run, color="kind", **SITE)
    points, line = result["umap_points"], result.table.row(0, named=True)
    assert (line["method"], points["count"].to_list()) == ("umap", [3] * 60)
    assert (
        line["silhouette"] == pytest.approx(silhouette_score(values[rows], kinds[rows]), abs=1e-5)
        and line["control"] < 0.05
    )
    assert silhouette_score(points.select("x", "y"), points["label"]) > 0.7
    assert umap(run, color="kind", recompute=True, **SITE)["umap_points"].equals(points)


@pytest.mark.slow
def test_every_analysis_runs_without_transformers_or_torch_and_draws(store, tmp_path):
    script = f"""
import sys
sys.modules["transformers"] = None
from midstream.analyze import lens, probe, umap
from midstream.store import open_store
from midstream.studies import evidence, report
run = open_store({str(store)!r}).run()
few = umap(run, at="op1,op2", layers=0, sites="resid_pre", color="operator_label")
assert few.table["n_distinct"][0] == 4 and "PCA" in few.notes[0]
for result in (few, lens(run, target="a"), probe(run, target="a", layers=0)):
    result.save_chart({str(tmp_path)!r} + f"/{{result.kind}}.svg")
assert "torch" not in sys.modules
assert evidence(run, target="intermediate", layers=0).table["verdict"][-1] == "not tested"
report(run.store, out={str(tmp_path / "report.html")!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (
        "Held-out R²" in (tmp_path / "probe.svg").read_text()
        and "PCA 1" in (tmp_path / "umap.svg").read_text()
    )


def test_commands_print_tables_and_save_charts(cli, store, tmp_path):
    flags = [
        "--target",
        "evaluated",
        "--at",
        "op1,op2",
        "--layers",
        "0",
        "--sites",
        "attn_out",
        "--format",
        "json",
        "--chart",
    ]
    lines = json.loads(cli("probe", store, *flags, tmp_path / "a.png").out)
    assert lines[0]["metric"] == "accuracy" and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "is not tested here" in cli("apply-probe", store, "--probe", lines[0]["analysis_id"]).out
    assert (
        "resid_post"
        in cli(
            "lens",
            store,
            "--example",
            open_store(store).run().examples["example_id"][0],
            "--chart",
            tmp_path / "g.svg",
        ).out
    )
    assert "html, svg" in cli("lens", store, "--target", "a", "--chart", "x.gif", status=1).err
    assert "<svg" in lens(open_store(store).run(), target="a", by="form")._repr_html_()
