"""The paths for runs that do not fit in memory, forced on small ones, against those for runs that do."""

import pickle
import subprocess
import sys
from collections import Counter

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

from midstream.analyze import probe
from midstream.analyze.probes import fitting
from midstream.catalog import copying
from midstream.schemas import InputError
from midstream.store import ActivationDataset, blocks, label, open_store
from midstream.store.labels import tables
from midstream.system import memory

QUICK = {"sites": "resid_post", "layers": 1, "recompute": True}


@pytest.fixture
def large(monkeypatch):
    def force():
        monkeypatch.setattr(tables, "HELD_TOKENS", 0)
        monkeypatch.setattr(tables, "PIECE_LINES", dict.fromkeys(tables.PIECE_LINES, 97))
        monkeypatch.setattr(blocks, "HELD_LINES", 10)

    return force


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("position > 1 and A = 3", (pl.col("position") > 1) & (pl.col("a") == 3)),
        (
            "prompt like '2%' and next_token like '%='",
            pl.col("prompt").str.starts_with("2") & pl.col("next_token").str.ends_with("="),
        ),
        ("row_number() over () % 7 = 1", pl.int_range(pl.len()) % 7 == 0),
        ("answer = (select max(answer) from examples)", pl.col("answer") == pl.max("answer")),
        ("run like 'llama%' and least(*columns('^[ab]$')) > 4", (pl.col("a") > 4) & (pl.col("b") > 4)),
    ],
)
def test_a_condition_on_all_tokens_chooses_what_polars_does(where, expected, pristine, large):
    everything = open_store(pristine).run().samples()
    marked = open_store(pristine).run().samples(at="op1,last", where="a = 3")
    wanted = everything.filter(expected)
    assert wanted.height and open_store(pristine).run().samples(where=where).equals(wanted)
    large()
    run = open_store(pristine).run()
    assert run.samples(where=where).equals(wanted) and run.samples().equals(everything)
    assert run.samples(at="op1,last", where="a = 3").equals(marked) and set(run._own) == {"marks"}


def test_labels_that_were_added_are_seen(store, large):
    run = open_store(store).run()
    run.add_labels(sql="a * 2 as twice")
    run.add_labels(sql="position % 2 as odd")
    wanted = run.samples().filter(twice=6, odd=1)
    large()
    assert open_store(store).run().samples(where="twice = 6 and odd = 1").equals(wanted) and wanted.height


def test_labels_of_examples_are_added_and_replaced_without_holding_the_texts(store, large):
    run = open_store(store).run()
    run.add_labels(sql="a * 2 as twice, b + 10 as b")
    examples, wanted = run.examples, run.samples().filter(twice=6, b=12)
    large()
    run = open_store(store).run()
    assert pl.concat(run.pieces("examples")).equals(examples) and run.columns("examples") == examples.columns
    assert run.samples(where="twice = 6 and b = 12").equals(wanted) and wanted.height
    assert set(run._own) <= {"marks"}


def test_a_probe_on_a_sample_is_the_probe_on_those_examples(store, large):
    asked = {"target": "length(next_token) + position", "at": "all", **QUICK}
    large()
    run = open_store(store).run()
    sampled = probe(run, where="a > 4", sample=40, **asked)
    ids = sampled["probe_predictions"]["example_id"].unique()
    assert len(ids) == 40 and set(run._own) == {"marks"}
    assert run.examples.filter(pl.col("example_id").is_in(ids.implode()))["a"].min() > 4
    same = probe(run, where=f"example_id in {tuple(ids)}", **asked)
    assert same.table.drop("analysis_id").equals(sampled.table.drop("analysis_id"))
    assert set(
        probe(run, where="a > 4", sample=40, seed=1, **asked)["probe_predictions"]["example_id"]
    ) != set(ids)


@pytest.mark.parametrize("target", ["token_id", "b", "a + b"])
def test_a_probe_on_few_tokens_does_not_hold_them_all(target, store, large):
    asked = {"target": target, "at": "all", "where": "example_id % 4 = 0", "kind": "linear", **QUICK}
    expected = probe(open_store(store).run(), **asked).table
    large()
    run = open_store(store).run()
    assert probe(run, **asked).table.equals(expected) and "tokens" not in run._own


def test_chosen_lines_let_go_of_the_pieces_that_they_came_from(tmp_path):
    lines = pl.DataFrame({"run": "a", "example_id": range(20_000)})
    lines = lines.with_columns(token=pl.when(pl.col("example_id") > 0).then(pl.lit("a long word " * 9)))
    lines.write_parquet(tmp_path / "tokens.parquet")
    before = pa.total_allocated_bytes()
    chosen = tables.gather(tables._pieces(tmp_path / "tokens.parquet", 1000), lines[::500, ["example_id"]])
    assert chosen.equals(lines[::500].drop("run")) and pa.total_allocated_bytes() - before < 100_000


def test_a_catalog_that_needs_more_memory_than_usual_is_written(store, monkeypatch):
    monkeypatch.setattr(copying, "FIRST_TRY", "set memory_limit = '1MB'")
    run = open_store(store).run()
    run.add_labels(sql="a * 2 as twice")
    with duckdb.connect(store / "catalog.duckdb", read_only=True) as catalog:
        assert catalog.sql("select sum(twice) from examples").fetchall() == [(2 * run.examples["a"].sum(),)]


def test_slices_that_make_their_draws_again_get_the_same_p_values(store, monkeypatch):
    run, asked = open_store(store).run(), {"target": "b", "by": "a % 3", **QUICK, "layers": "0-1"}
    kept = probe(run, **asked).table
    monkeypatch.setattr(fitting, "MAX_ROWS", 0)
    assert probe(run, **asked).table.equals(kept) and kept["p_value"].null_count() == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_from_a_file_of_lines_hold_each_sample_once(workers, pristine, large):
    expected = open_store(pristine).run().activations("resid_post", 1, where="b <> 2")
    large()
    dataset = ActivationDataset(
        open_store(pristine).run(),
        "resid_post",
        1,
        where="b <> 2",
        tokens=True,
        batch_size=100,
        buffer_rows=150,
    )
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    sizes = Counter(len(batch["position"]) for batch in batches)
    assert len(batches) == len(dataset) and sizes[100] == expected.index.height // 100
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    order = np.lexsort((found["position"], found["example_id"]))
    assert np.array_equal(found["resid_post_1"][order], expected.values)
    assert found["token_id"][order].tolist() == expected.index["token_id"].to_list()
    path = dataset.blocks.path
    assert (
        pickle.loads(pickle.dumps(dataset.blocks)).read(0, 5).tolist() == dataset.blocks.read(0, 5).tolist()
    )
    del dataset
    assert not path.exists()


@pytest.mark.parametrize("distinct", [False, True])
def test_blocks_keep_to_one_stretch_however_the_lines_arrive(distinct):
    rows = np.sort(np.append(np.random.default_rng(0).integers(90, size=200), [17] * 40))
    found = blocks.Blocks(pl.DataFrame({"row": rows}).iter_slices(7), 8, distinct)
    whole = blocks.Blocks([pl.DataFrame({"row": rows})], 8, distinct)
    cut = [found.read(*span)["row"] for span in zip(found.bounds[:-1], found.bounds[1:], strict=True)]
    assert np.array_equal(np.concatenate(cut), np.unique(rows) if distinct else rows)
    assert all(len(each) <= 8 and len(set(each // 8)) == 1 for each in cut)
    assert np.array_equal(found.bounds, whole.bounds)


def test_what_would_not_fit_is_refused_with_a_cure(pristine, monkeypatch, cli):
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 200_000)
    run = open_store(pristine).run()
    for ask in (run.samples, lambda: run.samples(where="position > 0"), lambda: run.tokens):
        with pytest.raises(InputError, match="memory or more, and only 200.0 kB is free.*sample="):
            ask()
    assert "copy (select" in cli("sql", pristine, "from tokens", status=1).err
    many = "select 1::tinyint from range(5000)"
    assert "--format csv" in cli("sql", pristine, many, status=1).err
    assert len(cli("sql", pristine, many, "--format", "csv").out.splitlines()) == 5001
    assert run.store.sql("select count(*) from tokens").item() == run.manifest.layout.n_tokens


def test_a_label_for_examples_holds_no_token(store):
    run = open_store(store).run()
    label(run, sql="a + b as total, prompt like '%+%' as adds")
    label(
        run,
        source=run.examples.select("example_id", "correct", first="a", twice=2 * pl.col("a")),
        key="example_id",
    )
    assert "tokens" not in run._own and run.examples["twice"].equals(2 * run.examples["a"])
    assert run.examples["total"].equals(run.examples["a"] + run.examples["b"])


def test_a_limit_on_the_address_space_counts(monkeypatch):
    taken = memory.psutil.Process().memory_info().vms
    monkeypatch.setattr(memory.psutil.Process, "rlimit", lambda *_: (taken + 2**28, -1))
    assert 2**27 < memory.free_memory() <= 2**28 + 2**26


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_drawing_under_a_limit_on_the_address_space_is_refused(pristine, tmp_path):
    command = [sys.executable, "-m", "midstream.cli", "report", pristine, "--out", tmp_path / "report.html"]
    capped = ["sh", "-c", f'ulimit -v {2**25}; exec "$@"', "sh", *command]
    ended = subprocess.run(capped, capture_output=True, text=True)
    assert ended.returncode == 1 and "`ulimit -v` forbids that" in ended.stderr
