"""Each self-check is shown a planted fault."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from midstream.extract import extract
from midstream.extract.engine import batches, hooks
from midstream.extract.model import families, readouts
from midstream.extract.model import self_checks as checks
from midstream.schemas import ModelError
from support import models


def test_a_sound_model_records_small_errors(pristine):
    from midstream.store import open_store

    errors = open_store(pristine).run().manifest.checks
    assert set(errors) == {"mlp", "readout", "causal", "sharing"} and max(errors.values()) < 1e-4


@pytest.mark.parametrize("fault", ["positions", "mask", "window"])
def test_wrong_sharing_falls_back_to_plain_batches(fault, tmp_path, monkeypatch, capsys):
    real = batches.TreeBatch._mask
    if fault == "positions":
        call = batches.TreeBatch._call
        monkeypatch.setattr(batches.TreeBatch, "_call", lambda *a, position_ids=None, **k: call(*a, **k))
    elif fault == "mask":
        monkeypatch.setattr(
            batches.TreeBatch,
            "_mask",
            lambda self, sees, at: real(self, np.tri(*sees.shape, sees.shape[1], bool), at),
        )
    else:
        monkeypatch.setattr(batches, "sliding_window", lambda config: None)
    folder = models.save(tmp_path / "model", "gemma2")
    run = extract(folder, out=tmp_path / "s.zarr", sample=8, shots=1).run()
    assert not run.manifest.shared and run.manifest.checks["sharing"] > 1e-3
    assert "plain batches" in capsys.readouterr().err
    models.assert_matches_plain(run, models.load(folder))


def test_a_wrong_resid_mid_is_refused(llama, tmp_path, monkeypatch):
    real = hooks._Tap._middle
    monkeypatch.setattr(
        hooks._Tap, "_middle", lambda self, module, args: real(self, module, (self.streams[0],))
    )
    with pytest.raises(ModelError, match="resid_mid sent through the MLP"):
        extract(llama, out=tmp_path / "s.zarr", sample=4)
    assert not (tmp_path / "s.zarr").exists()


def test_a_sequential_block_taken_for_parallel_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "llama", replace(families.LLAMA, attention="self_attn"))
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
    monkeypatch.setattr(checks, "SPARE_BYTES", spare)
    model = models.build().to(torch.bfloat16).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    run = extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=4).run()
    assert max(run.manifest.checks.values()) < 1e-4 and run.manifest.settings.dtype == "bfloat16"
    for name, value in model.state_dict().items():
        assert value.dtype == torch.bfloat16 and torch.equal(value, before[name])
    for module in model.modules():
        assert module.training and "forward" not in module.__dict__
        assert not module._forward_hooks and not module._forward_pre_hooks


def test_non_finite_activations_name_the_layer(tmp_path):
    model = models.build().half()
    model.model.layers[1].mlp.down_proj.weight.data *= 5e4
    with pytest.raises(ModelError, match=r"non-finite.*float16.*resid_post of layer 1.*bfloat16"):
        extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s.zarr", sample=4)
