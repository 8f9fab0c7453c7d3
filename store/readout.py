"""From the stream to logits, with no model."""

from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load, save

from ..schemas.manifest import ReadoutInfo
from ..system.errors import InputError
from .disk.floats import as_float32


@dataclass(frozen=True)
class Readout:
    """The final norm and the unembedding. Calling it gives logits."""

    info: ReadoutInfo
    tensors: dict[str, np.ndarray]
    """`unembedding` (vocabulary, width), and those of `norm_weight`, `norm_bias` and `bias` that exist."""

    @classmethod
    def from_bytes(cls, info: ReadoutInfo, data: bytes) -> "Readout":
        return cls(info, {name: as_float32(values) for name, values in load(data).items()})

    def to_bytes(self) -> bytes:
        return save(self.tensors)

    @property
    def n_tokens(self) -> int:
        return len(self.tensors["unembedding"])

    def __call__(self, values: np.ndarray, *, norm: bool = True) -> np.ndarray:
        """Logits (…, vocabulary) for vectors (…, width). `norm=False` leaves out the final norm."""
        return self.logits(self.normalise(values, norm=norm))

    def normalise(self, values: np.ndarray, *, norm: bool = True) -> np.ndarray:
        values = np.asarray(values, np.float32)
        width = self.tensors["unembedding"].shape[1]
        if values.shape[-1:] != (width,):
            raise InputError(f"The readout takes vectors of width {width}, not an array of {values.shape}.")
        if not norm or self.info.norm == "none":
            return values
        if self.info.norm == "layer":
            values = values - values.mean(-1, keepdims=True)
        values = values / np.sqrt(np.square(values).mean(-1, keepdims=True) + np.float32(self.info.eps))
        return values * self.tensors.get("norm_weight", 1) + self.tensors.get("norm_bias", 0)

    def logits(self, normalised: np.ndarray, tokens: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The logits of some tokens, or of all."""
        logits = normalised @ as_float32(self.tensors["unembedding"][tokens]).T
        if "bias" in self.tensors:
            logits += self.tensors["bias"][tokens]
        if self.info.scale != 1:
            logits *= self.info.scale
        if cap := self.info.soft_cap:
            logits = cap * np.tanh(logits / cap)
        return logits
