"""Several threads running one model."""

import os
import signal
import threading

import numpy as np
import pytest
import torch

from midstream.extract import extract
from midstream.extract.model import cpu
from midstream.extract.model.adapters import TextAdapter
from midstream.extract.model.cpu import count_workers
from midstream.extract.pipeline import parts as computing
from midstream.store import verify
from support import models
from support.files import contents

OPTIONS = dict(tokenizer=models.tokenizer(), sample=120, part_rows=64, device="cpu")


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    assert torch.get_num_threads() == 4
    torch.set_num_threads(before)


@pytest.fixture
def batches(monkeypatch):
    """Each batch is shown first to the functions in this list."""
    watchers, real = [], computing.Computation._compute_batch

    def compute(self, delivery, *rest):
        for watch in watchers:
            watch(self, delivery.part.part)
        return real(self, delivery, *rest)

    monkeypatch.setattr(computing.Computation, "_compute_batch", compute)
    return watchers


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "bloom"])
@pytest.mark.slow
def test_workers_that_run_at_once_give_what_one_gives(family, batches, tmp_path, monkeypatch):
    model, threads, together = models.build(family), set(), threading.Barrier(4, timeout=60)
    batches.append(
        lambda *_: (
            threading.get_ident() in threads
            or (threads.add(threading.get_ident()), len(threads) > 4 or together.wait())
        )
    )
    many = extract(model, out=tmp_path / "many", at="all,mean", **OPTIONS).run()
    assert len(threads) >= 4
    models.assert_matches_plain(many, model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())

    batches.clear()
    monkeypatch.setattr(computing, "count_workers", lambda *_: 1)
    one = extract(model, out=tmp_path / "one", at="all,mean", **OPTIONS).run()
    assert many.examples["prediction"].equals(one.examples["prediction"])
    assert np.allclose(many.examples["answer_logprob"], one.examples["answer_logprob"], atol=1e-4)
    assert models.error(*(run.activations("mlp_out", 2, at="mean").values for run in (many, one))) < 1e-5


def test_a_model_that_may_keep_state_or_fill_memory_has_one_worker():
    model = models.build()
    assert [count_workers(TextAdapter(model), parts) for parts in (0, 1, 3, 4, 99)] == [1, 1, 2, 4, 4]
    assert count_workers(TextAdapter(model), 99, longest=10**6) == 1
    model.model.norm.register_forward_hook(lambda *_: None)
    assert (
        count_workers(TextAdapter(model), 99) == count_workers(TextAdapter(models.build("stablelm")), 99) == 1
    )


def test_workers_that_run_out_of_memory_become_fewer(batches, tmp_path, capsys):
    def short_of_memory(*_):
        if torch.get_num_threads() < 4:
            raise torch.OutOfMemoryError("out of memory")

    batches.append(short_of_memory)
    model = models.build()
    models.assert_matches_plain(extract(model, out=tmp_path / "s", **OPTIONS).run(), model)
    said = capsys.readouterr().err
    assert "from 4 parts at a time to 1" in said


def test_an_interrupt_stops_every_worker_and_the_run_resumes(batches, tmp_path, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def interrupt(computation, part):
        if part == 5:
            os.kill(os.getpid(), signal.SIGINT)
            cancelled.append(computation.cancel.wait(20))

    cancelled = []
    batches.append(interrupt)
    model, threads = models.build(), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        extract(model, out=tmp_path / "s", **OPTIONS)
    assert threading.active_count() <= threads and not list(tmp_path.rglob(".partial*"))
    assert cancelled == [True] and not list(tmp_path.glob("s/runs/*/*/parts/5.json"))
    batches.clear()
    verify(extract(model, out=tmp_path / "s", **OPTIONS))
    extract(model, out=tmp_path / "unbroken", **OPTIONS)
    assert contents(tmp_path / "s") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
def test_16_bit_products_summed_in_float32_are_those_of_torch(family, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(cpu, "WEIGHTS_AT_ONCE", 500)
    model = models.build(family).to(torch.bfloat16)
    run = extract(
        model,
        tokenizer=models.tokenizer(),
        prompts=["the capital is 1 + 2 * 3 - 4 / 5 = Paris"],
        out=tmp_path / "s",
    ).run()
    (ids,) = models.token_ids(run).values()
    assert len(ids) >= cpu.MIN_ROWS
    with torch.no_grad():
        expected = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0].float().numpy()
    found = run.activations("resid_post", 1).values
    assert (found == expected).mean() > 0.8 and models.error(found, expected) < 0.005
