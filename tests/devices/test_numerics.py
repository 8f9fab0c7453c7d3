"""A pass gives the same numbers whatever torch has been set to, and leaves those settings as they were."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Event

import numpy as np
import pytest
import torch
from torch import backends
from transformers import AutoModelForCausalLM

from midstream.extract import extract, load_model
from midstream.extract.engine import loaded_model
from midstream.extract.model import self_checks
from midstream.extract.model.numerics import fixed_numerics
from midstream.intervene import run_edits
from midstream.schemas import Edit, ModelError
from support import models
from support.files import contents
from support.shrinking import tiny_model
from support.stand_in import apart, state

WAYS = {
    "untouched": "",
    "old": "torch.set_float32_matmul_precision('medium')",
    "flag": "torch.backends.cuda.matmul.allow_tf32 = True",
    "new": "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "all": "torch.backends.fp32_precision = 'tf32'",
    "sums": "torch.backends.cuda.matmul.allow_fp16_accumulation = True",
    "kernels": "torch.backends.cuda.enable_flash_sdp(False)",
}


def settings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:  # torch's old settings cannot be read once the new ones disagree
            return None

    cuda = backends.cuda
    return {
        "products": [
            each.fp32_precision for each in (cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)
        ],
        "old": [read(torch.get_float32_matmul_precision), read(lambda: cuda.matmul.allow_tf32)],
        "sums": cuda.matmul.allow_fp16_accumulation or cuda.matmul.allow_bf16_reduced_precision_reduction,
        "kernels": [cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled()],
    }


@pytest.mark.parametrize("way", WAYS)
@apart
def test_settings_are_fixed_during_a_pass_and_given_back_after_a_failure(way):
    exec(WAYS[way])
    before = settings()
    with pytest.raises(ZeroDivisionError), load_model(tiny_model("lfm2")).running():
        during = settings()
        raise ZeroDivisionError
    assert during == {
        "products": ["ieee"] * 3,
        "old": ["highest", False],
        "sums": False,
        "kernels": [True, False],
    }
    assert settings() == before


def test_settings_stay_fixed_until_the_last_thread_is_done():
    entered, other_left = Event(), Event()

    def longer():
        with fixed_numerics([]):
            entered.set()
            other_left.wait(10)
            return backends.cuda.cudnn_sdp_enabled()

    with ThreadPoolExecutor(1) as pool:
        with fixed_numerics([]):
            during = pool.submit(longer)
            entered.wait(10)
        other_left.set()
    assert (during.result(), backends.cuda.cudnn_sdp_enabled()) == (False, True)


def test_a_users_autocast_changes_no_byte(llama, tmp_path):
    options = dict(sample=20, device="cpu")
    extract(llama, out=tmp_path / "plain", **options)
    with torch.autocast("cpu"):
        extract(llama, out=tmp_path / "cast", **options)
        assert torch.is_autocast_enabled("cpu")
    assert contents(tmp_path / "cast") == contents(tmp_path / "plain")


@pytest.mark.slow
@apart
def test_with_tf32_around_it_a_real_gpt2_store_resumes_and_takes_an_edit(tmp_path):
    options = dict(task="ioi", sample=9, part_rows=64, layers=11, sites="resid_post", out=tmp_path / "s")
    loaded = load_model(models.GPT2)
    extract(loaded, **options)
    whole = contents(tmp_path / "s")
    next(tmp_path.glob("s/runs/*/*/activations/resid_post_11/c.1.0")).unlink()
    torch.set_float32_matmul_precision("high")
    run = extract(loaded, **options).run()
    assert contents(tmp_path / "s") == whole

    (example, ids), plain = next(iter(models.token_ids(run).items())), models.load(models.GPT2)
    edit = Edit(site="resid_post", layer=5, at="last", operation="add", values=np.arange(768) / 768)
    found = run_edits(run, [(example, [edit])], model=loaded).values[0]
    with torch.no_grad(), plain.transformer.h[5].register_forward_hook(add_at_last(edit.values)):
        expected = plain(torch.tensor([ids])).logits[0, -1].numpy()
    assert models.error(found, expected) < 1e-5

    loaded_model.fixed_numerics = lambda *_: nullcontext()  # so the imitation does matter
    with pytest.raises(ModelError, match="computes something else"):
        run_edits(run, [(example, [edit])], model=loaded)


def add_at_last(values):
    def hook(_, args, output):
        output[0, -1] += torch.tensor(values, dtype=torch.float32)

    return hook


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@apart
def test_a_run_with_grouped_queries_uses_neither_cudnn_nor_the_kernel_that_holds_all_scores(
    dtype, llama, tmp_path
):
    plain = AutoModelForCausalLM.from_pretrained(llama, dtype=dtype).to("xg:0")
    plain(torch.tensor([[5, 6, 7]], device="xg:0"))
    assert set(state.attention) == {"math" if dtype == "float32" else "cudnn"}

    state.attention.clear()
    extract(llama, out=tmp_path / "s", prompts=["1 2 " * 60, "3 4 " * 60], dtype=dtype, generate=3)
    n_checks, n_layers = (
        2,
        3,
    )  # the prompts are checked and then the texts, each with attention spelled out once
    assert state.attention.pop("math") == n_checks * n_layers
    assert set(state.attention) == ({"efficient"} if dtype == "float32" else {"efficient", "flash"})


def wrong(kernel, dtype, masked):
    def faulty(name, mask, found):
        return found.roll(1, 1) if (name, found.dtype, mask is not None) == (kernel, dtype, masked) else found

    return faulty


@pytest.mark.parametrize(("kernel", "dtype"), [("flash", "bfloat16"), ("efficient", "float32")])
@apart
def test_a_wrong_kernel_in_the_runs_own_dtype_is_refused(kernel, dtype, llama, tmp_path):
    state.faulty = wrong(kernel, getattr(torch, dtype), masked=False)
    with pytest.raises(ModelError, match=f"in {dtype} on xg:0, torch's fused attention gives other"):
        extract(llama, out=tmp_path / "s", sample=8, dtype=dtype)
    assert not (tmp_path / "s").exists()


@apart
def test_a_16_bit_kernel_that_is_wrong_under_a_mask_is_not_given_trees(llama, tmp_path):
    options = dict(sample=8, dtype="bfloat16", predict=False)
    assert extract(llama, out=tmp_path / "right", **options).run().manifest.shared
    state.faulty = wrong("efficient", torch.bfloat16, masked=True)
    run = extract(llama, out=tmp_path / "s", **options).run()
    exact = extract(llama, out=tmp_path / "cpu", sample=8, device="cpu").run()
    assert not run.manifest.shared
    assert models.error(*(each.activations("resid_post", 2).values for each in (run, exact))) < 0.05


@pytest.mark.parametrize("fault", [None, "window", "looks ahead"])
def test_a_fault_that_only_a_long_prompt_shows_is_found_in_16_bits(fault, tmp_path, monkeypatch):
    model = models.build("mistral", sliding_window=self_checks.IN_FLOAT32).bfloat16()
    options = dict(tokenizer=models.tokenizer(), prompts=["1 2 * 3 - 4 5" * 20], out=tmp_path / "s")
    if fault == "window":
        monkeypatch.setattr("midstream.extract.engine.batches.sliding_window", lambda config: None)
        options["prompts"] = [options["prompts"][0], "6 7"]
    if fault == "looks ahead":
        mlp = model.model.layers[1].mlp
        mlp.register_forward_hook(lambda _, args, out: out * (1.08 if out.shape[1] > 150 else 1))
        with pytest.raises(ModelError, match="depend on later tokens"):
            extract(model, **options)
    else:
        assert extract(model, **options).run().manifest.shared == (not fault)


@pytest.mark.parametrize(
    ("size", "words"), [(0, None), (40, "For finer work"), (1000, 'Use dtype="float32"')]
)
def test_a_dtype_that_spoils_a_models_activations_is_named(size, words, tmp_path, capsys):
    """Adding a constant and taking it away again loses the more, the larger it is."""
    model = models.build(initializer_range=0.02).bfloat16()
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: out + size / 20 - size / 20)
    with pytest.raises(ModelError, match=words) if size == 1000 else nullcontext():
        extract(model, tokenizer=models.tokenizer(), sample=4, out=tmp_path / "s")
        assert ("off those of float32. For finer work" in capsys.readouterr().err) == bool(words)


@apart
def test_a_users_hook_that_holds_a_16_bit_weight_runs_through_the_checks(tmp_path):
    model = models.build().to("xg:0", torch.bfloat16)
    weight = model.model.layers[0].self_attn.q_proj.weight
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: out + out @ weight.T / 10)
    run = extract(model, tokenizer=models.tokenizer(), sample=4, out=tmp_path / "s").run()
    assert run.manifest.signature.hooks == ["model.layers.1.mlp"]
