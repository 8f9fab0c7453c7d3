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
    """`unembedding` (vocabulary, width), and those of `norm_weight`, `norm_bias` and `bias` that exist.

    A run that stores heads or neurons also has their projections here, under names with a dot.
    """

    @classmethod
    def from_bytes(cls, info: ReadoutInfo, data: bytes) -> "Readout":
        """Projections are widened only when they are used."""
        return cls(
            info, {name: each if "." in name else as_float32(each) for name, each in load(data).items()}
        )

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
        values = self._centred(values)
        return values / self._size(values) * self.tensors.get("norm_weight", 1) + self.tensors.get(
            "norm_bias", 0
        )

    def directions(self, final_nd: np.ndarray, tokens_n: np.ndarray) -> np.ndarray:
        """(n, width): what any part of a final stream adds to its token's logit is its product with this.

        The norm's scale is that of the whole stream. Biases and a soft cap are left out.
        """
        directions = as_float32(self.tensors["unembedding"][tokens_n]) * np.float32(self.info.scale)
        if self.info.norm == "none":
            return directions
        return self._centred(directions * self.tensors.get("norm_weight", 1)) / self._size(
            self._centred(final_nd)
        )

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - values.mean(-1, keepdims=True) if self.info.norm == "layer" else values

    def _size(self, centred: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(centred).mean(-1, keepdims=True) + np.float32(self.info.eps))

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
