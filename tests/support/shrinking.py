"""A tiny random model of any family, from its default config."""

import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

LAYERS = 4
SIZES = {
    320: """vocab_size vocab_size_per_layer_input unpadded_vocab_size""",
    64: """hidden_size n_embd d_model embed_dim dim out_hidden_size adapter_in_dim mamba_d_ssm lru_width
        word_embed_proj_dim d_inner""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers depth num_attention_heads n_head
        n_heads num_heads decoder_attention_heads num_key_value_heads num_global_key_value_heads
        swa_num_attention_heads swa_num_key_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads""",
    48: """intermediate_size ffn_dim n_inner dff ffn_hidden_size intermediate_size_mlp decoder_ffn_dim
        dense_intermediate_size prefix_dense_intermediate_size block_ff_dim""",
    16: """head_dim global_head_dim swa_head_dim v_head_dim swa_v_head_dim kv_channels moe_intermediate_size
        expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim linear_head_dim index_head_dim mamba_d_head mamba_head_dim mamba_chunk_size
        chunk_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_d_state
        ssm_state_size mamba_n_heads mamba_num_heads sliding_window attention_window_size""",
    2: """num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k index_n_heads""",
    1: """n_shared_experts n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        pad_token_id eos_token_id""",
    0: """bos_token_id num_kv_shared_layers num_nextn_predict_layers""",
}
NUMBERS = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = """pad_token_id head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts
    index_n_heads index_head_dim"""
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
CONVOLVING = {"layer_types": ["conv", "full_attention", "conv", "full_attention"]}
CHANGES = {
    "qwen2_vl": MROPE,
    "qwen2_5_vl": MROPE,
    "lfm2": CONVOLVING,
    "lfm2_moe": CONVOLVING,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "falcon_h1": {"mamba_d_head": 8},
    "zaya": {"num_experts_per_tok": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "longcat_flash": {"head_dim": 8},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8}},
}
"""What some families need besides."""


def settings(kind, default, changes):
    """The arguments that make a config like `default` small. A list by layer keeps each of its kinds."""
    own, found = vars(default), {}
    depth = getattr(default, "num_hidden_layers", None)
    for name in inspect.signature(kind.__init__).parameters:
        value = own.get(name)
        if isinstance(value, PreTrainedConfig):
            found[name] = settings(type(value), value, changes if name == "text_config" else {})
            found[name] |= {"model_type": value.model_type}
        elif name in NUMBERS and (type(value) is int or (value is None and name in NEEDED.split())):
            found[name] = NUMBERS[name]
        elif isinstance(value, list) and len(value) == depth and depth > LAYERS:
            kinds = [each for place, each in enumerate(value) if each not in value[:place]]
            found[name] = ([value[0]] * LAYERS + kinds)[-LAYERS:]
            if name.startswith("num_attention_heads"):
                found[name] = [4] * LAYERS
    return found if "text_config" in found else found | changes


def tiny_config(family, **changes):
    kind = CONFIG_MAPPING[family]
    return kind(**settings(kind, kind(), {"initializer_range": 0.2} | CHANGES.get(family, {}) | changes))


def auto_class(family):
    """With its other parts, as its checkpoints have them."""
    whole = family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def tiny_model(family, **changes):
    """Norm weights and biases are random too, since their defaults hide mistakes."""
    config = tiny_config(family, **changes)
    with torch.device("meta"):
        count = sum(each.numel() for each in auto_class(family).from_config(config).parameters())
    if count > 1e8:
        raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = auto_class(family).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1 or not weight.any():
                weight += 0.3 * torch.randn_like(weight)
    return model
