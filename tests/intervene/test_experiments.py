import json

import numpy as np
import polars as pl
import pytest
import torch

from midstream.analyze import probe
from midstream.extract import extract
from midstream.extract.engine import editor
from midstream.intervene import patch, steer, swap
from midstream.intervene.swaps.search import k_grid
from midstream.schemas import InputError
from midstream.store import open_store
from support import models
from support.charts import drawn

encode = models.tokenizer().encode


@torch.no_grad()
def logprobs(model, ids, change=None, layer=0):
    """Through a plain hook on a block's input."""

    def hook(_, args):
        stream = args[0].clone()
        change and change(stream[0])
        return (stream,)

    with model.model.layers[layer].register_forward_pre_hook(hook):
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def whole(model, prompt, answer, change=None, layer=0):
    ids, start = encode(prompt + answer), len(encode(prompt))
    found = logprobs(model, ids, change, layer)
    return sum(found[i - 1, ids[i]].item() for i in range(start, len(ids)))


def exchange(dimensions):
    def change(stream):
        stream[1, dimensions], stream[4, dimensions] = (
            stream[4, dimensions].clone(),
            stream[1, dimensions].clone(),
        )

    return change


def test_swap_equals_the_papers_two_algorithms_by_hand(store, llama, tmp_path):
    model, prompt = models.load(llama), "3 + 4 * 5 = "
    result = swap(open_store(store).run(), prompt="3 + 4 * 5 =")
    expected = np.array([whole(model, prompt, "35", exchange([d])) for d in range(32)]) - whole(
        model, prompt, "35"
    )
    np.testing.assert_allclose(result["swap_influence"]["influence"], expected, atol=1e-4)
    curve, order = result["swap_curves"].filter(search="influence"), np.argsort(-expected).tolist()
    np.testing.assert_allclose(
        curve["answer"], [whole(model, prompt, "23", exchange(order[:k])) for k in range(33)], atol=1e-4
    )
    assert curve["target"][-1] == pytest.approx(whole(model, "3 * 4 + 5 = ", "35"), abs=1e-4)
    assert result.table["search"].to_list() == ["influence", *["random order"] * 3, *["decoy"] * 3]
    assert not set(result.table.filter(search="decoy")["goal"]) & {"35", "23", "20"}
    result.save_chart(tmp_path / "swap.svg")
    assert "true answer 23" in (tmp_path / "swap.svg").read_text()


def test_the_least_k_is_the_first_at_which_the_model_says_the_target(llama, tmp_path):
    model, rows = models.load(llama), []
    for text in ("1 + 2 * 3 =", "4 - 5 / 6 =", "7 * 8 - 9 ="):
        rows.append(
            {
                "prompt": text,
                "other": "two" if whole(model, text, " two") < whole(model, text, " six") else "six",
            }
        )
    marks = ["op1=/^. (.)/", "op2=/^.....\\s(.)/"]
    run = extract(llama, out=tmp_path / "s", prompts=rows, mark=marks, choices="two,six").run()
    result = swap(run, target="other", controls=0, site="resid_mid")
    for example, least in result.table.select("example_id", "least_k").rows():
        curve = result["swap_curves"].filter(example_id=example)
        assert least == curve.filter(pl.col("target") > pl.col("answer"))["k"].min()
    assert (
        result.table["least_k"].count() > 0
        and result["swap_summary"]["reached"][0] == result.table["least_k"].count()
    )
    assert drawn(result.chart(), "least_k") == set(result.table["least_k"].drop_nulls())


def test_recurrence_is_the_share_of_leading_dimensions_that_two_prompts_share(llama, tmp_path):
    """The first two prompts are one, so they share their leading dimension; the third's is found by plain hooks."""
    model, texts = models.load(llama), ["1 + 2 * 3 =", "1 + 2 * 3 =", "7 * 8 - 9 ="]
    rows, marks = [{"prompt": text, "other": "six"} for text in texts], ["op1=/^. (.)/", "op2=/^.....\\s(.)/"]
    run = extract(llama, out=tmp_path / "s", prompts=rows, mark=marks).run()
    result = swap(run, target="other", controls=0, points=2)
    leaders, (six,) = [], models.tokenizer().encode(" six")
    for example, ids in models.token_ids(run).items():
        both = run.marks.filter(pl.col("mark") != "last", example_id=example)["position"].to_list()

        def logit(dimension, ids=ids, both=both):
            def change(values):
                values[both, dimension] = values[both[::-1], dimension]
                return values

            return models.hooked_logits(model, ids, "resid_pre", 0, change)[-1, six].item()

        with torch.no_grad():
            leaders.append(max(range(32), key=logit))
    assert leaders[0] == leaders[1] != leaders[2]
    assert result.summary["recurrence"] == pytest.approx(1 / 3)


def test_thinning_keeps_every_small_k_and_the_whole_width():
    grid = k_grid(2048, 64)
    assert len(grid) == 64 and grid[:10] == list(range(1, 11)) and grid[-1] == 2048


def test_an_interrupted_sweep_resumes(store, monkeypatch):
    run, real, calls = open_store(store).run(), editor.run_variants, []

    def counted(*args):
        calls.append(1)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(editor, "run_variants", counted)
    stop = 12
    with pytest.raises(KeyboardInterrupt):
        swap(run, sample=2)
    resumed = swap(run, sample=2)["swap_curves"]
    used, stop = len(calls), 0
    assert swap(run, sample=2, recompute=True)["swap_curves"].equals(resumed)
    assert used <= len(calls) - used + 1 and not list(store.glob(".work/*"))


@pytest.fixture(scope="module")
def paired(llama, tmp_path_factory):
    rows = [
        ("the 1 is", "two", 1),
        ("the 2 is", "six", 0),
        ("the capital 3 is", "ten", 0),
        ("the 4 is", "two", 0),
    ]
    frame = pl.DataFrame(rows, ["prompt", "answer", "other"], orient="row")
    return extract(
        llama, out=tmp_path_factory.mktemp("paired") / "s", prompts=frame, answer_column="answer"
    ).run()


def test_patch_equals_a_plain_hook_and_all_positions_give_the_source(paired, llama, tmp_path):
    model, result = models.load(llama), patch(paired, source="the 2 is", target=0, sites="resid_pre")
    source = models.plain_sites(model, encode("the 2 is"))[0]

    def difference(prompt, *edit):
        return whole(model, prompt, " six", *edit) - whole(model, prompt, " two", *edit)

    for layer, position, effect in result["patch_pairs"].select("layer", "position", "effect").rows():
        patched = difference(
            "the 1 is",
            lambda s, p=position, n=layer: s[p].copy_(torch.tensor(source["resid_pre", n][p])),
            layer,
        )
        assert effect == pytest.approx(
            (patched - difference("the 1 is")) / (difference("the 2 is") - difference("the 1 is")), abs=1e-3
        )
    np.testing.assert_allclose(patch(paired, source=1, target=0, at="all").table["effect"], 1, atol=1e-3)
    result.save_chart(tmp_path / "patch.svg")
    assert "Normalised" in (tmp_path / "patch.svg").read_text()


def test_a_patch_in_a_bfloat16_run_has_none_of_its_rounding(paired, llama, tmp_path):
    options = dict(
        prompts=paired.examples.select("prompt", "answer"), answer_column="answer", dtype="bfloat16"
    )
    coarse = extract(llama, out=tmp_path / "s", **options).run()
    lines = patch(coarse, source=1, target=0, at="all")["patch_pairs"]
    assert (lines["effect"] - 1).abs().max() < 1e-4 and lines["rounding"].max() < 1e-3


def test_patch_averages_over_pairs_aligned_by_marks(paired):
    result = patch(paired, pairs="other", at="last")
    assert result.table["n"].to_list() == [3] * 7 and "Left out 1 of 4 pairs" in " ".join(result.notes)
    assert result.table["effect"][-1] == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="differ in length.*no marks"):
        patch(paired, source=2, target=0)
    with pytest.raises(InputError, match="different values of answer"):
        patch(paired, source=3, target=0)


@pytest.mark.parametrize("how", ["vector", "means", "zero", "mean", "direction", "difference"])
def test_steer_equals_a_plain_hook(how, store, llama):
    run, model = open_store(store).run(), models.load(llama)
    row = run.examples.row(0, named=True)
    acts = run.activations("resid_pre", 2, at="last")
    rest, overlaps = torch.tensor(acts.values[1:]), acts.index["intermediate_overlaps"].to_numpy()[1:].copy()
    gap, vector = rest[overlaps].mean(0) - rest[~overlaps].mean(0), torch.linspace(-1, 1, 32)
    reverse = probe(run, target="a", kind="reverse", sites="resid_pre", layers=2)
    new, old = torch.tensor(reverse.fitted("resid_pre", 2)(np.array([20, row["a"]])))
    options, change = {
        "vector": (dict(direction=vector.numpy(), strengths=[3]), lambda s: s + 3 * vector),
        "means": (dict(direction="intermediate_overlaps", strengths="-2"), lambda s: s - 2 * gap),
        "zero": (dict(ablate="zero"), lambda s: 0 * s),
        "mean": (dict(ablate="mean"), lambda s: rest.mean(0)),
        "direction": (
            dict(ablate="direction", direction=vector.numpy()),
            lambda s: s - s @ vector * vector / vector.norm() ** 2,
        ),
        "difference": (dict(probe=reverse.id, value="20"), lambda s: s + new - old),
    }[how]
    result, last = (
        steer(run, site="resid_pre", layer=2, example=row["example_id"], **options),
        len(encode(row["prompt"])) - 1,
    )
    steered, random = result["steer_outputs"].to_dicts()
    assert steered["logprob_after"] == pytest.approx(
        whole(model, row["prompt"], str(row["answer"]), lambda s: s[last].copy_(change(s[last])), 2), abs=1e-3
    )
    assert (
        steered["logprob_before"] == pytest.approx(row["answer_logprob"], abs=1e-3)
        and steered["before"] == row["prediction"]
    )
    assert (
        random["norm"] == pytest.approx(steered["norm"], rel=1e-5)
        and random["logprob_after"] != steered["logprob_after"]
    )


@pytest.mark.slow
def test_a_watched_answer_of_several_words_is_read_whole(tmp_path):
    rows = [{"prompt": "The capital of Japan is Tokyo. The capital of India is", "answer": "Mumbai"}]
    run = extract(models.SMOL, out=tmp_path / "s", prompts=rows, answer_column="answer", layers=0).run()
    outputs = steer(run, layer=0, direction=np.full(576, 1e-4), strengths="1", watch="New Delhi")[
        "steer_outputs"
    ]
    assert (run.examples["prediction"][0], outputs["after"][0]) == ("New", "New Delhi")


def test_commands(cli, store, tmp_path):
    run = open_store(store).run()
    saved = probe(run, target="form", layers=1, sites="resid_post").id
    flags = ["--layer", 1, "--probe", saved, "--value", "a o b o c", "--sample", 8, "--by", "form"]
    lines = json.loads(cli("steer", store, *flags, "--format", "json", "--chart", tmp_path / "s.svg").out)
    assert {line["strength"] for line in lines} == {-2, -1, 1, 2} and "Strength" in (
        tmp_path / "s.svg"
    ).read_text()
    assert (
        "before" in cli("steer", store, *flags, "--full").out
        and "least_k" in cli("swap", store, "--sample", 1, "--points", 4, "--full").out
    )
    one, other = run.examples["example_id"][[50, 200]]
    assert "resid_mid" in cli("patch", store, "--source", one, "--target", other, "--at", "op1,last").out


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (swap, dict(prompt="hello"), "no marks"),
        (swap, dict(prompt="1 - 2 * 0"), "no marks"),
        (swap, dict(prompt="9 - 2 / 2"), "swapped_answer .* is missing"),
        (swap, dict(prompt="2 + 3 * 1"), "equals the true answer"),
        (swap, dict(at="op1,op3"), "Unknown mark"),
        (swap, dict(at="op1"), "two of them"),
        (steer, dict(layer=0, direction=[1, 2]), "width 32"),
        (steer, dict(layer=0), "Give one of"),
        (steer, dict(layer=0, direction="form"), "value="),
        (steer, dict(layer=0, probe="probe-0"), "Unknown probe"),
        (patch, dict(source=1), "source= and a target="),
    ],
)
def test_bad_input_is_explained(function, options, words, store):
    with pytest.raises(InputError, match=words):
        function(open_store(store).run(), **options)
