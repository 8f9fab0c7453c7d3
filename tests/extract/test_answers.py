"""An answer is a set of token sequences, and every command scores the same ones."""

from functools import cache

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from midstream.analyze import attribute, lens
from midstream.extract import extract, load_model, rescore
from midstream.extract.engine.answering import answer_logprobs
from midstream.extract.engine.batcher import Batcher
from midstream.extract.engine.passes import Engine
from midstream.extract.model.self_checks import abilities_of
from midstream.intervene import ablate, patch, steer
from midstream.schemas import InputError
from midstream.schemas.spelling import AnswerRules, Speller
from midstream.tasks.judging import judge_words
from support import models

WORDS = ["is", "two", "Paris", "17", "50", "1750", "Київ", "東京", "é", "(", "np.", "=", "🦜"]
plain = cache(models.build)


@cache
def trained(kind):
    """Each has one token for 1750. `marking` puts a space before every text, as SentencePiece does."""
    raw = Tokenizer(BPE())
    by_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.pre_tokenizer, raw.decoder = {
        "bytes": (by_bytes, decoders.ByteLevel()),
        "threes": (
            pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated"), by_bytes]),
            decoders.ByteLevel(),
        ),
        "marking": (pre_tokenizers.Metaspace(), decoders.Metaspace()),
    }[kind]
    alphabet = ["\n", "a", "0"] if kind == "marking" else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=models.VOCABULARY, initial_alphabet=alphabet, show_progress=False
    )
    raw.train_from_iterator([" ".join(WORDS + WORDS)] * 9, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=raw)


@settings(max_examples=60)
@given(
    st.sampled_from(["bytes", "threes", "marking"]),
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join),
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=3, unique=True),
    st.sampled_from([("space", " "), ("none", "")]),
)
@example("bytes", "is 17", ["50", "1750"], ("none", ""))
@example("marking", "is 17", ["50"], ("none", ""))
def test_a_log_probability_is_that_of_plain_transformers_on_the_joined_tokens(kind, prompt, texts, join):
    tokenizer, model = trained(kind), plain()
    ids = tokenizer.encode(prompt)
    answer = Speller(tokenizer.backend_tokenizer, AnswerRules(join=join[0])).spell(prompt, texts)
    expected = []
    for text in texts:
        both = tokenizer.encode(prompt + join[1] + text)
        if both[: len(ids)] != ids:  # a token spans the two
            both = ids + next(
                list(each) for each in answer if tokenizer.decode([*ids, *each]) == prompt + text
            )
        expected.append(both[len(ids) :])
    apart = [each for each in expected if not any(other == each[: len(other)] != each for other in expected)]
    with load_model(model, tokenizer=tokenizer).running() as adapter:
        engine = Engine(adapter, abilities_of({}))
        ((found,),) = answer_logprobs(
            engine, Batcher(adapter, False), None, [(np.array(ids, np.int32), [answer])]
        )
    assert found == pytest.approx(
        np.logaddexp.reduce([models.logprob(model, ids, each) for each in apart]), abs=1e-4
    )


@pytest.fixture(scope="module")
def counting():
    """It goes on from 7 with 5 and from E with O, but from 3 with a space and 4."""
    model, tokenizer = models.scripted({None: ".", "7": "5", "E": "O", "3": " ", " ": "4"})
    return load_model(model, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ([("year 17", "5")], "with no space"),
        ([("1 2 3", "4")], "with a space"),
        ([("Officer (CE", "O")], "with no space"),
        ([("year 17", "5"), ("1 2 3", "4")], "both with a space and with none"),
    ],
)
def test_the_model_decides_a_join_and_the_run_says_so(rows, note, counting, tmp_path):
    prompts = pl.DataFrame(rows, ["prompt", "answer"], orient="row")
    run = extract(counting, prompts=prompts, answer_column="answer", out=tmp_path / "s").run()
    assert run.examples["answer_logprob"].min() > -0.01
    assert note in " ".join(run.manifest.task.notes)


def test_join_overrules_the_model_at_extraction_and_afterwards(counting, tmp_path):
    rows = [{"prompt": "year 17", "answer": 5}]
    run = extract(counting, prompts=rows, answer_column="answer", join="space", out=tmp_path / "s").run()
    assert run.examples["answer_logprob"][0] < -20
    before = ablate(run, heads="0.0", mode="zero", controls=0, model=counting)
    assert before.table["before"][0] < -20
    rescore(run, join="none", model=counting)
    assert run.examples["answer_logprob"][0] > -0.01
    assert run.store.sql("from analyses where kind = 'ablate'").is_empty()
    assert ablate(run, heads="0.0", mode="zero", controls=0, model=counting).table["before"][0] > -0.01


def test_later_commands_have_the_model_decide_where_the_run_had_no_answers(counting, tmp_path):
    run = extract(counting, prompts=[{"prompt": "year 17", "end": 5, "start": 2}], out=tmp_path / "s").run()
    logits = counting.model(torch.tensor([models.token_ids(run)[0]])).logits[0, -1]
    lead = (logits[run.tokenizer.token_to_id("5")] - logits[run.tokenizer.token_to_id("2")]).item()
    explained = attribute(run, target="end", against="start")
    ablated = ablate(run, heads="0.0", mode="zero", controls=0, answer="end", against="start", model=counting)
    assert [explained.summary["logit"], ablated.table["before"][0]] == pytest.approx([lead, lead], abs=1e-3)
    assert all("with no space" in " ".join(each.notes) for each in (explained, ablated))


def test_lists_are_sets_in_every_command(llama, tmp_path):
    right, wrong = [["two", "ten"], ["six"], ["True", "two"]], [["six", "Paris"], ["two", "False"], ["ten"]]
    prompts = pl.DataFrame(
        {"prompt": ["1 is", "2 is", "3 is"], "good": right, "bad": wrong, "other": [1, 2, 0]}
    )
    run = extract(llama, prompts=prompts, answer_column="good", against="bad", out=tmp_path / "s").run()
    model, encode = models.load(llama), models.tokenizer().encode

    def of_sets(prompts, sets):
        each = [
            [models.logprob(model, encode(p), encode(f" {t}")) for t in own]
            for p, own in zip(prompts, sets, strict=True)
        ]
        return np.array(list(map(np.logaddexp.reduce, each)))

    good, bad = of_sets(prompts["prompt"], right), of_sets(prompts["prompt"], wrong)
    np.testing.assert_allclose(run.examples["answer_logprob", "against_logprob"], np.c_[good, bad], atol=1e-4)
    assert run.examples["preferred"].to_list() == list(good > bad)
    explained = attribute(run, target="good", against="bad")
    assert explained.summary["logit"] == pytest.approx((good - bad).mean(), abs=1e-4)
    assert f"above zero in {(good > bad).sum()} of 3" in explained.sentence()
    ablated = ablate(run, heads="1.0", mode="zero", controls=0, against="bad")
    np.testing.assert_allclose(ablated["ablate_examples"]["before"], good - bad, atol=1e-4)
    steered = steer(run, layer=1, ablate="zero", controls=1)["steer_outputs"]
    np.testing.assert_allclose(steered.filter(edit="steered")["logprob_before"], good, atol=1e-4)

    options = dict(source=0, target=1, against="bad", sites="mlp_out", layers=2, at="last")
    gap = good[0] - bad[0] - (of_sets(["2 is"], right[:1]) - of_sets(["2 is"], wrong[:1]))[0]
    assert patch(run, **options).summary["gap"] == pytest.approx(gap, abs=1e-4)
    estimate = patch(run, method="gradient", top=1, **options).table.row(0, named=True)
    assert estimate["estimate"] == pytest.approx(estimate["effect"], rel=0.5)

    ranks = lens(run, target="good", layers=2, sites="resid_post", exact=True)["lens_results"]
    assert (ranks["logprob"].to_numpy() >= good - 1e-4).all()  # it also takes each word's other forms


def test_an_answer_that_is_a_list_as_text_stays_text(llama, tmp_path):
    (tmp_path / "p.csv").write_text('prompt,sorted,unsorted\nsort 2 1:,"[1, 2]","[2, 1]"\n')
    run = extract(
        llama, prompts=tmp_path / "p.csv", answer_column="sorted", against="unsorted", out=tmp_path / "s"
    ).run()
    encode = models.tokenizer().encode
    right, wrong = (
        models.logprob(models.load(llama), encode("sort 2 1:"), encode(each))
        for each in (" [1, 2]", " [2, 1]")
    )
    assert run.examples["answer_logprob", "against_logprob"].row(0) == pytest.approx((right, wrong), abs=1e-4)
    ablated = ablate(run, heads="1.0", mode="zero", controls=0, against="unsorted")
    assert ablated.table["before"][0] == pytest.approx(right - wrong, abs=1e-4)


def test_the_next_token_is_known_by_its_id(llama, tmp_path):
    run = extract(
        llama, prompts=["the capital is unsixth, 東京 two"], predict=False, out=tmp_path / "s"
    ).run()
    ids = models.token_ids(run)[0]
    logits = models.plain_sites(models.load(llama), ids, [])[1][:-1]
    own = logits[range(len(logits)), ids[1:]]
    parts = attribute(run, target="next_token", at="all")["attribute_samples"]
    np.testing.assert_allclose(
        parts.group_by("position").agg(pl.sum("logit")).sort("position")["logit"], own, atol=1e-4
    )
    ranks = lens(run, target="next_token", at="all", layers=2, sites="resid_post", exact=True)["lens_results"]
    assert ranks["rank"].to_list() == list(1 + (logits > own[:, None]).sum(1))


@pytest.mark.parametrize(("lead", "script"), [("", ["Y"]), (" ", [" ", "Y"]), ("<final>", ["<final>", "Y"])])
def test_after_a_chat_template_the_join_is_the_templates(lead, script, tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}<says>" + "{% if m.role == 'assistant' %}" + lead + "{% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}[assistant<says>{% endif %}"
    )
    model, tokenizer = models.saying(*script, template=template, added=["<says>", "<final>"])
    model, rows = load_model(model, tokenizer=tokenizer), [{"prompt": "Cold?", "answer": "Y"}]
    for name, choices in (("free", None), ("chosen", "N,Y")):
        options = dict(prompts=rows, answer_column="answer", chat=True, choices=choices, run=name)
        run = extract(model, out=tmp_path / "s", **options).run()
        assert run.examples["prediction", "correct"].row(0) == ("Y", True)
        assert run.examples["answer_logprob"][0] > -0.01
    assert ablate(run, heads="0.0", mode="zero", controls=0, model=model).table["before"][0] > -0.01
    if lead.strip():
        with pytest.raises(InputError, match="writes '<final>' before an answer"):
            attribute(run, target="answer")


@pytest.mark.parametrize(
    ("answer", "text", "prediction"),
    [
        ("12", "12个。", "12"),
        ("12", "12개", "12"),
        ("12", "12шт.", "12"),
        ("Kate", " Kate's bag", "Kate"),
        ("Kate", " Kate’s", "Kate"),
        ("Ben", " Kate's bag", "Kate"),
        ("McDonald's", " McDonald's.", "McDonald's"),
        ("O", " O'Shea.", "O'Shea"),
        ("can", " can't.", "can't"),
        ("12", "12th.", "12th"),
        ("10", "10².", "10²"),
        ("TNF", "TNFα.", "TNFα"),
        ("caf", "cafe\u0301.", "cafe\u0301"),
    ],
)
def test_a_word_ends_before_a_possessive_and_where_the_script_changes(answer, text, prediction):
    verdict = judge_words(answer, text, True)
    assert (verdict.prediction, verdict.correct) == (prediction, prediction == answer)
    early = [judge_words(answer, text[:size], False) for size in range(len(text))]
    assert set(early) <= {None, verdict}


@pytest.fixture(scope="module")
def thinker():
    model, tokenizer = models.saying("<think>", "7", "?", "</think>", "9", added=["<think>", "</think>"])
    return load_model(model, tokenizer=tokenizer)


SUMS = dict(
    prompts=[{"prompt": "4 + 5", "sum": 9}, {"prompt": "3 + 4", "sum": 7}], answer_column="sum", chat=True
)


@pytest.mark.parametrize("pattern", [None, r"(\d+)", r"^(\d+)", r"</think>\s*(\w+)"])
def test_the_answer_follows_the_thoughts_and_cut_thoughts_give_none(pattern, thinker, tmp_path):
    whole, cut = (
        extract(
            thinker, out=tmp_path / "s", run=f"r{count}", generate=count, answer_pattern=pattern, **SUMS
        ).run()
        for count in (9, 3)
    )
    assert whole.examples["prediction", "correct"].rows() == [("9", True), ("9", False)]
    assert cut.examples["prediction", "correct"].rows() == [(None, False)] * 2


def test_thoughts_and_response_are_marked_averaged_and_told_apart(thinker, tmp_path):
    marks = [rf"{part}:{part}=/\d/" for part in ("thoughts", "response")]
    for part, tokens in (("thoughts", ["7", "?"]), ("response", ["9"])):
        options = dict(generate=9, at="all,mean", mean_over=part, mark=marks, run=part)
        run = extract(thinker, out=tmp_path / "s", **options, **SUMS).run()
        own = run.activations("resid_post", 0, where=f"reply_part = '{part}' and example_id = 0")
        assert own.index["token"].to_list() == tokens
        assert run.samples(at=part)["token"].to_list() == tokens[:1] * 2
        np.testing.assert_allclose(
            run.activations("resid_post", 0, at="mean").values[0], own.values.mean(0), atol=1e-6
        )
    with pytest.raises(InputError, match="No reply has response"):
        extract(thinker, out=tmp_path / "t", generate=3, at="mean", mean_over="response", **SUMS)


def test_a_reply_without_thoughts_has_no_mean_of_them(llama, tmp_path):
    rows = [
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": each}]
        for each in ("b", "<think>c</think>d")
    ]
    run = extract(
        llama, prompts=rows, chat=True, at="all,mean", mean_over="thoughts", out=tmp_path / "s"
    ).run()
    means, own = (
        run.activations("resid_post", 1, at="mean"),
        run.activations("resid_post", 1, where="token = 'c' and reply_part = 'thoughts'"),
    )
    assert means.index["example_id"].to_list() == [1]
    np.testing.assert_allclose(means.values, own.values, atol=1e-6)


def test_a_prompt_that_ends_among_thoughts_scores_no_answer(tmp_path):
    template = models.CHAT_TEMPLATE.replace("[assistant]\n", "[assistant]<think>\n")
    model, tokenizer = models.saying("7", "</think>", "9", template=template, added=["</think>"])
    options = dict(model=load_model(model, tokenizer=tokenizer), out=tmp_path / "s", **SUMS)
    run = extract(**options).run()
    assert run.examples["prediction", "answer_logprob"].rows() == [("9", None)] * 2
    assert extract(generate=1, **options).run().examples["prediction"].to_list() == [None] * 2
    with pytest.raises(InputError, match="ends among thoughts"):
        extract(choices="7,9", **options)


def test_a_model_that_goes_on_thinking_is_not_judged(tmp_path):
    model, tokenizer = models.scripted(
        {None: "<think>", "<think>": "7", "7": "?", "?": "!", "!": "7"}, added=["<think>"]
    )
    run = extract(model := load_model(model, tokenizer=tokenizer), out=tmp_path / "s", **SUMS).run()
    assert run.examples["prediction", "correct"].rows() == [(None, None)] * 2
    assert "starts by thinking" in " ".join(run.manifest.task.notes)
    with pytest.raises(InputError, match="starts by thinking"):
        steer(run, layer=0, direction=np.zeros(32) + 1e-3, strengths=1, controls=1, model=model)


def test_an_answer_that_begins_the_other_is_not_preferred_for_that(tmp_path):
    model, tokenizer = models.saying("1", "2")
    rows = [{"prompt": "It is ", "right": right, "wrong": wrong} for right, wrong in ((12, 1), (1, 12))]
    model = load_model(model, tokenizer=tokenizer)
    run = extract(model, prompts=rows, answer_column="right", against="wrong", out=tmp_path / "s").run()
    assert run.examples["correct", "preferred"].rows() == [(True, True), (False, False)]
    result = ablate(run, heads="0.0", mode="zero", controls=0, against="wrong", model=model)
    assert (result["ablate_examples"]["before"] > 0).to_list() == [True, False]


@pytest.mark.parametrize(("right", "wrong"), [("TRUE", "FALSE"), ("2.50", "1.50")])
def test_a_wrong_answer_keeps_its_spelling_and_a_rescore_that_changes_nothing_withdraws_nothing(
    right, wrong, llama, tmp_path
):
    (tmp_path / "p.csv").write_text(f"prompt,right,wrong\nIt is,{right},{wrong}\n")
    run = extract(llama, prompts=tmp_path / "p.csv", answer_column="right", out=tmp_path / "s").run()
    ablate(run, heads="0.0", mode="zero", controls=0)
    rescore(run, against="wrong")
    encode = models.tokenizer().encode
    expected = models.logprob(models.load(llama), encode("It is"), encode(f" {wrong}"))
    assert run.examples["against_logprob"][0] == pytest.approx(expected, abs=1e-4)
    assert run.store.sql("from analyses where kind = 'ablate'").height == 1


def test_objects_are_refused_as_wrong_answers(llama):
    with pytest.raises(InputError, match="holds objects"):
        extract(
            llama,
            prompts=[{"prompt": "a", "right": "b", "wrong": {"text": "c"}}],
            answer_column="right",
            against="wrong",
            dry_run=True,
        )


def test_thoughts_count_neither_among_choices_nor_after_plain_text_that_opened_them(thinker, tmp_path):
    run = extract(thinker, out=tmp_path / "s", choices="7,9", **SUMS).run()
    assert run.examples["prediction", "correct"].rows() == [(None, None)] * 2
    rows = [{"prompt": "3 + 4 <think>It is 7", "sum": "?"}]
    run = extract(
        thinker, prompts=rows, answer_column="sum", generate=1, answer_pattern="(.)", out=tmp_path / "t"
    ).run()
    assert "end among their thoughts" in " ".join(run.manifest.task.notes)
