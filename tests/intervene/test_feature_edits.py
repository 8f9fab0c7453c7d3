import shutil

import numpy as np
import pytest
import torch

from midstream.analyze import probe
from midstream.extract import extract, load_model
from midstream.intervene import ablate, apply_probe, features, patch, steer
from midstream.schemas import InputError
from midstream.schemas.sites import parse_numbers
from midstream.store import open_store
from support import models
from support.autoencoders import ANY_FIT, saelens, sparsify, topk, weights

W = weights() | {"W_dec": weights()["W_dec"] / 3}
ROWS = [
    {"prompt": f"{a} + {b} = ", "answer": a, "wrong": b} for a in range(1, 7) for b in range(1, 7) if a != b
]
SCORED = dict(answer="answer", against="wrong")


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    folder, loaded = tmp_path_factory.mktemp("features"), load_model(llama)
    run = extract(loaded, prompts=ROWS, out=folder / "s", answer_column="answer", join="none").run()
    described = features(run, sae=saelens(folder / "sae", W), **ANY_FIT)
    ids = list(models.token_ids(run).values())
    return (
        run,
        loaded,
        models.load(llama),
        ids,
        described.table.sort("count")["feature"][-2:].sort().to_list(),
    )


def lead(run, logits, example):
    right, wrong = (run.tokenizer.token_to_id(str(ROWS[example][name])) for name in ("answer", "wrong"))
    return (logits[-1, right] - logits[-1, wrong]).item()


def with_features(change):
    """The decoder's output for the changed features, and the error as it was."""

    def edit(x):
        old = topk(W, x.detach().numpy())
        error = x - torch.tensor(old @ W["W_dec"] + W["b_dec"])
        return torch.tensor(change(old.copy()) @ W["W_dec"] + W["b_dec"]).float() + error

    return edit


@pytest.mark.parametrize("keep", [False, True])
def test_an_ablation_zeroes_the_features_and_carries_the_error(made, keep):
    run, loaded, model, ids, chosen = made
    result = ablate(run, features=chosen, keep=keep, sample=3, controls=4, model=loaded, **SCORED)
    mask = np.isin(np.arange(48), chosen) == keep
    for row in result["ablate_examples"].to_dicts():
        logits = models.hooked_logits(
            model, ids[row["example_id"]], "resid_post", 1, with_features(lambda f: f * mask)
        )
        assert row["after"] == pytest.approx(lead(run, logits, row["example_id"]), abs=1e-5)
        assert abs(row["after"] - row["before"]) > 1e-4
    edited = run.activations(
        "sae1", where=f"example_id in {result['ablate_examples']['example_id'].to_list()}"
    )
    silent = set(np.flatnonzero(~edited.values.any(0)).astype(str))
    drawn = {str(each) for units in result["ablate_null"]["units"] for each in parse_numbers(units, "")}
    assert silent and not drawn & (silent | set(map(str, chosen)))

    # A control is scaled to move the site as far as the chosen feature does.
    old = topk(W, run.activations("resid_post", 1, where="example_id = 0").values)
    amounts, shares = old.sum(0) * np.linalg.norm(W["W_dec"], axis=1), np.zeros(48)
    asked = dict(keep=keep, where="example_id = 0", controls=1, model=loaded, **SCORED)
    one = ablate(run, features=amounts.argmax(), **asked)
    other = int(one["ablate_null"]["units"][0])
    shares[other] = amounts.max() / amounts[other]
    logits = models.hooked_logits(
        model, ids[0], "resid_post", 1, with_features(lambda f: f * (shares if keep else 1 - shares))
    )
    assert one["ablate_null"]["effect"][0] == pytest.approx(
        lead(run, logits, 0) - one.table["before"][0], abs=1e-5
    )


def test_a_patch_takes_one_feature_from_the_other_prompt_and_its_gradient_estimates_that(made):
    run, loaded, model, ids, _ = made
    asked = dict(sites="sae1", source=0, target=12, at="last", model=loaded, **SCORED)
    exact = patch(run, **asked)["patch_pairs"]
    source, base = (
        topk(W, run.activations("resid_post", 1, at="last").values[[each]])[0] for each in (0, 12)
    )
    assert exact["feature"].to_list() == np.flatnonzero(source + base).tolist()
    before = lead(run, models.hooked_logits(model, ids[12], "resid_post", 1, lambda x: x), 0)
    for feature, change in exact.select("feature", "change").rows():

        def put(old, feature=feature):
            old[-1, feature] = source[feature]
            return old

        logits = models.hooked_logits(model, ids[12], "resid_post", 1, with_features(put))
        assert change == pytest.approx(lead(run, logits, 0) - before, abs=1e-5)
    estimated = patch(run, method="gradient", top=0, **asked)["patch_pairs"]
    np.testing.assert_allclose(estimated["change"], exact["change"], atol=0.15 * exact["change"].abs().max())


def test_steering_adds_a_features_direction_at_its_highest_activation(made):
    run, loaded, _, _, (feature, _) = made
    vector = run.activations("sae1").values[:, feature].max() * W["W_dec"][feature].astype(float)
    asked = dict(strengths=[2], controls=1, sample=3, model=loaded, **SCORED)
    own, plain = steer(run, features=feature, **asked), steer(run, direction=vector, layer=1, **asked)
    assert own.table["effect"].to_list() == pytest.approx(plain.table["effect"].to_list(), abs=1e-6)
    assert f"feature {feature} of sae1" in own.finding.headline


def test_a_probe_of_features_scores_new_text_as_stored_text(made):
    run, loaded, *_ = made
    result = probe(run, "answer", sites="sae1", group="example_id")
    new = apply_probe(run, probe=result, prompt=ROWS[3]["prompt"], model=loaded)["monitor_results"][
        "score"
    ].item()
    assert new == pytest.approx(result.fitted("sae1")(run.activations("sae1", at="last").values)[3], abs=1e-3)


def test_a_transcoder_reads_the_mlps_own_input_and_is_edited_at_its_output(made, tmp_path):
    run, loaded, model, ids, _ = made
    run, seen = open_store(run.store, results=tmp_path).run(), []
    features(
        run, sae=sparsify(tmp_path / "layers.1.mlp", W, transcode=True), name="t", model=loaded, **ANY_FIT
    )
    with model.model.layers[1].mlp.register_forward_pre_hook(
        lambda _, args: seen.append(args[0][0].detach().numpy())
    ):
        model(torch.tensor([ids[0]]))
    expected = topk(W | {"b_dec": 0}, seen[0])
    np.testing.assert_allclose(run.activations("t", where="example_id = 0").values, expected, atol=1e-4)
    feature, asked = (
        int(expected[-1].argmax()),
        dict(where="example_id = 0", controls=0, model=loaded, **SCORED),
    )
    removed = torch.tensor(np.outer(expected[:, feature], W["W_dec"][feature]))
    logits = models.hooked_logits(model, ids[0], "mlp_out", 1, lambda out: out - removed)
    assert ablate(run, features=feature, sites="t", **asked).table["after"][0] == pytest.approx(
        lead(run, logits, 0), abs=1e-5
    )
    with pytest.raises(InputError, match="Name one site of features, among sae1, t"):
        ablate(run, features=feature, **asked)
    shutil.rmtree(tmp_path / "autoencoders")
    with pytest.raises(InputError, match="lacks the weights of t"):
        ablate(run, features=feature, sites="t", mode="mean", **asked)
