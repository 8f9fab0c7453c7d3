"""Odd names, paths and values, which must work or end in a clear error."""

import io
import json
import multiprocessing
import os
import shutil
import sys
from inspect import Parameter

import polars as pl
import pytest
from python_calamine import CalamineWorkbook

from midstream.analyze import lens, probe
from midstream.analyze.common.drawing import specification
from midstream.cli import main
from midstream.cli.commands import COMMANDS
from midstream.extract import extract
from midstream.intervene import steer
from midstream.schemas import MidstreamError
from midstream.schemas.options import options_of
from midstream.store import open_store
from support.files import contents

ESCAPE = "\x1b]0;title\x07\x9b31m"


def test_a_users_escapes_never_reach_the_terminal(llama, tmp_path, cli):
    pl.DataFrame({"text": ["a", f"b{ESCAPE}"], f"_{ESCAPE}": ["1", ESCAPE]}).write_csv(tmp_path / "a.csv")
    asked, store = ["extract", "--model", llama, "--prompts", tmp_path / "a.csv"], tmp_path / "s"
    printed = [
        cli(*asked, "--dry-run"),
        cli(*asked, "--out", store, "--no-predict"),
        cli(*asked, "--dry-run", "--answer-column", "none", status=1),
        cli("probe", store, "--target", "none", status=1),
        cli("info", store),
        cli("sql", store, "from examples", "--format", "json"),
    ]
    for each in printed:
        assert "title" in each.out + each.err and not set("\x1b\x07\x9b") & set(each.out + each.err)
    assert json.loads(printed[-1].out)[1]["prompt"] == f"b{ESCAPE}"
    assert ESCAPE in cli("sql", store, "from examples", "--format", "csv").out


def test_in_a_workbook_text_is_text(store, monkeypatch, capsysbinary):
    query = "select '=1+1' as \"=a\", '{=1}' as b, '007' as c, 2 as d, 9007199254740993 as e, true as f, null as g"
    monkeypatch.setattr(sys, "argv", ["midstream", "sql", str(store), query, "--format", "xlsx"])
    with pytest.raises(SystemExit):
        main()
    sheet = CalamineWorkbook.from_filelike(io.BytesIO(capsysbinary.readouterr().out)).get_sheet_by_index(0)
    assert sheet.to_python() == [["=a", *"bcdefg"], ["=1+1", "{=1}", "007", 2, "9007199254740993", True, ""]]


@pytest.mark.parametrize("name", ["a[1]*?", "b\\c'[1]"])
def test_any_path_will_do(name, llama, tmp_path, cli):
    folder = tmp_path / name
    shutil.copytree(llama, folder / "model")
    pl.DataFrame({"text": [f"{n} is" for n in range(30)], "n": range(30)}).write_parquet(
        folder / "train.parquet"
    )
    store, results = folder / f"{name}.zarr", ["--results", folder / f"r{name}"]
    cli(
        "extract",
        "--model",
        folder / "model",
        "--prompts",
        folder / "train.parquet",
        "--out",
        store,
        "--no-predict",
    )
    cli("label", store, "--sql", "n % 3 as rest", *results)
    cli("probe", store, "--target", "rest", "--layers", "0", *results)
    assert cli("sql", store, "select count(*) from examples, probe_best", *results).out.split()[-1] == "30"
    for out in (f"{name}.parquet", f"{name}.safetensors", "set"):
        cli("export", store, "--out", folder / out, "--layers", "0")
    assert (store / "catalog.duckdb").exists() and (folder / f"r{name}" / "catalog.duckdb").exists()


def test_every_command_refuses_values_that_mean_nothing(store, cli):
    bad = {"seed": [-1, 10**30], "top_k": [-1, 10**30], "target": [""], "by": [" "], "at": ["", ","]}
    needed = {"target": "a", "probe": "x", "model": "x", "out": store.parent / "out.parquet"}
    tried = 0
    for command in COMMANDS:
        options = options_of(command.function)
        words = command.name.split() + ([] if {"preset", "shots"} & options.keys() else [store])
        for name, option in options.items():
            if name in needed and (option.default is Parameter.empty or name == "out"):
                words += [f"--{name}", needed[name]]
        for name in options.keys() & bad.keys():
            for value in bad[name]:
                flag = "--" + name.replace("_", "-")
                assert flag in cli(*words, f"{flag}={value}", status=1).err, (command.name, name, value)
                tried += 1
    assert tried > 60


def test_large_seeds_and_ids_work(llama, tmp_path, cli):
    run = extract(llama, out=tmp_path / "s", operands="10-99", sample=40, seed=2**63, predict=False).run()
    example = run.examples["example_id"][-1]
    assert (
        example > 10**6 and str(example) in cli("lens", run.store, "--example", example, "--top-k", 10**9).out
    )
    cli("lens", run.store, "--target", "a % 10", "--top-k", 10**9, "--layers", 0)
    cli("umap", run.store, "--seed", 2**63, "--layers", 0, "--sites", "resid_post")


def test_a_label_of_any_name_splits_a_chart_alike(store):
    names = ["neutral", "depth", "place", "line", "series", "head"]
    run = open_store(store).run()
    run.add_labels(sql=", ".join(f'a > 4 as "{name}"' for name in names))
    analyses = [
        lambda by: probe(run, target="b", by=by, layers="0-1", sites="resid_post"),
        lambda by: lens(run, target="b", by=by, layers=0, where="c < 4"),
        lambda by: steer(run, layer=1, direction="neutral", by=by, sample=4, controls=1, strengths="1"),
    ]
    with run.store.one_refresh():
        for analysis in analyses:
            drawn = [specification(analysis(name).chart()).get("datasets") for name in names]
            assert drawn[0] and all(each == drawn[0] for each in drawn)


def test_results_in_another_store_leave_its_catalog(store, llama, tmp_path, cli):
    other = tmp_path / "other.zarr"
    extract(llama, out=other, prompts=["a"], predict=False)
    catalog, files = (other / "catalog.duckdb").read_bytes(), contents(other / "runs")
    printed = cli("probe", store, "--target", "a", "--layers", 0, "--results", other)
    assert (other / "catalog.duckdb").read_bytes() == catalog and contents(other / "runs") == files
    assert "belongs to another store" in printed.err


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_reader_is_told_to_spawn(store):
    run = open_store(store).run()
    run.activations("resid_post", 0, at="last")

    def child():
        try:
            run.activations("resid_post", 0, at="last")
        except MidstreamError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        os._exit(2)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
