import shutil

import duckdb
import numpy as np
import polars as pl
import pytest
import torch
from sklearn.decomposition import PCA
from torch.utils.data import DataLoader

from midstream.analyze import apply_probe, lens, pca, probe, transfer
from midstream.extract import extract
from midstream.intervene import erase, patch
from midstream.schemas import DamageError, InputError
from midstream.store import ActivationDataset, added_sites, export, info, open_store, verify
from midstream.store import contents as catalog_contents
from midstream.studies import report


@pytest.fixture
def run(store, monkeypatch):
    monkeypatch.setattr(added_sites, "BLOCK_BYTES", 2000)
    return open_store(store).run()


def noise(run, at, width=5, seed=0):
    return np.random.default_rng(seed).standard_normal((run.samples(at=at).height, width), np.float32)


def test_an_array_comes_back_as_given_and_the_runs_files_are_untouched(run, store):
    before = {path: path.read_bytes() for path in (store / "runs").rglob("*") if path.is_file()}
    for name, at in (("mine", "last"), ("twins", "op1,op2"), ("every", None)):
        run.add_site(name, torch.tensor(values := noise(run, at)), at=at, layer=-1)
        found = open_store(store).run().activations(name, at=at)
        np.testing.assert_array_equal(found.values, values)
    some = run.activations("every", at="op1", where="a > 4")
    lines = found.index.with_row_index().join(some.index, on=["example_id", "position"], how="semi")["index"]
    np.testing.assert_array_equal(some.values, values[lines.sort()])
    assert before == {path: path.read_bytes() for path in (store / "runs").rglob("*") if path.is_file()}
    assert "mine" in info(store)["sites"][0] and "twins" in repr(run)
    assert run.store.sql("select layer from sites where site = 'mine'").item() == 2
    with pytest.raises(InputError, match="It was added for 300 samples at last"):
        run.activations("mine", at="op1")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mine", lambda values: values[1:], r"shape \(299, 5\), and there are 300"),
        ("mine", lambda values: values[..., None], "shape"),
        ("mine", lambda values: values.astype(str), "real numbers"),
        ("mine", lambda values: [[1], [1, 2]], "real numbers"),
        ("mine", lambda values: np.where(np.arange(300)[:, None] == 7, 1e300, values), "first row 7"),
        *(
            (name, lambda values: values, "cannot be called")
            for name in ("resid_post", "z_1", "../a", "A", "")
        ),
    ],
)
def test_a_wrong_array_or_name_is_refused_and_nothing_is_saved(run, name, change, message):
    with pytest.raises(InputError, match=message):
        run.add_site(name, change(noise(run, "last").astype(float)), at="last")
    assert not run.store.analysis_folders()


def test_analyses_take_it_as_they_take_the_models_own(run, tmp_path):
    values = run.activations("resid_post", 1, at="last").values
    run.add_site("mine", values, at="last", layer=1)
    both = dict(sites="resid_post,mine", layers=1)
    first, second = probe(run, "a", **both).table["score"]
    assert first == second
    assert probe(run, "a", sites="mine").fitted("mine").weights.shape == (32, 1)
    assert probe(run, "mine", sites="resid_post", layers=1).table["score"][0] > 0.999
    assert (
        lens(run, "a", exact=True, **both)["lens_results"].group_by("site").agg("rank")["rank"].n_unique()
        == 1
    )
    assert transfer(run, "a", across="b > 4", **both).table["score"].n_unique() == 4
    expected = PCA(2).fit(values).explained_variance_ratio_
    np.testing.assert_allclose(pca(run, sites="mine", components=2).table["explained"], expected, rtol=1e-4)
    assert apply_probe(run, probe=probe(run, "a", sites="mine"), where="b > 4").table["site"][0] == "mine"
    np.testing.assert_array_equal(
        pl.read_parquet(export(run, out=tmp_path / "a.parquet", sites="mine"))["mine"], values
    )
    for batch in DataLoader(
        ActivationDataset(run, "mine,resid_post", 1, at="last", batch_size=64), batch_size=None
    ):
        assert torch.equal(batch["mine"], batch["resid_post_1"])
    assert "Added after extraction: site:mine" in report(run.store, out=tmp_path / "r.html").read_text()
    for edit in (
        lambda: erase(run, target="a", sites="mine"),
        lambda: patch(run, sites="mine", source=0, target=1),
    ):
        with pytest.raises(InputError, match="mine is an added site|has no features"):
            edit()


def test_samples_that_share_a_row_set_no_ceiling_on_it(run):
    run.add_site("mine", run.samples(at="op1")["c"].to_numpy(), at="op1")
    table = probe(run, "c", at="op1", sites="resid_post,mine", layers=0, cv="random").table
    assert table["ceiling"][0] < 0.9 and table["ceiling"][1] is None and table["score"][1] > 0.99


def test_replacing_it_withdraws_what_read_it_and_undoing_that_brings_it_back(run):
    def served():
        return set(run.store.sql("select analysis_id from analyses where kind = 'pca'")["analysis_id"])

    run.add_site("mine", noise(run, "last"), at="last")
    own, other = pca(run, sites="mine"), pca(run, layers=0)
    run.add_site("mine", noise(run, "last"), at="last")
    assert served() == {own.id, other.id} and len(run.additions.records) == 1
    run.add_site("mine", noise(run, "last", seed=1), at="last")
    assert served() == {other.id}
    assert not pca(run, sites="mine").table["variance"].equals(own.table["variance"])
    shutil.rmtree(run.additions.sites["mine"].folder.path())
    assert served() == {own.id, other.id}


def test_a_site_leaves_the_catalogs_labelled_tables_unread_and_a_label_does_not(run, store, monkeypatch):
    run.add_labels(sql="example_id % 2 as odd")
    read, labelled = [], catalog_contents._labelled
    monkeypatch.setattr(
        catalog_contents, "_labelled", lambda *given: read.append(given[2]) or labelled(*given)
    )
    run.add_site("noise", noise(run, "last"), at="last", layer=1)
    assert not read
    run.add_labels(sql="example_id % 3 as odd")
    with duckdb.connect(store / "catalog.duckdb", read_only=True) as copy:
        assert copy.sql("select max(odd) from examples").fetchall() == [(2,)]
        assert copy.sql("select layer from sites where site = 'noise'").fetchall() == [(1,)]
    assert "examples" in read


def test_damage_is_found_and_adding_it_again_repairs_it(run, store):
    run.add_site("mine", values := noise(run, "last"), at="last")
    (path := next(store.glob("analyses/*/piece.1.*"))).write_bytes(path.read_bytes()[:-1] + b"\1")
    for read in (lambda: verify(store), lambda: run.activations("mine", at="last")):
        with pytest.raises(DamageError, match="piece.1"):
            read()
    run.add_site("mine", values, at="last")
    verify(store)


def test_a_run_that_replaces_it_says_that_the_site_is_not_carried(run, store, llama, capsys):
    run.add_site("mine", noise(run, "last"), at="last")
    new = extract(llama, out=store, sample=20, predict=False, overwrite=True).run()
    assert "lacks the added site mine" in capsys.readouterr().err and not new.additions.sites
