"""Weights that are converted as they are used, against a float32 copy of the model."""

import copy

import pytest
import torch

from midstream.extract.model import precision
from midstream.extract.model.widened import Widened
from support import models
from support.shrinking import tiny_model

IDS = torch.arange(5, 25).view(2, 10)


def logits_and_slope(model):
    seen = []
    with model.get_input_embeddings().register_forward_hook(
        lambda _, a, out: seen.append(out.requires_grad_())
    ):
        logits = model(IDS, use_cache=False).logits
    return logits.detach().numpy(), torch.autograd.grad(logits[:, -1, 7].sum(), seen)[0].numpy()


@pytest.mark.parametrize("family", [*models.CONFIGS, "llama4_text", "gpt_oss", "lfm2"])
def test_logits_and_gradients_are_those_of_a_copy(family, monkeypatch):
    monkeypatch.setattr(precision, "LEAST_PIECE", 1)
    model = models.build(family) if family in models.CONFIGS else tiny_model(family)
    before = list(model.bfloat16().requires_grad_(False).parameters())
    expected = logits_and_slope(copy.deepcopy(model).float())
    with precision.in_float32(model, lambda _: 0):
        assert all(isinstance(weight, Widened) for weight in model.parameters() if weight.ndim > 1)
        found = logits_and_slope(model)
    assert max(map(models.error, found, expected)) < 1e-4
    assert all(a is b and a.dtype == torch.bfloat16 for a, b in zip(model.parameters(), before, strict=True))
