import numpy as np
import pytest
import torch
from simulations.worlds import World

from midstream.analyze import lens, tune_lens
from midstream.analyze.lenses import tuning
from midstream.analyze.lenses.translators import Teacher
from midstream.extract import extract
from midstream.schemas import InputError
from midstream.schemas.manifest import ReadoutInfo
from midstream.store import open_store
from midstream.store.readout import Readout
from midstream.system.atomic import write_sealed
from support import models


@pytest.mark.parametrize(
    "info", [dict(norm="layer"), dict(norm="rms", scale=0.5, soft_cap=3.0), dict(norm="none")]
)
def test_the_divergence_and_its_gradient_equal_torchs(info):
    rng = np.random.default_rng(0)
    shapes = dict(unembedding=(30, 8), norm_weight=(8,), norm_bias=(8,), bias=(30,))
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    finals, values = rng.standard_normal((2, 5, 8), np.float32)
    own = {name: torch.tensor(each) for name, each in tensors.items()}

    def logprobs(x):
        if info["norm"] != "none":
            norm = torch.layer_norm if info["norm"] == "layer" else torch.rms_norm
            x = norm(x, (8,), eps=1e-5) * own["norm_weight"] + own["norm_bias"]
        logits = (x @ own["unembedding"].T + own["bias"]) * info.get("scale", 1)
        return (3 * torch.tanh(logits / 3) if "soft_cap" in info else logits).log_softmax(1)

    x = torch.tensor(values, requires_grad=True)
    each = torch.kl_div(logprobs(x), logprobs(torch.tensor(finals)), reduction=0, log_target=True).sum(1)
    each.sum().backward()
    teacher = Teacher(Readout(ReadoutInfo(eps=1e-5, **info), tensors), finals)
    np.testing.assert_allclose(teacher.divergence(values), each.detach(), rtol=1e-4)
    np.testing.assert_allclose(teacher.gradient(values), x.grad, atol=1e-4)


def test_a_planted_affine_map_is_recovered(tmp_path):
    """The one layer is a rotation and a shift. The final norm leaves the map's scale open."""
    world = World(tmp_path, 0, 3000, n_layers=1)
    matrix, shift = torch.linalg.qr(torch.randn(16, 16))[0] * torch.linspace(0.5, 2, 16), torch.randn(16)
    block, seen = world.model.model.layers[0], []
    block.self_attn.o_proj.weight.zero_()
    block.post_attention_layernorm.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    block.mlp.register_forward_hook(lambda *_: seen[-1] @ matrix + shift - seen.pop())
    world.model.lm_head.weight.normal_()
    run = world.run({"prompt": world.prompts(np.arange(3000)[:, None])})
    result = tune_lens(run, sites="resid_pre")
    (row,) = result.table.to_dicts()
    assert row["plain_kl"] > 5 and row["kl"] < 1e-4 and row["ci_low"] > 5

    found = result.translate(np.vstack([np.zeros(16), np.eye(16)]), "resid_pre", 0)
    found, planted = np.vstack([found[1:] - found[0], found[0]]), np.vstack([matrix, shift])
    np.testing.assert_allclose(found * np.linalg.norm(planted) / np.linalg.norm(found), planted, atol=1e-3)


@pytest.fixture
def tuned(store):
    return tune_lens(open_store(store).run(), steps=4)


def test_each_site_is_nearer_to_the_live_model_on_another_run(tuned, store, llama, cli):
    other = extract(llama, out=store, run="other", sample=20, seed=5, predict=False).run()
    model, last = models.load(llama), other.activations("resid_mid", 1, at="last")
    with torch.no_grad():
        output = torch.stack(
            [model(torch.tensor([ids])).logits[0, -1] for ids in models.token_ids(other).values()]
        )
    logits = [other.readout(each) for each in (tuned.translate(last.values, "resid_mid", 1), last.values)]
    near, far = (-(output.softmax(1) * torch.tensor(each).log_softmax(1)).sum(1).mean() for each in logits)
    assert near < far and (tuned.table["gain"] > 0).to_list() == [True] * 6 + [False]

    grid = lens(other, example=last.index["example_id"][0], tuned=tuned.id, top_k=2)
    assert grid.table.filter(site="resid_mid", layer=1)["token_id"].to_list() == list(
        np.argsort(-logits[0][0])[:2]
    )
    printed = cli("lens", store, "--run", "other", "--target", "a", "--tuned", tuned.id)
    assert "as the top token" in printed.out and "trained to foresee" in printed.err
    assert "foresee" in tuned.sentence()


@pytest.fixture
def few(tmp_path):
    """A lens of 50 texts of 4 words, the ids of the 10 on which it was tested, and a maker of another run."""
    world = World(tmp_path, 0, 5000, n_layers=2)
    prompts = world.random_prompts(50, 4)
    run = world.run({"prompt": prompts})
    tuned = tune_lens(run, group="example_id", steps=0)
    tested = tuning._split(run.samples(), "example_id", 0).test["example_id"].unique()

    def other(prompts):
        return extract(world.loaded, prompts=prompts, out=tmp_path / "store", run="other", predict=False).run(
            "other"
        )

    return other, run, prompts, tuned, tested


def test_a_lens_is_scored_only_on_the_texts_that_it_was_tested_on(few):
    _, run, _, tuned, tested = few
    scored = lens(run, target="example_id % 10", tuned=tuned)
    assert set(scored["lens_results"]["example_id"]) == set(tested) and len(tested) == 10
    assert any("Left out 40 of 50 samples" in note for note in scored.notes)


def test_what_a_lens_was_fitted_on_is_known_in_another_run_by_its_tokens(few):
    other, _, prompts, tuned, tested = few
    fitted = [f"{each} w1" for number, each in enumerate(prompts) if number not in tested]
    longer = other(fitted[::-1])
    scored = lens(longer, target="example_id % 10", at="all", tuned=tuned)["lens_results"]
    assert scored["position"].unique().to_list() == [4]
    with pytest.raises(InputError, match="None of these 40 samples"):
        lens(longer, target="example_id % 10", at="all", where="position = 1", tuned=tuned)
    assert any("not held out" in note for note in lens(longer, example=0, at="all", tuned=tuned).notes)


def test_a_lens_with_no_record_of_its_texts_is_not_scored_on_its_own_run(few):
    other, run, prompts, tuned, _ = few
    del tuned._arrays["fitted_on"]
    with pytest.raises(InputError, match="run its command again"):
        lens(run, target="example_id % 10", tuned=tuned)
    assert any("may not be held out" in note for note in lens(run, example=0, tuned=tuned).notes)
    elsewhere = lens(other(prompts[1:]), target="example_id % 10", tuned=tuned)
    assert any("may not be held out" in note for note in elsewhere.notes)


def test_a_result_from_before_fitted_samples_were_left_out_is_outdated_and_not_served(few):
    _, run, _, tuned, _ = few
    asked = [
        dict(target="example_id % 10", tuned=tuned),
        dict(target="example_id % 10"),
        dict(example=0, tuned=tuned),
    ]
    results = [lens(run, **each) for each in asked]
    for saved in (each.saved[0] for each in results):
        write_sealed(
            saved.folder.path("analysis.json"),
            saved.record.model_dump(mode="json", exclude={"leaves_out_fitted"}),
        )
    run.store.refresh_catalog()
    query = "select analysis_id, outdated from analyses where outdated is not null"
    assert run.store.sql(query).rows() == [
        (results[0].id, f"it may count samples that {tuned.id} was fitted on")
    ]
    assert results[0].id not in run.store.sql("from findings")["analysis_id"]
    assert not lens(run, **asked[0]).outdated
    assert run.store.sql(query).is_empty() and results[0].id in run.store.sql("from findings")["analysis_id"]


def test_sites_tuned_a_few_at_a_time_get_the_same_maps(tuned, store, monkeypatch):
    monkeypatch.setattr(tuning, "MEMORY_BYTES", 1)
    again = tune_lens(open_store(store).run(), steps=4, recompute=True)
    np.testing.assert_allclose(again.table["kl"], tuned.table["kl"], rtol=1e-4)


def test_a_lens_serves_another_store_of_its_model_and_no_other_model(tuned, store, llama, tmp_path):
    options, name = dict(out=tmp_path / "b", sample=30, predict=False), f"{store}:{tuned.id}"
    same = extract(llama, run="same", sites="resid_post", **options).run()
    assert lens(same, target="a", tuned=name).table["site"].unique().to_list() == ["resid_post"]
    changed = models.load(llama)
    changed.model.layers[1].mlp.down_proj.weight.data *= 1.01
    others = [dict(model=changed, tokenizer=models.tokenizer()), dict(model=llama, random_init=True)]
    for number, other in enumerate(others):
        with pytest.raises(InputError, match="another model.*other weights"):
            lens(extract(**other, run=f"r{number}", **options).run(f"r{number}"), target="a", tuned=name)


def test_bad_input_is_explained(store, llama):
    run = open_store(store).run()
    one = tune_lens(run, layers=1, sites="resid_post", steps=0)
    early = extract(llama, out=store, run="early", sample=20, layers=0, predict=False).run()
    for words, ask in {
        "no map for resid_post of layer 0": lambda: lens(run, target="a", tuned=one, layers=0),
        "norm=False": lambda: lens(run, target="a", tuned=one, norm=False),
        "tuned lens 'x'": lambda: lens(run, target="a", tuned="x"),
        "needs 10 values of form": lambda: tune_lens(run, group="form"),
        "needs no tuning": lambda: tune_lens(run, layers=2, sites="resid_post"),
        "lacks resid_post of the last layer": lambda: tune_lens(early),
    }.items():
        with pytest.raises(InputError, match=words):
            ask()
