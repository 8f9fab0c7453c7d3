import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from midstream.extract import extract
from midstream.extract.pipeline import asked
from midstream.extract.pipeline import parts as computing
from midstream.schemas import InputError
from midstream.schemas.examples import Example
from midstream.schemas.vocabulary import last_token, token_spans
from midstream.store import open_store
from midstream.tasks.arithmetic import Arithmetic
from support import models

model = cache(models.build)


class Digits(Arithmetic):
    """Each digit is one token, so a list of strings is any set of token sequences."""

    def __init__(self, prompts):
        super().__init__()
        self.prompts, self.table = prompts, pl.DataFrame({"example_id": range(len(prompts))})

    def example(self, labels, tokenizer):
        return Example(self.prompts[labels["example_id"]], answers=["12"])


@settings(max_examples=12)
@given(
    st.lists(st.text("012", min_size=1, max_size=7), min_size=1, max_size=10),
    st.integers(1, 9),
    st.integers(1, 30),
)
@example(["0"], 1, 1)
@example(["01", "01", "0", "012", "1"], 2, 3)
def test_any_sequences_give_the_same_activations_shared_as_alone(prompts, part_rows, budget):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(asked, "make_task", lambda *_, **__: Digits(prompts))
        options = dict(tokenizer=models.tokenizer(), part_rows=part_rows, at="all,mean", batch_tokens=budget)
        run = extract(model(), out=Path(folder) / "s.zarr", **options).run()
        assert run.manifest.shared and run.examples["answer_logprob"].null_count() == 0
        assert run.manifest.layout.n_rows == len({p[: i + 1] for p in prompts for i in range(len(p))})
        models.assert_matches_plain(run, model())
        tokens = run.activations("mlp_out", 2)
        means = [
            tokens.values[(tokens.index["example_id"] == i).to_numpy()].mean(0) for i in range(len(prompts))
        ]
        assert models.error(run.activations("mlp_out", 2, at="mean").values, np.array(means)) < 1e-4


@pytest.mark.parametrize("at", ["last,op1", "op1"])
def test_layers_and_marks_narrow_a_run_without_changing_it(at, llama, store):
    whole = open_store(store).run()
    narrow = extract(llama, out=store, run="narrow", sample=300, layers="1", at=at, part_rows=16).run(
        "narrow"
    )
    assert narrow.layers == [1] and narrow.manifest.layout.n_rows < 400
    assert narrow.examples["prediction"].equals(whole.examples["prediction"])
    for site in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"):
        assert (
            models.error(narrow.activations(site, 1, at=at).values, whole.activations(site, 1, at=at).values)
            < 1e-5
        )
    with pytest.raises(InputError, match="extracted only at"):
        narrow.activations("resid_mid", 1, at="op2")
    with pytest.raises(InputError, match="no layer 0"):
        narrow.activations("resid_post", 0)


def test_running_out_of_memory_halves_the_batch(llama, store, monkeypatch, capsys):
    real = computing.Computation._compute_batch

    def short_of_memory(self, delivery, ranks, *rest):
        outputs = real(self, delivery, ranks, *rest)  # so that rows are already written
        if len(ranks) > 10:
            raise torch.OutOfMemoryError("out of memory")
        return outputs

    monkeypatch.setattr(computing.Computation, "_compute_batch", short_of_memory)
    both = extract(llama, out=store, run="halved", sample=300)
    assert "halving" in capsys.readouterr().err
    first, second = (both.run(name).activations("resid_post", 2).values for name in both.runs)
    assert models.error(first, second) < 1e-5


@pytest.mark.parametrize(
    ("habit", "bos", "count"), [(1, None, 1), (1, True, 1), (1, False, 0), (0, None, 0), (0, True, 1)]
)
def test_bos_follows_the_tokenizer_unless_told(habit, bos, count, tmp_path):
    run = extract(
        model(), tokenizer=models.tokenizer(habit), out=tmp_path / "s", sample=3, bos=bos, predict=False
    ).run()
    assert [ids.count(0) for ids in models.token_ids(run).values()] == [count] * 3
    first = run.activations("resid_pre", 0, at="num1").index
    assert first["token"].cast(pl.Int64).equals(first["a"]) and run.manifest.task.bos == bool(count)
    assert run.examples["correct"].null_count() == 3


def test_a_span_maps_to_its_last_token_despite_odd_offsets():
    offsets = token_spans(
        [(0, 1), (2, 2), (2, 3), (2, 3), (4, 7), (8, 8)]
    )  # a, a space, 2 bytes, a word, a space
    assert [last_token(offsets, span) for span in [(0, 1), (0, 2), (2, 3), (5, 6), (4, 8)]] == [0, 1, 3, 4, 5]
