import json
import shutil

import duckdb
import numpy as np
import polars as pl
import pytest
import xarray
import zarr

from midstream.extract import extract
from midstream.schemas import InputError, StoreError
from midstream.store import catalog, open_store, sql, verify
from support import models


def test_plain_zarr_xarray_and_duckdb_read_the_same_values(store):
    with duckdb.connect(store / "catalog.duckdb", read_only=True) as client:
        (path,) = client.sql("select path from sites where site = 'resid_mid' and layer = 1").fetchall()[0]
        query = "select row_id from marks join tokens using (run, example_id, position) where mark = 'op2'"
        rows = [row for (row,) in client.sql(f"{query} order by example_id").fetchall()]
    ours = open_store(store).run().activations("resid_mid", 1, at="op2").values
    array = zarr.open_array(store, path=path, mode="r")
    assert np.array_equal(array[:][rows], ours) and np.isfinite(array[:]).all()
    dataset = xarray.open_zarr(store, group=path.rpartition("/")[0], consolidated=False)
    assert np.array_equal(dataset["resid_mid_1"].isel(row=rows).values, ours)


def test_a_filter_keeps_labels_beside_their_activations(store):
    run = open_store(store).run()
    everything = run.activations("resid_post", 2, at="op1,op2")
    some = run.activations("resid_post", 2, at=["op2", "op1"], where="evaluated = 'first' and a > 4 -- note")
    keep = everything.index.select((pl.col("evaluated") == "first") & (pl.col("a") > 4)).to_series()
    assert 0 < keep.sum() < 300 and some.index.equals(everything.index.filter(keep))
    assert np.array_equal(some.values, everything.values[keep.to_numpy()])
    inner = run.activations("resid_post", 2, at="last", where="answer = (select max(answer) from examples)")
    assert set(inner.index["answer"]) == {run.examples["answer"].max()}
    assert run.activations("resid_post", 2, where="false").values.shape == (0, 32)


def test_a_moved_store_works_from_any_path(store, tmp_path, monkeypatch):
    moved = shutil.move(store, tmp_path / "it's [a] run=odd * name")
    monkeypatch.chdir(moved.parent)
    (moved / "catalog.duckdb").unlink()
    assert sql(moved.name, "select count(*), min(run) from examples").row(0) == (300, "llama-arithmetic")
    assert (moved / "catalog.duckdb").exists() and verify(moved)["status"].to_list() == ["ok"]


def test_a_second_model_is_one_more_run_and_an_open_client_does_not_block_it(store, tmp_path):
    with duckdb.connect(store / "catalog.duckdb"):
        both = extract(models.save(tmp_path / "gpt2", "gpt2"), out=store, sample=20)
    query = (
        "select count(*) from examples a join examples b using (example_id, expression) where a.run < b.run"
    )
    assert both.sql(query).item() == 20
    with duckdb.connect(store / "catalog.duckdb") as client:
        assert client.sql("select count(*) from runs").fetchall() == [(2,)]
    with pytest.raises(InputError, match="run=: gpt2-arithmetic, llama-arithmetic"):
        open_store(store).run()


def test_the_catalog_file_is_never_trusted(store):
    with duckdb.connect(store / "catalog.duckdb") as client:
        client.sql("delete from examples")
    assert sql(store, "select count(*) from examples").item() == 300
    with duckdb.connect(store / "catalog.duckdb") as client:
        assert client.sql("select count(*) from examples").fetchall() == [(300,)]


def test_a_newer_format_is_refused(llama, store):
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["midstream"]["format"] = 99
    (store / "zarr.json").write_text(json.dumps(root))
    for attempt in (lambda: open_store(store), lambda: extract(llama, out=store, run="b", sample=2)):
        with pytest.raises(StoreError, match="format 99.*Upgrade"):
            attempt()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (dict(site="resid"), "attn_out, resid_mid"),
        (dict(layer=7), "layers 0-2"),
        (dict(layer=-4), "no layer -4: the model has 3"),
        (dict(at="first"), "last, num1"),
        (dict(at="mean"), 'at="mean"'),
        (dict(where="colour = 1"), "columns are: .*intermediate"),
        (dict(where="a"), "true or false"),
        (dict(where="columns('^[ab]$') > 4"), "true or false"),
        (dict(where="columns('^[ab]$') > 4", at="last"), "true or false"),
        (dict(where="true) as x from _samples; select (1"), "one SQL expression"),
    ],
)
def test_a_bad_request_lists_what_is_valid(arguments, words, pristine):
    with pytest.raises(InputError, match=words):
        open_store(pristine).run().activations(**dict(site="resid_mid", layer=0) | arguments)


def test_a_query_starts_again_if_its_run_is_replaced_under_it(store, llama, monkeypatch):
    real, pending = catalog.connect, [lambda: extract(llama, out=store, sample=7, overwrite=True)]

    def connect(tables):
        while pending:
            pending.pop()()
        return real(tables)

    monkeypatch.setattr(catalog, "connect", connect)
    assert open_store(store).sql("select count(*) from examples").item() == 7
