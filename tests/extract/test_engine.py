"""The engine's reads, edits, gradients and decoding, against plain transformers with hooks written by hand."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from midstream.extract import load_model
from midstream.extract.engine import batches
from midstream.extract.engine.batcher import Batcher, Sizes
from midstream.extract.engine.decoding import Decoder, Limits
from midstream.extract.engine.edits import SiteEdit
from midstream.extract.engine.passes import OUTPUT, Abilities, Engine, Read
from midstream.extract.model.adapters import TextAdapter
from midstream.extract.model.self_checks import abilities_of, check_model
from midstream.schemas import SITES
from midstream.schemas.edits import ONWARD
from midstream.schemas.sites import Site
from support import models

PROMPTS = [
    np.array(each, np.int32) for each in ([5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 20], [5, 6, 7, 8, 30, 31])
]
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))


@contextmanager
def engine_of(model):
    with load_model(model).running() as adapter:
        yield Engine(adapter, abilities_of(check_model(adapter, None, PROMPTS)))


@contextmanager
def tokens_computed(model, layer):
    counts = []
    with models.blocks(model)[layer].mlp.register_forward_hook(
        lambda _, args, out: counts.append(out.shape[:2].numel())
    ):
        yield counts


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("site", SITES)
def test_a_gradient_through_an_edit_is_that_through_a_hook_written_by_hand(site, packed):
    model, weights = models.build(), torch.randn(32, 32, generator=torch.Generator().manual_seed(1)) / 6
    weights.requires_grad_()

    def function(values):
        return values + torch.tanh(values @ weights)

    def at_3(values):
        return torch.cat([values[:3], function(values[3:4]), values[4:]])

    loss = sum(models.hooked_logits(model, each, site, 1, at_3)[-1].log_softmax(-1)[40] for each in PROMPTS)
    (expected,) = torch.autograd.grad(loss, weights)
    with engine_of(model) as engine:
        edits = [SiteEdit(Site(site, 1), index, [3], function) for index in range(3)]
        batch = engine.batch(PROMPTS, edits, packed=packed)
        for _ in range(2):  # the second uses what the first kept
            (logits,) = engine.run(
                batch, [Read(OUTPUT, np.array([path[-1] for path in batch.slots]))], edits, grad=True
            )
            with torch.enable_grad():
                (found,) = torch.autograd.grad(logits.log_softmax(-1)[:, 40].sum(), weights)
            assert models.error(found.numpy(), expected.numpy()) < 1e-4
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_training_repeats_only_what_an_edit_can_change():
    model, shift = models.build(), torch.zeros(32, requires_grad=True)
    with engine_of(model) as engine:
        edits = [
            SiteEdit(Site("resid_pre", 2), i, [len(each) - 1], lambda x: x + shift)
            for i, each in enumerate(PROMPTS)
        ]
        batch = engine.batch(PROMPTS, edits, packed=True)
        reads = [Read(OUTPUT, np.array([path[-1] for path in batch.slots]))]
        engine.run(batch, reads, edits, grad=True)
        with tokens_computed(model, 1) as below, tokens_computed(model, 2) as above:
            engine.run(batch, reads, edits, grad=True)
    assert below == [] and above == [3]


@torch.no_grad()
def generate_by_hand(model, prompt, positions, strength, count):
    """Each token from a pass over the whole text so far. Returns the tokens, and the logits for the last."""

    def steer(_, args, output):
        stream = output if isinstance(output, torch.Tensor) else output[0]
        stream[0, [p for p in range(stream.shape[1]) if p in positions]] += strength * VECTOR

    ids = prompt.tolist()
    with models.blocks(model)[1].register_forward_hook(steer):
        for _ in range(count):
            logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
            ids.append(int(logits.argmax()))
    return ids[len(prompt) :], logits.numpy()


@pytest.mark.parametrize("family", models.CONFIGS)
def test_cached_generation_under_an_edit_equals_rerunning_the_whole_prompt(family, monkeypatch):
    model = models.build(family)
    # In the prompt, in both, and in generated tokens only. Prompts repeat, so the lower layers are skipped.
    cases = [
        (PROMPTS[i % 2], at, i - 2.5)
        for i, at in enumerate([[2], range(1, ONWARD), [8, 9], range(5, ONWARD)] * 2)
    ]
    counts = [6, 3, 5, 6, 1, 6, 6, 2]
    expected = [generate_by_hand(model, *case, count) for case, count in zip(cases, counts, strict=True)]
    assert models.error(expected[3][1], generate_by_hand(model, PROMPTS[1], [], 0, 6)[1]) > 0.01
    edits = [
        SiteEdit(Site("resid_post", 1), i, at, lambda values, strength=strength: values + strength * VECTOR)
        for i, (_, at, strength) in enumerate(cases)
    ]
    with engine_of(model) as checked:
        able = Abilities(packs=family not in models.UNPACKED, caches=True, exact=True)
        assert replace(checked.abilities, most_packed=None) == able
        ways = [(False, True, False), (False, True, True), (False, False, False)]
        for packed, caches, as_on_a_gpu in ways + ([(True, True, False)] if checked.abilities.packs else []):
            monkeypatch.setattr(batches, "runs_ahead", lambda _, answer=as_on_a_gpu: answer)
            engine, latest = Engine(checked.adapter, Abilities(caches=caches)), []
            decoder = Decoder(
                engine, [case[0] for case in cases], [()] * 8, edits, packed=packed, generates=True
            )
            with model.get_output_embeddings().register_forward_hook(
                lambda _, a, out, seen=latest: seen.append(out)
            ):
                decoder.score()
                found = decoder.generate(
                    range(8),
                    Limits((), None),
                    lambda i, new, _: new if len(new) == counts[i] else None,
                )
            assert [found[i] for i in range(8)] == [tokens for tokens, _ in expected]
            if family not in ("gemma2", "granite", "cohere"):  # whose logits are changed after the head
                assert models.error(latest[-1][0, 0].numpy(), expected[0][1]) < 1e-4


def test_generating_computes_each_token_once():
    model = models.build()
    with engine_of(model) as engine:
        for packed in (True, False):
            decoder = Decoder(engine, PROMPTS, [()] * 3, packed=packed, generates=True)
            decoder.score()
            with tokens_computed(model, 0) as counts:
                decoder.generate(range(3), Limits((), None), lambda i, new, _: len(new) == 3 + i or None)
            assert counts == [3, 3, 2, 1]


@pytest.mark.parametrize(("packed", "caches"), [(True, True), (False, True), (False, False)])
def test_a_text_that_follows_an_answer_takes_no_further_steps_for_that(packed, caches):
    model = models.build()
    texts = [list(models.generated(model, prompt, 4)) for prompt in PROMPTS]
    other = [(text[1] + 1) % models.VOCABULARY for text in texts]
    answers = [[[texts[0]]], [[[texts[1][0], other[1], 5, 6]], [[7, 8]]], [[[other[2], 9]]]]
    with engine_of(model) as checked:
        engine = Engine(checked.adapter, Abilities(caches=caches))
        decoder = Decoder(engine, PROMPTS, answers, packed=packed, generates=True)
        decoder.score()
        with tokens_computed(model, 0) as counts:
            found = decoder.generate(
                range(3), Limits((), None), lambda _, new, ended: new if len(new) == 4 else None
            )
    assert [found[i] for i in range(3)] == texts and (not caches or counts == [2, 2, 1])


def test_an_edit_that_its_batch_was_not_laid_out_for_is_refused():
    with engine_of(models.build()) as engine:
        batch = engine.batch(PROMPTS, packed=True)
        with pytest.raises(ValueError, match="laid out"):
            engine.run(
                batch, [Read(OUTPUT, batch.slots[0])], [SiteEdit(Site("resid_pre", 0), 0, [1], torch.neg)]
            )


def test_unrelated_text_runs_with_no_mask_on_a_gpu(monkeypatch):
    model, masks = models.build(), []
    model.set_attn_implementation("sdpa")
    real = torch.nn.functional.scaled_dot_product_attention
    with engine_of(model) as engine:
        monkeypatch.setattr(batches, "runs_ahead", lambda _: True)
        monkeypatch.setattr(
            torch.nn.functional,
            "scaled_dot_product_attention",
            lambda *args, **named: (
                masks.append((named["attn_mask"], named["is_causal"])) or real(*args, **named)
            ),
        )
        monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: pytest.fail("the host waited for the device"))
        batch = engine.batch(PROMPTS)
        engine.run(batch, [Read(Site("resid_post", 2), batch.slots[1])])
    assert masks == [(None, True)] * 3


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_tree_is_packed_only_where_that_saves_work(on_cpu):
    batcher = Batcher(TextAdapter(models.build()), packs=True, tokens=16_384)
    batcher.on_cpu, batcher.width = on_cpu, 3072

    def cut(lengths, shared):
        lengths = np.resize(lengths, 2000)
        return batcher.cut(Sizes(lengths, np.full(2000, shared), lengths - shared, np.ones(2000, int)), 0)

    assert cut(128, 0) == cut(128, 1) == (slice(0, 128), False, 16_384)
    assert cut(10, 6)[1] and cut([400, 10, 10, 10], 0)[1]
    batcher.tokens = 100
    assert cut(10, 6)[2] <= 106 and cut(10, 0)[2] == 100 and cut(500, 0).items == slice(0, 1)
