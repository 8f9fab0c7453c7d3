"""The toy transformer: numbers in, numbers out, one head, no normalisation."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional

from ...system.atomic import digest, read_sealed, write_bytes, write_sealed
from ...system.errors import DamageError, ModelError
from ..model.untrained import Draw, drawing

CONFIG, WEIGHTS = "toy.json", "model.safetensors"
CURE = "Run `midstream train` again to restore it."


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, stream_btd: Tensor) -> Tensor:
        query, key, value = self.qkv(stream_btd)[:, None].chunk(3, dim=-1)
        return self.out(functional.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attn = Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, stream_btd: Tensor) -> Tensor:
        stream_btd = stream_btd + self.attn(stream_btd)
        return stream_btd + self.mlp(stream_btd)


class ToyTransformer(nn.Module):
    """Maps sequences (batch, length) to an output at each position. The seed decides its first weights."""

    def __init__(self, *, depth: int, width: int, context: int = 130, seed: int = 0) -> None:
        super().__init__()
        self.shape = {"depth": depth, "width": width, "context": context, "seed": seed}
        with drawing(Draw(seed, portable=False)):
            self.embed = nn.Linear(1, width)
            self.positions = nn.Parameter(0.02 * torch.randn(context, width))
            self.layers = nn.ModuleList(Block(width) for _ in range(depth))
            self.head = nn.Linear(width, 1)

    def forward(self, inputs_bt: Tensor) -> Tensor:
        stream_btd = self.embed(inputs_bt[..., None]) + self.positions[: inputs_bt.shape[1]]
        for block in self.layers:
            stream_btd = block(stream_btd)
        return self.head(stream_btd)[..., 0]


def save_toy(model: ToyTransformer, folder: Path, **record: Any) -> None:
    """Write a checkpoint. The JSON goes last, so a folder that has it is finished."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = save({name: value.cpu().clone() for name, value in model.state_dict().items()})
    write_bytes(folder / WEIGHTS, weights)
    write_sealed(folder / CONFIG, {"shape": model.shape, "weights": digest(weights), **record})


def load_toy(folder: Path) -> tuple[ToyTransformer, dict[str, Any]]:
    """A checkpoint's model, and the record that was saved with it."""
    try:
        record = read_sealed(folder / CONFIG, CURE)
    except DamageError as error:
        raise ModelError(f"The checkpoint {error}") from None
    path = folder / WEIGHTS
    weights = path.read_bytes() if path.exists() else b""
    if digest(weights) != record["weights"]:
        raise ModelError(f"The checkpoint {path} is missing, truncated or altered. {CURE}")
    model = ToyTransformer(**record["shape"])
    model.load_state_dict(load(weights))
    return model.eval(), record


def find_toys(folder: Path) -> list[Path]:
    """The finished checkpoints in a folder, which may itself be one."""
    candidates = [folder] if (folder / CONFIG).exists() else sorted(folder.glob("*/"))
    return [
        path
        for path in candidates
        if (path / CONFIG).exists() or ((path / WEIGHTS).exists() and (path / "losses.json").exists())
    ]
