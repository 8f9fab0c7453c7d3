"""Families that are not listed, and models that come compiled, adapted or quantised."""

import json
import os

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from midstream.analyze import attribute
from midstream.extract import extract
from midstream.extract.model import cpu
from midstream.extract.model.adapters import TextAdapter
from midstream.extract.model.survey import survey
from midstream.intervene import editing, run_edits
from midstream.schemas import Edit, InputError, ModelError
from support import models
from support.any_family import PROMPTS, check_run, extract_and_check
from support.cases import usually
from support.shrinking import tiny_model

SHARING = """gemma4 mistral3 mistral4 qwen2_5_vl qwen3_vl glm4 llama4 granitemoe apertus gpt_oss olmo3 ministral3
    deepseek_v3"""
PLAIN = "qwen3_5 qwen3_next lfm2 mpt nemotron_h"


def run_of(model, tmp_path, **options):
    prompts = {"prompt": PROMPTS, "answer": ["sixth 12"] * len(PROMPTS)}
    options |= {"tokenizer": models.tokenizer()} if isinstance(model, torch.nn.Module) else {}
    return extract(model, prompts=prompts, answer_column="answer", out=tmp_path / "store", **options).run()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    usually(
        ["gemma4", "mistral3", "qwen3_vl", "llama4", "gpt_oss", "deepseek_v3", "qwen3_5", "lfm2"],
        f"{SHARING} {PLAIN}".split(),
    ),
)
def test_sites_readout_sharing_and_edits_equal_plain_transformers(family, tmp_path):
    run = extract_and_check(tiny_model(family), tmp_path)
    assert run.manifest.shared == (family in SHARING.split())
    assert run.manifest.model.whole_mlp == (family != "gemma4")


def test_gemma_4_with_layer_scales_shared_keys_and_experts(tmp_path, capsys):
    changes = dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16)
    kinds = ["sliding_attention", "full_attention"] * 2
    model = tiny_model("gemma4_text", num_kv_shared_layers=2, layer_types=kinds, **changes)
    for layer, block in enumerate(model.model.layers):
        block.layer_scalar.fill_(0.4 + 0.1 * layer)
    run = extract_and_check(model, tmp_path)
    assert run.manifest.checks["skipping"] is None
    run.activations("mlp_out", 0)
    assert "also scales the stream" in capsys.readouterr().err
    edit = Edit(site="mlp_out", layer=1, at="last", operation="set", values=torch.zeros(64).numpy())
    with pytest.raises(ModelError, match="mlp_out cannot be edited"):
        run_edits(run, [(0, [edit])])
    with pytest.raises(ModelError, match="mlp_out cannot be edited"), editing(model, edit):
        pass
    with pytest.raises(InputError, match="scale the stream"):
        attribute(run, target="answer")


def test_heads_are_had_in_those_layers_that_have_them(tmp_path):
    model, ids = tiny_model("lfm2"), torch.tensor([[5, 6, 7]])
    with pytest.raises(ModelError, match='in layer 0.*layers="1,3"'):
        run_of(model, tmp_path, sites="z")
    assert run_of(model, tmp_path, sites="z", layers="1,3").activations("z", 3).values.any()
    with editing(model, Edit(site="z", layer=1, at="all", operation="set", values=torch.zeros(64).numpy())):
        edited = model(ids).logits
    model.model.layers[1].self_attn.out_proj.weight.data *= 0
    assert torch.allclose(edited, model(ids).logits, atol=1e-5)


@pytest.mark.parametrize("fault", ["slot", "length"])
def test_what_goes_wrong_only_in_a_large_tree_is_found(fault, tmp_path):
    """Short prompts would pass. One model goes by a token's slot past 300, and one forgets past 100 positions."""
    model = tiny_model("apertus")

    def attend(_, args, kwargs):
        states, mask = kwargs["hidden_states"], kwargs["attention_mask"]
        late = torch.arange(states.shape[1]) >= 300
        if fault == "slot":
            return args, kwargs | {"hidden_states": states * (1 + late[:, None])}
        if mask is None and states.shape[1] > 100:  # as a window is, where the model makes its own mask
            near = torch.ones(states.shape[1], states.shape[1]).tril().triu(-100).bool()
            return args, kwargs | {"attention_mask": near[None, None]}

    model.model.layers[1].self_attn.register_forward_pre_hook(attend, with_kwargs=True)
    run = run_of(model, tmp_path)
    assert not run.manifest.shared and run.manifest.checks["sharing"] > 1e-3
    check_run(run, model)


def test_a_block_that_mixes_tokens_after_attention_is_refused(tmp_path):
    model = tiny_model("apertus")
    model.model.layers[2].mlp.register_forward_hook(lambda _, args, out: out.cumsum(1))
    with pytest.raises(ModelError, match="depends on more than the token's resid_mid"):
        run_of(model, tmp_path)


def test_a_usual_name_that_is_set_to_none_is_no_obstacle(tmp_path):
    model = tiny_model("apertus")
    for block in model.model.layers:
        block.post_attention_layernorm = block.ln_2 = None
    check_run(run_of(model, tmp_path), model)


@pytest.mark.parametrize("keeps_state", [False, True])
def test_only_a_model_that_keeps_nothing_gets_several_threads(keeps_state, monkeypatch):
    model = tiny_model("apertus")
    mlp, forward = model.model.layers[0].mlp, model.model.layers[0].mlp.forward
    if keeps_state:
        mlp.forward = lambda values: vars(mlp).update(last=values) or forward(values)
    with torch.no_grad():
        survey(adapter := TextAdapter(model))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert cpu.count_workers(adapter, 2) == (1 if keeps_state else 2)


@pytest.mark.parametrize("how", ["wrapped", "forward", "blocks"])
def test_a_compiled_model_runs_as_it_was_written(how, tmp_path):
    def never(*_):
        raise AssertionError("it was compiled, and would not notice hooks")

    model, plain = models.build(), models.build()
    if how == "forward":
        model.forward = torch.compile(model.forward, backend=never)
    for layer, block in enumerate(model.model.layers if how == "blocks" else ()):
        model.model.layers[layer] = torch.compile(block, backend=never)
    model = torch.compile(model, backend=never) if how == "wrapped" else model
    models.assert_matches_plain(run_of(model, tmp_path), plain)
    ids, vector = torch.tensor([[5, 6]]), torch.ones(32).numpy()
    with editing(model, vector, layer=1), editing(plain, vector, layer=1):
        assert torch.equal(model(ids).logits, plain(ids).logits)


def test_an_adapters_folder_is_a_model(llama, tmp_path):
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)
    adapted.save_pretrained(folder := tmp_path / "lora")
    models.assert_matches_plain(run_of(folder, tmp_path), adapted.merge_and_unload().eval())

    weights = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[2:]), folder / "adapter_model.safetensors")
    with pytest.raises(ModelError, match="missing adapter keys"):
        run_of(folder, tmp_path, run="lacking")


def quantised(folder, settings, change):
    """Rewrite a checkpoint. `change` gives the tensors that take the place of one."""
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    weights = {new: each for name, old in weights.items() for new, each in change(name, old).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def test_an_fp8_checkpoint_is_dequantised_with_no_kernel_from_the_hub(tmp_path, monkeypatch):
    plain, seen, load = models.build(), [], AutoModelForCausalLM.from_pretrained

    def to_fp8(name, weight):
        if not name.endswith("proj.weight"):
            return {name: weight}
        scales = 0.01 + 0.01 * torch.rand(len(weight) // 16, weight.shape[1] // 16)
        wide = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        narrow = (weight / wide).to(torch.float8_e4m3fn)
        plain.get_parameter(name).data = narrow.float() * wide
        return {name: narrow, f"{name}_scale_inv": scales}

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    folder = quantised(models.save(tmp_path / "model"), settings, to_fp8)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(
        AutoModelForCausalLM,
        "from_pretrained",
        lambda *a, **k: seen.append(os.environ["USE_HUB_KERNELS"]) or load(*a, **k),
    )
    models.assert_matches_plain(run_of(folder, tmp_path, dtype="float32"), plain)
    assert seen == ["NO"] and "USE_HUB_KERNELS" not in os.environ

    plain.model.layers[0].mlp.up_proj.to(torch.float8_e4m3fn)
    with pytest.raises(ModelError, match="FP8 weights"):
        run_of(plain, tmp_path, run="in-memory", sites="z")


def test_an_mxfp4_checkpoint_is_dequantised(tmp_path):
    plain, folder = tiny_model("gpt_oss", intermediate_size=32), tmp_path / "model"
    plain.save_pretrained(folder), models.tokenizer().save_pretrained(folder)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def to_mxfp4(name, weight):
        """Two values of four bits in a byte, the lower first, and a power of two for every 32."""
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: weight}
        codes = torch.randint(16, (len(weight), weight.shape[2], weight.shape[1] // 32, 32))
        powers = torch.randint(-6, -3, codes.shape[:3])
        wide = torch.cat([values, -values])[codes] * 2.0 ** powers[..., None]
        plain.get_parameter(name).data = wide.flatten(2).transpose(1, 2).contiguous()
        return {
            f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
            f"{name}_scales": (powers + 127).byte(),
        }

    check_run(
        run_of(quantised(folder, {"quant_method": "mxfp4"}, to_mxfp4), tmp_path, dtype="float32"), plain
    )


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "of-next-month"])
def test_any_other_quantised_checkpoint_is_refused_by_name(method, tmp_path):
    settings = {"quant_method": method, "bits": 4} | (
        {"load_in_4bit": True} if method == "bitsandbytes" else {}
    )
    folder = quantised(models.save(tmp_path / "model"), settings, lambda name, weight: {name: weight})
    with pytest.raises(ModelError, match=f"quantised with {method}"):
        run_of(folder, tmp_path)
