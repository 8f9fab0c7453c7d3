"""Random autoencoders in each library's files, and what they compute by the libraries' own definitions."""

import json

import numpy as np
from safetensors.numpy import save_file

ANY_FIT = dict(min_explained=-np.inf, center=False)
COUNT, K = 48, 6


def weights(width=32, seed=0, count=COUNT):
    rng = np.random.default_rng(seed)
    shapes = dict(W_enc=(width, count), W_dec=(count, width), b_enc=count, b_dec=width, W_skip=(width, width))
    shapes |= dict.fromkeys(("threshold", "b_gate", "b_mag", "r_mag"), count)
    found = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return found | {
        name: found[name] / 30 for name in ("W_dec", "b_dec", "b_enc", "threshold", "b_gate", "r_mag")
    }


def write(folder, name, tensors, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: np.ascontiguousarray(each, np.float32) for key, each in tensors.items()}
    np.savez(folder / name, **tensors) if name.endswith(".npz") else save_file(tensors, folder / name)
    if config is not None:
        (folder / "cfg.json").write_text(json.dumps(config))
    return folder


def saelens(folder, w=None, architecture="topk", hook="blocks.1.hook_resid_post", **config):
    w = w or weights()
    names = [
        "W_enc",
        "W_dec",
        "b_dec",
        *(["b_gate", "b_mag", "r_mag"] if architecture == "gated" else ["b_enc"]),
    ]
    names += ["threshold"] * ("jumprelu" in architecture) + ["W_skip"] * ("skip" in architecture)
    config = {"architecture": architecture, "k": K, "metadata": {"hook_name": hook}} | config
    return write(folder, "sae_weights.safetensors", {name: w[name] for name in names}, config)


def sparsify(folder, w, **config):
    tensors = {
        "encoder.weight": w["W_enc"].T,
        "encoder.bias": w["b_enc"],
        "W_dec": w["W_dec"],
        "b_dec": w["b_dec"],
    }
    tensors |= {"W_skip": w["W_skip"]} if config.get("skip_connection") else {}
    return write(folder, "sae.safetensors", tensors, {"k": K} | config)


def top(scores, by=None):
    by = scores if by is None else by
    return np.where(by >= np.sort(by)[:, -K, None], scores, 0)


def topk(w, x):
    return np.maximum(top((x - w["b_dec"]) @ w["W_enc"] + w["b_enc"]), 0)


def exact(basis, centre=0):
    """A ReLU autoencoder that loses nothing of the vectors `centre` + any mix of the rows of `basis`."""
    both = np.vstack([basis, -basis])
    return dict(W_enc=both.T, W_dec=both, b_enc=np.zeros(len(both)), b_dec=centre + np.zeros(basis.shape[1]))
