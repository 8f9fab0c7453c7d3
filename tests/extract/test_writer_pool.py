"""The way from the model to the disk."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from midstream.extract import extract
from midstream.extract.pipeline import parts
from midstream.extract.pipeline.writer_pool import Delivery, PoolSize, WriterPool
from midstream.schemas import ModelError, StoreError
from midstream.schemas.sites import Site
from midstream.store import verify
from midstream.store.disk import folder, shards
from support import models
from support.files import contents

CPU = torch.device("cpu")


class StuckPart:
    """A part whose disk does nothing until it is let go."""

    def __init__(self, let_go):
        self.part, self.let_go, self.rows, self.finished = 0, let_go, [], False
        self.run = SimpleNamespace(manifest=SimpleNamespace(settings=SimpleNamespace(dtype="float32")))

    def append(self, array, values):
        assert self.let_go.wait(30)
        self.rows.append(values.copy())

    def finish(self, outputs):
        self.finished = True

    def discard(self):
        self.rows.clear()

    def close(self):
        pass


@pytest.mark.parametrize("staged", [False, True])
def test_the_launching_thread_waits_for_no_writer_while_a_buffer_is_free(staged):
    let_go, site, values = threading.Event(), Site("resid_post", 0), torch.randn(5, 4, 16)
    first, second = StuckPart(let_go), StuckPart(let_go)
    with WriterPool(CPU, PoolSize(writers=2, buffers=4, buffer_bytes=256, staged=staged)) as pool:
        one, two = Delivery(pool, first), Delivery(pool, second)
        one.add("activations", site, values[:2].flatten(0, 1), "")
        one.finish([], lambda: None)
        two.add("activations", site, values[2:4].flatten(0, 1), "")
        assert (
            not first.rows and not first.finished and not second.rows
        )  # four buffers are full, and it went on

        fifth = threading.Thread(target=two.add, args=("activations", site, values[4], ""))
        fifth.start()
        fifth.join(0.2)
        assert fifth.is_alive()
        let_go.set()
        fifth.join()
        two.finish([], lambda: None)
        pool.drain()
    assert first.finished and second.finished and pool.free.qsize() == 4
    assert np.array_equal(np.concatenate(first.rows + second.rows), values.flatten(0, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_the_first_site_that_is_not_finite_is_named(bad, dtype):
    (let_go := threading.Event()).set()
    with WriterPool(CPU, PoolSize(3, 8, 128, False)) as pool:
        delivery = Delivery(pool, part := StuckPart(let_go))
        with pytest.raises(ModelError, match="resid_post of layer 2"):
            for layer in range(6):
                values = torch.tensor(
                    [[torch.finfo(dtype).max, torch.finfo(dtype).min, bad if layer > 1 else 0]]
                )
                delivery.add("activations", Site("resid_post", layer), values.to(dtype), "")
            delivery.finish([], lambda: None)
            pool.drain()
    assert not part.finished


def test_gathering_on_the_device_in_small_buffers_writes_the_same_bytes(llama, tmp_path, monkeypatch):
    options = dict(sample=100, part_rows=256, at="all,mean", dtype="bfloat16")
    extract(llama, out=tmp_path / "usual", **options)
    monkeypatch.setattr(PoolSize, "of", lambda device, workers, _: PoolSize(3, 2 + workers, 1024, True))
    extract(llama, out=tmp_path / "staged", **options)
    assert contents(tmp_path / "staged") == contents(tmp_path / "usual")


def test_a_rank_reads_no_shard_that_another_has_just_written(llama, tmp_path, monkeypatch):
    options, read = dict(out=tmp_path / "s", sample=100, part_rows=128), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    real_run, real_digest = parts.Computation.run, folder.digest_file

    def after_the_other_rank(computation):
        with monkeypatch.context() as other:
            other.setenv("RANK", "1")
            other.setattr(parts.Computation, "run", real_run)
            extract(llama, **options)
        monkeypatch.setattr(folder, "digest_file", lambda path: read.append(path.name) or real_digest(path))
        real_run(computation)

    monkeypatch.setattr(parts.Computation, "run", after_the_other_rank)
    extract(llama, **options)
    assert read and not [name for name in read if name.startswith("c.")]

    # What an earlier launch vouched for is not trusted.
    monkeypatch.setattr(parts.Computation, "run", real_run)
    next(tmp_path.glob("s/runs/*/*/activations/resid_mid_0/c.1.0")).write_bytes(b"damaged")
    extract(llama, **options)
    assert verify(tmp_path / "s").height == 1


def test_a_shard_that_loses_its_start_while_it_is_written_is_not_kept(tmp_path, monkeypatch):
    model, real = models.build(hidden_size=1024, num_hidden_layers=1), shards.ShardWriter.seal
    monkeypatch.setattr(shards.ShardWriter, "seal", lambda self: (self.scratch.unlink(), real(self))[1])
    with pytest.raises(StoreError, match="removed or changed"):
        extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s", sample=20, predict=False)
    assert not list(tmp_path.glob("s/runs/*/*/parts/[0-9]*"))
