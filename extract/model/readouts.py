"""Copying a model's readout out of it."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ...schemas.manifest import ReadoutInfo
from ...store.readout import Readout
from .adapters import Adapter
from .families import logit_adjustments
from .precision import upcast


def as_numpy(tensor: Tensor) -> np.ndarray:
    """Without a copy or a change of value: bfloat16 comes as its bits, in uint16."""
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def copy_readout(adapter: Adapter) -> Readout:
    """Families spell their norms in many ways, so the kind of norm is told from what it does."""
    head, norm = adapter.head, adapter.norm
    tensors = {"unembedding": as_numpy(head.weight.contiguous())}
    if getattr(head, "bias", None) is not None:
        tensors["bias"] = as_numpy(head.bias.float())
    adjustments = logit_adjustments(adapter.config)
    if norm is None:
        return Readout(ReadoutInfo(norm="none", **adjustments), tensors)

    eps = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
    if bias is not None:
        tensors["norm_bias"] = as_numpy(bias.float())
    gain = np.ones(adapter.width, np.float32) if weight is None else as_numpy(weight.float())
    probe = np.random.default_rng(0).normal(1, 1, (1, 4, adapter.width)).astype(np.float32)
    with upcast(norm.parameters()):
        expected = as_numpy(
            norm(torch.from_numpy(probe).to(adapter.device if weight is None else weight.device))
        )
    guesses = [
        Readout(ReadoutInfo(norm=kind, eps=eps, **adjustments), tensors | {"norm_weight": gain + offset})
        for kind, offset in itertools.product(("rms", "layer"), (0, 1))  # Gemma's gain is 1 + w
    ]
    return min(guesses, key=lambda guess: float(np.abs(guess.normalise(probe) - expected).max()))
