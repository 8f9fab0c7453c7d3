"""All that midstream knows about architectures. Supporting a family is a line in `FAMILIES`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...schemas.sites import HEAD_INPUTS
from ...schemas.units import Inner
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
ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")
HEAD_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense", "out")
NEURON_PROJECTIONS = (
    *(f"mlp.{name}" for name in ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "2")),
    "fc2",
)
FUSED = {"c_attn": "stacked", "qkv_proj": "stacked", "qkv": "stacked", "query_key_value": "grouped"}
"""Stacked is all queries, all keys, all values. Grouped is each group's queries with its key and its value."""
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


class HeadInput(NamedTuple):
    """The module that gives `q`, `k` or `v`, before any rotation by position."""

    module: nn.Module
    fused: str | None = None

    def columns(self, name: str, inner: Inner, width: int) -> Tensor:
        """For each value of each head, its column in an output of `width`. Heads of a group share k and v."""
        heads, size, place = torch.arange(inner.heads), inner.head_size, HEAD_INPUTS.index(name)
        groups = (width // size - inner.heads) // 2 if self.fused else width // size
        each = inner.heads // groups
        if self.fused == "grouped":
            blocks = heads // each * (each + 2) + (each + place - 1 if place else heads % each)
        elif self.fused:
            blocks = inner.heads + (place - 1) * groups + heads // each if place else heads
        else:
            blocks = heads // each
        return (size * blocks[:, None] + torch.arange(size)).ravel()


@dataclass(frozen=True)
class Inside:
    """A block's inner modules, found by their usual names. The self-checks say whether they are right."""

    attention: nn.Module | None
    """It returns the pattern after its output, under eager attention."""
    inputs: dict[str, HeadInput]
    projections: dict[str, nn.Module]
    """The modules that are given `z` and `neurons`."""
    norms: dict[str, nn.Module]
    """For the same sites, any norm between that module and the stream."""

    @classmethod
    def of(cls, block: nn.Module, layout: BlockLayout, inner: Inner) -> "Inside":
        modules = dict(block.named_modules())
        attention = next((name for name in ATTENTIONS if name in modules), "none")
        own = dict(modules[attention].named_children()) if attention in modules else {}
        inputs = {}
        for name in HEAD_INPUTS:
            # A norm across all heads would spread an edit to the others, so the site lies after it.
            gain = getattr(own.get(f"{name}_norm"), "weight", torch.zeros(0))
            source = f"{name}_norm" if gain.ndim == 1 and len(gain) > inner.head_size else f"{name}_proj"
            if found := next((each for each in (source, *FUSED) if each in own), None):
                inputs[name] = HeadInput(own[found], FUSED.get(found))
        usual = {"z": [f"{attention}.{name}" for name in HEAD_PROJECTIONS], "neurons": NEURON_PROJECTIONS}
        projections = {
            site: modules[name] for site, names in usual.items() for name in names if name in modules
        }
        ends = {"z": layout.attention, "neurons": layout.mlp[-1]}
        norms = {
            site: modules[name] for site, name in ends.items() if name.endswith("norm") and name in modules
        }
        return cls(modules.get(attention), inputs, projections, norms)


def ungrouped_settings(attention: nn.Module, n_heads: int) -> dict[str, Any]:
    """What makes an attention module take a key and a value for each head."""
    settings = {"num_key_value_groups": 1, "multi_query": False}
    settings |= dict.fromkeys(("num_key_value_heads", "num_kv_heads"), n_heads)
    return {name: value for name, value in settings.items() if hasattr(attention, name)}


def inner_shape(config: Mapping[str, Any], width: int) -> Inner:
    def first(*keys: str) -> Any:
        return next((config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0), 0)

    heads = first("num_attention_heads", "n_head", "n_heads", "num_heads") or 1
    neurons = first("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size") or 4 * width
    if first("num_local_experts", "num_experts", "n_routed_experts"):
        neurons = 0
    return Inner(heads=heads, head_size=first("head_dim") or width // heads, neurons=neurons)


def require_inner_site(name: str, inner: Inner, family: str) -> None:
    """Refuse, before any weight is loaded, a site that the model cannot have."""
    if name == "neurons" and not inner.neurons:
        raise ModelError(
            f"The site neurons is not supported for this {family} model: in a mixture of experts, each token has "
            "other neurons. Use mlp_out."
        )
    if name == "pattern" and family == "toy":
        raise ModelError(
            "The site pattern is not supported for a toy model, whose attention is one fused call."
        )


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
