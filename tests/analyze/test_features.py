import pickle

import numpy as np
import polars as pl
import pytest
import torch
from safetensors import SafetensorError
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from midstream.analyze import apply_probe, features, probe
from midstream.analyze.autoencoders import describing, encoding
from midstream.analyze.common.statistics import held_out_half
from midstream.extract import extract
from midstream.schemas import InputError, StoreError
from midstream.store import open_store
from midstream.store.labels import tables
from support import models
from support.autoencoders import ANY_FIT, COUNT, K, exact, saelens, sparsify, top, topk, weights, write
from support.planted import planted

W = weights()


@pytest.fixture
def run(store):
    return open_store(store).run()


def pre(x, bias=True):
    return (x - W["b_dec"] * bias) @ W["W_enc"] + W["b_enc"]


def jump(scores):
    return np.maximum(scores, 0) * (scores > W["threshold"])


def rms(x):
    return x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-6)


def gated(x):
    scores = (x - W["b_dec"]) @ W["W_enc"]
    return (scores + W["b_gate"] > 0) * np.maximum(scores * np.exp(W["r_mag"]) + W["b_mag"], 0)


def groups(x):
    scores = np.maximum(pre(x), 0).reshape(len(x), K, -1)
    return np.where(scores == scores.max(2, keepdims=True), scores, 0).reshape(len(x), -1)


GEMMA = {name: W[name] for name in ("W_enc", "W_dec", "b_enc", "b_dec", "threshold")}
OLD = dict(
    metadata=None,
    hook_point="blocks.2.hook_resid_pre",
    activation_fn_str="topk",
    activation_fn_kwargs={"k": K},
)
FORMATS = {
    "standard": (lambda at: saelens(at, W, "standard"), lambda x: np.maximum(pre(x), 0)),
    "gated": (lambda at: saelens(at, W, "gated"), gated),
    "jumprelu": (
        lambda at: saelens(at, W, "jumprelu", apply_b_dec_to_input=False),
        lambda x: jump(pre(x, False)),
    ),
    "abstopk": (lambda at: saelens(at, W, "abstopk"), lambda x: top(pre(x), abs(pre(x)))),
    "rescaled": (
        lambda at: saelens(at, W, rescale_acts_by_decoder_norm=True),
        lambda x: np.maximum(top(pre(x) * np.linalg.norm(W["W_dec"], axis=1)), 0),
    ),
    "normalised": (
        lambda at: saelens(at, W, normalize_activations="constant_norm_rescale"),
        lambda x: topk(W, x * 32**0.5 / np.linalg.norm(x, axis=1, keepdims=True)),
    ),
    "an older release": (lambda at: saelens(at, W, "standard", k=None, **OLD), lambda x: topk(W, x)),
    "sparsify": (lambda at: sparsify(at / "layers.1", W), lambda x: topk(W, x)),
    "groupmax": (lambda at: sparsify(at / "h.1/seed0", W, activation="groupmax"), groups),
    "gemma scope": (
        lambda at: write(at / "gemma-scope-2b-pt-res/layer_1/width_16k", "params.npz", GEMMA),
        lambda x: jump(pre(x, False)),
    ),
    "gemma scope 2": (
        lambda at: write(
            at / "resid_post/layer_1_width_16k",
            "params.safetensors",
            {k.lower(): v for k, v in GEMMA.items()},
        ),
        lambda x: jump(pre(x, False)),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_finds_its_site_and_gives_its_librarys_features(name, run, tmp_path):
    save, encode = FORMATS[name]
    features(run, sae=save(tmp_path), name="own", **ANY_FIT)
    expected = encode(run.activations("resid_post", 1).values)
    np.testing.assert_allclose(run.activations("own").values, expected, atol=1e-5, rtol=1e-5)
    assert 0.05 < np.mean(expected != 0) < 0.9


def test_a_transcoder_reads_the_normed_stream_and_is_judged_on_the_mlps_output(llama, tmp_path):
    run = extract(
        llama, out=tmp_path / "s", prompts=[f"{n} is {n * n}" for n in range(40)], predict=False
    ).run()
    sae = saelens(tmp_path / "t", W, "jumprelu_skip_transcoder", "blocks.1.ln2.hook_normalized")
    result = features(run, sae=sae, **ANY_FIT)
    distinct = run.samples().with_row_index().unique("row_id")["index"]
    x, y = (
        rms(run.activations("resid_mid", 1).values[distinct]),
        run.activations("mlp_out", 1).values[distinct],
    )
    np.testing.assert_allclose(
        run.activations("sae1").values[distinct], found := jump(pre(x, False)), atol=1e-4
    )
    errors = y - found @ W["W_dec"] - W["b_dec"] - x @ W["W_skip"].T
    assert result.finding.estimate == pytest.approx(
        1 - (errors**2).sum() / ((y - y.mean(0)) ** 2).sum(), rel=1e-4
    )
    with pytest.raises(InputError, match="midstream.intervene.features takes that from the model"):
        features(run, sae=sparsify(tmp_path / "layers.1.mlp", W, transcode=True))


def test_an_autoencoder_of_another_site_is_refused_with_the_site_that_it_fits(run, tmp_path):
    values = run.activations("resid_pre", 0).values
    basis = np.linalg.svd(values - values.mean(0), full_matrices=False)[2][:6]
    sae = saelens(tmp_path / "sae", exact(basis, values.mean(0)), "standard", "blocks.2.hook_mlp_out")
    with pytest.raises(InputError, match='does not fit.*try site="resid_pre" layer=0|try site=.*resid_pre'):
        features(run, sae=sae)
    assert not run.store.analysis_folders()
    assert "Its files say that it is of mlp_out" in features(run, sae=sae, site="resid_pre", layer=0).notes[0]


@pytest.mark.parametrize("centred", [True, False])
def test_a_centred_stream_is_told_from_the_fit(centred, tmp_path):
    model = models.build("gpt2")
    model.transformer.wte.weight.data += 0.05 * torch.randn(320, 1)
    run = extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s", sample=40, predict=False).run()
    values = run.activations("resid_post", 1).values
    values -= values.mean(1, keepdims=True) * centred
    own = exact(np.linalg.svd(values - values.mean(0), full_matrices=False)[2][:12], values.mean(0))
    result = features(run, sae=saelens(tmp_path / "sae", own, "standard"))
    assert any("centred stream" in note for note in result.notes) == centred
    np.testing.assert_allclose(
        run.activations("sae1").values, np.maximum((values - own["b_dec"]) @ own["W_enc"], 0), atol=1e-5
    )


class Runs:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


def pickled(at):
    np.savez(at / "params.npz", W_enc=np.array([Runs()]))
    return at


BAD = {
    "Object arrays cannot be loaded": pickled,
    "A pickle can run any code": lambda at: (at / "ae.pt").write_bytes(pickle.dumps(Runs())) and at,
    "Name one of these folders: layers.0, layers.1": lambda at: (
        [sparsify(at / f"layers.{n}", W) for n in (0, 1)] and at
    ),
    "has width 8, and the stream of .* has 32": lambda at: saelens(at, weights(8)),
    "is for layer 9.* name the model gpt2": lambda at: saelens(
        at, hook="blocks.9.hook_resid_pre", model_name="gpt2"
    ),
    "do not say which site": lambda at: saelens(at, hook=None),
    "needs z of layer 1": lambda at: saelens(at, hook="blocks.1.attn.hook_z"),
    "save_inference_model": lambda at: saelens(at, W, "batchtopk"),
    "lack 'W_enc'": lambda at: write(at, "sae_weights.safetensors", {"x": np.ones(1)}, {}),
    "decoder has shape": lambda at: saelens(at, W | {"W_dec": W["W_dec"][1:]}),
    "NaN": lambda at: saelens(at, W | {"b_enc": W["b_enc"] * np.nan}),
    "k = 49": lambda at: saelens(at, k=49),
    "Cannot read": lambda at: (saelens(at) / "cfg.json").write_text("{") and at,
    "There is no folder": lambda at: at / "absent",
}


@pytest.mark.parametrize("message", BAD)
def test_files_that_cannot_be_used_are_refused_with_the_cause(message, pristine, tmp_path):
    with pytest.raises(InputError, match=message):
        features(open_store(pristine, results=tmp_path / "r").run(), sae=BAD[message](tmp_path), **ANY_FIT)


def test_only_an_autoencoders_own_files_are_asked_of_the_hub(run, tmp_path, monkeypatch):
    asked = []
    sparsify(tmp_path / "layers.1", W)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *repo, **more: asked.append((repo, more)) or tmp_path
    )
    assert features(run, sae="me/saes@v1/layers.1", **ANY_FIT).summary["source"] == "me/saes/layers.1"
    ((repo, more),) = asked
    assert (repo, more["revision"]) == (("me/saes",), "v1")
    assert all(each.startswith("layers.1/") and "*" not in each for each in more["allow_patterns"])


def test_sql_has_each_features_density_examples_and_tokens_however_small_the_pieces(
    run, llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoding, "PIECE_VALUES", 900)
    monkeypatch.setattr(describing, "AT_ONCE", 100)
    monkeypatch.setattr(tables, "HELD_TOKENS", 0)
    monkeypatch.setitem(tables.PIECE_LINES, "tokens", 500)
    result = features(run, sae=saelens(tmp_path / "sae", W), top=3, **ANY_FIT)
    assert len(run.added_site("sae1").about.starts) > 3
    found = run.activations("resid_post", 1)
    expected, index, sql = topk(W, found.values), found.index, run.store.sql
    np.testing.assert_allclose(
        sql("from feature_results order by feature")["density"], (expected > 0).mean(0)
    )
    distinct, model = index.with_row_index().unique("row_id")["index"], models.load(llama)
    directions = (
        (model.lm_head.weight * model.model.norm.weight).detach().numpy()[: run.tokenizer.get_vocab_size()]
    )
    for feature in np.argsort(-expected.sum(0))[:4]:
        examples = sql(f"from feature_examples where feature = {feature} order by rank")
        np.testing.assert_allclose(
            examples["activation"], np.sort(expected[distinct, feature])[::-1][:3], rtol=1e-5
        )
        for row in examples.to_dicts():
            own = index.with_columns(value=expected[:, feature]).filter(example_id=row["example_id"])
            assert own["value"][row["position"]] == pytest.approx(row["activation"], rel=1e-5)
            before, after = own["token"][: row["position"]][-12:], own["token"][row["position"] + 1 :][:4]
            assert (row["before"], row["after"]) == ("".join(before), "".join(after))
        promoted = sql(f"from feature_tokens where feature = {feature} order by rank")["token_id"]
        assert promoted.to_list() == np.argsort(-directions @ W["W_dec"][feature])[:10].tolist()
    again = features(run, features=int(feature), top=3)
    assert again.id == result.id and again.table["activation"].equals(examples["activation"])


@pytest.fixture
def sparse(tmp_path):
    """The features are the embedding's own dimensions. Number 5 follows `y`, and number 9 goes against `size`."""
    rng = np.random.default_rng(0)
    values = np.maximum(rng.standard_normal((300, 32), np.float32) - 0.3, 0)
    y, size = values[:, 5] + 0.2 * rng.standard_normal(300) > 0.3, rng.standard_normal(300) - 3 * values[:, 9]
    run = planted(tmp_path / "s", values, y=np.where(y, "cat", "dog"), size=size, coin=rng.random(300) > 0.5)
    features(run, sae=saelens(tmp_path / "sae", exact(np.eye(32)), "standard", "blocks.0.hook_resid_pre"))
    return run, values, y, size


def test_features_are_ranked_on_some_groups_and_scored_on_the_others(sparse):
    run, values, y, size = sparse
    held = held_out_half(np.arange(len(y)), 0)
    result = features(run, target="y")
    areas = [abs(roc_auc_score(y[~held], each) - 0.5) for each in values[~held].T]
    assert result.table["feature"].to_list() == np.argsort(areas)[::-1][:20].tolist()
    assert result.table.select("feature", "goes_with").row(0) == (5, "cat") and result.finding.passed
    assert result.finding.estimate == pytest.approx(roc_auc_score(y[held], values[held, 5]))
    assert (result.table["p_value"][1:] > 0.05).all() and not features(run, target="coin").finding.passed
    row = features(run, target="size").table.row(0, named=True)
    assert (row["feature"], row["goes_with"]) == (9, "low values")
    assert row["score"] == pytest.approx(spearmanr(values[held, 9], size[held]).statistic)
    assert features(run, target="y", pool="max").table["score"].equals(result.table["score"])


def test_a_probe_reads_features_and_each_fold_chooses_its_own_best(sparse, tmp_path):
    run, values, y, _ = sparse
    whole = probe(run, "y", sites="sae0,resid_pre", layers=0).table.filter(metric="auroc")["score"]
    assert whole[0] == pytest.approx(whole[1], abs=1e-3)
    best = probe(run, "y", sites="sae0", best_k=1)
    assert best["probe_features"]["feature"].to_list() == [5]
    assert np.flatnonzero(best.fitted("sae0").weights.any(1)).tolist() == [5]
    applied = (
        apply_probe(run, probe=best, where="example_id < 100").table.filter(metric="auroc")["score"].item()
    )
    assert applied == pytest.approx(roc_auc_score(y[:100], values[:100, 5]))
    # Chosen on all the samples, the best 20 of 1,000 would seem to read a coin.
    run.add_site("wide", np.random.default_rng(1).standard_normal((300, 1000)), at="last")
    assert probe(run, "coin", sites="wide", best_k=20).finding.estimate < 0.58
    features(
        run, sae=saelens(tmp_path / "other", weights(count=64), hook="blocks.0.hook_resid_pre"), **ANY_FIT
    )
    with pytest.raises(InputError, match="not made by the autoencoder"):
        apply_probe(run, probe=best)


def test_outsized_first_tokens_are_in_no_figure(tmp_path):
    model = models.build()
    model.model.embed_tokens.weight.data[(tokenizer := models.tokenizer(bos=True)).bos_token_id] *= 1000
    run = extract(model, tokenizer=tokenizer, out=tmp_path / "s", sample=40, predict=False).run()
    result = features(run, sae=saelens(tmp_path / "sae", W), **ANY_FIT)
    assert result["feature_examples"]["position"].min() > 0
    assert result.summary["tokens"] == run.tokens.filter(pl.col("position") > 0).height
    assert result.table.height == COUNT and run.activations("sae1", where="position = 0").values.max() > 10


def test_nor_are_outsized_tokens_further_on(tmp_path):
    model, tokenizer = models.build(), models.tokenizer()
    model.model.embed_tokens.weight.data[large := tokenizer.encode(" 7")[-1]] *= 1000
    run = extract(model, tokenizer=tokenizer, out=tmp_path / "s", sample=40, predict=False).run()
    result = features(run, sae=saelens(tmp_path / "sae", W), **ANY_FIT)
    usual = run.tokens.filter(pl.col("token_id") != large)
    assert result.summary["tokens"] == usual.height < run.tokens.height
    assert result["feature_examples"].join(usual, on=["example_id", "position"], how="anti").is_empty()
    assert result.table["max"].max() == run.activations("sae1", where=f"token_id <> {large}").values.max()


def test_a_config_that_centres_the_stream_does_not_centre_another_site_or_norm(run, tmp_path):
    kept = dict(model_from_pretrained_kwargs={"center_writing_weights": True})
    assert (
        features(run, sae=saelens(tmp_path / "sae", exact(np.eye(32)), "standard", **kept)).finding.estimate
        > 0.9999
    )
    np.testing.assert_allclose(
        run.activations("sae1").values[:, :32],
        np.maximum(run.activations("resid_post", 1).values, 0),
        atol=1e-6,
    )


def test_a_full_disk_while_the_autoencoder_is_kept_is_a_plain_error(run, tmp_path, monkeypatch):
    def full(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("midstream.analyze.autoencoders.autoencoder.save_file", full)
    with pytest.raises((OSError, StoreError), match="space"):
        features(run, sae=saelens(tmp_path / "sae"), **ANY_FIT)
