"""A fitted probe as a file that needs only safetensors to read."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from ...system.atomic import write_bytes
from ...system.errors import InputError
from .fitted import FittedProbe


def require_probe_file(path: str | os.PathLike[str], params: dict[str, Any], runs: int) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() != ".safetensors" or path.is_dir():
        raise InputError(f"A probe is written as a file that ends in .safetensors, not as {path}.")
    if runs > 1 or params["by"] or params.get("given") or params["kind"] in ("taylor", "reverse"):
        raise InputError(
            "--out writes one probe that predicts its target: one run, and no --by, --given, taylor or reverse."
        )
    return path


def write_probe(path: Path, fitted: FittedProbe, about: dict[str, Any]) -> None:
    """`weight` and `bias` are those of a `torch.nn.Linear`. Two classes have one output: the positive one's lead."""
    weights, bias = fitted.weights, fitted.bias
    if fitted.positive is not None:
        lead = np.where(np.arange(2) == fitted.positive, 1, -1)
        weights, bias = (weights @ lead)[:, None], (bias @ lead)[None]
        about = about | {"positive": fitted.classes[fitted.positive]}
    tensors = {"weight": weights.T, "bias": bias, "query": fitted.query, "threshold": fitted.threshold}
    tensors = {
        name: np.array(each, np.float32, order="C") for name, each in tensors.items() if each is not None
    }
    about |= {"kind": fitted.kind, "classes": fitted.classes or None, "threshold": fitted.threshold}
    texts = {
        name: each if isinstance(each, str) else json.dumps(each)
        for name, each in about.items()
        if each is not None
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, save(tensors, texts))
