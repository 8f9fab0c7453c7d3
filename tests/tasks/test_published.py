"""Files and objects in the shapes in which data sets are published."""

import bz2
import gzip
import json

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from midstream.schemas import InputError
from midstream.schemas.joining import as_written, usual_join
from midstream.tasks.arithmetic import Arithmetic
from midstream.tasks.prompts import Prompts
from midstream.tasks.readers.texts import decode, detect
from support import models

ROWS = [{"text": "A wren is", "n": 1}, {"text": "A pike is", "n": 0}]
TEXTS = [row["text"] for row in ROWS]


def examples(task, tokenizer=None):
    return [task.example(row, tokenizer) for row in task.table.iter_rows(named=True)]


def texts(task):
    return [each.prompt for each in examples(task)]


def marked(example):
    return [(mark.name, example.prompt[slice(*mark.span)]) for mark in example.marks]


@pytest.fixture
def saved(tmp_path):
    def task(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Prompts(prompts=tmp_path / name, **options)

    return task


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_promised_encoding_is_read_however_short_or_late_its_letters(encoding):
    words = ["déjà", "£5", "5 €", "ÉÀ", "½ ±2°", "l’été", "# coding: koi8-r é"]
    words += [] if encoding == "cp1252" else ["東京です", "Привет", "😀"]
    for word in words:
        for text in (f"prompt\n{word}\n", "prompt\n" + "The cat sat.\n" * 20_000 + word):
            data = text.encode(encoding)
            assert decode(data, detect(data, notes := [])) == text
            assert bool(notes) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "content",
    [
        pd.DataFrame(ROWS, index=["x", "z"]).to_json(),
        pd.DataFrame(ROWS, index=["x", "z"]).to_json(orient="index"),
        pd.DataFrame(ROWS).to_json(orient="split"),
        pd.DataFrame(ROWS).to_json(orient="table"),
        json.dumps({"name": "birds", "templates": ["{} is"], "authors": [{"id": 1}], "samples": ROWS}),
        json.dumps({"version": 1, "data": {"rows": ROWS}}),
    ],
)
@pytest.mark.parametrize("template", [None, "{text}"])
def test_the_table_is_found_in_json(content, template, saved):
    task = saved("a.json", content, template=template)
    assert texts(task) == TEXTS and task.table["n"].to_list() == [1, 0]


def test_several_lists_of_records_are_splits(saved):
    content = json.dumps({"train": ROWS, "test": ROWS[1:]})
    assert texts(saved("a.json", content, split="test")) == TEXTS[1:]
    with pytest.raises(InputError, match="split=: train, test"):
        saved("a.json", content)


def test_compressed_files(saved):
    data = pl.DataFrame(ROWS).write_ndjson().encode()
    packed = {
        "gz": gzip.compress(data),
        "bz2": bz2.compress(data),
        "zst": pa.compress(data, "zstd", asbytes=True),
    }
    for suffix, content in packed.items():
        task = saved(f"birds.jsonl.{suffix}", content)
        assert (texts(task), task.title) == (TEXTS, "birds")
        with pytest.raises(InputError, match="Cannot read"):
            saved(f"a.jsonl.{suffix}", content[:-9])


def test_quotation_marks_that_may_or_may_not_join_rows(saved):
    content = 'n\ttext\n1\t"Come in.\n0\tIt is late.\n1\tSit down."\n0\tNo.\n'
    with pytest.raises(InputError, match="line 2.*quotes=False"):
        saved("a.tsv", content)
    assert texts(saved("a.tsv", content, quotes=False)) == ['"Come in.', "It is late.", 'Sit down."', "No."]
    assert len(texts(saved("a.tsv", content, quotes=True))) == 2
    assert "--no-quotes" in saved("a.csv", content.replace("\t", ",")).notes[0]
    assert "taken off" in saved("a.tsv", 'n\ttext\n1\t"Yes."\n').notes[0]


@pytest.mark.parametrize(
    "content",
    ["word,tag\nowl,N\ntext,V\nred,A\n", "word,tag\nowl,N\n\ntext,N\nred,A\n", "word\nowl\nprompt\nred\n"],
)
def test_a_word_is_not_taken_for_the_header(content, saved):
    with pytest.raises(InputError, match="first row has: word.*text_column="):
        saved("a.csv", content)
    assert len(texts(saved("a.csv", content, text_column="word"))) == 3


@pytest.mark.parametrize(
    "above", ["Made by,Ann\n\n", "Birds, fish and others\n", "Birds,\nMay,\n", "My data,2024\n"]
)
def test_a_title_is_still_left_out(above, saved):
    assert texts(saved("a.csv", above + pl.DataFrame(ROWS).write_csv())) == TEXTS


def test_a_file_with_no_header(saved):
    content = '1\t"Hm," he said.\n0\ttext\n'
    with pytest.raises(InputError, match="columns="):
        saved("a.tsv", content)
    task = saved("a.tsv", content, columns="n,text")
    assert texts(task) == ['"Hm," he said.', "text"] and task.table["n"].to_list() == [1, 0]
    with pytest.raises(InputError, match="columns= has 3 names"):
        saved("a.tsv", content, columns="n,text,x")


def test_a_nested_field_is_named_like_a_column(saved):
    rows = [{"fact": {"who": "Lin", "ask": "{} lives in", "true": [{"str": "Oslo"}]}}]
    for name, content in (("a.json", json.dumps(rows)), ("a.csv", pd.DataFrame(rows).to_csv(index=False))):
        task = saved(
            name, content, template="{fact.who} is in", answer_column="fact.true[0].str", mark="s=fact.who"
        )
        (example,) = examples(task)
        assert (example.prompt, example.answers, marked(example)) == ("Lin is in", ["Oslo"], [("s", "Lin")])
    (example,) = examples(Prompts(prompts=rows, text_column="fact.ask", fill="fact.who"))
    assert (example.prompt, marked(example)) == ("Lin lives in", [("who", "Lin")])
    for options in (dict(text_column="fact.nobody"), dict(text_column="fact.ask", answer_column="fact")):
        with pytest.raises(InputError, match="fact.who, fact.ask"):
            Prompts(prompts=rows, **options)


def test_a_rows_own_template():
    rows = [
        {"prompt": "{} met {} at {x: 1}", "a": "Al", "b": "Bo"},
        {"prompt": "{b} and {a}", "a": "A", "b": "B"},
    ]
    assert "--fill" in Prompts(prompts=rows).notes[0] and not Prompts(prompts=["f() {x}"]).notes
    first, second = examples(Prompts(prompts=rows, fill="a,b"))
    assert (first.prompt, marked(first)) == ("Al met Bo at {x: 1}", [("a", "Al"), ("b", "Bo")])
    assert second.prompt == "B and A"
    with pytest.raises(InputError, match="more {} than"):
        examples(Prompts(prompts=rows, fill="a"))


def test_what_datasets_gives(tmp_path):
    names = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features(text=datasets.Value("string"), y=names, tags=datasets.List(names))
    data = datasets.Dataset.from_dict(
        {"text": TEXTS, "y": [1, -1], "tags": [[0, 1, 1], [-1, 0, 0]]}, features
    )
    data.to_parquet(tmp_path / "a.parquet")
    loud = data.with_transform(lambda batch: batch | {"text": [each.upper() for each in batch["text"]]})
    assert texts(Prompts(prompts=data["text"])) == TEXTS
    assert texts(Prompts(prompts=loud)) == [loud[0]["text"], loud[1]["text"]] == ["A WREN IS", "A PIKE IS"]
    for source in (data, data.to_iterable_dataset(), loud, tmp_path / "a.parquet"):
        task = Prompts(prompts=source, words="text")
        assert task.table["y"].to_list() == ["yes", None]
        assert [mark.labels["tags"] for mark in examples(task)[1].marks] == [None, "no", "no"]
    data.save_to_disk(tmp_path / "one")
    with pytest.raises(InputError, match="just one table"):
        Prompts(dataset=tmp_path / "one", split="test")


@pytest.mark.parametrize("kind", [np.array, pd.Series, pl.Series, tuple])
def test_a_dictionary_of_any_kind_of_columns(kind):
    task = Prompts(prompts={"text": kind(TEXTS), "y": kind([0.5, 2.0])})
    assert texts(task) == TEXTS and task.table["y"].to_list() == [0.5, 2.0]
    with pytest.raises(InputError, match="differ in length|different indexes"):
        Prompts(prompts={"text": kind(TEXTS), "y": kind([1])})


@pytest.mark.parametrize(
    ("prompt", "answer", "joined"),
    [
        ("It is", "red", " red"),
        ("It is:", "  red ", " red"),
        ('Not "up" but "', "down", "down"),
        ('She said "up"', "and", " and"),
        ("Not 'up' but '", "down", "down"),
        ("the dogs'", "bowl", " bowl"),
        ('{"name":"', "Al", "Al"),
        ("well-", "known", "known"),
        ("5 -", "2", " 2"),
        ("Hello", ",", ","),
        ("It costs", ".5", " .5"),
        ("def f():\n", "    return", "    return"),
        ("def f():", "\n    return", "\n    return"),
        ("Name:\n", " Al", "Al"),
        ("I use C++", "and", " and"),
        ("It costs 5$", "and", " and"),
        ("Er las „Faust“", "und", " und"),
        ("수도는", "서울", " 서울"),
        ("Je bois de l'", "eau", "eau"),
        ("2+3=", 5, "5"),
        ("x=", "y", " y"),
    ],
)
def test_an_answer_joins_its_prompt_as_text_would(prompt, answer, joined):
    def encode(text):
        """It has one token for `=y`."""
        return list(text.replace("=y", "\0").encode())

    text = as_written(prompt, answer)
    assert usual_join(prompt, text, encode) + text == joined


def test_worked_examples_leave_the_run():
    rows = [{"text": f"{n % 9} is", "answer": f"n{n % 9}", "n": n % 9} for n in range(18)]
    task = Prompts(prompts=rows, answer_column="answer", shots=2, mark="m=n")
    found = examples(task)
    *shots, own = found[0].prompt.split("\n")
    assert (
        len(found) == 14 and shots == [f"{each[0]} is n{each[0]}" for each in shots] and len(set(shots)) == 2
    )
    for each, n in zip(found, task.table["n"], strict=True):
        assert each.prompt.split("\n") == [*shots, f"{n} is"] and f"{n} is n{n}" not in shots
        assert each.marks[0].span == (each.content[0], each.content[0] + 1) and each.content[0] == 16


def test_arithmetic_with_a_template_and_wider_operands():
    task = Arithmetic(operands="0-999", sample=50, shots=1, template="Q: {expression}\nA:")
    for example, row in zip(examples(task, models.tokenizer()), task.table.to_dicts(), strict=True):
        assert example.prompt == f"Q: (10 + 2) * 3\nA: 36\n\nQ: {row['expression']}\nA: "
        assert float(*example.answers) == pytest.approx(eval(row["expression"]))
        assert [text for _, text in marked(example)[:3]] == [str(row[name]) for name in "abc"]
    fewer = Arithmetic(operands="0-999", sample=9).table
    assert task.table.height == 50 and fewer.join(task.table, on=["example_id", "expression"]).height == 9
    assert "(10 + 2) * 3" not in Arithmetic(operands="2,3,10", shots=1).table["expression"]
    with pytest.raises(InputError, match="sample="):
        Arithmetic(operands="1-99")


def test_lists_of_words_as_csv_files_hold_them(tmp_path, saved):
    columns = {"tokens": [["It", "'s", " ", "a b"]], "tag": [["P", "V", "_", "N"]], "n": [[3, 0, -1, 12]]}
    datasets.Dataset.from_dict(columns).to_csv(tmp_path / "numpy.csv")
    spaced = saved("spaced.csv", "tokens,tag,n\nIt 's a,P V N,3 0 12\n", words="tokens")
    for task in (
        Prompts(prompts=tmp_path / "numpy.csv"),
        saved("a.csv", pd.DataFrame(columns).to_csv()),
        spaced,
    ):
        (example,) = examples(task)
        assert [f"{mark.labels['tag']}{mark.labels['n']}" for mark in example.marks] == ["P3", "V0", "N12"]
    with pytest.raises(InputError, match="CRLF"):
        examples(saved("a.csv", 'text,s\r\n"Hi\r\nAnn x","[[4, 7]]"\r\n', spans="s"))


def test_a_record_is_not_mistaken_for_a_list_inside_it(saved):
    assert texts(saved("a.json", '{"text": "a b", "spans": [{"text": "a"}]}', text_column="text")) == ["a b"]
