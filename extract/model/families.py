"""All that midstream knows about architectures. The layout of a family that is not listed is found by watching it."""

import re
from collections.abc import Mapping
from contextlib import suppress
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
    watched: bool = False
    """Whether it was found by watching. Then `mlp` has just the module that gives `mlp_out`, if one does, and
    `resid_mid` is read and edited through the output of attention, if the block has any."""
    scales: tuple[float, float] | None = None
    """What the outputs of attention and the MLP are multiplied by, if the block does not say."""
    whole_mlp: bool = True
    """False if, after its MLP, the block scales the stream or adds something else."""

    def fits(self, block: nn.Module) -> bool:
        found = all(getattr(block, name, None) is not None for name in self.mlp)
        return found and (not self.parallel or "attn_out" in self.outputs(block))

    def outputs(self, block: nn.Module) -> dict[str, nn.Module]:
        """The sites that are a module's output, times `scale`, with those modules that the block has."""
        modules = dict(block.named_modules())
        places = {"attn_out": self.attention, "mlp_out": self.inside_mlp or "".join(self.mlp[-1:])}
        return {site: modules[name] for site, name in places.items() if name and name in modules}

    def scale(self, block: nn.Module, site: str) -> float:
        return self.scales[site == "mlp_out"] if self.scales else getattr(block, "residual_multiplier", 1)

    def mlp_out(self, block: nn.Module, stream: Tensor) -> Tensor:
        """What the block's MLP path adds, given what it reads."""
        for name in self.mlp:
            extra = [0 * stream] if self.inside_mlp and name == self.mlp[-1] else []
            stream = first_tensor(getattr(block, name)(stream, *extra))
        return stream * self.scale(block, "mlp_out")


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
NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")
ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")
ATTENTION_NORMS = ("ln_attn", "input_layernorm", "ln_1", "self_attn_layer_norm")
HEAD_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense", "out")
NEURON_PROJECTIONS = (
    *(
        f"{mlp}.{name}"
        for mlp in ("mlp", "feed_forward", "ffn")
        for name in ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "2")
    ),
    "fc2",
)
FUSED = {"c_attn": "stacked", "qkv_proj": "stacked", "qkv": "stacked", "query_key_value": "grouped"}
"""Stacked is all queries, all keys, all values. Grouped is each group's queries with its key and its value."""
STATE_SPACE = ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm")
"""With no attention at all. A model that mixes such layers with attention is watched like any other."""
NOT_TEXT = re.compile(r"vis|audio|image|projector|mtp")


def listed_layout(family: str, config: Any, block: nn.Module) -> BlockLayout | None:
    """That of a listed family, if the block has its modules."""
    if family not in FAMILIES:
        return None
    layout = FAMILIES[family]
    if family == "gpt_neox" and not config.use_parallel_residual:
        layout = replace(layout, parallel=False)
    if family == "falcon":
        if hasattr(block, "ln_mlp"):
            layout = replace(layout, mlp=("ln_mlp", "mlp"))
        elif not (config.parallel_attn or config.new_decoder_architecture):
            layout = replace(layout, mlp=LLAMA.mlp, parallel=False)
        layout = replace(layout, packs=not config.alibi)
    return layout if layout.fits(block) else None


def attention_norm(block: nn.Module) -> nn.Module | None:
    """The norm between the stream and attention, if there is one."""
    return next((getattr(block, name) for name in ATTENTION_NORMS if hasattr(block, name)), None)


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
        ends = {"z": layout.attention, "neurons": "".join(layout.mlp[-1:])}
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


def stack_path(model: nn.Module, n_layers: int | None) -> str:
    """The name of the blocks, which are the largest list of that many modules."""
    lists = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, nn.ModuleList)
        and len(each) == (n_layers or len(each))
        and not NOT_TEXT.search(name)
    }
    if not lists:
        raise ModelError(f"{type(model).__name__} is not supported: it has no list of its {n_layers} layers.")
    return max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))


def find_stack(model: nn.Module, n_layers: int | None) -> tuple[list[nn.Module], nn.Module | None]:
    """The blocks, and the final norm, which is beside them."""
    path = stack_path(model, n_layers)
    beside = dict(model.get_submodule(path.rpartition(".")[0]).named_children())
    others = [
        each for name, each in beside.items() if "Norm" in type(each).__name__ and "per_layer" not in name
    ]
    norms = [beside[name] for name in NORMS if name in beside] + others[::-1]
    stack: Any = model.get_submodule(path)
    return list(map(uncompiled, stack)), next(iter(norms), None)


def uncompiled(module: Any) -> nn.Module:
    """What `torch.compile` has wrapped."""
    return getattr(module, "_orig_mod", module)


def require_supported(name: str, config: Any, loaded: bool = False) -> None:
    """Refuse, before any weight is loaded, a model that has no causal residual stream."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    family, text = config.model_type, config
    with suppress(ValueError):  # it has several, and so no one stack
        text = config.get_text_config()
    known = (
        family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    decodes = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")  # and not just for images
    if getattr(config, "is_encoder_decoder", False):
        what = "an encoder-decoder"
    elif both_ways or (family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes):
        what = "an encoder"
    elif family in STATE_SPACE:
        what = "a state-space or recurrent model"
    elif family == "opt" and (not text.do_layer_norm_before or text.word_embed_proj_dim != text.hidden_size):
        what = "an OPT that normalises after each block or projects its output, as OPT-350m does"
    elif getattr(text, "apply_residual_connection_post_layernorm", False):
        what = "a model that normalises the stream itself"
    elif not (known or loaded or getattr(config, "auto_map", None)):
        what = "not a causal language model"
    elif not all(
        isinstance(getattr(text, key, None), int)
        for key in ("num_hidden_layers", "hidden_size", "vocab_size")
    ):
        what = "not one stack of layers over one vocabulary"
    else:
        return
    raise ModelError(f"{name} ({family}) is {what}. midstream supports decoder-only transformers.")


def context_length(config: Any) -> int | None:
    """The most tokens for which a prefix's activations do not depend on what follows it."""
    rope = getattr(config, "rope_parameters", None) or {}
    if (
        isinstance(rope, dict) and rope.get("rope_type") == "longrope"
    ):  # past this, every position is encoded differently
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if length and length > 0 else None


def sliding_window(config: Any) -> int | None:
    types = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not types or "sliding_attention" in types else None


def needs_eager_attention(config: Any) -> bool:
    """The fused kernels leave out a soft cap on attention."""
    return bool(getattr(config, "attn_logit_softcapping", None))


def logit_adjustments(config: Any) -> dict[str, Any]:
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return {"scale": scale, "soft_cap": getattr(config, "final_logit_softcapping", None)}


def quantisation(config: Any) -> str | None:
    """The name of the method, for a quantised checkpoint."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    method = (settings if isinstance(settings, dict) else vars(settings)).get(
        "quant_method", "an unnamed method"
    )
    return getattr(method, "value", method)
