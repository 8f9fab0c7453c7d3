import json
from contextlib import suppress

import datasets
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midstream.schemas import InputError
from midstream.tasks.marking import MarkRule, Template
from midstream.tasks.prompts import Prompts
from midstream.tasks.readers import records
from midstream.tasks.readers import streams as reading

FRAME = pl.DataFrame(
    {
        "Prompt": ["007", "NA", ' café, "déjà"\nvu ', "a;b"],
        "score": [1.5, None, -0.25, 2.0],
        "count": [1, 2, 3, 4],
        "true": [True, False, True, False],
        "code": ["007", "010", "NA", "1"],
    }
)
CSV = FRAME.write_csv()
FILES = {
    "plain.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "wide.csv": CSV.encode("utf-16"),
    "bare-wide.csv": CSV.encode("utf-16-be"),
    "windows.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "european.csv": FRAME.write_csv(separator=";", decimal_comma=True).encode(),
    "titled.csv": f"Prompt,,,,\nMade in May\n\n{CSV},,,,\n\n".encode(),
    "tabs.tsv": FRAME.write_csv(separator="\t").encode(),
    "rows.json": FRAME.write_json().encode(),
    "wrapped.json": json.dumps({"title": "mine", "data": FRAME.to_dicts()}).encode("utf-8-sig"),
    "columns.json": json.dumps(FRAME.to_dict(as_series=False)).encode(),
    "pandas.json": FRAME.to_pandas().to_json().encode(),
    "lines.jsonl": FRAME.write_ndjson().replace("\n", "\r\n\r\n").encode(),
}


def read(**options):
    task = Prompts(**options)
    return [task.example(row, None).prompt for row in task.table.iter_rows(named=True)], task.table


def assert_is_the_frame(**options):
    prompts, table = read(**options)
    assert prompts == FRAME["Prompt"].to_list()
    assert table.drop("example_id").equals(FRAME.drop("Prompt")) and table["example_id"].to_list() == [
        0,
        1,
        2,
        3,
    ]
    assert table.dtypes[1:] == FRAME.dtypes[1:]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_like_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert_is_the_frame(prompts=tmp_path / name)


def test_other_sources_read_the_same(tmp_path):
    FRAME.write_parquet(tmp_path / "train.parquet")
    dataset = datasets.Dataset.from_list(FRAME.to_dicts())
    for prompts in (tmp_path / "train.parquet", FRAME, FRAME.to_pandas(), FRAME.to_dicts(), dataset):
        assert_is_the_frame(prompts=prompts)
    assert_is_the_frame(dataset=tmp_path, split="train")
    FRAME.write_excel(tmp_path / "book.xlsx", position="B3")
    assert_is_the_frame(prompts=tmp_path / "book.xlsx")
    datasets.DatasetDict(a=dataset, b=dataset.select([0])).save_to_disk(tmp_path / "saved")
    assert_is_the_frame(dataset=tmp_path / "saved", split="a")
    with pytest.raises(InputError, match="split=: a, b"):
        Prompts(dataset=tmp_path / "saved")


def test_a_text_file_is_a_prompt_a_line_with_its_spaces(tmp_path):
    (tmp_path / "a.txt").write_bytes(' one \r\n\r\n"two,\u2028too\r\n007'.encode("utf-8-sig"))
    assert read(prompts=tmp_path / "a.txt")[0] == [" one ", '"two,\u2028too', "007"]


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.tsv", 'prompt\n"He said:\n""go"" now"\nb\n', ['He said:\n"go" now', "b"]),
        ("a.tsv", 'prompt\tn\n"Go," he said\t1\n', ['"Go," he said']),
        ("a.csv", 'n, "prompt"\n1, "a, b"\n', ["a, b"]),
        ("a.csv", "op,prompt\nproduct,2*3=\ntotal,2+3=\n", ["2*3=", "2+3="]),
    ],
)
def test_awkward_but_valid_files(name, text, prompts, tmp_path):
    (tmp_path / name).write_text(text)
    assert read(prompts=tmp_path / name)[0] == prompts


def test_values_keep_their_spelling(tmp_path):
    frame = pl.DataFrame({"x": pl.Series([0.1], dtype=pl.Float32), "wait": pl.Series([5], dtype=pl.Duration)})
    assert (
        read(prompts=frame, template=("{x} is"))[0]
        == read(prompts=frame.to_pandas(), template="{x} is")[0]
        == ["0.1 is"]
    )
    (tmp_path / "a.csv").write_text("prompt,n\na,10²\n")
    assert read(prompts=tmp_path / "a.csv")[1]["n"][0] == "10²"


def test_a_streamed_sample_is_the_sample_of_the_whole(monkeypatch):
    monkeypatch.setattr(reading, "STREAM_BATCH", 16)
    frame = pl.DataFrame({"text": [f"p{i}" for i in range(100)]})
    prompts, table = read(
        prompts=datasets.Dataset.from_list(frame.to_dicts()).to_iterable_dataset(), sample=7, seed=3
    )
    assert (
        prompts
        == records.sample_table(frame, 7, 3)["text"].to_list()
        == [f"p{i}" for i in table["example_id"]]
    )


def test_a_name_that_clashes_is_kept_under_a_stated_one():
    task = Prompts(prompts=[{"text": "a", "Correct": 1, "x": 2, "X": 3, "deep": {"k": [1]}}])
    assert task.table.row(0, named=True) == {
        "example_id": 0,
        "label_Correct": 1,
        "x": 2,
        "X_": 3,
        "deep": '{"k": [1]}',
    }
    assert "'Correct' is kept as label_Correct" in task.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"prompt;n\na;1,234\n", "line 2, n is 1,234.*decimal="),
        ("a.csv", b"prompt;n\na;1.234\n", "line 2, n is 1.234.*decimal="),
        ("a.csv", b'prompt,n\na,1\n"b,2\nc,3\n', "line 3, a quoted cell"),
        ("a.csv", b"prompt\na, b\n", "2 cells, and the header 1"),
        ("a.csv", b"question,n\na,1\n", "question,n.*text_column="),
        ("a.csv", b"prompt,n,n\na,1,2\n", "two columns named 'n'"),
        ("a.csv", b"prompt,Text\na,b\n", "Both prompt and Text"),
        ("a.csv", b"prompt\ncaf\xc3\xa9\ncaf\xc3", "Line 3 is not valid UTF-8"),
        ("a.csv", b"prompt\n", "no prompts"),
        ("a.csv", b"prompt\nfirst\ntext, email or call\n", "2 cells, and the header 1"),
        ("a.jsonl", b'{"prompt": {"a": 1}}', "must be a conversation"),
        ("a.jsonl", b'{"prompt": NaN}', "prompt is empty"),
        ("a.csv", b"prompt,n\na,1\nb,2\nTotal,3\n", "row of totals"),
        ("a.json", b'[{"prompt": "a", "prompt": "b"}]', "given twice"),
        ("a.json", b'[\n{"prompt": "a"},\n]', "Line 3"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\\ud800"}', "not valid Unicode"),
        ("a.xlsx", b"prompt\n", "not a readable Excel"),
        ("a.parquet", b"prompt\n", "Cannot read"),
        ("a.doc", b"", "csv"),
    ],
)
def test_an_unreadable_or_ambiguous_file_names_the_cause(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        read(prompts=tmp_path / name)


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.234), (".", 1234)])
def test_the_user_settles_an_ambiguous_number(decimal, value, tmp_path):
    (tmp_path / "a.csv").write_text("prompt;n\na;1,234\n")
    assert read(prompts=tmp_path / "a.csv", decimal=decimal)[1]["n"][0] == value
    pl.DataFrame({"prompt": "a", "n": "1,234", "real": 5.678}).write_excel(tmp_path / "a.xlsx")
    assert read(prompts=tmp_path / "a.xlsx", decimal=decimal)[1].row(0) == (0, value, 5.678)


def test_a_column_that_is_nearly_numbers_says_why_it_is_text(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,n,m\na,1,#DIV/0!\nb,(2),２\nc,3,3\n")
    task = Prompts(prompts=tmp_path / "a.csv")
    assert task.notes == ["The column 'n' is kept as text, since at line 3 it is '(2)'."]
    assert task.table["m"].to_list() == [None, 2, 3]


@pytest.mark.parametrize(
    ("name", "words"), [("a.json", "nested"), ("a.jsonl", "nested"), ("a.csv", "limit"), ("a.txt", "limit")]
)
def test_a_record_past_the_limits_is_refused(name, words, tmp_path):
    (tmp_path / name).write_text('{"a":' * 100_000 if words == "nested" else "prompt\n" + "x" * 4_000_001)
    with pytest.raises(InputError, match=words):
        read(prompts=tmp_path / name)


@pytest.mark.parametrize(
    ("generated", "answer", "verdict"),
    [
        (" paris.", " Paris", ("paris", True)),
        (" Parisian ", " Paris", ("Parisian", False)),
        (" Par is", " Paris", ("Par", False)),
        ("New York City", "new york", ("New York", True)),
        (" New Delhi,", "New York", ("New Delhi", False)),
        (" 3.5 ", "3", ("3.5", False)),
        (" 3. So", "3", ("3", True)),
        ("東京です", "東京", ("東京", True)),
        ("भारतीय ", "भारत", ("भारतीय", False)),
        (" 1/2 ", "1", ("1/2", False)),
        (" -5 ", "1", ("-5", False)),
        (" twenty-three,", "twenty", ("twenty-three", False)),
        (" twenty-three,", "twenty-two", ("twenty-three", False)),
        (" twenty-three,", "twenty-three", ("twenty-three", True)),
        (" twenty-", "twenty", None),
        (" twenty- or", "twenty", ("twenty", True)),
        (" can't ", "can", ("can't", False)),
        (" up' is", "up", ("up", True)),
        (" 1,000.5 ", "1", ("1,000.5", False)),
        (" a word", None, ("a", None)),
        (" Paris", "Paris", None),
        (" New ", "New York", None),
    ],
)
def test_an_answer_is_judged_up_to_a_words_end(generated, answer, verdict):
    found = Prompts.judge(answer, generated, False)
    assert (found and (found.prediction, found.correct)) == verdict


def test_a_mark_is_a_columns_text_a_template_field_or_a_pattern():
    def spans(row, **options):
        task = Prompts(prompts=[row], **options)
        return [mark.span for mark in task.example(task.table.row(0, named=True), None).marks]

    assert spans({"prompt": "a cathedral cat", "w": "cat"}, mark=["m=W", r"n=/a (\w+)dral/"]) == [
        (12, 15),
        (2, 7),
    ]
    assert spans({"w": "of"}, template="{{The}} capital of {w} is", mark="m=w") == [(17, 19)]
    for prompt, words in (("cat cat", "2 times"), ("dog", "not in the prompt")):
        with pytest.raises(InputError, match=words):
            spans({"prompt": prompt, "w": "cat"}, mark="m=w")


@settings(max_examples=300)
@given(st.text("a{}=/()[]\\*+?:!.0re,", max_size=12) | st.text(max_size=12))
def test_any_mark_or_template_works_or_gives_a_clear_error(text):
    with suppress(InputError):
        start, end = MarkRule.parse(f"m={text}").find("a (b) 0", "b").span
        assert 0 <= start < end <= 7
    with suppress(InputError):
        template = Template(text)
        prompt, spans = template.fill(dict.fromkeys(template.fields, "X"))
        assert {prompt[start:end] for each in spans.values() for start, end in each} == {"X"}


@pytest.mark.parametrize("name", ["text", "csv"])
def test_a_folder_that_is_named_like_a_format_is_that_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    pl.DataFrame({"text": ["mine"]}).write_parquet(tmp_path / name / "train.parquet")
    (tmp_path / "train.csv").write_text("text\nanother\n")
    assert Prompts(dataset=name).cell(0, "text") == "mine"
