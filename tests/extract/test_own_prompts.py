import json
from datetime import date

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from midstream.extract import extract
from midstream.extract.engine.answering import best_choice
from midstream.extract.pipeline import job
from midstream.intervene import run_edits
from midstream.schemas import InputError, ModelError
from support import models

TEXTS = [("Où est le café? Ici", "café"), ("I 💜 东京 and naïve 🦜", "东京"), ("  two  spaces 💜 ", "💜")]


def marked(run, mark):
    """The text up to and including each marked token."""
    ids = models.token_ids(run)
    return [
        run.tokenizer.decode(ids[e][: p + 1], False)
        for e, p in run.marks.filter(mark=mark).select("example_id", "position").rows()
    ]


@pytest.mark.parametrize("name", [pytest.param(models.SMOL, marks=pytest.mark.thorough), models.GPT2])
@pytest.mark.slow
def test_real_models_match_on_accents_emoji_and_cjk(name, tmp_path):
    rows = [{"text": text, "word": word} for text, word in TEXTS]
    run = extract(
        name, out=tmp_path / "s", prompts=rows, mark="word=word", dtype="float32", predict=False
    ).run()
    assert (
        list(models.token_ids(run).values())
        == AutoTokenizer.from_pretrained(name)([t for t, _ in TEXTS])["input_ids"]
    )
    assert marked(run, "word") == [text[: text.index(word) + len(word)] for text, word in TEXTS]
    models.assert_matches_plain(run, models.load(name))


@pytest.mark.parametrize("bos", [False, True])
def test_a_chat_keeps_its_marks_and_one_bos(bos, tmp_path):
    folder, rows = models.save(tmp_path / "m", bos=bos), [{"prompt": "Paris is big ", "city": "Paris"}]
    options = dict(
        prompts=rows, mark="city=city", chat=True, system="Paris is big", prefix="Q: ", at="all,mean"
    )
    run = extract(folder, out=tmp_path / "s", **options).run()
    messages = [
        {"role": "system", "content": "Paris is big"},
        {"role": "user", "content": "Q: Paris is big "},
    ]
    assert (
        models.token_ids(run)[0]
        == models.tokenizer(bos).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    start = "<s>[system] Paris is big</s>\n[user] Q:"
    assert marked(run, "city") + marked(run, "content_end") == [f"{start} Paris", f"{start} Paris is big"]
    own = slice(
        len(models.tokenizer().encode(start)), run.marks.filter(mark="content_end")["position"][0] + 1
    )
    np.testing.assert_allclose(
        run.activations("resid_post", 1, at="mean").values[0],
        run.activations("resid_post", 1).values[own].mean(0),
        atol=1e-5,
    )


def test_a_conversation_and_a_dated_template_resume_with_the_same_prompt(llama, tmp_path, monkeypatch):
    talk = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    options = dict(out=tmp_path / "s", prompts=[{"messages": talk}], chat=True, chat_kwargs='{"dated": true}')
    first = extract(llama, **options).run()
    assert (
        first.examples["prompt"][0]
        == f"<s>Today is {date.today()}\n[user] a</s>\n[assistant] b</s>\n[user] c</s>\n[assistant]\n"
    )
    monkeypatch.setattr(
        job, "date", type("Later", (date,), {"today": classmethod(lambda _: date(2099, 1, 1))})
    )
    assert extract(llama, **options).run().id == first.id
    assert "2099" in extract(llama, overwrite=True, **options).run().examples["prompt"][0]
    with pytest.raises(InputError, match="needs chat=True"):
        extract(llama, out=tmp_path / "s", prompts=[{"messages": talk}])


@torch.no_grad()
def test_choices_are_scored_whole(llama, tmp_path):
    rows = [{"prompt": f"{i} is", "truth": bool(i % 2)} for i in range(6)]
    run = extract(
        llama, out=tmp_path / "s", prompts=rows, answer_column="truth", choices="True,False,not sure"
    ).run()
    model, encode = models.load(llama), models.tokenizer().encode
    for row in run.examples.iter_rows(named=True):
        scores = {}
        for choice in ("True", "False", "not sure"):
            ids = encode(f"{row['prompt']} {choice}")
            logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            scores[choice] = sum(
                logprobs[i - 1, ids[i]].item() for i in range(len(encode(row["prompt"])), len(ids))
            )
        assert row["prediction"] == max(scores, key=scores.get) and row["correct"] == (
            row["prediction"] == str(row["truth"])
        )
        assert row["answer_logprob"] == pytest.approx(scores[str(row["truth"])], abs=1e-4)


def test_a_choice_that_extends_another_can_win():
    assert best_choice([[[1]], [[1, 0]], [[2]]], np.log([0.7, 0.6, 0.2])) == 1
    assert best_choice([[[1]], [[1, 0]], [[1, 0, 0]]], np.log([0.9, 0.4, 0.3])) == 0


@pytest.mark.slow
def test_a_real_model_is_judged_on_a_template(tmp_path):
    rows = [("France", "paris"), ("France", "Par"), ("India", "New Delhi")]
    options = dict(
        template="The capital of Japan is Tokyo. The capital of {country} is", answer_column="city"
    )
    run = extract(
        models.SMOL,
        out=tmp_path / "s",
        prompts=[dict(country=a, city=b) for a, b in rows],
        layers=0,
        **options,
    ).run()
    assert run.examples.select("prediction", "correct").rows() == [
        ("Paris", True),
        ("Paris", False),
        ("New Delhi", True),
    ]


def test_bad_prompts_are_refused_with_their_lines_unless_skipped_or_truncated(cli, llama, tmp_path):
    (tmp_path / "p.csv").write_text(f'prompt,n\n"two\nlines",1\n,2\n{"1" * 300},3\n')
    command = ["extract", "--model", llama, "--prompts", tmp_path / "p.csv", "--out", tmp_path / "s"]
    printed = cli(*command, status=1).err
    assert "line 4: the prompt is empty" in printed and "line 5: the prompt has 300 tokens" in printed
    assert not (tmp_path / "s").exists()
    printed = cli(*command, "--skip-bad", "--truncate").err
    assert "Skipped 1" in printed and "Truncated 1" in printed
    query = "select example_id, n, length(prompt) as length from examples"
    assert json.loads(cli("sql", tmp_path / "s", query, "--format", "json").out)[1] == dict(
        example_id=2, n=3, length=256
    )


def test_a_dry_run_needs_no_weights_and_writes_nothing(cli, tmp_path):
    (models.save(tmp_path / "m") / "model.safetensors").unlink()
    printed = cli(
        "extract", "--model", tmp_path / "m", "--sample", 5, "--dry-run", "--out", tmp_path / "s"
    ).out
    assert (
        "<op1>" in printed
        and "' '<last>" in printed
        and "5 examples" in printed
        and not (tmp_path / "s").exists()
    )


def test_a_model_with_an_adapter_is_used_as_it_is(tmp_path):
    model = get_peft_model(
        models.build(), LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    )
    before = {name: value.clone() for name, value in model.state_dict().items()}
    run = extract(
        model, tokenizer=models.tokenizer(), out=tmp_path / "s", prompts=["the capital is", "the two"]
    ).run()
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert run_edits(run, [(0, [])], model=model).values.shape == (1, models.VOCABULARY)
    with model.disable_adapter(), pytest.raises(ModelError, match="adapters"):
        run_edits(run, [(0, [])], model=model)
    models.assert_matches_plain(run, model.merge_and_unload())


def test_device_map_gives_the_same_run(llama, tmp_path):
    run = extract(llama, out=tmp_path / "s", sample=4, device_map="auto").run()
    models.assert_matches_plain(run, models.load(llama))


def test_remote_code_runs_only_when_trusted(tmp_path):
    folder, proof = models.save(tmp_path / "m"), tmp_path / "ran"
    (folder / "mine.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(proof)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'mine'\nclass Model(LlamaForCausalLM):\n    "
        "config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "mine",
        "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        extract(folder, out=tmp_path / "s", sample=2)
    assert not proof.exists()
    run = extract(folder, out=tmp_path / "s", sample=2, trust_remote_code=True).run()
    assert proof.exists()
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        run_edits(run, [(run.examples["example_id"][0], [])])
