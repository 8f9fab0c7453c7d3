import errno
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple

import numpy as np
import pytest
from huggingface_hub import errors

from midstream.extract import extract
from midstream.extract.pipeline import parts as computing
from midstream.schemas import DamageError, InputError, ModelError, StoreError
from midstream.store import open_store, verify
from midstream.store.disk import writers as writing
from support import models
from support.files import contents, damage

SAME = dict(sample=300, part_rows=512)


@pytest.fixture
def computed(monkeypatch):
    """The parts that get computed."""
    parts, real = [], computing.Computation._compute_part
    monkeypatch.setattr(
        computing.Computation,
        "_compute_part",
        lambda s, d, *rest: parts.append(d.part.part) or real(s, d, *rest),
    )
    return parts


def fail_writing(monkeypatch, after):
    real, calls = writing.finish_shards, iter(range(after))

    def finish(shards):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(shards)

    monkeypatch.setattr(writing, "finish_shards", finish)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(llama, tmp_path, computed):
    out, options = tmp_path / "killed.zarr", dict(sample=600, part_rows=64)
    command = f"-m midstream.cli extract --model {llama} --out {out} --sample 600 --part-rows 64".split()
    with subprocess.Popen([sys.executable, *command]) as process:
        while len(list(out.glob("runs/*/*/parts/[0-9]*.json"))) < 5 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    done = {int(path.stem) for path in out.glob("runs/*/*/parts/[0-9]*.json")}
    with pytest.raises(StoreError, match="llama-arithmetic.* is unfinished"):
        open_store(out).run()
    with pytest.raises(DamageError, match="unfinished"):
        verify(out)
    assert open_store(out).sql("select complete from runs").item() is False

    n_parts = extract(llama, out=out, **options).run().manifest.layout.n_parts
    assert sorted(computed) == sorted(set(range(n_parts)) - done)
    extract(llama, out=tmp_path / "unbroken.zarr", **options)
    assert contents(out) == contents(tmp_path / "unbroken.zarr")


def test_a_finished_run_is_left_alone(llama, store, computed):
    before = {path: path.stat().st_mtime_ns for path in store.glob("runs/**/*.*") if path.is_file()}
    extract(llama, out=store, **SAME)
    assert not computed and before == {path: path.stat().st_mtime_ns for path in before}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sample": 5}, "examples"),
        ({"layers": "0"}, "layers="),
        ({"dtype": "bfloat16"}, "dtype="),
        ({"predict": False}, "predict="),
        ({"sites": "resid_post"}, "sites="),
    ],
)
def test_other_settings_are_refused(change, words, llama, store, pristine):
    with pytest.raises(StoreError, match=f"{words}.*overwrite=True"):
        extract(llama, out=store, **SAME | change)
    assert contents(store) == contents(pristine)


@pytest.mark.parametrize(
    ("change", "words"), [({"seed": 1}, "other weights"), ({"rms_norm_eps": 0.1}, "rms_norm_eps")]
)
def test_another_model_of_the_same_name_is_refused(change, words, store, tmp_path):
    with pytest.raises(StoreError, match=words):
        extract(models.save(tmp_path / "llama", **change), out=store, **SAME)


def test_the_old_run_stays_until_its_replacement_is_whole(llama, store, monkeypatch, computed):
    old = open_store(store).run()
    values = old.activations("resid_post", 1).values
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left.*resume"):
        fail_writing(patch, after=1)
        extract(llama, out=store, sample=200, part_rows=256, overwrite=True)
    assert np.array_equal(open_store(store).run().activations("resid_post", 1).values, values)
    (kept,) = (int(path.stem) for path in store.glob("runs/*/2-*/parts/[0-9]*.json"))
    computed.clear()
    new = extract(llama, out=store, sample=200, part_rows=256, overwrite=True).run()
    assert new.id != old.id and new.examples.height == 200 and kept not in computed
    assert len(list(store.glob("runs/*/*/manifest.json"))) == 1 and not list(store.rglob(".partial*"))
    with pytest.raises(StoreError, match="was replaced"):
        old.activations("resid_post", 1)


@pytest.mark.parametrize("how", ["delete", "truncate", "flip"])
def test_a_damaged_shard_is_named_and_repaired(how, llama, store, pristine, computed):
    damage(next(store.glob("runs/*/*/activations/resid_mid_1/c.2.0")), how)
    with pytest.raises(DamageError, match=r"resid_mid_1/c\.2\.0"):
        open_store(store).run().activations("mlp_out", 1)
    with pytest.raises(DamageError, match=r"resid_mid_1/c\.2\.0"):
        verify(store)
    extract(llama, out=store, **SAME)
    assert computed == [2] and contents(store) == contents(pristine)


@pytest.mark.parametrize("how", ["delete", "truncate", "flip"])
@pytest.mark.parametrize(
    "file",
    [
        "manifest.json",
        "shards.json",
        "tables/examples.parquet",
        "tails.json",
        "readouts/*",
        "activations/resid_pre_0/zarr.json",
    ],
)
def test_any_other_damaged_file_is_found_and_repaired(file, how, llama, store, pristine, computed):
    damage(path := next(store.glob(f"**/{file}")), how)
    with pytest.raises(DamageError, match=str(path.relative_to(store))):
        verify(store)
    extract(llama, out=store, **SAME)
    assert not computed and contents(store) == contents(pristine)


def test_parts_of_another_length_are_not_reused_after_a_manifest_is_lost(llama, store, pristine):
    damage(next(store.glob("runs/*/*/manifest.json")), "delete")
    repaired = extract(llama, out=store, sample=300, part_rows=1024).run()
    expected = open_store(pristine).run().activations("resid_post", 2).values
    assert models.error(repaired.activations("resid_post", 2).values, expected) < 1e-5


def test_a_shard_in_anothers_place_is_noticed(store):
    arrays = next(store.glob("runs/*/*/activations"))
    shutil.copy(arrays / "resid_mid_1/c.0.0", arrays / "resid_mid_2/c.0.0")
    with pytest.raises(DamageError, match="resid_mid_2"):
        open_store(store).run().activations("resid_mid", 2)


def test_too_little_disk_is_refused_before_anything_is_written(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10_000))
    with pytest.raises(StoreError, match="needs about .* MB of disk, and 10.0 kB is free"):
        extract(llama, out=tmp_path / "s.zarr", **SAME)
    assert not (tmp_path / "s.zarr").exists()


def test_a_folder_that_is_not_a_store_is_never_written_into(llama, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "thesis.txt"):
        with pytest.raises(StoreError, match="not a midstream store"):
            extract(llama, out=out, sample=2, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layers": "3"}, "no layer 3.*0-2"),
        ({"layers": "2-1"}, "0,8-12"),
        ({"at": "op3"}, "op3.*op1, op2"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"device": "abacus"}, 'device="cpu"'),
        ({"run": "../up"}, "run name"),
        ({"sample": 0}, "at least 1"),
        ({"sites": "heads"}, "attn_out, resid_mid"),
        ({"codec": "gzip"}, "lz4, zstd, none"),
        ({"batch_tokens": 0}, "batch_tokens= must be at least 1"),
        ({"task": "poetry"}, "arithmetic"),
        ({"task": "regression"}, "language model"),
    ],
)
def test_a_bad_option_is_named(options, words, llama, tmp_path):
    with pytest.raises(InputError, match=words):
        extract(llama, out=tmp_path / "s.zarr", **{"sample": 3} | options)


@pytest.mark.parametrize(
    ("kind", "words"), [(errors.GatedRepoError, "gated"), (errors.RepositoryNotFoundError, "Check the name")]
)
def test_a_model_that_the_hub_withholds_is_explained(kind, words, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("a page of text") from kind.__new__(kind)

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", refuse)
    with pytest.raises(ModelError, match=f"Cannot load some/model: .*{words}"):
        extract("some/model", out=tmp_path / "s.zarr")


def test_a_checkpoint_that_lacks_weights_is_not_filled_with_random_ones(tmp_path):
    folder = models.save(tmp_path / "model")
    models.build(num_hidden_layers=4).config.save_pretrained(folder)
    with pytest.raises(ModelError, match="lacks 9 weights"):
        extract(folder, out=tmp_path / "s.zarr", sample=3)
