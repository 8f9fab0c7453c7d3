"""Reading the files of SAELens, sparsify and Gemma Scope, from a folder or the Hub. Nothing is unpickled."""

import json
import os
import re
import zipfile
from collections.abc import Iterable
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...system.errors import InputError, first_line, listed
from .autoencoder import Autoencoder, Rule

SAELENS, SPARSIFY, GEMMA, GEMMA_2 = (
    "sae_weights.safetensors",
    "sae.safetensors",
    "params.npz",
    "params.safetensors",
)
WEIGHTS, CONFIG = (SAELENS, SPARSIFY, GEMMA, GEMMA_2), "cfg.json"
NORMED, MLP_INPUT = "mlp_normed", "mlp_in"
"""The stream after the norm before an MLP: without that norm's gain, and with it."""
HOOKS = {
    **{f"hook_{name}": name for name in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")},
    **{"attn.hook_z": "z", "mlp.hook_post": "neurons", "hook_mlp_in": "resid_mid"},
    **{
        "hook_in": "resid_pre",
        "hook_out": "resid_post",
        "attn.hook_out": "attn_out",
        "mlp.hook_out": "mlp_out",
    },
    **{"ln2.hook_normalized": NORMED, "mlp.hook_in": MLP_INPUT, "ln2.hook_out": MLP_INPUT},
}
"""TransformerLens's names within a block."""
MODULES = {
    "": "resid_post",
    "mlp": "mlp_out",
    **dict.fromkeys(("attn", "self_attn", "attention"), "attn_out"),
}
"""The site that is the output of a block's module."""
ACTIVATIONS = {
    "standard": "relu",
    "": "relu",
    "jumprelu": "relu",
    "gated": "relu",
    "topk": "topk",
    "abstopk": "abstopk",
}
Place = tuple[str, int]


class Loaded(NamedTuple):
    autoencoder: Autoencoder
    name: str
    """Its place on the Hub, or its folder's own name."""
    reads: Place | None
    writes: Place | None
    """As far as its files say."""
    model: str | None = None
    doubt: str | None = None
    """What its files give reason to suspect, if it does not fit."""


def load_autoencoder(source: str | os.PathLike[str]) -> Loaded:
    """`source` is a folder, its file of weights, or `user/repo/folder` on the Hub."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"--sae takes a folder or a place on the Hub, not {type(source).__name__}. Save it first."
        )
    if (path := Path(source).expanduser()).exists():
        path = Path(os.path.abspath(path.parent if path.name == CONFIG else path))
        name, whole = (path if path.is_dir() else path.parent).name, path.as_posix()
    else:
        path, name = _download(os.fspath(source))
        whole = name
    file = _weights_in(path)
    try:
        tensors = {key: each.float() for key, each in _tensors(file).items()}
        if file.name in (SAELENS, SPARSIFY):
            config = json.loads(file.with_name(CONFIG).read_bytes())
            found = (_saelens if file.name == SAELENS else _sparsify)(config, tensors, name, whole)
        else:
            found = _gemma_scope(tensors, name, whole, file.name == GEMMA_2)
    except KeyError as error:
        raise InputError(f"Cannot read the autoencoder {name}: its files lack {error}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot read the autoencoder {name}: its {CONFIG} is not JSON. {error}") from None
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        EOFError,
        RuntimeError,
        SafetensorError,
        zipfile.BadZipFile,
    ) as error:
        raise InputError(f"Cannot read the autoencoder {name}: {first_line(error)}") from None
    _require_sound(found.autoencoder, name)
    return found


def _download(source: str) -> tuple[Path, str]:
    from huggingface_hub import list_repo_files, snapshot_download

    if not (match := re.fullmatch(r"(?:hf://)?(\w[\w.-]*/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?", source)):
        raise InputError(f"There is no folder {source}. One on the Hub is written user/repo/folder.")
    repo, revision, inner = match[1], match[2], PurePosixPath(match[3] or "")
    inner = inner.parent if inner.name in (*WEIGHTS, CONFIG) else inner
    try:
        wanted = [escape(str(inner / each)) for each in (*WEIGHTS, CONFIG)]
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted), inner)
        if not any((folder / each).is_file() for each in WEIGHTS):
            raise _none_in(source, map(PurePosixPath, list_repo_files(repo, revision=revision)))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no folder {source}, and the Hub does not give {repo}: {first_line(error)}"
        ) from None
    return folder, str(repo / inner)


def _weights_in(path: Path) -> Path:
    files = [path] if path.is_file() else [path / each for each in WEIGHTS]
    if file := next((each for each in files if each.name in WEIGHTS and each.is_file()), None):
        return file
    raise _none_in(
        path,
        [PurePosixPath(path.name)]
        if path.is_file()
        else (each.relative_to(path) for each in path.rglob("*")),
    )


def _none_in(place: object, files: Iterable[Any]) -> InputError:
    files = list(files)
    if folders := sorted({each.parent.as_posix() for each in files if each.name in WEIGHTS}):
        return InputError(f"{place} is not one autoencoder. Name one of these folders: {listed(folders)}.")
    pickled = any(each.suffix in (".pt", ".pth", ".pkl", ".bin") for each in files)
    why = " A pickle can run any code, so none is read: save it again with its own library." * pickled
    return InputError(f"{place} has none of {', '.join(WEIGHTS)}.{why}")


def _tensors(file: Path) -> dict[str, Tensor]:
    if file.suffix != ".npz":
        return load_file(file)
    with np.load(file, allow_pickle=False) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def _named(tensors: dict[str, Tensor], **names: str) -> dict[str, Tensor]:
    return {ours: tensors[theirs] for ours, theirs in names.items()}


def _hook(name: str | None) -> Place | None:
    """A name of TransformerLens's, or a module's."""
    if (match := re.fullmatch(r"blocks\.([0-9]{1,6})\.(.+)", name or "")) and match[2] in HOOKS:
        return HOOKS[match[2]], int(match[1])
    match = re.search(
        r"(?<![a-z])(?:layers|h|blocks)[._]([0-9]{1,6})\.?([a-z_]*)(?:/seed[0-9]+)?(?:/[\w.]+\.safetensors)?$",
        name or "",
    )
    return (MODULES[match[2]], int(match[1])) if match and match[2] in MODULES else None


def _saelens(config: dict[str, Any], tensors: dict[str, Tensor], name: str, whole: str) -> Loaded:
    """Releases before the sixth have the metadata among the rest, and name top-k as an activation function."""
    config = (config.get("metadata") or {}) | config
    architecture, older = config.get("architecture", "standard"), config.get("activation_fn_kwargs") or {}
    if (function := config.get("activation_fn", config.get("activation_fn_str", "relu"))) != "relu":
        architecture = "abstopk" if older.get("signed") else function
    if (kind := re.sub("_?(skip_)?transcoder$", "", architecture)) not in ACTIVATIONS:
        cure = (
            "Save it with save_inference_model."
            if "batchtopk" in kind
            else f"These are read: {listed(filter(None, ACTIVATIONS))}, and transcoders."
        )
        raise InputError(f"{name} has the architecture {architecture!r}, which cannot be applied. {cure}")
    if config.get("hook_head_index") is not None:
        raise InputError(
            f"{name} is of a single head, and only one of all the heads of a layer can be applied."
        )
    gated, transcodes, norm = kind == "gated", kind != architecture, config.get("normalize_activations")
    own = _named(
        tensors,
        encoder="W_enc",
        decoder="W_dec",
        decoder_bias="b_dec",
        encoder_bias="b_mag" if gated else "b_enc",
    )
    if gated:
        own |= {
            "gate": own["encoder"],
            "gate_bias": tensors["b_gate"],
            "encoder": own["encoder"] * tensors["r_mag"].exp(),
        }
    if kind == "jumprelu":
        own["threshold"] = (
            tensors["log_threshold"].exp() if "log_threshold" in tensors else tensors["threshold"]
        )
    if config.get("apply_b_dec_to_input", True) and not transcodes:
        own["input_bias"] = tensors["b_dec"].clone()
    if config.get("rescale_acts_by_decoder_norm"):
        own["rescale"] = own["decoder"].norm(dim=1)
        own["decoder"] = own["decoder"] / own["rescale"].masked_fill(own["rescale"] == 0, 1)[:, None]
    if "W_skip" in tensors:
        own["skip"] = tensors["W_skip"].T
    rule = Rule.model_validate(
        {
            "activation": ACTIVATIONS[kind],
            "k": config.get("k") or older.get("k", 0),
            "transcodes": transcodes,
            "center": bool((config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")),
            "own_norm": norm if norm in ("constant_norm_rescale", "layer_norm") else "none",
        }
    )
    unfolded = norm in (True, "expected_average_only_in", "covariance_whitening")
    doubt = "It was trained on rescaled activations, and its weights may lack that scale: fold it in with SAELens."
    reads, writes = (
        _hook(config.get("hook_name", config.get("hook_point"))),
        _hook(config.get("hook_name_out")),
    )
    return Loaded(
        Autoencoder(rule, own), name, reads, writes, config.get("model_name"), doubt if unfolded else None
    )


def _sparsify(config: dict[str, Any], tensors: dict[str, Tensor], name: str, whole: str) -> Loaded:
    """Its folder is named after the module whose output it gives."""
    own = _named(tensors, encoder_bias="encoder.bias", decoder="W_dec", decoder_bias="b_dec")
    own["encoder"], transcodes = tensors["encoder.weight"].T, bool(config.get("transcode"))
    own |= {} if transcodes else {"input_bias": tensors["b_dec"].clone()}
    own |= {"skip": tensors["W_skip"].T} if "W_skip" in tensors else {}
    activation = "abstopk" if config.get("signed") else config.get("activation", "topk")
    rule, reads = Rule(activation=activation, k=config["k"], transcodes=transcodes), (writes := _hook(whole))
    if transcodes and writes:
        before = {"resid_post": "resid_pre", "mlp_out": MLP_INPUT}.get(writes[0])
        reads = (before, writes[1]) if before else None
    return Loaded(Autoencoder(rule, own), name, reads, writes)


def _gemma_scope(tensors: dict[str, Tensor], name: str, whole: str, second: bool) -> Loaded:
    """Only its path tells its site."""
    tensors = {key.lower(): each for key, each in tensors.items()}
    own = _named(
        tensors,
        encoder="w_enc",
        decoder="w_dec",
        encoder_bias="b_enc",
        decoder_bias="b_dec",
        threshold="threshold",
    )
    own |= {"skip": tensors["affine_skip_connection"]} if "affine_skip_connection" in tensors else {}
    kinds, layers = (
        re.findall(r"(?<![a-z])(res|resid|mlp|att|attn|transcoders?)(?![a-z])", whole),
        re.findall("layer_([0-9]{1,6})", whole),
    )
    site = (
        {"res": "resid_post", "mlp": "mlp_out", "att": "z", "tra": MLP_INPUT if second else NORMED}[
            kinds[-1][:3]
        ]
        if kinds
        else None
    )
    transcodes = site in (MLP_INPUT, NORMED) or "skip" in own
    reads = (site, int(layers[-1])) if site and layers else None
    return Loaded(Autoencoder(Rule(activation="relu", transcodes=transcodes), own), name, reads, None)


def _require_sound(autoencoder: Autoencoder, name: str) -> None:
    tensors, rule = autoencoder.tensors, autoencoder.rule
    if tensors["encoder"].ndim != 2 or tensors["decoder"].ndim != 2:
        raise InputError(
            f"{name} has an encoder or a decoder that is not one matrix, as one across layers does."
        )
    (width, count), out = tensors["encoder"].shape, tensors["decoder"].shape[1]
    shapes = {
        **dict.fromkeys(("encoder", "gate"), (width, count)),
        "decoder": (count, out),
        "decoder_bias": (out,),
        "input_bias": (width,),
        "skip": (width, out),
    }
    for key, each in tensors.items():
        if each.shape != (shape := shapes.get(key, (count,))):
            raise InputError(
                f"In {name}, the {key} has shape {tuple(each.shape)}, where {shape} would fit the encoder."
            )
        if not each.isfinite().all():
            raise InputError(f"In {name}, the {key} has NaN or infinity.")
    uneven = rule.activation == "groupmax" and count % max(rule.k, 1)
    if rule.activation != "relu" and (uneven or not 1 <= rule.k <= count):
        raise InputError(f"{name} has k = {rule.k}, which does not fit its {count:,} features.")
