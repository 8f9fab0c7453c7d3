"""SAELens, sparsify and TransformerLens's Jacobian lens, in their own environment. `features.py` starts it.

Its arguments are a job and a folder, through which arrays pass. Its last line is JSON.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

job, folder = sys.argv[1], Path(sys.argv[2])
HOOK, K = "blocks.0.hook_resid_post", 32
torch.manual_seed(0)


def saelens(architecture: str, width: int, count: int, **options: object) -> torch.nn.Module:
    """With every weight random, since zeros would hide mistakes."""
    from sae_lens import SAE

    config = {"architecture": architecture, "d_in": width, "d_out": width, "d_sae": count, "k": K}
    config |= {"apply_b_dec_to_input": "transcoder" not in architecture} | options
    return randomised(SAE.from_dict(config | {"metadata": {"hook_name": HOOK, "sae_lens_version": "6.0.0"}}))


def randomised(module: torch.nn.Module) -> torch.nn.Module:
    for weight in module.requires_grad_(False).parameters():
        weight += (0.2 if weight.ndim == 1 else 0.02) * torch.randn_like(weight)
    return module


def architectures() -> list[str]:
    from sparsify import SparseCoder, SparseCoderConfig

    values, made = torch.from_numpy(np.load(folder / "values.npy")), {}
    width = values.shape[1]
    plain = ["standard", "gated", "jumprelu", "topk", "abstopk", "transcoder", "skip_transcoder"]
    plain += [f"{kind}{skip}_transcoder" for kind in ("topk", "jumprelu") for skip in ("", "_skip")]
    variants = {name: (name, {}) for name in plain} | {
        "topk, rescaled": ("topk", {"rescale_acts_by_decoder_norm": True}),
        "standard, no bias on the input": ("standard", {"apply_b_dec_to_input": False}),
        **{
            f"standard, {each}": ("standard", {"normalize_activations": each})
            for each in ("layer_norm", "constant_norm_rescale")
        },
    }
    for name, (architecture, options) in variants.items():
        (sae := saelens(architecture, width, 1024, **options)).save_model(folder / f"SAELens {name}")
        made[f"SAELens {name}"] = sae.encode(values), sae(values)
    for name, options in {
        "topk": {},
        "groupmax": {"activation": "groupmax"},
        "transcoder": {"transcode": True},
        "skip transcoder": {"transcode": True, "skip_connection": True},
    }.items():
        sae = randomised(SparseCoder(width, SparseCoderConfig(num_latents=1024, k=K, **options)))
        sae.save_to_disk(folder / f"sparsify {name}")
        found = sae(values)
        made[f"sparsify {name}"] = (
            torch.zeros(len(values), 1024).scatter(1, found.latent_indices, found.latent_acts),
            found.sae_out,
        )
    for name, (features, output) in made.items():
        np.savez(folder / name / "expected.npz", features=features, output=output)
    return list(made)


def speed() -> float:
    """The seconds that `encode` takes. A JumpReLU's threshold lets about K features through."""
    values, architecture = torch.from_numpy(np.load(folder / "values.npy")), sys.argv[3]
    sae = saelens(architecture, values.shape[1], 16_384)
    if architecture == "jumprelu":
        sae.threshold.fill_(sae.encode(values[:512]).quantile(1 - K / 16_384))
    sae.save_model(folder / architecture)
    start = time.perf_counter()
    for batch in values.split(4096):
        sae.encode(batch)
    return time.perf_counter() - start


def jacobian() -> float:
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis import JacobianLens

    asked = json.loads((folder / "asked.json").read_text())
    model = TransformerBridge.boot_transformers(asked["model"], device="cpu", dtype=torch.float32).eval()
    start = time.perf_counter()
    lens = JacobianLens.fit(
        model,
        asked["texts"],
        corpus="benchmark",
        max_seq_len=asked["length"],
        dim_batch=32,
        show_progress=False,
    )
    seconds = time.perf_counter() - start
    logits = lens.readout(model, asked["texts"][0], positions=[-1], return_full_logits=True).lens_logits
    arrays = {f"{layer}": each for layer, each in lens.jacobians.items()} | {
        f"logits {layer}": each[0] for layer, each in logits.items()
    }
    np.savez(folder / "jacobians.npz", tokens=model.to_tokens(asked["texts"][0])[0], **arrays)
    return seconds


print(json.dumps({"architectures": architectures, "speed": speed, "jacobian": jacobian}[job]()))
