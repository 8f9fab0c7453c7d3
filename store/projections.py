"""From heads or neurons to what they add to the stream, with no model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..schemas.sites import Site
from .disk.floats import as_float32

PROJECTED = {"z": "attn_out", "neurons": "mlp_out"}
"""The sites that a projection takes, and what it makes of each."""


@dataclass(frozen=True)
class Projection:
    """added = gain * (values @ weight + bias) / rms, where only a model that has `eps` divides by the rms."""

    weight: np.ndarray
    bias: np.ndarray
    gain: np.ndarray
    eps: np.ndarray | None = None

    @classmethod
    def of(cls, tensors: Mapping[str, np.ndarray], site: Site) -> "Projection":
        """From the tensors of a readout."""
        prefix = f"{site}."
        own = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
        return cls(**{name: as_float32(each) for name, each in own.items()})

    def tensors(self, site: Site) -> dict[str, np.ndarray]:
        return {f"{site}.{name}": each for name, each in vars(self).items() if each is not None}

    def __call__(self, values_nk: np.ndarray) -> np.ndarray:
        return (values_nk @ self.weight + self.bias) * self.gains(values_nk)

    def gains(self, values_nk: np.ndarray) -> np.ndarray:
        """(n, width). A norm scales every part of a sum alike, so the parts still add up."""
        if self.eps is None:
            return np.broadcast_to(self.gain, (len(values_nk), len(self.gain)))
        whole = values_nk @ self.weight + self.bias
        return self.gain / np.sqrt(np.square(whole).mean(-1, keepdims=True) + self.eps)

    def parts(self, values_nk: np.ndarray, count: int, chosen: slice) -> np.ndarray:
        """(n, chosen, width): what each of some heads adds, of `count`. The bias is no head's."""
        values_hnk = values_nk.reshape(len(values_nk), count, -1)[:, chosen].swapaxes(0, 1)
        weights = self.weight.reshape(count, values_hnk.shape[-1], -1)[chosen]
        return (values_hnk @ weights * self.gains(values_nk)).swapaxes(0, 1)

    def along(self, values_nk: np.ndarray, directions_nd: np.ndarray) -> np.ndarray:
        """(n, k): what each value adds along its sample's direction."""
        return values_nk * ((directions_nd * self.gains(values_nk)) @ self.weight.T)
