"""Files in any encoding, and files that come through --dataset."""

import gzip
import json

import pytest

from midstream.schemas import InputError
from midstream.tasks.prompts import Prompts
from midstream.tasks.readers import files, streams

ROWS = "".join(f"text {n},{n:03},2024-01-{n % 28 + 1:02},{n}\n" for n in range(40))
FILES = {
    "codes.csv": "text,code,day,n\n" + ROWS + "late,x1,,1.5\n",
    "trailing.csv": "text,code,day,n\n" + ROWS.replace("\n", ",\n"),
    "titled.csv": "My prompts\n\ntext;x\r\n" + '"two\r\nlines";1,5\r\n' * 20 + "Total;30\r\n",
    "stray.tsv": "text\tx\n" + "plain\t1\n" * 20 + '"open\t2\n' + "plain\t3\n" * 20,
    "ragged.csv": "text,x\n" + "a,1\n" * 20 + "b,2,3\n" + "c,4\n",
    "lines.txt": "one\n\n007\n" * 20,
    "mixed.jsonl": "".join(
        json.dumps({"text": "t", "day": "2024-01-02", "x": n if n < 30 else True}) + "\n" for n in range(40)
    ),
    "lines.json": '{"text": "a", "x": "007"}\n' * 20 + "{broken\n",
    "whole.json": json.dumps([{"text": "a", "x": "007"}] * 20, indent=1),
}
LANGUAGES = {
    "cp932": ["猫が好きです", "今日は天気がいいですね", "東京は日本の首都です"],
    "gbk": ["我喜欢猫", "今天天气很好", "北京是中国的首都"],
    "cp1251": ["Я люблю кошек", "Сегодня хорошая погода", "Москва столица России"],
    "euc-kr": ["나는 고양이를 좋아해요", "오늘 날씨가 좋네요", "서울은 한국의 수도입니다"],
    "cp1250": ["Zażółć gęślą jaźń", "Łódź jest miastem", "Dziękuję, proszę"],
    "cp1252": ["Le café est très bon", "„Spaß“ in München", "¿Qué año es?"],
}


def texts(task):
    return [
        task.cell(id, "text" if "text" in task.records.frame else "prompt") for id in task.table["example_id"]
    ]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_local_dataset_is_read_as_its_file_is(name, streamed, tmp_path, monkeypatch):
    (path := tmp_path / name).write_bytes(FILES[name].encode())
    expected = Prompts(prompts=path)
    if streamed:
        monkeypatch.setattr(files, "WHOLE_BYTES", 30)
        monkeypatch.setattr(files, "STREAM_BATCH", 7)
        monkeypatch.setattr(streams, "SEEN", 5)
    for source in (tmp_path, path):
        task = Prompts(dataset=source)
        assert task.table.equals(expected.table) and task.table.schema == expected.table.schema
        assert [each or "" for each in texts(task)] == [each or "" for each in texts(expected)]
        assert task.records.problems == expected.records.problems and set(task.notes) == set(expected.notes)
        assert task.source(15) == expected.source(15)
        assert bool(task.records.shelved) == (streamed and name != "whole.json")


def test_the_splits_and_shards_of_a_folder_are_those_that_datasets_finds(tmp_path):
    for name in ("train-0.csv.gz", "train-1.csv.gz", "test.csv.gz"):
        (tmp_path / name).write_bytes(gzip.compress(f"text,code\n{name},007\nx,y,z\n".encode()))
    with pytest.raises(InputError, match="split=: train, test"):
        Prompts(dataset=tmp_path)
    task = Prompts(dataset=tmp_path, split="train")
    assert texts(task)[::2] == ["train-0.csv.gz", "train-1.csv.gz"] and task.table["code"][0] == "007"
    assert "line 3 of train-1.csv.gz" in task.records.problems[3]


@pytest.mark.parametrize(("name", "words"), [("b.csv", "decimal signs"), ("b.jsonl", "would be skipped")])
def test_a_folder_whose_files_are_not_alike_is_refused(name, words, tmp_path):
    (tmp_path / "a.csv").write_text("text;x\na;1,500\nb;2,5\n")
    (tmp_path / name).write_text("text,x\nc,1.500\n" if name == "b.csv" else '{"text": "c"}\n')
    with pytest.raises(InputError, match=words):
        Prompts(dataset=tmp_path)


@pytest.mark.parametrize("name", ["csv", "json", "text", "parquet"])
def test_the_name_of_a_reader_is_not_taken_for_the_working_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.csv").write_text("text\nsecret\n")
    with pytest.raises(InputError, match=f"no folder {name}"):
        Prompts(dataset=name)


@pytest.mark.parametrize("encoding", LANGUAGES)
def test_a_file_in_a_code_page_is_read_rightly_or_refused_with_its_line(encoding, tmp_path):
    lines, path = LANGUAGES[encoding], tmp_path / "p.txt"
    path.write_bytes("\n".join(lines).encode(encoding))
    assert texts(Prompts(prompts=path)) == lines

    path.write_bytes(("\n".join(lines * 170) + "\n").encode() + "Le café est très bon\n".encode("cp1252") * 3)
    with pytest.raises(InputError, match="Line 511 is not"):
        Prompts(prompts=path)

    path.write_bytes(("The cat sat on the mat.\n" * 500 + lines[1]).encode(encoding))
    assert texts(Prompts(prompts=path, encoding=encoding))[-1] == lines[1]
    if encoding != "cp1250":  # a few Latin letters could be of any Latin code page
        try:
            assert texts(Prompts(prompts=path))[-1] == lines[1]
        except InputError as error:
            assert "Line 501" in str(error) and "encoding=" in str(error)


def test_an_encoding_that_is_named_is_checked(tmp_path, monkeypatch):
    (path := tmp_path / "p.txt").write_bytes(b"plain\n" * 20 + "é\n".encode("cp1252"))
    monkeypatch.setattr(files, "WHOLE_BYTES", 30)
    for options, words in [
        (dict(prompts=path, encoding="utf-8"), "Line 21 is not valid UTF-8"),
        (dict(dataset=path), "Line 21 is not valid UTF-8"),
        (dict(prompts=path, encoding="klingon"), "no encoding"),
        (dict(prompts=path, encoding="zip"), "no encoding"),
        (dict(prompts=["a"], encoding="gbk"), "for a file of text"),
    ]:
        with pytest.raises(InputError, match=words):
            Prompts(**options)
