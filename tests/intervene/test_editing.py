"""Edits around a user's own `generate`."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from midstream.extract import extract, load_model
from midstream.intervene import direction, editing, run_edits
from midstream.schemas import Edit, InputError
from support import models

PROMPTS = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))
REGIONS = {
    "all": lambda prompt: slice(None),
    "prompt": lambda prompt: slice(prompt),
    "generated": lambda prompt: slice(prompt, None),
    "last,generated": lambda prompt: slice(prompt - 1, None),
    1: lambda prompt: slice(1, 2),
}


def together(model, **options):
    ids = torch.tensor([[1] * (5 - len(each)) + each for each in PROMPTS])
    found = model.generate(
        ids, attention_mask=(ids != 1).long(), max_new_tokens=6, do_sample=False, **options
    )
    return [row[: row.index(1) + 1] if 1 in row else row for row in found[:, 5:].tolist()]


def by_hook(model, change, at):
    return [models.hooked_text(model, ids, 6, {1: change}, REGIONS[at](len(ids))) for ids in PROMPTS]


@pytest.mark.parametrize("at", REGIONS)
@pytest.mark.parametrize("options", [{}, dict(use_cache=False), dict(cache_implementation="static")])
def test_a_padded_batch_gets_what_a_hook_gives_each_prompt(at, options):
    model = models.build()
    with editing(model, VECTOR, layer=1, strength=4, at=at):
        found = together(model, **options)
    assert found == by_hook(model, lambda values: values + 4 * VECTOR, at) != together(model)


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "gpt_neox", "opt", "bloom"])
def test_a_users_function_edits_other_families_from_another_thread(family):
    model, edit = models.build(family), Edit(site="resid_post", layer=1, at="generated", function=torch.neg)
    with editing(model, edit), ThreadPoolExecutor(1) as pool:
        found = pool.submit(together, model).result()
    assert found == by_hook(model, torch.neg, "generated") != together(model)


def test_beams_and_guessed_tokens_are_edited_where_they_should_be():
    model, ids = models.build(), [5, 6, 7, 5, 6, 7, 5, 6]

    def hook(_, args, output):
        return output + 4 * VECTOR * (output.shape[1] == 1)

    with models.blocks(model)[1].register_forward_hook(hook):
        greedy, beams = models.generated(model, ids, 6), together(model, num_beams=3)
    with editing(model, VECTOR, layer=1, strength=4, at="generated"):
        assert models.generated(model, ids, 6, prompt_lookup_num_tokens=3) == greedy
        assert together(model, num_beams=3) == beams


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"])
def test_a_plain_pass_is_edited_at_any_site_and_keeps_its_gradient(site):
    model, scale = models.build(), torch.tensor(2.0, requires_grad=True)
    edits = [
        Edit(site=site, layer=1, at=[0, -1], operation="swap"),
        Edit(site=site, layer=1, at="all", function=lambda values: values * scale),
    ]
    with editing(model, *edits):
        logits = model(torch.tensor(PROMPTS[:1])).logits[0]
    expected = models.hooked_logits(
        model, PROMPTS[0], site, 1, lambda values: values[[4, 1, 2, 3, 0]] * scale
    )
    assert torch.allclose(logits, expected, atol=1e-4)
    slopes = [torch.autograd.grad(each[-1, 3], scale)[0] for each in (logits, expected)]
    assert torch.allclose(*slopes, atol=1e-4)


@torch.no_grad()
def test_a_loop_of_ones_own_is_followed_by_its_caches():
    model, (long, short) = models.build(), (torch.tensor([each]) for each in PROMPTS[:2])
    before = model(long, output_hidden_states=True).hidden_states[2]
    begun = model(long[:, :2]).past_key_values

    def moved(ids, **options):
        return (
            model.model(ids, output_hidden_states=True, **options).hidden_states[2]
            - before[:, -ids.shape[1] :]
        )

    with editing(model, VECTOR, layer=1, at="last"):
        assert torch.allclose(
            moved(long[:, 2:], past_key_values=begun)[0], torch.eye(3)[2:].T * VECTOR, atol=1e-4
        )
    with editing(model, VECTOR, layer=1, at="generated"):
        cache = model(long[:, :4]).past_key_values
        model(torch.cat([long, short], 1))
        assert torch.allclose(moved(long[:, 4:], past_key_values=copy.deepcopy(cache)), VECTOR, atol=1e-4)


def test_an_adapters_model_takes_an_edit_to_one_head():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        models.build(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    ).eval()
    mask, projection = torch.arange(32) >= 8, models.blocks(model)[1].self_attn.o_proj
    with projection.register_forward_pre_hook(lambda _, args: args[0] * mask):
        expected = together(model)
    for site in ("z", "v"):
        with editing(
            model, Edit(site=site, layer=1, at="all", function=torch.zeros_like, dimensions=range(8))
        ):
            assert together(model) == expected
    assert together(model) != expected


def test_the_model_is_left_as_it_was_after_an_error():
    model = models.build().train()

    def state():
        return [
            (set(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ]

    before, signature = state(), inspect.signature(model.forward)
    bad = Edit(site="mlp_out", layer=0, at="all", function=lambda values: values[0])
    with (
        pytest.raises(InputError, match=r"shape \(5, 32\), and returned one of shape \(32,\)"),
        editing(model, bad),
    ):
        assert inspect.signature(model.forward) == signature and model.training
        together(model)
    assert state() == before and all(each.requires_grad for each in model.parameters())


def test_a_saved_direction_and_a_function_serve_a_loaded_model(llama, tmp_path):
    model = load_model(llama)
    run = extract(model, prompts=["six"], out=tmp_path / "s").run()
    found, seen = direction(run, prompts=[("six", "ten")], layers=1, model=model), []
    with editing(model, found, Edit(site="resid_post", layer=2, at="last", function=seen.append)) as module:
        texts = together(module)
        with pytest.raises(InputError, match="inside an `editing` block"):
            run_edits(run, [(0, [])], model=model)
    assert texts == by_hook(module, lambda values: values + torch.tensor(found.vector(1)), "all")
    assert [each.shape for each in seen] == [(1, 32)] * 3

    edit = Edit(site="resid_mid", layer=1, at="all", function=torch.tanh)
    expected = models.hooked_logits(module, run.tokens["token_id"], "resid_mid", 1, torch.tanh)[-1].detach()
    assert models.error(run_edits(run, [(0, [edit])], model=model).values[0], expected.numpy()) < 1e-4


@pytest.mark.parametrize(
    ("edit", "options", "words"),
    [
        (np.ones(31), dict(layer=1), r"shape \(31,\), and the model has width 32"),
        (VECTOR, {}, "Choose where to edit"),
        (VECTOR, dict(layer=1, at="op1"), "Unknown mark"),
        (Edit(site="resid_post", layer=9, at="all", function=abs), {}, "no layer 9"),
        (Edit(site="resid_post", layer=0, at="all", function=abs), dict(strength=2), "An Edit has its own"),
        (Edit(site="resid_post", layer=0, at="all"), {}, "Unknown operation"),
        (Edit(site="pattern", layer=0, at="all", function=abs), {}, "cannot be used here"),
    ],
)
def test_a_bad_edit_is_refused_on_entry(edit, options, words):
    with pytest.raises(InputError, match=words), editing(models.build(), edit, **options):
        pass
