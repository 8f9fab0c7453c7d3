"""Tiny random models of every family, and plain transformers to compare with."""

import copy
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
VOCABULARY = 320
COMMON = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=3, num_attention_heads=4)
COMMON |= dict(bos_token_id=0, eos_token_id=1, pad_token_id=1, initializer_range=0.2)
GATED = dict(intermediate_size=48, num_key_value_heads=2, max_position_embeddings=256)
MIXED = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention", "sliding_attention"])
LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0
)
CONFIGS = {
    "llama": GATED | dict(rope_parameters=LLAMA3_ROPE | dict(original_max_position_embeddings=32)),
    "smollm3": GATED | dict(no_rope_layer_interval=2),
    "gpt2": {},
    "gpt_neox": dict(intermediate_size=48),
    "gpt_neox-sequential": dict(intermediate_size=48, use_parallel_residual=False),
    "mistral": GATED | dict(sliding_window=4),
    "mixtral": GATED | dict(num_local_experts=4, sliding_window=5),
    "qwen2": GATED | MIXED | dict(use_sliding_window=True),
    "qwen3": GATED | dict(head_dim=8),
    "qwen3_moe": GATED | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "gemma": GATED | dict(head_dim=8),
    "gemma2": GATED | MIXED | dict(head_dim=8, attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "gemma3_text": GATED | MIXED | dict(head_dim=8),
    "gemma3": {},
    "phi": GATED,
    "phi3": GATED | dict(sliding_window=4),
    "olmo2": GATED,
    "granite": GATED | dict(residual_multiplier=0.3, logits_scaling=4.0, embedding_multiplier=3.0),
    "cohere": GATED | dict(logit_scale=0.25),
    "gptj": dict(rotary_dim=4),
    "opt": dict(ffn_dim=48, word_embed_proj_dim=32, init_std=0.2),
    "bloom": {},
    "falcon": {},
    "falcon-new": dict(new_decoder_architecture=True, num_kv_heads=2),
    "falcon-alibi": dict(alibi=True, parallel_attn=False, multi_query=False, bias=True),
    "stablelm": GATED,  # not listed
    "starcoder2": GATED | dict(sliding_window=4),  # not listed
}
UNPACKED = {"bloom", "falcon-alibi"}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if dated %}Today is {{ strftime_now('%Y-%m-%d') }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


@cache
def tokenizer(bos=False):
    """Byte-level, with a few words, and numbers spelled digit by digit."""
    raw = Tokenizer(models.BPE())
    raw.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    raw.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    raw.train_from_iterator(
        ["1 + 2 * 3 - 4 / 5 = the capital is True False two ten sixth six Paris"] * 9, trainer
    )
    if bos:
        raw.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=raw, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def build(family="llama", seed=0, **changes):
    """Norm weights and biases are random too, since their defaults hide mistakes."""
    torch.manual_seed(seed)
    if family == "gemma3":
        vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
        vision |= dict(image_size=16, patch_size=8)
        text = COMMON | CONFIGS["gemma3_text"]
        config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    else:
        config = AutoConfig.for_model(family.split("-")[0], **COMMON | CONFIGS.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
    return model


def save(folder, family="llama", *, seed=0, bos=False, **changes):
    build(family, seed, **changes).save_pretrained(folder)
    tokenizer(bos).save_pretrained(folder)
    return folder


def load(name):
    """In transformers 5.23, Falcon's eager attention adds ALiBi twice."""
    kernel = "sdpa" if getattr(AutoConfig.from_pretrained(name), "alibi", False) else "eager"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=kernel).eval()


def blocks(model):
    count = model.config.get_text_config().num_hidden_layers
    lists = [m for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList) and "vision" not in n]
    return next(each for each in lists if len(each) == count)


def _first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


@torch.no_grad()
def plain_sites(model, ids, layers=None):
    """Every site of one prompt, and its logits. `resid_mid` is the block's output with its MLP silenced."""
    ids, calls, sites = torch.tensor([list(ids)]), {}, {}
    hooks = [
        block.register_forward_hook(
            lambda _, args, kwargs, out, layer=layer: calls.update({layer: (args, kwargs, _first(out))}),
            with_kwargs=True,
        )
        for layer, block in enumerate(blocks(model))
    ]
    logits = model(ids, use_cache=False).logits[0].numpy()
    for hook in hooks:
        hook.remove()
    for layer in calls if layers is None else layers:
        block, (args, kwargs, after) = blocks(model)[layer], calls[layer]
        mlp = block.fc2 if hasattr(block, "fc2") else block.mlp
        with mlp.register_forward_hook(lambda _, given, out: given[1] if len(given) > 1 else 0 * out):
            middle = _first(block(*args, **kwargs))
        before = args[0] if args else kwargs["hidden_states"]
        values = dict(resid_pre=before, resid_mid=middle, resid_post=after)
        values |= dict(attn_out=middle - before, mlp_out=after - middle)
        sites |= {(name, layer): value[0].numpy() for name, value in values.items()}
    return sites, logits


def token_ids(run):
    """Each example's tokens, by its id."""
    return dict(run.tokens.group_by("example_id", maintain_order=True).agg("token_id").iter_rows())


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_matches_plain(run, model, layers=None):
    plain = [plain_sites(model, ids, layers) for ids in token_ids(run).values()]
    for site, layer in plain[0][0]:
        expected = np.concatenate([sites[site, layer] for sites, _ in plain])
        assert error(run.activations(site, layer).values, expected) < 1e-4, (site, layer)
    logits = run.readout(run.activations("resid_post", run.layers[-1]).values)
    assert error(logits, np.concatenate([each for _, each in plain])) < 1e-4


def hooked_logits(model, ids, site, layer, change):
    """A Llama's logits, with one site's values (positions, width) replaced by `change` of them."""
    block, seen = model.model.layers[layer], {}

    def changed(values, offset=0):
        return (change(values[0] + offset) - offset)[None]

    hooks = {
        "resid_pre": lambda: block.register_forward_pre_hook(lambda _, args: (changed(args[0]),)),
        "attn_out": lambda: block.self_attn.register_forward_hook(lambda _, a, out: (changed(out[0]), None)),
        "resid_mid": lambda: block.self_attn.register_forward_hook(
            lambda _, a, out: (changed(out[0], seen["pre"]), None)
        ),
        "mlp_out": lambda: block.mlp.register_forward_hook(lambda _, a, out: changed(out)),
        "resid_post": lambda: block.register_forward_hook(lambda _, a, out: changed(out)),
    }
    with block.register_forward_pre_hook(lambda _, args: seen.update(pre=args[0][0])), hooks[site]():
        return model(torch.tensor(np.array([ids])).long()).logits[0]


def _last_linear(module):
    return [each for each in module.modules() if getattr(each, "weight", torch.zeros(0)).ndim == 2][-1]


def projections(block):
    """The layers that are given `z` and `neurons`: attention's own output layer, and the MLP's."""
    (attention,) = [each for each in block.children() if "Attention" in type(each).__name__]
    named = dict(attention.named_children())
    heads = next(named[name] for name in ("o_proj", "c_proj", "out_proj", "dense") if name in named)
    if hasattr(block, "fc2"):
        return heads, block.fc2
    mlp = block.mlp
    return heads, mlp.down_proj if hasattr(mlp, "down_proj") else None if hasattr(
        mlp, "experts"
    ) else _last_linear(mlp)


@torch.no_grad()
def plain_inside(model, ids):
    """Of one prompt: `z` and `neurons` (tokens, width), and `pattern` (tokens, heads, tokens)."""
    found = {}
    with ExitStack() as stack:
        for layer, block in enumerate(blocks(model)):
            for name, module in zip(("z", "neurons"), projections(block), strict=True):

                def keep(_, args, key=(name, layer)):
                    found[key] = args[0].reshape(len(ids), -1).numpy()

                if module is not None:
                    stack.enter_context(module.register_forward_pre_hook(keep))
        patterns = model(torch.tensor([list(ids)]), use_cache=False, output_attentions=True).attentions
    return found | {
        ("pattern", layer): each[0].transpose(0, 1).numpy() for layer, each in enumerate(patterns)
    }


@torch.no_grad()
def logits_with(model, ids, changes):
    """The last logits, where for each (`z` or `neurons`, layer) a function alters its (tokens, width) in place."""
    with ExitStack() as stack:
        for (name, layer), change in changes.items():

            def hook(_, args, change=change):
                values = args[0].clone(memory_format=torch.contiguous_format)
                change(values.view(len(ids), -1).numpy())
                return (values,)

            module = projections(blocks(model)[layer])[name == "neurons"]
            stack.enter_context(module.register_forward_pre_hook(hook))
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0, -1].numpy()


def generated(model, ids, count, **options):
    """What transformers' own `generate` adds to one prompt, greedily."""
    ids = torch.tensor([list(ids)])
    options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False) | options
    return model.generate(ids, **options)[0, ids.shape[1] :].tolist()


def hooked_text(model, ids, count, changes, positions):
    """Greedy tokens, with no cache. `changes` has a function for some blocks' outputs, at `positions`."""

    def hook(change, _, args, output):
        _first(output)[0, positions] = change(_first(output)[0, positions])

    text = list(ids)
    with ExitStack() as stack, torch.no_grad():
        for layer, change in changes.items():
            stack.enter_context(blocks(model)[layer].register_forward_hook(partial(hook, change)))
        while len(text) < len(ids) + count and text[len(ids) :][-1:] != [COMMON["eos_token_id"]]:
            text.append(int(model(torch.tensor([text]), use_cache=False).logits[0, -1].argmax()))
    return text[len(ids) :]


def scripted(script, template=CHAT_TEMPLATE, added=()):
    """A model and its tokenizer. After each text of `script` it says the next token given there, and after any other
    token that of `None`, with a chance near 1."""
    own = copy.deepcopy(tokenizer())
    own.add_tokens(list(added))
    own.chat_template = template
    model = build(vocab_size=len(own), num_hidden_layers=1, initializer_range=0.01, tie_word_embeddings=False)
    embed, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data.zero_()
    model.model.norm.weight.data.fill_(1)
    embed[:, 0] = 1
    for place, (before, after) in enumerate(sorted(script.items(), key=lambda each: each[0] is not None)):
        (following,) = own.encode(after)
        head[following, place] = 3
        if before is not None:
            embed[own.encode(before)[-1]] = torch.eye(len(embed[0]))[place]
    return model, own


def saying(*tokens, **options):
    """A scripted model that says these, whatever the prompt, and then stops."""
    return scripted(dict(zip([None, *tokens], [*tokens, "</s>"], strict=True)), **options)


@torch.no_grad()
def logprob(model, prompt, following):
    """Of some tokens after others."""
    scores = model(torch.tensor([[*prompt, *following]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return scores[range(len(following)), following].sum().item()
