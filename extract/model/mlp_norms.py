"""The norm before an MLP, as a gain and a shift."""

import numpy as np
import torch

from ...schemas.manifest import ReadoutInfo
from ...system.errors import ModelError
from .adapters import Adapter
from .devices import to_device


def mlp_norm(adapter: Adapter, layer: int, like: ReadoutInfo) -> tuple[np.ndarray, np.ndarray] | None:
    """They are fitted to what the module gives, since families store them in different ways."""
    block, names = adapter.blocks[layer], adapter.layouts[layer].mlp
    unknown = ModelError(f"The norm before the MLP of this {adapter.family} model is not of a known form.")
    if adapter.watched or "mlp" not in names:
        raise unknown
    if not (before := names[: names.index("mlp")]):
        return None
    given = np.random.default_rng(0).normal(0.5, 1, (64, adapter.width)).astype(np.float32)
    values = to_device(given, next(block.parameters()).device)
    with torch.no_grad():
        for name in before:
            values = block.get_submodule(name)(values)
    found, units = values.float().cpu().numpy(), given - given.mean(1, keepdims=True) * (like.norm == "layer")
    units /= np.sqrt(np.square(units).mean(1, keepdims=True) + like.eps)
    gain = ((units - units.mean(0)) * found).mean(0) / units.var(0)
    shift = (found - gain * units).mean(0)
    if np.abs(gain * units + shift - found).max() > 1e-3 * np.abs(found).max():
        raise unknown
    return gain.astype(np.float32), shift.astype(np.float32)
