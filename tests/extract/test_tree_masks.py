"""Attention by blocks of a tree equals attention under the whole mask, and plain passes."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from midstream.extract import extract
from midstream.extract.model import tree_masks
from support import models


def random_tree(rng, size):
    visible, path = torch.eye(size, dtype=torch.bool), []
    for slot in range(size):
        path = [*path[: rng.integers(1, 12)], slot]
        visible[slot, path] = True
    return visible


@pytest.mark.parametrize("size, cached", [(128, 0), (201, 0), (333, 100)])
def test_values_and_gradients_are_those_under_the_whole_mask(size, cached):
    torch.manual_seed(size)
    visible = random_tree(np.random.default_rng(size), size)[cached:]
    mask = tree_masks.additive_mask(visible, torch.float32)
    assert isinstance(mask, tree_masks.TreeMask) and type(mask + 1) is torch.Tensor
    assert torch.equal(mask[0, 0] == 0, visible)
    for lines, shared_heads in ((1, 4), (1, 2), (2, 4)):
        shapes = (4, size - cached, 8), (shared_heads, size, 8), (shared_heads, size, 6)
        states = [torch.randn(lines, *shape, requires_grad=True) for shape in shapes]
        found, expected = (attend(*states, each, scale=0.2, enable_gqa=True) for each in (mask, visible))
        torch.testing.assert_close(found, expected)
        gradients = (torch.autograd.grad(each.sin().sum(), states) for each in (found, expected))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "mistral", "gemma3_text", "gpt_neox", "opt"])
def test_a_large_tree_of_short_prompts_equals_plain_passes(family, tmp_path, monkeypatch):
    calls, real = [], tree_masks._attend
    monkeypatch.setattr(
        tree_masks, "_attend", lambda *args, **options: calls.append(1) or real(*args, **options)
    )
    model = models.build(family)
    model.set_attn_implementation("sdpa")
    prompts = [f"{a}x{b} or {a}?" for a, b in itertools.product("12345", repeat=2)]
    store = extract(model, tokenizer=models.tokenizer(), prompts=prompts, out=tmp_path / "s", predict=False)
    assert calls
    models.assert_matches_plain(store.run(), models.build(family))
