"""What fits on a device, and what happens when memory runs out, by the stand-in's counts."""

import gc

import numpy as np
import pytest
import torch

from midstream.extract import extract, load_model
from midstream.extract.engine import editor, subspaces
from midstream.extract.model import precision
from midstream.intervene import align, erase, patch, run_edits
from midstream.schemas import Edit, ModelError
from midstream.studies import evidence
from support import models, scale_model, stand_in
from support.stand_in import apart, state
from support.toys import hand_built

SCALE = 16
DEEP = dict(num_hidden_layers=8)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("tokens", [128, 16_384])
@apart
def test_an_8b_llamas_checks_need_no_more_memory_than_its_least_extraction(tokens, tmp_path):
    length = tokens // SCALE
    options = dict(prompts=scale_model.prompts(length, 2), batch_tokens=length, out=tmp_path / "s")
    found = scale_model.peaks(scale_model.llama(SCALE), SCALE, **options)
    assert found["checks"] <= 1.1 * found["extraction"], found


def deep_run(folder, length, **changes):
    """A bfloat16 model on the device, and a run of two prompts with other answers."""
    loaded = load_model(scale_model.llama(SCALE, **DEEP | changes), tokenizer=models.tokenizer())
    prompts = {"prompt": scale_model.prompts(length, 2), "answer": ["two", "ten"]}
    options = dict(prompts=prompts, answer_column="answer", at="last", layers=0, predict=False)
    return loaded, extract(loaded, out=folder / "s", **options).run()


def plain_backward_peak(model, length):
    """Of plain transformers in the model's own dtype, on one prompt."""
    stream = model.model.embed_tokens(torch.arange(length, device="xg:0")[None]).requires_grad_()
    with stand_in.peak() as peak:
        model(inputs_embeds=stream, use_cache=False, logits_to_keep=1).logits.sum().backward()
    return peak[0]


@apart
def test_gradients_are_in_float32_wherever_those_in_bfloat16_would_fit(tmp_path):
    loaded, run = deep_run(tmp_path, 200)
    options = dict(source=0, target=1, sites="resid_pre", layers=0, method="gradient", top=0, model=loaded)
    with stand_in.peak() as roomy:
        expected = patch(run, **options).table["effect"].to_numpy()
    state.limit = plain_backward_peak(loaded.model, 200)
    assert state.limit < roomy[0] / 2
    found = patch(run, recompute=True, **options).table["effect"].to_numpy()
    assert models.error(found, expected) < 1e-4


@apart
def test_a_float32_copy_of_the_weights_gives_way_to_a_prompt(tmp_path):
    loaded, run = deep_run(tmp_path, 1500, num_hidden_layers=1, vocab_size=2000)
    variants = [(0, [Edit(site="resid_pre", layer=0, at="last", operation="add", values=np.ones(256))])]
    with stand_in.peak() as roomy:
        expected = run_edits(run, variants, model=loaded).values
    state.limit = roomy[0] - 2 * sum(weight.numel() for weight in loaded.model.parameters())
    assert models.error(run_edits(run, variants, model=loaded).values, expected) < 1e-5


@apart
def test_each_device_decides_on_its_own_copy_and_gradients_cross_them(llama, tmp_path):
    loaded = load_model(llama, dtype="bfloat16", device_map="auto")
    run = extract(loaded, sample=20, out=tmp_path / "s").run()
    source, target = run.examples.unique("answer", maintain_order=True)["example_id"][:2]
    options = dict(source=source, target=target, at="last", method="gradient", top=0, recompute=True)
    expected = patch(run, device="cpu", **options).table["effect"].to_numpy()
    precision.free_bytes = lambda device: 2**30 * device.index
    with editor.Editor(run, model=loaded):
        copied = {
            each.device.index: type(each) is torch.nn.Parameter
            for each in loaded.model.parameters()
            if each.ndim > 1
        }
    assert copied == {0: False, 1: True}
    assert models.error(patch(run, model=loaded, **options).table["effect"].to_numpy(), expected) < 1e-4


@apart
def test_training_in_less_memory_takes_the_same_steps(tmp_path):
    loaded = load_model(models.build(intermediate_size=1024).to("xg:0"), tokenizer=models.tokenizer())
    run = extract(loaded, sample=150, out=tmp_path / "s", predict=False).run()
    options = dict(target="intermediate", at="op1", layers=0, steps=2, sample=10, model=loaded)
    train, seen = subspaces.SubspaceTrainer.train, {}

    def measured(trainer, *args):
        with stand_in.peak() as peak:
            found = train(trainer, *args)
        seen.update(peak=peak[0], at_once=trainer.at_once)
        return found

    subspaces.SubspaceTrainer.train = measured
    expected = align(run, **options)["align_losses"]["loss"]
    gc.collect()
    state.limit = state.used[0] + (seen["peak"] - state.used[0]) / 3
    found = align(run, recompute=True, **options)["align_losses"]["loss"]
    assert seen["at_once"] < subspaces.BATCH
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@apart
def test_an_extraction_that_runs_out_of_memory_goes_on_with_less(tmp_path):
    folder = models.save(tmp_path / "wide", intermediate_size=2**13)
    options = dict(sample=300, batch_tokens=4096, layers=0)
    with stand_in.peak() as roomy:
        expected = extract(folder, out=tmp_path / "roomy", **options).run()
    state.limit = roomy[0] / 2
    found = extract(folder, out=tmp_path / "s", **options).run()
    assert found.examples["prediction"].equals(expected.examples["prediction"])
    assert models.error(*(run.activations("resid_post", 0).values for run in (found, expected))) < 1e-5


@apart
def test_a_model_that_does_not_fit_is_an_error_and_no_finding(llama, tmp_path):
    run = extract(llama, sample=150, out=tmp_path / "s", device="cpu").run()
    state.limit = 50_000
    for command in (evidence, erase):
        with pytest.raises(ModelError, match="Out of memory in loading llama"):
            command(run, target="intermediate", layers=1, sites="resid_post", sample=10)
    assert set(run.store.sql("select kind from analyses")["kind"]) == {"probe"}


@pytest.mark.parametrize("step", ["SubspaceTrainer._share", "SubspaceTrainer._advance"])
def test_a_verdict_that_memory_cut_short_is_not_saved(step, tmp_path, monkeypatch):
    model = hand_built("ignores")
    run = extract(model, out=tmp_path / "s", task="regression", sample=60).run()

    def short(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(f"midstream.extract.engine.subspaces.{step}", short)
    with pytest.raises(ModelError, match="Out of memory"):
        evidence(run, target="w", where="context < 4", sample=10, model=model)
    assert not list(tmp_path.glob("s/analyses/evidence-*"))
    assert list(tmp_path.glob("s/.work/evidence-*/*")), "its finished batches are kept"
