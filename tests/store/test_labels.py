import shutil

import numpy as np
import polars as pl
import pytest

from midstream.analyze import attention, lens, probe
from midstream.extract import extract
from midstream.intervene import apply_probe
from midstream.schemas import DamageError, InputError
from midstream.store import label, open_store, verify
from midstream.studies import report
from support import models
from support.files import contents, damage

QUICK = dict(layers=1, sites="resid_post")
WORDS = ["cat", "dog", "sun", "ten", "two", "six"]
FACTS = pl.DataFrame(
    {
        "text": [f"{a} is {b} or {n}" for a in WORDS for b in WORDS for n in (1, 2)],
        "code": [f"{n:03}" for n in range(72)],
        "first": [a for a in WORDS for _ in range(12)],
        "size": [n * 0.5 for n in range(72)],
        "kind": ["x", "y", "y"] * 24,
    }
)


def scores(result):
    return result.table.drop("run", "analysis_id", "target")


@pytest.fixture(scope="module")
def extracted(tmp_path_factory):
    """A run with every label, and one with few. The model adds BOS."""
    folder = tmp_path_factory.mktemp("labels")
    model = models.save(folder / "llama", bos=True)
    extract(model, prompts=FACTS, out=folder / "whole", predict=False, mark="subject=/^\\w+/")
    extract(model, prompts=FACTS.drop("size", "kind"), out=folder / "bare", predict=False)
    return folder


@pytest.fixture
def run(extracted, tmp_path):
    return open_store(shutil.copytree(extracted / "bare", tmp_path / "bare")).run()


@pytest.mark.parametrize("key", ["text", "example_id", "code"])
def test_a_label_added_later_is_the_one_of_extraction(key, extracted, run, tmp_path, cli):
    rows = (
        FACTS.with_row_index("example_id")
        .select(key, "size", "kind")
        .sample(fraction=1, shuffle=True, seed=1)
    )
    rows.write_csv(tmp_path / "more.csv")
    before = contents(tmp_path / "bare" / "runs")
    cli("label", run.store, "--from", tmp_path / "more.csv", *(["--key", key] if key == "code" else []))
    whole, later = open_store(extracted / "whole", results=tmp_path / "results").run(), run.store.run()
    assert later.examples.equals(whole.examples) and contents(tmp_path / "bare" / "runs") == before
    assert run.store.sql("select size, kind from examples").equals(FACTS.select("size", "kind"))
    assert scores(probe(later, target="size", **QUICK)).equals(scores(probe(whole, target="size", **QUICK)))


def test_a_result_is_served_only_while_its_labels_hold(run, capsys):
    run.add_labels(FACTS.select("text", "size", "kind"))
    older = run.store.run()
    by_size, by_first = probe(older, target="size", **QUICK), probe(run, target="first", **QUICK)
    filtered = probe(run, target="kind", where="size >= 0", **QUICK)
    written = by_first.saved[0].folder.path("analysis.json").stat().st_mtime_ns

    table = run.add_labels(sql="(example_id * 37) % 11 as size, kind")
    assert table.select("name", "status").rows() == [("size", "replaced"), ("kind", "unchanged")]
    assert set(run.store.sql("select analysis_id from probe_results").to_series()) == {by_first.id}
    again = probe(older, target="size", **QUICK)
    assert again["probe_predictions"]["actual"].to_list() == pytest.approx([n * 37 % 11 for n in range(72)])
    assert (
        probe(run, target="first", **QUICK).saved[0].folder.path("analysis.json").stat().st_mtime_ns
        == written
    )
    assert filtered.id not in report(run.store, out=run.store.root.root.parent / "r.html").read_text()
    capsys.readouterr()
    apply_probe(run, probe=by_size.id)
    assert "though the label size has changed since" in capsys.readouterr().err

    run.add_labels(sql="code as first")
    assert by_first.id not in set(run.store.sql("select analysis_id from analyses").to_series())
    assert len(probe(run, target="first", **QUICK).summary["classes"]) == 72


def test_rows_that_match_nothing_or_twice_are_reported(run, capsys):
    frame = pl.DataFrame({"first": ["cat", "cow", "dog", "dog"], "barks": [False, False, True, True]})
    assert run.add_labels(frame, key="first").row(0) == ("barks", "examples", "Boolean", 24, 48, "added")
    notes = capsys.readouterr().err
    assert "1 of 4 rows match no example by first: row 2" in notes and "3 rows match more than one" in notes
    assert "1 rows repeat an earlier one: row 4" in notes
    assert run.examples["barks"].to_list() == [False] * 12 + [True] * 12 + [None] * 48


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            dict(source={"example_id": [3, 3], "x": [1, 2]}),
            "record 1, record 2 give different labels to example 3",
        ),
        (dict(source={"example_id": [99], "x": [1]}), "No row matches any example"),
        (dict(source=pl.DataFrame({"first": ["cat"], "x": [1]})), 'never by their order.*key="first"'),
        (dict(source={"example_id": [0], "text": ["dog is"], "x": [1]}), 'key="text"'),
        (dict(source={"example_id": [0]}), "no label to add"),
        (dict(source={"example_id": [0], "position": [1], "mark": ["last"]}), "cannot be called 'last'"),
        (dict(sql="example_id + 1"), "Give each expression a name"),
        (dict(sql="nothing as x"), "nothing.*\nThe columns are"),
        (dict(sql="unnest([1, 2]) as x"), "one value for each line"),
        (dict(mark="w=/cat/"), "examples cannot be marked"),
        (dict(sql="1 as x", key="code"), "key= goes with source="),
        (dict(), "Give one of"),
    ],
)
def test_bad_labels_are_refused_and_nothing_is_saved(options, words, run):
    with pytest.raises(InputError, match=words):
        label(run, **options)
    assert not run.store.analyses()


def test_labels_on_tokens_and_new_marks(extracted, run):
    whole = open_store(extracted / "whole").run()
    run.add_labels(mark="subject=/^\\w+/")
    assert run.marks.equals(whole.marks)
    columns = "example_id, position, 'digit' as mark, token::int as value"
    run.add_labels(sql=f"select {columns} from tokens where token ~ '\\d'")
    run.add_labels({"example_id": [0, 1], "position": [2, 1], "odd": ["a", "b"]})
    run.add_labels(sql="next_token = ' is' as before_is")
    digits = run.activations("resid_post", 1, at="digit")
    assert digits.index["value"].to_list() == [1, 2] * 36
    assert np.array_equal(digits.values, whole.activations("resid_post", 1, at="last").values)
    assert run.samples(where="odd is not null").select("example_id", "position").rows() == [(0, 2), (1, 1)]
    both = "select count(*) from marks join tokens using (example_id, position) where before_is and mark = 'subject'"
    assert run.store.sql(both).item() == 72 == run.tokens["before_is"].sum()

    run.add_labels({"example_id": [5], "position": [1], "mark": ["other"], "value": [9]})
    assert run.marks.drop_nulls("value").height == 73
    run.add_labels({"example_id": [0], "position": [1], "mark": ["digit"]})
    assert run.samples(at="digit").select("example_id", "value").rows() == [(0, None)]


def test_an_expression_stands_where_a_label_does(store, tmp_path):
    run = open_store(store).run()
    options = dict(at="num3", **QUICK)
    direct = probe(run, target="a + b", by="c > 4", **options)
    direct.save_chart(tmp_path / "chart.svg")
    seen = lens(run, target="a + b", **options).table.drop("analysis_id")
    assert "a + b" not in run.examples.columns and apply_probe(run, probe=direct).table["score"].count() == 2
    run.add_labels(sql="a + b as total, c > 4 as high")
    stored = probe(run, target="total", by="high", **options)
    assert scores(direct).rename({"c > 4": "high"}).equals(scores(stored))
    assert lens(run, target="total", **options).table["detected"].equals(seen["detected"])
    with pytest.raises(InputError, match="no label to add. answer is left as it is"):
        run.add_labels(sql="a as answer")


def test_a_damaged_label_is_refused_and_saving_it_again_mends_it(run):
    run.add_labels(sql="1 as x")
    run.add_labels(sql="example_id as x")
    root, newest = run.store.root.root, run.additions.current["x"].folder.path()
    whole = contents(root)
    for name, how in (("label_examples.parquet", "flip"), ("analysis.json", "delete")):
        damage(newest / name, how)
        for read in (lambda: open_store(root).run().examples, lambda: verify(root)):
            with pytest.raises(DamageError, match="`label` again"):
                read()
        open_store(root).run().add_labels(sql="example_id as x")
        assert contents(root) == whole
    shutil.rmtree(newest)
    assert set(open_store(root).run().examples["x"]) == {1}


def test_a_label_set_apart_in_two_copies_has_no_value_until_it_is_set_again(run, tmp_path, capsys):
    root = run.store.root.root
    open_store(root, results=tmp_path / "mine").run().add_labels(sql="1 as x")
    run.add_labels(sql="2 as x")
    both = open_store(root, results=tmp_path / "mine").run()
    assert "x" not in both.examples.columns and "set in different ways" in capsys.readouterr().err
    both.add_labels(sql="3 as x")
    assert set(both.examples["x"]) == {3} and set(open_store(root).run().examples["x"]) == {2}


def test_prompts_are_matched_inside_a_chat(llama, tmp_path):
    run = extract(llama, prompts=FACTS["text"][:4], chat=True, out=tmp_path / "s", predict=False).run()
    run.add_labels(
        FACTS[:4].reverse().select("text", "size", words=pl.col("text").str.split(" ")), words="words"
    )
    assert run.examples["size"].equals(FACTS["size"][:4])
    words = run.samples(at="word", where="word = 'is'")
    assert words["token"].to_list() == [" is"] * 4


def test_a_result_over_all_marks_follows_them(llama, tmp_path):
    options = dict(sites="pattern", layers=1, mark="m=/^\\w+/", predict=False)
    run = extract(llama, prompts=FACTS, out=tmp_path / "s", **options).run()
    before = attention(run)
    run.add_labels(mark="m=/ (or) /")
    after = attention(run).table["attention"]
    assert after.equals(attention(run, recompute=True).table["attention"])
    assert not after.equals(before.table["attention"])
    assert before.id not in run.store.sql("select analysis_id from analyses").to_series()


def test_a_users_own_columns_with_our_names_stay_theirs(llama, tmp_path):
    rows = pl.DataFrame(
        {"example_id": [1, 2, 0], "q": list("abc"), "position": [1, 0, 1], "mark": list("ABA")}
    )
    run = extract(llama, prompts=rows, template="Q {q}", out=tmp_path / "s", predict=False).run()
    rows = rows.with_columns(y=pl.col("q") + "!")
    with pytest.raises(InputError, match='key="example_id=label_example_id"'):
        run.add_labels(rows)
    table = run.add_labels(rows, key="example_id=label_example_id")
    assert table.filter(pl.col("status") != "unchanged")["name"].to_list() == ["y"]
    assert run.examples["y"].to_list() == ["a!", "b!", "c!"]


def test_a_position_does_not_move_labels_to_tokens(run):
    rows = FACTS.with_columns(position=1)
    with pytest.raises(InputError, match="about tokens.*labels="):
        run.add_labels(rows)
    assert run.add_labels(rows, labels="position")["name", "of"].rows() == [("label_position", "examples")]


@pytest.mark.parametrize("frame", [{}, dict(prefix="not "), dict(chat=True)])
def test_only_the_users_own_text_is_matched_and_marked(frame, llama, tmp_path):
    run = extract(llama, prompts=["not a", "not b", "a"], out=tmp_path / "s", predict=False, **frame).run()
    run.add_labels({"text": ["a", "b"], "x": [1, 2]})
    assert run.examples["x"].to_list() == [None, None, 1]
    run.add_labels([{"example_id": 1, "found": [[4, 5, "letter"]]}], spans="found")
    run.add_labels(mark="every:a=/a/")
    found = run.samples(at="span,a").select("example_id", pl.col("token").str.strip_chars())
    assert found.rows() == [(0, "a"), (1, "b"), (2, "a")]


def test_a_mark_that_is_replaced_loses_its_labels(run, capsys):
    run.add_labels(mark="every:m=/\\w+/")
    run.add_labels(sql="case when mark = 'm' then position end as place")
    run.add_labels(mark="m=/\\d/")
    assert "no longer has place" in capsys.readouterr().err and run.marks["place"].count() == 0


def test_a_description_is_kept_replaced_and_changes_no_result(llama, tmp_path, cli, capsys):
    options = dict(
        out=tmp_path / "s", prompts=[{"prompt": f"{n} is", "n": n} for n in range(30)], predict=False
    )
    run = extract(llama, description="Numbers.", **options).run()
    first = probe(run, target="n", layers=0)
    assert "replaced" in cli("label", run.store, "--description", "Small numbers.").out
    assert "unchanged" in cli("label", run.store, "--description", "Small numbers.").out
    assert "Small numbers." in cli("info", run.store).out
    assert run.store.sql("select analysis_id from findings").item() == first.id
    assert extract(llama, layers=0, overwrite=True, **options).run().additions.description == "Small numbers."
    other = extract(llama, overwrite=True, **options | {"prompts": ["one", "two"]}).run()
    assert other.additions.description == ""
    assert "'Small numbers.'" in capsys.readouterr().err
