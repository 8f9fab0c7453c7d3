"""What an autoencoder or a transcoder computes, whichever library saved it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.sparse import csr_array, vstack
from torch import Tensor

from ...store.disk.tensors import as_a_plain_write

BLOCK_VALUES = 2**23


class Rule(BaseModel):
    activation: Literal["relu", "topk", "abstopk", "groupmax"]
    """A ReLU with a `threshold` is a JumpReLU, and one with a `gate` is gated."""
    k: int = 0
    transcodes: bool = False
    center: bool = False
    """Whether it knows the stream only without each vector's mean."""
    mlp_norm: Literal["none", "layer", "rms"] = "none"
    """The model's own norm, between the stored site and what it reads."""
    eps: float = 0.0
    own_norm: Literal["none", "constant_norm_rescale", "layer_norm"] = "none"


@dataclass(frozen=True)
class Autoencoder:
    rule: Rule
    tensors: dict[str, Tensor]
    """`encoder` (width, features), `decoder` (features, width), their `encoder_bias` and `decoder_bias`, and any of:

    `input_bias`, which is subtracted; `threshold`; `rescale`, for each feature; `gate` and `gate_bias`;
    `skip` (width, width); and the `gain` and `shift` of the model's norm.
    """

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "pt") as file:
            return cls(Rule.model_validate_json(file.metadata()["rule"]), load_file(path))

    def save(self, path: Path) -> None:
        tensors = {name: each.contiguous() for name, each in self.tensors.items()}
        with as_a_plain_write(path):
            save_file(tensors, path, {"rule": self.rule.model_dump_json()})

    def changed(self, **rule: Any) -> Self:
        return replace(self, rule=self.rule.model_copy(update=rule))

    @property
    def width(self) -> int:
        return len(self.tensors["encoder"])

    @property
    def count(self) -> int:
        return len(self.decoder)

    @property
    def decoder(self) -> np.ndarray:
        return self.tensors["decoder"].numpy()

    def encode(self, values: np.ndarray) -> csr_array:
        """(n, features), from a site's values."""
        step = max(BLOCK_VALUES // self.count, 256)
        blocks = [self._encode(values[start : start + step]) for start in range(0, len(values), step)]
        return csr_array(vstack(blocks, "csr")) if blocks else csr_array((0, self.count), dtype=np.float32)

    def scales(self, values: np.ndarray) -> np.ndarray:
        """(n, 1): a change of features moves the site by this many times their decoder's rows."""
        return self._inputs(values)[1].numpy()

    def errors(self, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """What its output lacks of `wanted`."""
        inputs, scale, offset = self._inputs(values)
        output = self.encode(values) @ self.decoder + self.tensors["decoder_bias"].numpy()
        output = output * scale.numpy() + offset.numpy()
        if "skip" in self.tensors:
            output += (inputs @ self.tensors["skip"]).numpy()
        return wanted - wanted.mean(1, keepdims=True) * self.rule.center - output

    def _inputs(self, values: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """What the encoder is given; and the scale and offset that take the decoder's output back."""
        rule, inputs = self.rule, torch.from_numpy(np.require(values, np.float32, ["C", "W"]))
        if rule.mlp_norm == "layer" or (rule.center and rule.mlp_norm == "none"):
            inputs = inputs - inputs.mean(1, keepdim=True)
        if rule.mlp_norm != "none":
            inputs = inputs / (inputs.square().mean(1, keepdim=True) + rule.eps).sqrt()
        if "gain" in self.tensors:
            inputs = inputs * self.tensors["gain"] + self.tensors["shift"]
        scale, offset = plain = torch.ones(len(inputs), 1), torch.zeros(len(inputs), 1)
        if rule.own_norm == "constant_norm_rescale":
            scale = inputs.norm(dim=1, keepdim=True) / self.width**0.5
            inputs = inputs / scale.masked_fill(scale == 0, 1)
        elif rule.own_norm == "layer_norm":
            offset, scale = inputs.mean(1, keepdim=True), inputs.std(1, keepdim=True)
            inputs = (inputs - offset) / (scale + 1e-5)
        return (inputs, *plain) if rule.transcodes else (inputs, scale, offset)

    def _encode(self, values: np.ndarray) -> csr_array:
        rule, tensors, inputs = self.rule, self.tensors, self._inputs(values)[0]
        inputs = inputs - tensors["input_bias"] if "input_bias" in tensors else inputs
        scores = (inputs @ tensors["encoder"]).add_(tensors["encoder_bias"])
        if "rescale" in tensors:
            scores *= tensors["rescale"]
        if "gate" in tensors:
            scores.masked_fill_(inputs @ tensors["gate"] <= -tensors["gate_bias"], 0)
        if rule.activation == "relu":
            least = tensors["threshold"].clamp(min=0).numpy() if "threshold" in tensors else 0
            places = np.flatnonzero(scores.numpy() > least)
            ends = np.searchsorted(places, self.count * np.arange(len(scores) + 1))
            return _sparse(scores.numpy().ravel()[places], places % self.count, ends, self.count)
        if rule.activation == "groupmax":
            size = self.count // rule.k
            chosen = scores.unflatten(1, (rule.k, size)).argmax(2) + size * torch.arange(rule.k)
        else:
            sizes = scores.abs() if rule.activation == "abstopk" else scores
            chosen = sizes.topk(rule.k, sorted=False).indices.sort().values
        own = scores.gather(1, chosen)
        kept = (own != 0 if rule.activation == "abstopk" else own > 0).numpy()
        return _sparse(
            own.numpy()[kept], chosen.numpy()[kept], np.append(0, kept.sum(1).cumsum()), self.count
        )


def _sparse(values: np.ndarray, features: np.ndarray, ends: np.ndarray, count: int) -> csr_array:
    return csr_array((values, features.astype(np.int32), ends.astype(np.int32)), (len(ends) - 1, count))
