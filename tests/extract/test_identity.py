"""Models with the same weights that compute different things are different models."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from midstream.analyze import probe
from midstream.extract import extract, load_model
from midstream.extract.engine import editor, loaded_model
from midstream.extract.model.loading import TextSource
from midstream.intervene import patch, run_edits, steer
from midstream.schemas import InputError, ModelError, StoreError
from midstream.store import open_store
from midstream.studies import evidence
from support import models
from support.cases import usually

OPTIONS = dict(tokenizer=models.tokenizer(), sample=60, run="mine")


def with_adapter():
    return get_peft_model(models.build(), LoraConfig(target_modules=["down_proj"], init_lora_weights=False))


def rescale(model):
    for module in model.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("default", 0.99)


def blocks(model):
    return model.get_base_model().model.layers


def set_eps(model):
    model.config.rms_norm_eps = 0.1
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 0.1


CHANGES = {
    "config": set_eps,
    "adapters off": lambda model: model.base_model.disable_adapter_layers(),
    "adapter's scale": rescale,
    "hook": lambda model: blocks(model)[1].mlp.register_forward_hook(lambda _, a, out: out * 1.01),
    "hook on the last layer": lambda model: blocks(model)[2].mlp.register_forward_hook(
        lambda _, a, out: out + 0.01
    ),
    "attribute": lambda model: setattr(blocks(model)[0].self_attn, "scaling", 0.3),
    "buffer": lambda model: model.get_base_model().model.rotary_emb.inv_freq.mul_(1.1),
}


def pair(run):
    examples = run.examples.filter(form="a o b o c").unique("answer", maintain_order=True)
    return dict(source=examples["example_id"][0], target=examples["example_id"][1], layers=0)


@pytest.mark.parametrize("dtype", usually([torch.bfloat16], [torch.float32, torch.bfloat16]))
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_changed_model_is_never_taken_for_the_first(change, dtype, tmp_path):
    model, options = with_adapter().to(dtype), OPTIONS | dict(layers=0)
    first = extract(model, out=tmp_path / "one", **options).run()
    saved = patch(first, model=model, **pair(first))
    CHANGES[change](model)

    with pytest.raises(
        StoreError, match="already exists, with (another|a model that computes something else)"
    ):
        extract(model, out=tmp_path / "one", **options)
    for recompute in (False, True):
        with pytest.raises(ModelError, match="is not the model of the run"):
            patch(first, model=model, recompute=recompute, **pair(first))
    assert patch(first, **pair(first)).table.equals(saved.table)

    extract(model, out=tmp_path / "two", **options)
    one, two = (open_store(tmp_path / name, results=tmp_path / "results").run() for name in ("one", "two"))
    assert one.id != two.id and probe(one, target="a").id != probe(two, target="a").id


def test_a_hook_that_changes_nothing_leaves_the_model_the_same(tmp_path, capsys):
    model = models.build()
    first = extract(model, out=tmp_path / "s", **OPTIONS).run()
    model.model.layers[1].register_forward_hook(lambda *_: None)
    assert extract(model, out=tmp_path / "s", **OPTIONS).run().id == first.id
    assert "already complete" in capsys.readouterr().err
    assert run_edits(first, [(first.examples["example_id"][0], [])], model=model).values.shape == (
        1,
        models.VOCABULARY,
    )


def test_one_model_is_the_same_from_its_folder_and_in_memory(llama, store, capsys):
    model = models.load(llama)  # with other attention, so that it rounds differently
    extract(model, tokenizer=models.tokenizer(), out=store, sample=300)
    assert "already complete" in capsys.readouterr().err


def test_a_change_that_the_signature_misses_is_found_in_the_stored_rows(tmp_path):
    def late(_, args, out):
        out[:, 55:] += 1

    model = models.build()
    run = extract(model, tokenizer=models.tokenizer(), prompts=["7" * 70], out=tmp_path / "s").run()
    model.model.layers[0].mlp.register_forward_hook(late)
    with pytest.raises(ModelError, match="other activations, unedited"):
        run_edits(run, [(0, [])], model=model)
    with pytest.raises(StoreError, match="computes something else"):
        extract(model, tokenizer=models.tokenizer(), prompts=["7" * 70], out=tmp_path / "s")


def test_evidence_and_steering_check_the_model_too(tmp_path):
    model = models.build()
    run = extract(model, out=tmp_path / "s", **OPTIONS | dict(sample=200)).run()
    calls = [
        lambda: evidence(run, target="intermediate", layers=1, sample=10, model=model),
        lambda: steer(run, layer=1, ablate="zero", sample=2, model=model),
    ]
    assert all(call().table.height for call in calls)
    model.model.norm.register_forward_hook(lambda _, a, out: out * 1.1)
    for call in calls:
        with pytest.raises(ModelError, match="computes something else"):
            call()


class Scaled(torch.nn.Module):
    """As transformers' FP8 layer does, it applies its scale only while its weight has 8 bits."""

    def __init__(self, linear):
        super().__init__()
        self.weight = torch.nn.Parameter(
            (linear.weight.data * 100).to(torch.float8_e4m3fn), requires_grad=False
        )

    def forward(self, inputs):
        scale = 0.01 if self.weight.element_size() == 1 else 1
        return inputs @ (self.weight.to(inputs.dtype) * scale).T


@pytest.mark.parametrize("by_name", [True, False])
def test_fp8_weights_are_not_edited_without_their_scales(by_name, tmp_path, monkeypatch):
    model = models.build().bfloat16()
    model.model.layers[1].mlp.down_proj = Scaled(model.model.layers[1].mlp.down_proj)
    run = extract(model, out=tmp_path / "s", **OPTIONS).run()
    if not by_name:
        monkeypatch.setattr(editor, "require_wide_weights", lambda _: None)
    with pytest.raises(ModelError, match="FP8" if by_name else "other activations, unedited"):
        run_edits(run, [(run.examples["example_id"][0], [])], model=model)


def test_a_loaded_model_is_loaded_and_hashed_once_and_gives_the_same_run(
    llama, pristine, tmp_path, monkeypatch
):
    loads, hashes, real_load, real_hash = [], [], TextSource.load, loaded_model.xxhash.xxh3_128_digest
    monkeypatch.setattr(TextSource, "load", lambda *args: loads.append(1) or real_load(*args))
    monkeypatch.setattr(
        loaded_model.xxhash, "xxh3_128_digest", lambda data: hashes.append(1) or real_hash(data)
    )
    model = load_model(llama)
    run = extract(model, out=tmp_path / "s", sample=300, part_rows=512).run()
    extract(model, out=tmp_path / "s", run="other", sample=5)
    found = patch(run, model=model, **pair(run))
    assert len(loads) == 1 and len(hashes) == len(list(models.build().parameters()))
    assert run.id == open_store(pristine).run().id and found.table.equals(
        patch(run, recompute=True, **pair(run)).table
    )
    for late in (dict(dtype="bfloat16"), dict(revision="step1000"), dict(tokenizer=models.tokenizer(True))):
        with pytest.raises(InputError, match="used as it is"):
            extract(model, out=tmp_path / "t", **late)


@pytest.mark.parametrize("how", ["hook", "config", "one unused weight"])
def test_a_loaded_model_that_is_then_changed_is_another_model(how, llama, store, tmp_path):
    model, run = load_model(llama), open_store(store).run()
    variants = [(run.examples["example_id"][0], [])]
    run_edits(run, variants, model=model)
    layer = model.model.model.layers[2].mlp.down_proj
    if how == "hook":
        layer.register_forward_hook(lambda _, a, out: out * 1.01)
    elif how == "config":
        model.model.config.max_position_embeddings = 200
    else:
        model.model.model.embed_tokens.weight.data[-1] *= -1
    with pytest.raises(ModelError, match="is not the model of the run"):
        run_edits(run, variants, model=model)
    assert extract(model, out=tmp_path / "other", sample=300).run().id != run.id


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hook_that_acts_on_one_rare_token_is_found(dtype, tmp_path):
    model, rare = models.build().to(dtype), models.tokenizer()("~")["input_ids"][0]
    options = dict(tokenizer=models.tokenizer(), prompts=[f"{n} is the capital" for n in range(30)] + ["9 ~"])
    run = extract(model, out=tmp_path / "s", **options).run()
    model.model.embed_tokens.register_forward_hook(
        lambda _, args, out: out.where(args[0][..., None] != rare, -out)
    )
    with pytest.raises(ModelError, match="other activations, unedited"):
        run_edits(run, [(30, [])], model=model)
    with pytest.raises(StoreError, match="computes something else"):
        extract(model, out=tmp_path / "s", **options)
    assert extract(model, out=tmp_path / "other", **options).run().id != run.id


def test_other_end_tokens_make_another_run(tmp_path):
    model = models.build()
    run = extract(model, out=tmp_path / "s", **OPTIONS).run()
    model.generation_config.eos_token_id = [1, 77]
    with pytest.raises(StoreError, match="other tokens that end an answer"):
        extract(model, out=tmp_path / "s", **OPTIONS)
    assert extract(model, out=tmp_path / "other", **OPTIONS).run().id != run.id


def test_an_unlisted_family_is_known_for_itself(tmp_path, capsys):
    model = models.build("exaone4", intermediate_size=48, num_key_value_heads=2)
    for _ in range(2):
        run = extract(model, out=tmp_path / "s", sites="mlp_out", **OPTIONS).run()
    assert "already complete" in capsys.readouterr().err
    assert run_edits(run, [(run.examples["example_id"][0], [])], model=model).noise_floor < 1e-4
