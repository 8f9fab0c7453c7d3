"""Labels on tokens, and prompts or answers that are not plain text."""

import numpy as np
import polars as pl
import pytest
import torch

from midstream.analyze import probe
from midstream.extract import extract, load_model
from midstream.schemas import InputError, MidstreamError
from support import models


def line(number, form, upos="_", feats="_", misc="_"):
    return f"{number}\t{form}\t_\t{upos}\t_\t{feats}\t_\t_\t_\t{misc}\n"


TREEBANK = (
    "# newdoc id = d1\n# sent_id = a\n# text = I don't go.\n"
    + line(1, "I", "PRON", "Number=Sing|Person=1")
    + line("2-3", "don't")
    + line(2, "do", "AUX")
    + line(3, "n't", "PART")
    + line("3.1", "gone", "VERB")
    + line(4, "go", "VERB", misc="SpaceAfter=No")
    + line(5, ".", "PUNCT")
    + "\n# sent_id = b\n"
    + line("1-2", "Du")
    + line(1, "De", "ADP")
    + line(2, "le", "DET")
    + line(3, "thé", "NOUN", misc="SpaceAfter=No")
    + line(4, "!", "PUNCT")
)


@pytest.fixture(scope="module")
def model(llama):
    return load_model(llama)


def text_so_far(run, at):
    """For each sample, the text up to and with its token."""
    ids, index = models.token_ids(run), run.samples(at=at)
    return [run.tokenizer.decode(ids[i][: p + 1]) for i, p in index.select("example_id", "position").rows()]


def test_a_treebank_gives_a_mark_at_each_words_last_token(model, tmp_path):
    (tmp_path / "a.conllu").write_text(TREEBANK)
    run = extract(model, prompts=tmp_path / "a.conllu", out=tmp_path / "s", at="word", predict=False).run()
    assert text_so_far(run, "word") == [
        *("I", "I do", "I don't", "I don't go", "I don't go."),
        *("Du", "Du", "Du thé", "Du thé!"),
    ]
    words = run.samples(at="word")
    assert " ".join(words["upos"]) == "PRON AUX PART VERB PUNCT ADP DET NOUN PUNCT"
    assert run.examples.select("document", "sent_id").rows() == [("d1", "a"), ("d1", "b")]
    assert "1 words or spans end in the same token" in run.manifest.task.notes[-1]
    run.add_labels(sql="upos = 'DET' as article")
    assert run.samples(at="word", where="article")["word"].to_list() == ["le"]
    assert run.deriving(["feats.Number"]).samples(at="word")["feats.Number"][:2].to_list() == ["Sing", None]

    (tmp_path / "a.conllu").write_text(TREEBANK.replace("PRON", "NOUN"))
    with pytest.raises(MidstreamError, match="other examples"):
        extract(model, prompts=tmp_path / "a.conllu", out=tmp_path / "s", at="word", predict=False)
    (tmp_path / "a.conllu").write_text(TREEBANK.replace("don't go.", "do not go.") + "\n1\tHm\tX\n")
    with pytest.raises(InputError, match='line 1: the next word is "n\'t".*\nline 19: .*3 fields'):
        extract(model, prompts=tmp_path / "a.conllu", dry_run=True)


def test_lists_of_words_spans_and_marks_that_match_many_times(model, tmp_path):
    rows = [{"tokens": ["two", "is", "six"], "tag": ["N", "V", "N"], "topic": "x"}]
    run = extract(model, prompts=rows, mark="every:i=/i/", out=tmp_path / "a", predict=False).run()
    assert text_so_far(run, "word") == ["two", "two is", "two is six"] and len(text_so_far(run, "i")) == 2
    assert run.samples(at="word").select("tag", "topic").rows() == [("N", "x"), ("V", "x"), ("N", "x")]

    rows = [
        {
            "text": "Paris is ten",
            "label": 1,
            "found": [{"start": 0, "end": 5, "label": "city", "text": "Paris"}],
        },
        {"text": "two is six", "label": 0, "found": [[0, 6, "x"], [7, 10, "y"]]},
        {"text": "none", "label": 0, "found": []},
    ]
    run = extract(model, prompts=rows, spans="found", out=tmp_path / "b", predict=False).run()
    assert text_so_far(run, "span") == ["Paris", "two is", "two is six"]
    assert run.samples(at="span")["span_label"].to_list() == ["city", "x", "y"]
    rows[0]["found"][0]["end"] = 4
    with pytest.raises(InputError, match="the text is 'Pari', and not 'Paris'"):
        extract(model, prompts=rows, spans="found", dry_run=True)
    with pytest.raises(InputError, match="2 words, and 1 values of tag"):
        extract(model, prompts=[{"words": ["a", "b"], "tag": ["N"]}], tags="tag", dry_run=True)


def test_folds_keep_a_sentence_together_though_all_start_alike(model, tmp_path):
    """Most words have their sentence's own random tag, which only a leak across folds could teach."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(40):
        word, tag = "".join(rng.choice(list("bdfgjkmqvwyz"), 3)), str(rng.integers(2))
        rows.append({"words": ["the", *[word] * 8, "is"], "tag": ["0", *[tag] * 8, "1"]})
    run = extract(model, prompts=rows, out=tmp_path / "s", predict=False).run()
    options = dict(target="tag", layers=2, sites="resid_post", where="word not in ('is')")
    kept, leaky = probe(run, **options), probe(run, cv="random", **options)
    assert kept.params["at"] == "word" and kept.summary["group"] == "example_id"
    assert kept.table["n"][0] == 1 + 40 * 8 and kept.table["score"][0] < 0.6 < 0.75 < leaky.table["score"][0]

    tokens = run.samples(where="example_id = 0")
    assert tokens["next_token"].to_list() == [*tokens["token"][1:], None]
    assert probe(run, target="next_token = ' is'", at="all", layers=0).summary["group"] == "example_id"


def test_token_ids_go_in_as_they_are(tmp_path):
    folder, tokenizer = models.save(tmp_path / "llama", bos=True), models.tokenizer(bos=True)
    ids = [tokenizer.convert_tokens_to_ids(list("Paris")), tokenizer.encode("two is")]
    padded = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer, pad_token="</s>")
    batch = padded.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
    for name, prompts in {"lists": ids, "padded": batch}.items():
        run = extract(folder, prompts=prompts, out=tmp_path / name, mark="i=/i/").run()
        assert list(models.token_ids(run).values()) == ids and text_so_far(run, "i")[0] == "Pari"
    models.assert_matches_plain(run, models.load(folder))
    run.add_labels(mark="again=/i/")
    assert text_so_far(run, "again") == text_so_far(run, "i")
    with pytest.raises(InputError, match="token id 999"):
        extract(folder, prompts=[[5, 999]], dry_run=True)


def test_answers_are_scored_as_the_joined_text_is(llama, model, tmp_path, capsys):
    plain, tokenizer = models.load(llama), models.tokenizer()

    def logprob(prompt, text):
        ids, start = tokenizer.encode(prompt + text), len(tokenizer.encode(prompt))
        with torch.no_grad():
            scores = plain(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(scores[place - 1, ids[place]].item() for place in range(start, len(ids)))

    rows = [('a "', ["b"]), ("a-", ["b"]), ("a:\n", ["\tb"]), ("a is", ["two", "ten"])]
    frame = pl.DataFrame(rows, ["prompt", "answer"], orient="row")
    run = extract(model, prompts=frame, answer_column="answer", out=tmp_path / "s").run()
    expected = [logprob(prompt, answers[0]) for prompt, answers in rows[:3]]
    expected.append(np.logaddexp(logprob("a is", " two"), logprob("a is", " ten")))
    assert run.examples["answer_logprob"].to_list() == pytest.approx(expected, abs=1e-3)
    assert run.examples["answer"].to_list() == ["b", "b", "\tb", "two"]

    free = extract(model, prompts=["a is"], choices="two,ten,six", out=tmp_path / "free").run()
    said = free.examples["prediction"][0]
    other = min({"two", "ten", "six"} - {said})
    rows = [{"prompt": "a is", "answer": answer} for answer in ([other, said], [other])]
    run = extract(
        model, prompts=rows, answer_column="answer", choices="two,ten,six", out=tmp_path / "c"
    ).run()
    assert run.examples["correct"].to_list() == [True, False]

    extract(model, prompts=frame, answer_column="answer", template="{prompt}\\nA:", dry_run=True)
    printed = capsys.readouterr()
    assert "followed by ' two' or ' ten'" in printed.out and "backslash and 'n'" in printed.err


def test_an_answer_with_a_token_that_the_model_lacks_is_refused(llama, tmp_path):
    tokenizer = type(models.tokenizer()).from_pretrained(llama)
    tokenizer.add_tokens([*(f"<{n}>" for n in range(models.VOCABULARY)), " zebra"])
    rows = [{"prompt": "It is a", "answer": "zebra"}]
    with pytest.raises(InputError, match="no embedding for"):
        extract(
            models.load(llama), tokenizer=tokenizer, prompts=rows, answer_column="answer", out=tmp_path / "s"
        )
