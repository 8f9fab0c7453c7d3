import re

import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from midstream.extract import extract
from midstream.schemas import ModelError
from support import models


@pytest.mark.parametrize("family", models.CONFIGS)
def test_every_site_and_the_readout_equal_plain_transformers(family, tmp_path):
    folder = models.save(tmp_path / "model", family)
    run = extract(folder, out=tmp_path / "s.zarr", sample=12, shots=1, part_rows=50).run()
    assert run.manifest.shared == (family not in models.UNPACKED)
    assert run.manifest.layout.n_rows < run.manifest.layout.n_tokens / 2
    model = models.load(folder)
    models.assert_matches_plain(run, model)
    assert_answers_match_plain(run, model, models.tokenizer())


@pytest.mark.parametrize("name", [models.SMOL, models.GPT2])
def test_real_models_equal_plain_transformers(name, tmp_path):
    run = extract(name, out=tmp_path / "s.zarr", sample=6, dtype="float32").run()
    assert run.manifest.shared and len(run.manifest.model.revision) == 40
    model, tokenizer = models.load(name), AutoTokenizer.from_pretrained(name)
    assert list(models.token_ids(run).values()) == tokenizer(run.examples["prompt"].to_list())["input_ids"]
    models.assert_matches_plain(run, model)
    assert_answers_match_plain(run, model, tokenizer)
    operators = run.activations("resid_pre", 0, at="op2").index
    assert operators["token"].str.strip_chars().to_list() == operators["operator2"].to_list()


@torch.no_grad()
def assert_answers_match_plain(run, model, tokenizer):
    for row in run.examples.head(6).iter_rows(named=True):
        prompt = tokenizer(row["prompt"])["input_ids"]
        whole = tokenizer(row["prompt"].rstrip() + f" {row['answer']}")["input_ids"]
        logprobs = model(torch.tensor([whole])).logits[0].log_softmax(-1)
        expected = sum(logprobs[i - 1, whole[i]].item() for i in range(len(prompt), len(whole)))
        assert row["answer_logprob"] == pytest.approx(expected, abs=1e-3)
        ids = list(prompt)
        while len(ids) < len(prompt) + 12 and len(tokenizer.decode(ids[len(prompt) :])) < 5:
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        text = tokenizer.decode(ids[len(prompt) :]).lstrip(" ")
        assert text.startswith(row["prediction"].split("\ufffd")[0][:2])
        if number := re.match(r"(\d+)(\s|\.\s)", text):
            assert (row["prediction"], row["correct"]) == (number[1], int(number[1]) == row["answer"])


def test_bfloat16_is_stored_exactly_even_beyond_float16s_range(tmp_path):
    model = models.build().to(torch.bfloat16)
    model.model.embed_tokens.weight.data *= 1e6
    run = extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=5).run()
    first = run.activations("resid_pre", 0)
    expected = model.model.embed_tokens.weight.detach().float().numpy()[first.index["token_id"]]
    assert np.array_equal(first.values, expected) and np.abs(expected).max() > 65_504
    assert run.tokens.select(pl.col("row_id").n_unique()).item() == run.manifest.layout.n_rows


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("bert", {}, "an encoder"),
        ("t5", {}, "encoder-decoder"),
        ("mamba", {}, "state-space"),
        ("opt", {"do_layer_norm_before": False}, "OPT-350m"),
        ("vit", {}, "not a causal"),
    ],
)
def test_other_kinds_of_model_are_refused_by_name(family, changes, words, tmp_path):
    AutoConfig.for_model(family, **changes).save_pretrained(tmp_path / "model")
    with pytest.raises(ModelError, match=f"{family}.*{words}"):
        extract(tmp_path / "model", out=tmp_path / "s.zarr")
    assert not (tmp_path / "s.zarr").exists()
