"""Steering while generating, directions from pairs, and a probe on new text."""

import shlex

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.numpy import load_file
from scipy.special import softmax

from midstream.analyze import probe
from midstream.extract import extract, load_model
from midstream.extract.engine.generation import Generator
from midstream.intervene import apply_probe, direction, steer
from midstream.schemas import InputError
from midstream.store import open_store
from midstream.studies import report
from midstream.studies.reports.commands import result_command
from support import models

PROMPTS = ["the capital is", "1 + 2 * 3 = two ten", "six"]
PAIRS = [(f"{n} + {n % 7} is True", f"{n} + {n % 7} is False") for n in range(24)]
VECTOR = np.random.default_rng(0).standard_normal(32)
encode = models.tokenizer().encode


@pytest.fixture(scope="module")
def model(llama):
    return load_model(llama)


@pytest.fixture(scope="module")
def plain(llama):
    return models.load(llama)


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """Of the pairs: one with every layer, and one with the first alone."""
    rows = [
        {"prompt": text, "truth": not side, "pair": n, "size": n + side / 2}
        for n, pair in enumerate(PAIRS)
        for side, text in enumerate(pair)
    ]
    out, options = tmp_path_factory.mktemp("pairs") / "s", dict(prompts=rows, at="all,mean")
    extract(model, out=out, run="whole", **options), extract(model, out=out, run="thin", layers=0, **options)
    return open_store(out).run("whole"), open_store(out).run("thin")


def texts(result, edit="steered", **where):
    return result.table.filter(edit=edit, **where)["token_ids"].to_list()


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        (dict(), lambda prompt: slice(None)),
        (dict(on="prompt"), lambda prompt: slice(prompt)),
        (dict(on="generated"), lambda prompt: slice(prompt, None)),
        (dict(at="last"), lambda prompt: slice(prompt - 1, None)),
    ],
)
def test_the_text_is_that_of_a_hook_and_with_no_edit_that_of_generate(options, positions, runs, model, plain):
    options |= dict(layers="1-2", direction=VECTOR, strengths="0,-1.5", prompts=PROMPTS, max_new_tokens=8)
    result, add = (
        steer(runs[1], model=model, **options),
        lambda values: values - 1.5 * torch.tensor(VECTOR).float(),
    )
    assert texts(result, "none") == [models.generated(plain, encode(each), 8) for each in PROMPTS]
    assert texts(result) == [
        models.hooked_text(plain, ids, 8, {1: add, 2: add}, positions(len(ids)))
        for ids in map(encode, PROMPTS)
    ]
    assert texts(result) != texts(result, "none") and texts(result) != texts(result, "random")
    for prompt, new, text, perplexity in result.table.select(
        "prompt", "token_ids", "text", "perplexity"
    ).rows():
        ids, labels = torch.tensor([encode(prompt) + new]), torch.tensor([[-100] * len(encode(prompt)) + new])
        assert perplexity == pytest.approx(plain(ids, labels=labels).loss.exp().item(), rel=1e-3)
        assert text == models.tokenizer().decode([each for each in new if each != 1])


def test_a_direction_is_projected_out_while_generating(runs, model, plain):
    unit = torch.tensor(VECTOR / np.linalg.norm(VECTOR)).float()
    result = steer(runs[0], layer=1, direction=VECTOR, ablate="direction", prompts=PROMPTS, model=model)
    changes = {1: lambda values: values - (values @ unit)[:, None] * unit}
    assert texts(result) == [models.hooked_text(plain, encode(p), 40, changes, slice(None)) for p in PROMPTS]
    assert "removed" in str(result.chart().to_dict()) and "changed 3 of 3" in result.sentence()


def test_sampled_text_does_not_depend_on_the_batch_and_survives_a_kill(runs, model, monkeypatch):
    options = dict(layer=1, direction="truth", samples=2, max_new_tokens=6, model=model, recompute=True)
    whole, calls, run = steer(runs[0], prompts=PROMPTS, **options).table, [], Generator.run
    alone = steer(runs[0], prompt=PROMPTS[1], batch_size=1, **options)
    assert alone.table["token_ids"].to_list() == whole.filter(prompt_id=1)["token_ids"].to_list()

    def dying(*args):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run(*args)

    monkeypatch.setattr(Generator, "run", dying)
    with pytest.raises(KeyboardInterrupt):
        steer(runs[0], prompts=PROMPTS, batch_size=10, **options)
    resumed = steer(runs[0], prompts=PROMPTS, batch_size=10, **options).table
    assert resumed["token_ids"].equals(whole["token_ids"]) and len(calls) == 6 + 1
    assert whole.filter(edit="none")["text"].n_unique() == 6


def test_a_layer_that_is_not_stored_gives_what_a_stored_one_does(runs, model):
    for options in (dict(direction="truth"), dict(direction=VECTOR), dict(ablate="mean")):
        options |= dict(layer=2, sample=4, watch="True", controls=3, model=model)
        whole, thin = (steer(run, **options).table.select("norm", "effect").to_numpy() for run in runs)
        assert models.error(thin, whole) < 1e-3
    whole, thin = (steer(run, layers="1,2", direction="truth", prompt="six", model=model) for run in runs)
    assert whole.table["text"].equals(thin.table["text"]) and whole.table["text"].n_unique() > 4


def test_new_text_is_framed_as_the_runs_own(tmp_path):
    model, tokenizer = models.build(), models.tokenizer(True)
    loaded = load_model(model, tokenizer=tokenizer)
    run = extract(loaded, prompts=PROMPTS, chat=True, system="ten", out=tmp_path / "s").run()
    chat = [
        {"role": role, "content": text} for role, text in zip(("system", "user"), ("ten", "two"), strict=True)
    ]
    longer = [chat[1], {"role": "assistant", "content": "six"}, chat[1]]
    for options, text in [
        (dict(prompt="two"), chat),
        (dict(prompt="two", system=""), chat[1:]),
        (dict(prompt=longer), [chat[0], *longer]),
        (dict(prompt="two", chat=False), "two"),
    ]:
        if not isinstance(text, str):
            text = tokenizer.apply_chat_template(text, add_generation_prompt=True, tokenize=False)[3:]
        result = steer(
            run, layer=0, direction=VECTOR, strengths="0", max_new_tokens=5, model=loaded, **options
        )
        assert texts(result, "none") == [models.generated(model, tokenizer.encode(text), 5)]


def test_generation_stops_at_the_context_with_a_note(runs, model):
    result = steer(runs[0], layer=1, direction=VECTOR, strengths="1", prompt="1" * 253, model=model)
    assert result.table["n_tokens"].to_list() == [3] * 3 and set(result.table["stopped"]) == {"context"}
    assert "3 of 3 texts were cut at the model's context of 256 tokens." in result.notes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(prompt=" "), "The prompt is empty"),
        (dict(prompt=None, prompts=["a", ""]), "record 2 cannot be used: the prompt is empty"),
        (dict(prompt="1" * 256), "256 tokens, and the model takes 255"),
        (dict(direction=VECTOR[:31]), r"shape \(31,\), and the model has width 32"),
        (dict(direction=VECTOR * np.nan), "must be finite"),
        (dict(direction="absent.safetensors"), "Cannot read the direction"),
        (dict(direction="direction-0"), "Unknown direction"),
        (dict(direction="untruth"), "Unknown label"),
        (dict(layer=3), "no layer 3"),
        (dict(layer=None), "Choose where to edit"),
        (dict(layers=2), "not both"),
        (dict(on="answer"), "Unknown on="),
        (dict(on="generated", at="last"), 'cannot go with on="generated"'),
        (dict(max_new_tokens=0), "max_new_tokens= must be"),
        (dict(max_new_tokens=3, watch="True"), "watch= is for the answers"),
        (dict(watch="True"), "has no prompt"),
        (dict(dtype="float16"), "Unknown dtype for this run"),
    ],
)
def test_a_bad_request_to_steer_is_named(options, words, runs, model):
    with pytest.raises(InputError, match=words):
        steer(runs[0], **dict(layer=1, direction=VECTOR, prompt="two", model=model) | options)


@pytest.mark.parametrize("at", ["last", "mean"])
def test_a_direction_is_the_mean_difference_from_a_file_or_a_label(at, runs, model, plain):
    def value(text):
        values = models.plain_sites(plain, encode(text), [1])[0]["resid_post", 1]
        return values[-1] if at == "last" else values.mean(0)

    differences = np.array([value(one) - value(other) for one, other in PAIRS])
    units = differences / np.linalg.norm(differences, axis=1, keepdims=True)
    for result in (
        direction(runs[1], prompts=PAIRS, at=at, model=model),
        direction(runs[0], target="truth", group="pair", at=at),
    ):
        line = result.table.row(1, named=True)
        assert models.error(result.vector(1), differences.mean(0)) < 1e-4
        assert line["cosine"] == pytest.approx((units @ units.T)[np.triu_indices(24, 1)].mean(), abs=1e-4)
        assert line["p_value"] == 0.001 and "have a direction in common" in result.sentence()
    unpaired = direction(runs[0], target="truth", value=False, at=at)
    assert (
        models.error(unpaired.vector(1), -differences.mean(0)) < 1e-4 and "not tested" in unpaired.sentence()
    )


def test_pairs_that_share_a_text_are_not_taken_for_agreement(runs, model):
    result = direction(runs[0], prompts=[(one, "six") for one, _ in PAIRS], model=model)
    assert result.table["p_value"].null_count() == 3 and "leaves 1 of 24" in result.notes[0]


def test_pairs_of_chats_are_averaged_over_the_assistants_turn(runs, model, tmp_path):
    def chat(reply):
        return [{"role": "user", "content": "six"}, {"role": "assistant", "content": reply}]

    pairs, options = [(chat(one), chat(other)) for one, other in PAIRS[:3]], dict(at="mean", layers=1)
    rows = [{"messages": each, "truth": not side} for pair in pairs for side, each in enumerate(pair)]
    stored = extract(model, prompts=rows, chat=True, mean_over="reply", out=tmp_path / "s", **options).run()
    found = direction(runs[0], prompts=pairs, model=model, **options).vector(1)
    assert models.error(found, direction(stored, target="truth", **options).vector(1)) < 1e-4


def test_a_file_of_pairs_with_other_columns_is_explained(runs, model, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("topic,good,bad\ntwo,six,ten\n")
    with pytest.raises(InputError, match="topic,good,bad.*positive= and negative="):
        direction(runs[0], prompts=path)
    assert (
        "not used: topic"
        in direction(runs[0], prompts=path, positive="good", negative="bad", model=model).notes[0]
    )


def test_a_direction_steers_alike_by_id_and_from_either_file(runs, model, tmp_path):
    found = direction(runs[0], target="truth", group="pair", out=tmp_path / "d.safetensors")
    assert np.array_equal(load_file(tmp_path / "d.safetensors")["resid_post_2"], found.vector(2))
    options = dict(layer=1, prompt="six", strengths="3", max_new_tokens=6, model=model)
    ways = [found, found.id, str(tmp_path / "d.safetensors"), found.export(tmp_path / "d.npy", 1), "truth"]
    results = [steer(runs[0], direction=each, **options) for each in ways]
    assert len({tuple(texts(each)[0]) for each in results}) == 1 and texts(results[0]) != texts(
        results[0], "none"
    )
    with pytest.raises(InputError, match="holds one direction"):
        found.export(tmp_path / "d.npy")
    with pytest.raises(InputError, match="no direction at resid_mid of layer 1"):
        steer(runs[0], direction=found, site="resid_mid", **options)


@pytest.mark.parametrize(("target", "kind"), [("truth", "logistic"), ("truth", "means"), ("size", "linear")])
def test_a_monitor_gives_the_probes_output_at_every_token(target, kind, runs, model, plain):
    source = probe(runs[0], target=target, kind=kind, layers="1-2", sites="resid_post")
    result = apply_probe(runs[1], probe=source.id, prompts=PROMPTS, layer=2, max_new_tokens=3, model=model)
    for prompt, part in zip(PROMPTS, result.table.partition_by("prompt_id"), strict=True):
        ids = encode(prompt) + models.generated(plain, encode(prompt), 3)
        scores = source.fitted("resid_post", 2)(models.plain_sites(plain, ids, [2])[0]["resid_post", 2])
        if target == "truth":
            scores = softmax(scores, 1)[:, 1] if kind == "logistic" else scores[:, 1] - scores[:, 0]
        assert part["token_id"].to_list() == ids and part["generated"].sum() == 3
        assert models.error(part["score"].to_numpy(), scores) < 1e-3
    assert result.highlighted().plain.startswith(PROMPTS[0]) and "untested" in result.notes[0]
    assert apply_probe(runs[0], probe=source.id).kind == "probe"


@pytest.mark.parametrize(
    ("at", "extracted"),
    [("mean", {}), ("mean", dict(chat=True)), ("mean", dict(generate=3)), ("last", dict(generate=3))],
)
def test_a_text_is_scored_as_its_probe_was_trained(at, extracted, model, tmp_path):
    rows = [{"prompt": pair[n % 2], "truth": not n % 2} for n, pair in enumerate(PAIRS)]
    run = extract(model, prompts=rows, out=tmp_path / "s", at="last,mean", layers=2, **extracted).run()
    source = probe(run, target="truth", at=at, sites="resid_post", group="example_id")
    stored = run.activations("resid_post", 2, at=at).values[:4]
    expected = softmax(source.fitted("resid_post", 2)(stored), 1)[:, 1]
    options = dict(probe=source, max_new_tokens=extracted.get("generate"), model=model)
    result = apply_probe(run, prompts=[row["prompt"] for row in rows[:4]], **options)
    np.testing.assert_allclose(result["monitor_results"]["score"], expected, atol=1e-4)
    assert f"{expected[0]:.3g}," in apply_probe(run, prompt=rows[0]["prompt"], **options).sentence()
    if (at, bool(options["max_new_tokens"])) == ("mean", True):
        unanswered = apply_probe(run, prompt=rows[0]["prompt"], probe=source, model=model)
        assert (
            "no score as a whole, since the probe was trained on the mean over the reply"
            in unanswered.sentence()
        )


def test_the_commands_print_draw_and_repeat_and_text_stays_text(llama, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = "<script>alert(1)</script> \x1b[31m é\n=1+1"
    pl.DataFrame(PAIRS, ["good", "bad"], orient="row").write_csv("pairs.csv")
    rows = [{"prompt": text, "truth": not side} for pair in PAIRS for side, text in enumerate(pair)]
    run = extract(llama, prompts=rows, out="s.zarr").run()
    source = probe(run, target="truth", layers=1)
    cli(
        "direction",
        "s.zarr",
        *[
            "--prompts",
            "pairs.csv",
            "--positive",
            "good",
            "--negative",
            "bad",
            "--layers",
            "1",
            "--out",
            "d.npy",
        ],
    )
    for words in (
        ["steer", "--layer", 1, "--direction", "d.npy", "--max-new-tokens", 4, "--temperature", 0.5],
        ["apply-probe", "--probe", source.id],
    ):
        printed = cli(words[0], "s.zarr", *words[1:], "--prompt", odd, "--chart", "chart.svg")
        assert (
            "\x1b" not in printed.out + printed.err and "<script>" not in (tmp_path / "chart.svg").read_text()
        )
    assert run.store.sql("select distinct prompt from steered_texts")["prompt"].to_list() == [odd]
    assert "<script>alert" not in report("s.zarr").read_text()
    for saved in open_store("s.zarr").analyses():
        result = source.kinds[saved.record.kind]([saved])
        assert f"Saved as {result.id}" in cli(*shlex.split(result_command(result, "s.zarr", run))[1:]).err
