"""From the stream to logits, with no model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save_file

from ..schemas.manifest import ReadoutInfo
from ..system.errors import InputError
from .disk.floats import as_float32
from .disk.tensors import as_a_plain_write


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

    def write(self, path: Path) -> None:
        with as_a_plain_write(path):
            save_file(self.tensors, path)

    @property
    def n_tokens(self) -> int:
        return len(self.tensors["unembedding"])

    @property
    def width(self) -> int:
        return self.tensors["unembedding"].shape[1]

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The unembedding's mean, and each token's squared length."""
        unembedding = as_float32(self.tensors["unembedding"])
        return unembedding.mean(0), np.vecdot(unembedding, unembedding)

    def __call__(self, values: np.ndarray, *, norm: bool = True) -> np.ndarray:
        """Logits (…, vocabulary) for vectors (…, width). `norm=False` leaves out the final norm."""
        return self.logits(self.normalise(values, norm=norm))

    def normalise(self, values: np.ndarray, *, norm: bool = True) -> np.ndarray:
        values = np.asarray(values, np.float32)
        if values.shape[-1:] != (self.width,):
            raise InputError(
                f"The readout takes vectors of width {self.width}, not an array of {values.shape}."
            )
        if not norm or self.info.norm == "none":
            return values
        unit = self._centred(values) / self.size(values)
        return unit * self.tensors.get("norm_weight", 1) + self.tensors.get("norm_bias", 0)

    def directions(self, final_nd: np.ndarray, tokens_n: np.ndarray) -> np.ndarray:
        """(n, width): what any part of a final stream adds to its token's logit is its product with this.

        The norm's scale is that of the whole stream. Biases and a soft cap are left out.
        """
        return self.token_directions(tokens_n) / self.size(final_nd)

    def token_directions(self, tokens_n: np.ndarray) -> np.ndarray:
        """The same, before the norm's scale."""
        directions = as_float32(self.tensors["unembedding"][tokens_n]) * np.float32(self.info.scale)
        if self.info.norm == "none":
            return directions
        return self._centred(directions * self.tensors.get("norm_weight", 1))

    def backward(self, values: np.ndarray, logits: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """From a measure's gradient in the `logits` of some values, its gradient in those values."""
        if cap := self.info.soft_cap:
            slopes = slopes * (1 - np.square(logits / cap))
        slopes = slopes @ as_float32(self.tensors["unembedding"]) * np.float32(self.info.scale)
        if self.info.norm == "none":
            return slopes
        size = self.size(values)
        unit, slopes = self._centred(values) / size, slopes * self.tensors.get("norm_weight", 1)
        return self._centred(slopes - unit * (slopes * unit).mean(-1, keepdims=True)) / size

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - values.mean(-1, keepdims=True) if self.info.norm == "layer" else values

    def size(self, values: np.ndarray) -> np.ndarray:
        """(…, 1): what the final norm divides each vector by."""
        if self.info.norm == "none":
            return np.ones_like(values[..., :1])
        return np.sqrt(np.square(self._centred(values)).mean(-1, keepdims=True) + np.float32(self.info.eps))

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
