"""All that midstream knows about architectures. Supporting a family is a line in `FAMILIES`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ...system.errors import ModelError


@dataclass(frozen=True)
class BlockLayout:
    """Where a block's sites are. `resid_pre` and `resid_post` are always its input and its output."""

    attention: str
    """The module whose output is `attn_out`."""
    mlp: tuple[str, ...]
    """The modules of the MLP path, in order. Unless the block is parallel, the first is given `resid_mid`."""
    parallel: bool = False
    inside_mlp: str | None = None
    """Where the MLP adds the stream itself, the module within it whose output is `mlp_out`."""
    packs: bool = True
    """Whether positions come from `position_ids`, so that a prefix tree can be packed. Not so with ALiBi."""

    def fits(self, block: nn.Module) -> bool:
        found = all(hasattr(block, name) for name in self.mlp)
        return found and (not self.parallel or "attn_out" in self.outputs(block))

    def outputs(self, block: nn.Module) -> dict[str, nn.Module]:
        """The sites that are a module's output, times `multiplier`, with those modules that the block has."""
        modules = dict(block.named_modules())
        places = {"attn_out": self.attention, "mlp_out": self.inside_mlp or self.mlp[-1]}
        return {site: modules[name] for site, name in places.items() if name in modules}

    def mlp_out(self, block: nn.Module, stream: Tensor) -> Tensor:
        """What the block's MLP path adds, given what it reads."""
        for name in self.mlp:
            extra = [0 * stream] if self.inside_mlp and name == self.mlp[-1] else []
            stream = first_tensor(getattr(block, name)(stream, *extra))
        return stream * multiplier(block)


def multiplier(block: nn.Module) -> float:
    return getattr(block, "residual_multiplier", 1)


def first_tensor(output: Any) -> Tensor:
    """Blocks return a tensor in some families and versions, and a tuple in others."""
    return output if isinstance(output, Tensor) else output[0]


LLAMA = BlockLayout("self_attn", ("post_attention_layernorm", "mlp"))
SANDWICH = BlockLayout(
    "post_attention_layernorm", ("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm")
)
PARALLEL = BlockLayout("self_attn", ("input_layernorm", "mlp"), parallel=True)
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "qwen3_moe": LLAMA,
    "gemma": LLAMA,
    "gemma2": SANDWICH,
    "gemma3_text": SANDWICH,
    "phi": PARALLEL,
    "phi3": LLAMA,
    "olmo2": BlockLayout("post_attention_layernorm", ("mlp", "post_feedforward_layernorm")),
    "granite": LLAMA,
    "cohere": PARALLEL,
    "smollm3": LLAMA,
    "gpt2": BlockLayout("attn", ("ln_2", "mlp")),
    "gpt_neox": replace(LLAMA, attention="attention", parallel=True),
    "gptj": BlockLayout("attn", ("ln_1", "mlp"), parallel=True),
    "opt": BlockLayout("self_attn", ("final_layer_norm", "fc1", "activation_fn", "fc2")),
    "bloom": replace(LLAMA, attention="self_attention.dense", inside_mlp="mlp.dense_4h_to_h", packs=False),
    "falcon": replace(PARALLEL, attention="self_attention"),
    "toy": BlockLayout("attn", ("mlp",), packs=False),
}
STACKS = ("model", "transformer", "gpt_neox", "model.decoder", "model.language_model", "")
BLOCKS = ("layers", "h", "blocks")
NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")
STATE_SPACE = ("mamba", "bamba", "jamba", "zamba", "rwkv", "xlstm", "recurrent", "falcon_h1", "nemotron_h")


def layouts(family: str, config: Any, block: nn.Module) -> Iterator[BlockLayout]:
    """The layout of a listed family; for any other, each that the block has the modules for."""
    if family not in FAMILIES:
        # A few short prompts cannot show that an unknown attention is safe to pack.
        yield from (
            replace(each, packs=False) for each in dict.fromkeys(FAMILIES.values()) if each.fits(block)
        )
        return
    layout = FAMILIES[family]
    if family == "gpt_neox" and not config.use_parallel_residual:
        layout = replace(layout, parallel=False)
    if family == "falcon":
        if hasattr(block, "ln_mlp"):
            layout = replace(layout, mlp=("ln_mlp", "mlp"))
        elif not (config.parallel_attn or config.new_decoder_architecture):
            layout = replace(layout, mlp=LLAMA.mlp, parallel=False)
        layout = replace(layout, packs=not config.alibi)
    if layout.fits(block):
        yield layout


def find_stack(model: nn.Module) -> tuple[list[nn.Module], nn.Module | None]:
    """The blocks and the final norm."""
    modules = dict(model.named_modules())
    for stack in map(modules.get, STACKS):
        for blocks in (getattr(stack, name, None) for name in BLOCKS):
            if isinstance(blocks, nn.ModuleList) and len(blocks):
                norms = (getattr(stack, name, None) for name in NORMS)
                return list(blocks), next((norm for norm in norms if norm is not None), None)
    raise ModelError(f"{type(model).__name__} is not supported: its blocks are not under any usual name.")


def require_supported(name: str, config: Any) -> None:
    """Refuse, before any weight is loaded, a model that has no causal residual stream."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    family, text = config.model_type, config.get_text_config()
    layer_types = " ".join(getattr(text, "layer_types", None) or [])
    if getattr(config, "is_encoder_decoder", False):
        what = "an encoder-decoder"
    elif family in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(text, "use_bidirectional_attention", False):
        what = "an encoder"
    elif any(word in family or word in layer_types for word in (*STATE_SPACE, "linear_attention")):
        what = "a state-space or recurrent model"
    elif family == "opt" and (not text.do_layer_norm_before or text.word_embed_proj_dim != text.hidden_size):
        what = "an OPT that normalises after each block or projects its output, as OPT-350m does"
    elif getattr(text, "apply_residual_connection_post_layernorm", False):
        what = "a model that normalises the stream itself"
    elif family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not getattr(config, "auto_map", None):
        what = "not a causal language model"
    else:
        return
    raise ModelError(f"{name} ({family}) is {what}. midstream supports decoder-only transformers.")


def context_length(config: Any) -> int | None:
    """The most tokens for which a prefix's activations do not depend on what follows it."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, every position is encoded differently
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return getattr(config, "max_position_embeddings", None)


def sliding_window(config: Any) -> int | None:
    types = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not types or "sliding_attention" in types else None


def needs_eager_attention(config: Any) -> bool:
    """The fused kernels leave out a soft cap on attention."""
    return bool(getattr(config, "attn_logit_softcapping", None))


def logit_adjustments(config: Any) -> dict[str, Any]:
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return {"scale": scale, "soft_cap": getattr(config, "final_logit_softcapping", None)}
