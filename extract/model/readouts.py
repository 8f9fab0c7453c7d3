"""Copying a model's readout out of it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...schemas.manifest import ReadoutInfo
from ...schemas.sites import Site
from ...store.projections import PROJECTED, Projection
from ...store.readout import Readout
from .adapters import Adapter
from .families import logit_adjustments
from .precision import in_float32
from .widened import as_stored

ROWS_AT_ONCE = 1024


def as_numpy(tensor: Tensor) -> np.ndarray:
    """Without a copy or a change of value: bfloat16 comes as its bits, in uint16."""
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def copy_projection(adapter: Adapter, site: Site) -> Projection:
    """That of `z` or `neurons`. A plain layer's weight keeps its dtype; an adapted one is told from what it does."""
    from transformers.pytorch_utils import Conv1D

    inside, layout = adapter.inside(site.layer), adapter.layouts[site.layer]
    scale = np.float32(layout.scale(adapter.blocks[site.layer], PROJECTED[site.name]))
    module: Any = inside.projections[site.name]
    size, device = adapter.inner.width(site.name), next(module.parameters()).device
    plain = isinstance(module, nn.Linear | Conv1D) and module.weight.numel() == size * adapter.width
    if plain and module.weight.is_floating_point():
        weight = as_stored(module.weight).cpu()
        weight = weight if isinstance(module, Conv1D) else weight.T
        bias = torch.zeros(adapter.width) if module.bias is None else module.bias.float()
    else:
        with in_float32(module):
            bias = module(torch.zeros(1, size, device=device))[0]
            units = torch.eye(size).split(ROWS_AT_ONCE)
            weight = torch.cat([(module(each.to(device)) - bias).cpu() for each in units])
    gain, eps = np.ones(adapter.width, np.float32), None
    if norm := inside.norms.get(site.name):
        like = _like_norm(adapter, norm, ("rms",), {}, {"unembedding": gain[None]})
        gain, eps = like.tensors["norm_weight"], np.array([like.info.eps], np.float32)
    return Projection(as_numpy(weight.contiguous()), as_numpy(bias), scale * gain, eps)


def copy_readout(adapter: Adapter, sites: Sequence[Site] = ()) -> Readout:
    """With the projections that a run of these sites needs."""
    head, norm = adapter.head, adapter.norm
    tensors = {"unembedding": as_numpy(head.weight.contiguous())}
    if getattr(head, "bias", None) is not None:
        tensors["bias"] = as_numpy(head.bias.float())
    for site in sites:
        if site.name in PROJECTED:
            tensors |= copy_projection(adapter, site).tensors(site)
    adjustments = logit_adjustments(adapter.config)
    if adapter.logit_scale and not math.isclose(
        adapter.logit_scale, adjustments.get("scale", 1), rel_tol=1e-4
    ):
        adjustments["scale"] = adapter.logit_scale
    if norm is None:
        return Readout(ReadoutInfo(norm="none", **adjustments), tensors)
    return _like_norm(adapter, norm, ("rms", "layer"), adjustments, tensors)


def _like_norm(
    adapter: Adapter,
    norm: Any,
    kinds: Sequence[Any],
    adjustments: dict[str, Any],
    tensors: dict[str, np.ndarray],
) -> Readout:
    """Families spell their norms in many ways, so the kind of norm is told from what it does."""
    eps = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
    if bias is not None:
        tensors["norm_bias"] = as_numpy(bias.float())
    gain = np.ones(adapter.width, np.float32) if weight is None else as_numpy(weight.float())
    probe = np.random.default_rng(0).normal(1, 1, (1, 4, adapter.width)).astype(np.float32)
    with in_float32(norm):
        expected = as_numpy(
            norm(torch.from_numpy(probe).to(adapter.device if weight is None else weight.device))
        )
    guesses = [
        Readout(ReadoutInfo(norm=kind, eps=eps, **adjustments), tensors | {"norm_weight": gain + offset})
        for kind, offset in itertools.product(kinds, (0, 1))  # Gemma's gain is 1 + w
    ]
    return min(guesses, key=lambda guess: float(np.abs(guess.normalise(probe) - expected).max()))
