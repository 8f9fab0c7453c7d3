import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from midstream.analyze import apply_probe, probe
from midstream.analyze.common import pooling
from midstream.analyze.probes.solvers import attention
from midstream.extract import extract
from midstream.intervene import apply_probe as apply_to_text
from midstream.schemas import InputError
from midstream.store import open_store
from support import models
from support.planted import SITE, planted

N, WORDS = 160, ["one", "two", "six", "ten", "is", "+"]


@pytest.fixture(scope="module")
def texts(llama, tmp_path_factory):
    """Texts of 4 to 24 words. Half of them have a 7 somewhere."""
    rng, rows = np.random.default_rng(0), []
    for number in range(N):
        words = list(rng.choice(WORDS, rng.integers(4, 25)))
        words[rng.integers(len(words))] = "7" if number % 2 else "3"
        rows.append({"prompt": " ".join(words), "seven": bool(number % 2), "kind": "ab"[number % 2]})
    options = dict(prompts=rows, predict=False, at="all,mean", sites="resid_post", layers=1, part_rows=256)
    return extract(llama, out=tmp_path_factory.mktemp("texts") / "s", **options).location


@pytest.fixture
def run(texts, tmp_path):
    return open_store(texts, results=tmp_path / "results").run()


def by_text(run, site="resid_post", layer=1, **options):
    found = run.activations(site, layer, **options)
    return np.split(found.values, np.flatnonzero(np.diff(found.index["example_id"])) + 1)


def test_a_pooled_probe_is_the_probe_of_the_pooled_vectors_however_they_are_read(run, monkeypatch):
    monkeypatch.setattr(pooling, "BLOCK_BYTES", 20_000)
    asked = dict(target="seven", group="example_id")
    table = probe(run, pool="last,mean,max", where="position > 0", **asked).table.filter(metric="auroc")
    tokens = by_text(run, where="position > 0")
    for name, pool in {
        "last": lambda x: x[-1],
        "mean": lambda x: x.mean(0),
        "max": lambda x: x.max(0),
    }.items():
        run.add_site(name, np.stack(list(map(pool, tokens))), at="last")
    plain = probe(run, sites="last,mean,max", **asked).table.filter(metric="auroc")
    assert table["pool"].to_list() == ["last", "mean", "max"] and table["n"].to_list() == [N] * 3
    np.testing.assert_allclose(table["score"], plain["score"], atol=1e-3)


def test_attention_finds_one_token_that_the_mean_loses_beside_a_huge_first_one(run, monkeypatch):
    index, rng = run.samples(), np.random.default_rng(1)
    values = rng.standard_normal((index.height, 8))
    ends = np.flatnonzero(np.diff(index["example_id"], append=N))
    values[ends - 1, 0] += 6
    values[ends - 1, 1] = np.where(run.examples["seven"], 1.5, -1.5)
    values[(index["position"] == 0).to_numpy(), 2] = 500
    run.add_site("mine", values)
    asked = dict(target="seven", sites="mine", pool="mean,attention", group="example_id")
    mean, attended = (result := probe(run, **asked)).table.filter(metric="auroc")["score"]
    assert (
        mean < 0.8
        and attended > 0.97
        and result.best["pool"][0] == "attention"
        and result.finding.p_value < 0.02
    )
    monkeypatch.setattr(attention, "MEMORY_BYTES", 0)
    monkeypatch.setattr(attention, "STEPS", 5)
    streamed = probe(run, recompute=True, **asked).fitted("mine", pool="attention").query
    monkeypatch.setattr(attention, "MEMORY_BYTES", 2**30)
    np.testing.assert_allclose(
        probe(run, recompute=True, **asked).fitted("mine", pool="attention").query, streamed
    )


def test_the_gradient_of_attention_is_torchs():
    rng, sizes = np.random.default_rng(0), np.array([3, 1, 4])
    values, weights, shares = rng.normal(size=(8, 5)), rng.normal(size=(6, 2, 4)), rng.random((3, 2))
    classes, own, loss = rng.integers(3, size=(3, 2)), torch.tensor(weights, requires_grad=True), 0
    for text, tokens in enumerate(torch.tensor(values).split(sizes.tolist())):
        for each in range(2):
            scores = (tokens @ own[:-1, each, 0]).softmax(0) @ tokens @ own[:-1, each, 1:] + own[-1, each, 1:]
            loss -= shares[text, each] * scores.log_softmax(0)[classes[text, each]]
    loss.backward()
    np.testing.assert_allclose(
        attention._gradient(values, sizes, weights, np.eye(3)[classes], shares), own.grad, atol=1e-9
    )


@pytest.mark.parametrize("pool", ["max", "attention"])
def test_the_file_a_stored_run_and_new_text_all_give_the_same_score(pool, run, llama, tmp_path):
    asked = dict(pool=pool, where="position > 1", fpr=0.1, positive="a", group="example_id")
    result = probe(run, "kind", out=(path := tmp_path / "p.safetensors"), **asked)
    tensors, about = load_file(path), safe_open(path, "np").metadata()
    assert [about[name] for name in ("site", "layer", "pool", "positive", "first_position")] == [
        "resid_post",
        "1",
        pool,
        "a",
        "2",
    ]
    assert json.loads(about["threshold"]) == pytest.approx(tensors["threshold"])
    model, leads = models.load(llama), []
    for ids in list(models.token_ids(run).values())[:6]:
        with torch.no_grad():
            x = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0, 2:].numpy()
        vector = x.max(0) if pool == "max" else softmax(x @ tensors["query"]) @ x
        leads.append((tensors["weight"] @ vector + tensors["bias"]).item())
    flagged = (np.array(leads) > tensors["threshold"]).tolist()
    stored = apply_probe(run, probe=result, where="example_id < 6")["probe_predictions"]
    new = apply_to_text(run, probe=result, prompts=run.examples["prompt"][:6].to_list())["monitor_results"]
    for scores, table in ((stored["probability"], stored), (new["score"], new)):
        np.testing.assert_allclose(scores, expit(leads), atol=2e-3)
        assert table["flagged"].to_list() == flagged


def test_a_threshold_is_set_on_held_out_negatives_or_they_are_said_to_be_too_few(tmp_path):
    rng = np.random.default_rng(0)
    y, values = np.arange(800) % 4 == 0, rng.standard_normal((800, 8), np.float32)
    values[y, 0] += 2.5
    run = planted(tmp_path / "s", values, y=y, held=np.arange(800) >= 320, coin=np.where(y, "bad", "good"))
    result = probe(run, "y", fpr=0.02, test_where="held", **SITE)
    fitted, predictions = result.fitted("resid_pre", 0), result["probe_predictions"]
    leads = np.diff(fitted(values[320:]))[:, 0]
    assert fitted.threshold == pytest.approx(np.sort(leads[~y[320:]])[-7], abs=1e-3)  # 2% of 360 + 1
    np.testing.assert_allclose(predictions["probability"], expit(leads), atol=1e-5)
    assert predictions.filter(actual_class="false")["flagged"].sum() == 6
    assert result.finding.estimate == np.mean(leads[y[320:]] > fitted.threshold)
    known = binomtest(round(120 * result.finding.estimate), 120).proportion_ci(method="wilson")
    assert (
        result.finding.ci_low < known.low and known.high < result.finding.ci_high
    )  # its threshold is not known
    assert roc_auc_score(y[320:], predictions["probability"]) > 0.9
    few = probe(run, "y", fpr=0.001, **SITE)
    assert "too few" in few.finding.caveat and "3,000" in few.finding.caveat
    assert few.finding.measure == "balanced_accuracy"
    with pytest.raises(InputError, match="not written.*3,000"):
        few.save(tmp_path / "p.safetensors")
    assert not (tmp_path / "p.safetensors").exists()
    with pytest.raises(InputError, match="which of 'bad' and 'good'"):
        probe(run, "coin", fpr=0.02, **SITE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(pool="median"), "Unknown pool"),
        (dict(pool="mean", at="mean"), "already one vector"),
        (dict(pool="mean", target="position"), "label of tokens"),
        (dict(pool="attention", target="example_id"), "logistic probe of classes"),
        (dict(fpr=1), "such as 0.01"),
        (dict(fpr=0.1, target="example_id"), "two classes"),
        (dict(out="probe.pt"), "ends in .safetensors"),
        (dict(out="probe.safetensors", by="kind"), "one probe"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, run):
    with pytest.raises(InputError, match=message):
        probe(run, **{"target": "seven"} | options)


def test_a_run_that_lacks_most_tokens_is_not_pooled_over_the_rest(llama, tmp_path):
    frame = pl.DataFrame({"prompt": ["one two", "two six"], "y": [0, 1]})
    with pytest.raises(InputError, match="extracted only at last"):
        probe(
            extract(llama, prompts=frame, out=tmp_path / "s", at="last", predict=False).run(),
            "y",
            pool="mean",
        )


def test_pooled_texts_are_grouped_and_sampled_as_their_last_tokens_are(store, llama, tmp_path):
    assert (
        probe(open_store(store).run(), "a", pool="mean", sites="resid_post", layers=0, sample=60).summary[
            "group"
        ]
        == "subexpression"
    )
    rng = np.random.default_rng(0)
    rows = [
        {"prompt": f"{' '.join(map(str, words))} {end}", "y": number % 2}
        for number, words in enumerate(rng.integers(999, size=(24, 6)))
        for end in "ab"
    ]
    run = extract(llama, prompts=rows, out=tmp_path / "s", predict=False, sites="resid_post", layers=0).run()
    result = probe(run, "y", pool="mean", where="position < 9", sample=40)
    assert (result.summary["group"], result.table["n"][0]) == ("near_duplicates", 40)


def test_a_filter_of_tokens_is_never_taken_for_a_position(run):
    asked = dict(target="seven", pool="mean", group="example_id")
    filtered = probe(run, where="token <> ' ten'", **asked)
    with pytest.raises(InputError, match="Say with where= which those are here"):
        apply_probe(run, probe=filtered)
    assert apply_to_text(run, probe=filtered, prompt="one two")["monitor_results"]["score"].is_null().all()
    late = probe(run, where="position > 11", **asked)
    assert f"Left out {N - late.table['n'][0]} texts that end before position 12" in " ".join(
        apply_probe(run, probe=late).notes
    )


def test_the_saved_probe_keeps_its_rate_where_scores_tie_and_is_the_one_that_is_applied(run):
    y = run.examples["seven"].to_numpy()
    for seed in range(4):
        rng = np.random.default_rng(seed)
        arrays = {name: rng.random(N) * (rng.random(N) < 0.05 + 0.5 * y) for name in "abc"}
        for name, values in arrays.items():
            run.add_site(name, values, at="last")
        result = probe(run, "seven", sites="a,b,c", fpr=0.3, group="example_id", seed=seed)
        for name, values in arrays.items():
            fitted = result.fitted(name)
            assert np.mean(fitted.lead(values[~y, None].astype(np.float32)) > fitted.threshold) <= 0.3
        assert apply_probe(run, probe=result).best["site"].item() == result.best["site"].item()


@pytest.mark.parametrize(("pool", "layer"), [("attention", 1), ("mean", -1)])
def test_the_guides_plain_torch_gives_the_monitors_score(pool, layer, run, llama, tmp_path, monkeypatch):
    prompts = run.examples["prompt", "seven"]
    run = extract(llama, prompts=prompts, out=tmp_path / "s", layers=layer, predict=False).run()
    result = probe(
        run,
        "seven",
        pool=pool,
        sites="resid_post",
        fpr=0.1,
        group="example_id",
        out=tmp_path / "probe.safetensors",
    )
    (code,) = re.findall(
        r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/monitors.md").read_text()
    )
    (tmp_path / "llama").symlink_to(llama)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    expected = apply_to_text(run, probe=result, prompt="You have won! Text CLAIM to 80082")[
        "monitor_results"
    ]["score"].item()
    assert names["score"].sigmoid().item() == pytest.approx(expected, abs=1e-3)
