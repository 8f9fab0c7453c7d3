"""Each self-check is shown a planted fault."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from midstream.extract import extract
from midstream.extract.engine import batches, hooks
from midstream.extract.model import families, precision, readouts
from midstream.extract.model.adapters import TextAdapter
from midstream.schemas import ModelError
from support import models


def test_a_sound_model_records_small_errors(pristine):
    from midstream.store import open_store

    errors = open_store(pristine).run().manifest.checks
    assert (
        set(errors) == {"mlp", "readout", "causal", "sharing", "halves", "decoding", "kernel"}
        and max(errors.values()) < 1e-4
    )


@pytest.mark.parametrize("fault", ["positions", "mask", "window"])
def test_wrong_sharing_falls_back_to_plain_batches(fault, tmp_path, monkeypatch, capsys):
    if fault == "positions":
        forward = TextAdapter.forward
        monkeypatch.setattr(TextAdapter, "forward", lambda *a, position_ids=None, **k: forward(*a, **k))
    elif fault == "mask":

        def sees_every_earlier_slot(self, queries, keys):
            return torch.tensor(np.where(keys <= queries[:, None], 0, -1e30), dtype=torch.float32)[None, None]

        monkeypatch.setattr(batches.TreeBatch, "_mask", sees_every_earlier_slot)
    else:
        monkeypatch.setattr(batches, "sliding_window", lambda config: None)
    folder = models.save(tmp_path / "model", "gemma2")
    run = extract(folder, out=tmp_path / "s.zarr", sample=8, shots=1).run()
    assert not run.manifest.shared and run.manifest.checks["sharing"] > 1e-3
    assert "plain batches" in capsys.readouterr().err
    models.assert_matches_plain(run, models.load(folder))


def test_a_wrong_resid_mid_is_refused(llama, tmp_path, monkeypatch):
    real = hooks._Tap._halfway
    monkeypatch.setattr(
        hooks._Tap, "_halfway", lambda self, visit, own: (real(self, visit, self.seen[self.pre]), own)[1]
    )
    with pytest.raises(ModelError, match="resid_mid sent through the MLP"):
        extract(llama, out=tmp_path / "s.zarr", sample=4)
    assert not (tmp_path / "s.zarr").exists()


def test_a_sequential_block_taken_for_parallel_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "llama", replace(families.LLAMA, parallel=True))
    with pytest.raises(ModelError, match="resid_mid sent through the MLP"):
        extract(llama, out=tmp_path / "s.zarr", sample=4)


@pytest.mark.parametrize("family", ["gemma2", "cohere"])
def test_a_readout_without_its_cap_or_scale_is_refused(family, tmp_path, monkeypatch):
    monkeypatch.setattr(readouts, "logit_adjustments", lambda config: {})
    with pytest.raises(ModelError, match="readout does not give"):
        extract(models.save(tmp_path / "model", family), out=tmp_path / "s.zarr", sample=4)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    model = models.build()
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: out + out.mean(1, keepdim=True))
    with pytest.raises(ModelError, match="depend on later tokens"):
        extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=4)


@pytest.mark.parametrize("spare", [0, 1e9])
def test_bfloat16_is_checked_in_float32_and_left_as_it_was(spare, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "SPARE_BYTES", spare)
    model = models.build().to(torch.bfloat16).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    run = extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=4).run()
    assert 2**-9 < run.manifest.checks.pop("rounding") < 0.05
    assert max(run.manifest.checks.values()) < 1e-4 and run.manifest.settings.dtype == "bfloat16"
    for name, value in model.state_dict().items():
        assert value.dtype == torch.bfloat16 and torch.equal(value, before[name])
    assert all(weight.requires_grad for weight in model.parameters())
    for module in model.modules():
        assert module.training and "forward" not in module.__dict__
        assert not module._forward_hooks and not module._forward_pre_hooks


def test_non_finite_activations_name_the_layer(tmp_path):
    model = models.build().half()
    model.model.layers[1].mlp.down_proj.weight.data *= 5e4
    with pytest.raises(ModelError, match=r"non-finite.*float16.*resid_post of layer 1.*bfloat16"):
        extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=4)


def test_a_module_that_is_not_what_attention_adds_is_never_stored_as_attn_out(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "gemma2", replace(families.SANDWICH, attention="self_attn"))
    folder = models.save(tmp_path / "model", "gemma2")
    with pytest.raises(ModelError, match="attn_out cannot be stored"):
        extract(folder, out=tmp_path / "s.zarr", sample=4, sites="attn_out")
    models.assert_matches_plain(extract(folder, out=tmp_path / "s.zarr", sample=4).run(), models.load(folder))


def test_a_wrong_cache_falls_back_to_running_the_whole_prompt(tmp_path, monkeypatch):
    folder = models.save(tmp_path / "model", "bloom")
    right = extract(folder, out=tmp_path / "right", sample=8).run()
    monkeypatch.setattr(batches, "rearrange", lambda *_: None)
    wrong = extract(folder, out=tmp_path / "wrong", sample=8).run()
    assert right.manifest.checks["decoding"] < 1e-4 and wrong.manifest.checks["decoding"] > 1e-3
    assert wrong.examples["prediction"].equals(right.examples["prediction"])
