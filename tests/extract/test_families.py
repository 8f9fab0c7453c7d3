import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from midstream.extract import extract
from midstream.schemas import ModelError
from midstream.schemas.examples import Example, Verdict
from midstream.tasks.arithmetic import Arithmetic
from support import models
from support.cases import usually

SOME = ["llama", "gpt2", "gpt_neox", "mistral", "gemma2", "olmo2", "opt", "bloom"]


@pytest.mark.parametrize("family", models.CONFIGS)
def test_every_site_and_the_readout_equal_plain_transformers(family, tmp_path):
    folder = models.save(tmp_path / "model", family)
    run = extract(folder, out=tmp_path / "s.zarr", sample=12, shots=1, part_rows=50).run()
    assert run.manifest.shared == (family not in models.UNPACKED)
    assert run.manifest.layout.n_rows < run.manifest.layout.n_tokens / 2
    model = models.load(folder)
    models.assert_matches_plain(run, model)
    assert_answers_match_plain(run, model, models.tokenizer())


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", [models.SMOL, models.GPT2])
def test_real_models_equal_plain_transformers(name, tmp_path):
    run = extract(name, out=tmp_path / "s.zarr", sample=3, dtype="float32").run()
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
        while len(ids) < len(prompt) + 12 and ids[-1] != tokenizer.eos_token_id:
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        new = [token for token in ids[len(prompt) :] if token != tokenizer.eos_token_id]
        assert (row["prediction"], row["correct"]) == first_answer(tokenizer, new, row["answer"])


def first_answer(tokenizer, tokens, answer):
    """What the task makes of plain transformers' greedy tokens, given one more of them until it is sure."""
    allowed = Arithmetic.max_new_tokens + len(str(answer))
    for count in range(min(len(tokens), 1), len(tokens) + 1):
        ended = count in (len(tokens), allowed)
        if verdict := Arithmetic.judge(str(answer), tokenizer.decode(tokens[:count]), ended):
            return verdict.prediction, verdict.correct


@pytest.mark.parametrize(
    "family",
    usually(SOME, models.CONFIGS),
)
@pytest.mark.slow
def test_stored_halves_and_long_answers_equal_plain_transformers(family, tmp_path, monkeypatch):
    """A random model's answer mostly ends at its first token, so here each is made to run for eight."""

    def judge(answer, text, ended):
        return Verdict(text, None) if ended else None

    monkeypatch.setattr(Arithmetic, "judge", staticmethod(judge))
    monkeypatch.setattr(Arithmetic, "example", lambda _, labels, __: Example(f"{labels['expression']} ="))
    model, tokenizer = models.build(family), models.tokenizer()
    run = extract(model, tokenizer=tokenizer, out=tmp_path / "s", sample=4, sites="attn_out,mlp_out").run()
    for example, ids in models.token_ids(run).items():
        plain = models.plain_sites(model, ids)[0]
        for site in run.manifest.sites:
            assert (
                models.error(run.activations(*site, where=f"example_id = {example}").values, plain[site])
                < 1e-4
            )
        new = []
        with torch.no_grad():
            while len(new) < 8 and tokenizer.eos_token_id not in new:
                new.append(model(torch.tensor([ids + new]), use_cache=False).logits[0, -1].argmax().item())
        expected = tokenizer.decode([token for token in new if token != tokenizer.eos_token_id])
        assert run.examples.filter(example_id=example)["prediction"].item() == expected
    assert len(run.manifest.sites) == 6 and run.examples["prediction"].str.len_chars().max() >= 6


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
