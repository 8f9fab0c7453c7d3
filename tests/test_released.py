"""What has been released keeps working: stores, and flags that agree with their functions."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import typer

from midstream.analyze import apply_probe, probe
from midstream.cli.app import make_app
from midstream.cli.commands import COMMANDS
from midstream.extract import extract, load_model
from midstream.intervene import patch, steer, swap
from midstream.schemas import ModelError, StoreError
from midstream.store import open_store, verify
from midstream.studies import report
from midstream.system.atomic import write_sealed
from support import models
from support.files import contents

FIXTURES = Path(__file__).parent / "fixtures"


def commands(group, prefix="midstream"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def test_each_argument_of_a_command_has_a_flag_with_its_default():
    made = dict(commands(typer.main.get_command(make_app(lambda name: True))))
    for command in COMMANDS:
        flags = {flag.name: flag for flag in made[f"midstream {command.name}"].params}
        for name, parameter in inspect.signature(command.function).parameters.items():
            if parameter.default is not parameter.empty and name != "tokenizer":
                assert flags[name].default == parameter.default, (command.name, name)


@pytest.mark.parametrize("format", [1, 2])
def test_a_released_store_opens_whole(format, tmp_path):
    path = shutil.copytree(FIXTURES / f"format-{format}.zarr", tmp_path / "old.zarr")
    store, expected = open_store(path), json.loads((FIXTURES / f"format-{format}.json").read_text())
    assert set(verify(path)["status"]) == {"ok"} and {"language", "toy"} <= set(store.runs)
    kinds = store.sql("select distinct kind from analyses order by all")["kind"].to_list()
    assert kinds == ["evidence", "lens", "patch", "probe", "regression", "steer", "swap", "umap"]
    for name, want in expected.items():  # from plain PyTorch, when the store was written
        run = store.run(name)
        first = run.activations("resid_post", 0, at="x" if name == "toy" else "last")
        values = first.values[(first.index["example_id"] == first.index["example_id"][0]).to_numpy()][-1:]
        np.testing.assert_allclose(values[0], want["resid_post"], atol=1e-5)
        np.testing.assert_allclose(run.readout(values)[0, :4], want["logits"], atol=1e-4)
    for saved in store.analyses():
        for table in saved.table_names:
            count = store.sql(f"select count(*) from {table} where analysis_id = '{saved.record.id}'").item()
            assert count == pl.read_parquet(saved.folder.path(f"{table}.parquet")).height
    assert "Conclusions</h2>" in report(store, out=tmp_path / "r.html").read_text()


TINY = FIXTURES / "tiny-llama"
LANGUAGE = dict(run="language", sample=60, at="all,mean")


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FIXTURES / "format-1.zarr", tmp_path / "old.zarr")


def format_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["midstream"]["format"]


def unfinish(path):
    """Leave the language run as a kill after its first part would have."""
    (folder,) = path.glob("runs/language/*/")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    write_sealed(folder / "manifest.json", manifest | {"complete": False, "files": {}})
    for pattern in ("*/*/c.1.0", "parts/1.json", "tables/*", "shards.json", "readout.*", "tokenizer.json"):
        for each in folder.glob(pattern):
            each.unlink()


def test_a_whole_run_of_format_1_is_left_as_it_is(old):
    files = contents(old)
    assert extract(TINY, out=old, part_rows=256, **LANGUAGE).run().manifest.format == 1
    assert contents(old) == files


@pytest.mark.parametrize("harm", ["killed", "shard lost", "manifest lost"])
def test_one_that_is_not_whole_is_kept_until_overwrite_computes_it_anew(harm, old):
    before = open_store(old).run("language")
    values, examples = before.activations("mlp_out", 0).values, before.examples
    if harm == "killed":
        unfinish(old)
    else:
        next(before.folder.path().rglob("manifest.json" if harm == "manifest lost" else "c.0.0")).unlink()
    files = contents(old)
    with pytest.raises(StoreError, match="overwrite=True"):
        extract(TINY, out=old, **LANGUAGE)
    assert contents(old) == files
    run = extract(TINY, out=old, overwrite=True, **LANGUAGE).run()
    assert run.manifest.format == format_of(old) == 2 and set(verify(old)["status"]) == {"ok"}
    assert models.error(run.activations("mlp_out", 0).values, values) < 1e-5
    assert run.examples["prediction"].equals(examples["prediction"])


def test_a_store_of_format_1_takes_new_results_and_new_runs(old):
    run, results = open_store(old).run("language"), open_store(old).sql("from analyses")
    steer(run, layer=0, ablate="mean", sample=3, model=TINY)
    probe(run, target="b")
    new = extract(TINY, out=old, run="new", sample=60, sites="mlp_out").run()
    assert new.manifest.format == format_of(old) == 2 and set(verify(old)["status"]) == {"ok"}
    assert models.error(*(each.activations("mlp_out", 0).values for each in (new, run))) < 1e-5
    assert open_store(old).sql("from analyses").height == results.height + 2


@pytest.mark.parametrize("format", [1, 2])
def test_a_result_of_an_older_method_is_not_served_and_can_still_be_used(format, tmp_path):
    path = shutil.copytree(FIXTURES / f"format-{format}.zarr", tmp_path / "old.zarr")
    store, functions = open_store(path), dict(probe=probe, patch=patch, steer=steer, swap=swap)
    run = store.run("language")
    asked = [
        each.record for each in store.analyses([store.run_files("language")]) if each.record.kind in functions
    ]
    assert {record.kind for record in asked} == set(functions)
    for record in asked:
        model = {} if record.kind == "probe" else {"model": TINY}
        renewed = functions[record.kind](run, **record.params, **model)
        assert renewed.id != record.id and not renewed.outdated
        assert type(renewed).find(run, record.id).outdated
    old = next(each for each in asked if each.kind == "probe" and each.params["target"] == "a")
    assert apply_probe(run, probe=old.id).sentence()
    assert steer(run, probe=old.id, layer=0, sample=2, model=TINY).table["norm"].min() > 0


@pytest.mark.parametrize("finished", [True, False])
def test_a_hooked_model_is_not_taken_for_that_of_a_run_of_format_1(finished, old):
    model, run = load_model(TINY), open_store(old).run("language")
    model.model.model.layers[0].mlp.register_forward_hook(lambda _, a, out: out * 1.2)
    with pytest.raises(ModelError, match="other activations"):
        steer(run, layer=0, ablate="zero", model=model)
    if not finished:
        unfinish(old)
    with pytest.raises(StoreError, match="computes something else"):
        extract(model, out=old, **LANGUAGE)
    assert extract(model, out=old, overwrite=True, **LANGUAGE).run().id != run.id


def test_a_hook_past_what_a_run_of_format_1_stores_is_refused(old):
    model, run = load_model(TINY), open_store(old).run("language")
    with model.model.model.norm.register_forward_hook(lambda _, a, out: out * 1.2):
        for call in (
            lambda: steer(run, layer=0, ablate="zero", model=model),
            lambda: extract(model, out=old, **LANGUAGE),
        ):
            with pytest.raises(ModelError, match="readout does not give"):
                call()
    run.manifest.model.n_layers = 2  # as if there were a layer that it did not store
    with (
        model.model.model.layers[0].register_forward_hook(lambda *_: None),
        pytest.raises(ModelError, match="has hooks"),
    ):
        steer(run, layer=0, ablate="zero", model=model)
