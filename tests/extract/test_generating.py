"""`extract --generate`, and marks and means in a reply."""

import shutil

import numpy as np
import polars as pl
import pytest
import regex
import torch
from scipy.stats import chisquare

from midstream.analyze import attention, attribute, probe
from midstream.extract import extract
from midstream.extract.engine import generation
from midstream.extract.pipeline import parts
from midstream.intervene import patch, run_edits, steer
from midstream.schemas import InputError, StoreError
from midstream.schemas.sampling import Sampling
from midstream.schemas.turns import Turn
from midstream.schemas.vocabulary import spell_out
from midstream.store import verify
from midstream.tasks.judging import judge_words
from midstream.tasks.replies import read_answer
from support import models
from support.files import contents

PROMPTS = ["the capital is", "the capital is Paris and two ten", "1 + 2", "six", "the capital"]


def halves(run, generated):
    tokens = run.tokens.filter(generated=generated)
    return tokens.group_by("example_id", maintain_order=True).agg("token_id")["token_id"].to_list()


def make(model, out, **options):
    options = dict(tokenizer=models.tokenizer(), prompts=PROMPTS, generate=7, out=out) | options
    return extract(model, **options).run(options.get("run"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mistral", "gpt_neox", "bloom", "falcon"])
def test_the_text_is_generates_and_its_activations_are_a_plain_passs(family, tmp_path):
    model = models.build(family)
    run = make(model, tmp_path / "s")
    assert halves(run, True) == [models.generated(model, ids, 7) for ids in halves(run, False)]
    texts = [models.tokenizer().decode([each for each in new if each != 1]) for new in halves(run, True)]
    assert run.examples["continuation"].to_list() == texts and run.examples["prompt"].to_list() == PROMPTS
    models.assert_matches_plain(run, model)


def test_sampled_text_does_not_depend_on_the_batch_or_on_what_is_stored(tmp_path):
    model, options = models.build(), dict(samples=3, top_p=0.9, seed=4)
    run = make(model, tmp_path / "a", **options)
    models.assert_matches_plain(run, model)
    others = [
        make(model, tmp_path / "b", batch_size=1, sites="resid_post,pattern", **options),
        make(model, tmp_path / "c", batch_size=4, batch_tokens=30, at="last_generated,mean", **options),
    ]
    texts = halves(run, True)
    assert [halves(each, True) for each in others] == [texts, texts] and len(set(map(tuple, texts))) == 15
    assert halves(make(model, tmp_path / "d", prompts=PROMPTS[2:3], **options), True) == texts[6:9]
    assert halves(make(model, tmp_path / "e", **options | dict(seed=5)), True) != texts

    of_prompts = run.tokens.filter(~pl.col("generated")).join(run.examples, on="example_id")
    assert of_prompts.n_unique(["prompt_id", "position"]) == of_prompts.n_unique(["prompt_id", "row_id"])
    own = run.activations("resid_post", 2, where="generated and token_id <> 1")
    means = [own.values[own.index["example_id"] == each].mean(0) for each in range(15)]
    assert models.error(others[1].activations("resid_post", 2, at="mean").values, np.array(means)) < 1e-4
    ends = run.activations("resid_post", 2, at="last_generated").values
    assert models.error(others[1].activations("resid_post", 2, at="last_generated").values, ends) < 1e-4


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.7)])
def test_draws_follow_transformers_distribution(temperature, top_p):
    from transformers import TopPLogitsWarper

    logits, count = torch.tensor([[2.0, 1.5, 0.0, -0.5, 1.0, -9e9]]), 3000
    chances = TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)[0].double().numpy()
    sampling = Sampling.of(1, temperature, top_p, count, 0)
    dice = [torch.Generator().manual_seed(seed) for seed in sampling.seeds([np.arange(3)])[0]]
    drawn = np.bincount(generation.choose(logits.expand(count, -1), sampling, dice), minlength=6)
    assert not drawn[chances == 0].any()
    assert chisquare(drawn[chances > 0], count * chances[chances > 0] / chances.sum()).pvalue > 0.01


@pytest.mark.parametrize(
    ("owner", "name"), [(generation.Generator, "run"), (parts.Computation, "_compute_part")]
)
def test_a_killed_run_resumes_to_the_same_text_and_bytes(owner, name, llama, tmp_path, monkeypatch):
    options = dict(samples=2, batch_size=3, part_rows=16)
    make(llama, tmp_path / "whole", **options)
    calls, generated, original, run = [], [], getattr(owner, name), generation.Generator.run

    def dying(*args):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(*args)

    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):
        context.setattr(owner, name, dying)
        make(llama, tmp_path / "s", **options)
    damaged = shutil.copytree(tmp_path / "s", tmp_path / "damaged")
    monkeypatch.setattr(generation.Generator, "run", lambda *args: generated.append(1) or run(*args))
    whole = make(llama, tmp_path / "s", **options)
    assert contents(tmp_path / "s") == contents(tmp_path / "whole") and not list(tmp_path.glob("s/.work/*"))
    assert len(generated) == (2 if name == "run" else 0)

    for spool in damaged.glob(".work/*/*.bin"):
        spool.write_bytes(bytes(spool.stat().st_size))
    mended = make(llama, damaged, **options)
    assert mended.examples.equals(whole.examples)
    assert (
        models.error(mended.activations("resid_mid", 1).values, whole.activations("resid_mid", 1).values)
        < 1e-4
    )


def test_finished_text_is_never_generated_again(llama, tmp_path, monkeypatch):
    out, options = tmp_path / "s", dict(samples=2, run="a")
    first = make(llama, out, **options)
    texts = first.examples["continuation"]
    monkeypatch.delattr(generation.Generator, "run")
    next(out.glob("runs/a/*/activations/resid_mid_1/c.*")).unlink()
    assert make(llama, out, **options).id == first.id and verify(out).height == 1
    assert (
        make(llama, out, **options | dict(run="b", at="mean", layers=1))
        .examples["continuation"]
        .equals(texts)
    )
    with pytest.raises(StoreError, match="already exists.*generate="):
        make(llama, out, **options | dict(generate=8))


def test_generation_stops_at_an_end_token_and_at_the_context(tmp_path, capsys):
    model, tokenizer = models.build("gpt2", n_positions=12), models.tokenizer()
    model.generation_config.eos_token_id = models.generated(model, tokenizer.encode("six"), 1)[0]
    run = make(
        model, tmp_path / "s", prompts=["six", "1 + 2 * 3 - 4", "the capital"], at="all,mean", generate=5
    )
    assert run.examples["stopped"].to_list() == ["end", "context", "limit"]
    assert list(map(len, halves(run, True))) == [1, 2, 5] and run.examples["continuation"][0] == ""
    assert "1 of 3 texts were cut at the model's context of 12 tokens" in capsys.readouterr().err
    models.assert_matches_plain(run, model)
    with pytest.raises(InputError, match="12 tokens, and the model takes 11, with room to generate"):
        make(model, tmp_path / "t", prompts=["1" * 12])
    assert len(halves(make(model, tmp_path / "t", prompts=["1" * 20], truncate=True), False)[0]) == 5


def test_marks_and_the_answer_are_found_in_the_continuation(llama, tmp_path):
    options = dict(generate=40, temperature=5)
    texts = make(llama, tmp_path / "s", **options).examples["continuation"].to_list()
    letters = [[each for each in text[:-1] if each.isascii() and each.isalpha()] for text in texts]
    rows = {
        "prompt": PROMPTS,
        "right": [letters[0][-1], "no", None, letters[3][-1], "no"],
        "sample": range(5),
    }
    options |= dict(
        answer_pattern=r"([A-Za-z])(?s:(?=.))", mark=r"reply:digit=/[0-9]/", answer_column="right"
    )
    run = make(llama, tmp_path / "t", prompts=pl.DataFrame(rows), **options)
    assert run.examples["prediction"].to_list() == [each[-1] for each in letters]
    assert run.examples["correct"].to_list() == [True, False, None, True, False]
    assert run.examples["label_sample"].to_list() == list(range(5))
    answers, digits = run.samples(at="answer"), run.samples(at="digit")
    assert all(own[-1] in token for own, token in zip(letters, answers["token"], strict=True))
    assert digits["token"].to_list() == [each for text in texts for each in text if each in "0123456789"]
    assert digits.height and digits["generated"].all() and not run.samples(at="last")["generated"].any()
    with pytest.raises(InputError, match="'never' is in no reply.*is kept"):
        make(llama, tmp_path / "u", mark="reply:never=/no such words/", at="never")


@pytest.mark.parametrize(
    ("pattern", "right", "reply", "ended", "expected"),
    [
        (r"is (\d+)", "12", "It is 7, no, it is 12. Done", False, ("12", True)),
        (r"is (\d+)", "12", "It is 12", True, ("12", True)),
        (r"is (\d+)", "12", "It is 12", False, (None, False)),  # 125 may have been coming
        (r"is ([\d.]*\d)", "12", "It is 12.", False, (None, False)),
        (r"is (\d+)", "12", "It is 125.", True, ("125", False)),
        (r"is ([\d,.]*\d)", "1000", "It is 1,000.00.", True, ("1,000.00", True)),
        (r"is ([\d,.]*\d)", "1", "It is 1,000.", True, ("1,000", False)),
        (r"is (\w+)", "7", "It is 007", True, ("007", False)),
        (r"is (\w+)", "paris", "It is Paris.", True, ("Paris", True)),
        (r"is (\w+)", None, "No idea", True, (None, None)),
        (None, "Paris", " Paris, I think", False, ("Paris", True)),
        (None, "2", " 2", False, (None, False)),
    ],
)
def test_an_answer_is_the_last_finished_match(pattern, right, reply, ended, expected):
    pattern, parts = pattern and regex.compile(pattern), Turn().parts(reply)
    assert read_answer(judge_words, pattern, [right] if right else [], reply, parts, ended)[:2] == expected


def test_a_character_of_several_tokens_belongs_to_its_last():
    tokenizer = models.tokenizer().backend_tokenizer
    ids = tokenizer.encode("é 日本 six").ids
    assert spell_out(tokenizer, ids) == ["", "é", " ", "", "", "日", "", "", "本", " six"]
    assert "".join(spell_out(tokenizer, ids[:4] + ids[-1:])) == "é \ufffd six"


def test_marks_and_the_mean_reach_an_assistants_turn(llama, tmp_path):
    turns = [
        {"role": "user", "content": "the capital is"},
        {"role": "assistant", "content": " Paris is six "},
    ]
    chats = [{"messages": turns, "city": "Paris"}, {"messages": [*turns, turns[0]], "city": "Par"}]
    options = dict(prompts=chats, chat=True, mark="reply:city=city", at="all,mean")
    run = extract(llama, out=tmp_path / "s", mean_over="reply", **options).run()
    (city,) = run.samples(at="city").to_dicts()
    assert city["token"].strip() == "Paris" and "'city' is not in 1 of the 2" in run.manifest.task.notes[-1]
    own = run.activations("resid_post", 1, where=f"example_id = 0 and position >= {city['position']}")
    assert "".join(own.index["token"]).strip() == "Paris is six"
    means = run.activations("resid_post", 1, at="mean").values
    assert models.error(means[0], own.values.mean(0)) < 1e-5


def test_other_commands_keep_a_prompts_samples_together_and_edit_only_the_prompt(llama, tmp_path):
    rows = {"prompt": [f"{n} + 2" for n in range(12)], "odd": [False, True] * 6}
    run = make(llama, tmp_path / "s", prompts=rows, samples=3, generate=3, at="all,mean")
    assert probe(run, target="odd", at="mean", layers=1).summary["group"] == "prompt_id"
    with torch.no_grad():
        expected = models.load(llama)(torch.tensor(halves(run, False)[4:5])).logits[0, -1].numpy()
    assert models.error(run_edits(run, [(4, [])]).values[0], expected) < 1e-4
    with pytest.raises(InputError, match="were generated"):
        steer(run, layer=1, direction="odd", at="last_generated")
    with pytest.raises(InputError, match="were generated"):
        patch(run, source=0, target=3, at="last_generated", answer="odd")

    alone = extract(llama, prompts=rows, out=tmp_path / "t").run()
    options = dict(layer=1, direction="odd", strengths="1", controls=2)
    one, other = (
        steer(each, watch="six", **options).table.select("n", "ci_low").to_numpy() for each in (run, alone)
    )
    assert models.error(one, other) < 1e-4
    texts = steer(run, where="prompt_id = 0 or sample = 1", max_new_tokens=1, **options).table
    assert texts.select("prompt_id", "prompt").unique(maintain_order=True).rows() == list(
        enumerate(rows["prompt"])
    )


def test_attribution_in_a_reply_spells_its_target_after_the_text_so_far(llama, tmp_path):
    rows = [{"prompt": f"{n} + 2 ", "word": "six"} for n in range(3)]  # after a space, six would have none
    run = make(llama, tmp_path / "s", prompts=rows, generate=2, sites="resid_post,pattern")
    logits = run.readout(run.activations("resid_post", 2, at="last_generated").values)
    (token,) = models.tokenizer().encode(" six")
    found = attribute(run, target="word", at="last_generated").summary["logit"]
    assert found == pytest.approx(logits[:, token].mean(), abs=1e-4)
    assert set(attention(run).table["to_mark"]) == {"first", "previous", "self"}


def test_a_16_bit_run_keeps_its_bits(llama, tmp_path):
    found = [make(llama, tmp_path / each, dtype="bfloat16", codec=each) for each in ("lz4", "none")]
    one, other = (run.activations("resid_post", 2).values for run in found)
    assert np.array_equal(one, other) and np.array_equal(torch.tensor(one).bfloat16().float(), one)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(generate=0), "generate= must be at least 1"),
        (dict(generate=None, samples=2), "samples= goes with generate="),
        (dict(generate=None, answer_pattern="a"), "needs generate="),
        (dict(generate=None, mean_over="reply"), "it has no reply"),
        (dict(samples=2, temperature=0), "need a temperature="),
        (dict(temperature=float("nan")), "temperature= must be"),
        (dict(top_p=0), "top_p= must be"),
        (dict(answer_pattern="("), "pattern of the answer is not valid"),
        (dict(choices="a,b"), r"--answer-pattern '\(a|b\)'"),
        (dict(mark="reply:x=nothing"), "Unknown column 'nothing'"),
        (dict(mark="x=/never/"), "reply:x=… looks in the reply"),
        (dict(mark="reply:answer=/a/", answer_pattern="a"), "Two marks would be called 'answer'"),
        (dict(at="answer"), "Unknown mark 'answer'"),
        (dict(prompts=["a", " "]), "the prompt is empty"),
    ],
)
def test_a_bad_option_is_named_before_any_work(options, words, llama, tmp_path):
    with pytest.raises(InputError, match=words):
        make(llama, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()
