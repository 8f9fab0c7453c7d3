"""What the report says of how its results were made."""

import html
import re
import shlex
import shutil
from pathlib import Path

import polars as pl
import pytest

from midstream.analyze import Result, apply_probe, probe
from midstream.extract import extract
from midstream.intervene import ablate, align, erase, patch, steer, swap
from midstream.store import open_store
from midstream.studies import evidence, report
from midstream.studies.reports.commands import result_kinds
from support.files import contents


def commands_in(path):
    found = re.findall(r"<pre><code>(.*?)</code>", path.read_text(), re.DOTALL)
    return [shlex.split(html.unescape(each).removeprefix("midstream ")) for each in found]


@pytest.mark.slow
def test_the_reports_commands_make_the_store_again(llama, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "llama")
    lines = [
        f"{n} {'is ' * (300 if n == 3 else n % 3)}x,{'True' if n % 2 else 'False'},{n % 5}" for n in range(40)
    ]
    Path("mine.csv").write_text("\n".join(["text,truth,topic", *lines, ",True,1"]))
    own = dict(
        prompts="mine.csv",
        answer_column="truth",
        choices=["True", "False"],
        mark=["digit=/^[0-9]/", "number=/[0-9]+/"],
    )
    own |= dict(
        skip_bad=True,
        truncate=True,
        prefix="Say:\n",
        sites=["resid_mid", "mlp_out"],
        layers=[0, 2],
        codec="zstd",
    )
    mine = extract("llama", out="s.zarr", run="mine", bos=True, part_rows=64, **own).run()
    sums = extract(
        tmp_path / "llama", out="s.zarr", sample=150, shots=1, seed=3, at="last,op1", dtype="bfloat16"
    ).run()
    apply_probe(mine, probe=probe(mine, target="topic", kind="linear", layers=2), where="topic > 0")
    steer(mine, layer=0, site="mlp_out", direction="truth", strengths=[-1, 2], sample=4)
    patch(
        sums,
        source=int(sums.examples["example_id"][0]),
        target=int(sums.examples["example_id"][9]),
        at="last",
    )
    evidence(sums, target="intermediate", layers=1, sample=10)
    learned = align(sums, target="intermediate", layers=0, rank=2, steps=2, sample=10)
    probe(sums, target="a", subspace=learned), erase(sums, target="a", layers=0, sample=5, controls=2)
    commands = commands_in(report("s.zarr"))
    assert [words[0] for words in commands].count("extract") == 2 and len(commands) == 10

    first = contents(Path("s.zarr").rename("first.zarr"))
    later = {"apply-probe", "--subspace"}  # these take another result
    for words in sorted(commands, key=lambda words: (words[0] != "extract", not later.isdisjoint(words))):
        cli(*words)
    assert contents(Path("s.zarr")) == first


def test_every_kind_of_result_describes_itself():
    kinds = result_kinds()
    assert {
        "align",
        "erase",
        "evidence",
        "lens",
        "patch",
        "probe",
        "regression",
        "steer",
        "swap",
        "umap",
    } <= set(kinds)
    for kind in (each for name, each in kinds.items() if name != "regression"):  # which has five captions
        assert kind.title and kind.caption and kind.conclude is not Result.conclude


def test_an_outdated_result_is_marked_until_its_command_renews_it(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1.zarr", "s.zarr")
    before = report("s.zarr").read_text()
    assert "Probe: a (outdated)" in before and "A linear probe for a " not in before
    assert ">score</th>" in before and "data-chart=" not in before
    (words,) = (each for each in commands_in(report("s.zarr")) if each[0] == "probe" and "a" in each)
    cli(*words)
    after = report("s.zarr").read_text()
    assert "Probe: a (outdated)" not in after and "A linear probe for a " in after


def text_of(path):
    return " ".join(
        html.unescape(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]+>", " ", path.read_text())).split()
    )


def test_it_opens_with_the_task_an_example_the_labels_and_the_counts(llama, tmp_path):
    run = extract(llama, task="ioi", sample=90, out=tmp_path / "s", sites="resid_post").run()
    probe(run, target="io_place", layers=0)
    opening = text_of(report(run.store, out=tmp_path / "r.html")).partition("report: s The task")[2]
    opening = opening.partition("Conclusions")[0]
    (example,) = (row for row in run.examples.to_dicts() if row["prompt"] in opening)
    assert opening.startswith(" Indirect object identification.")
    assert f"Right answer: {example['io']} The model says" in opening
    assert "whether the right name is the first or the second of the two" in opening
    assert "first (30), second (30)" in opening
    assert re.search("90 examples were run.*60 of them have a right answer.*60 samples were scored", opening)
    run.add_labels(description="My <i>own</i> words.")
    assert "The task My <i>own</i> words. For example" in text_of(report(run.store, out=tmp_path / "r.html"))


def test_no_control_never_reads_as_a_failed_test(store):
    run = open_store(store).run()
    few = dict(sample=4, controls=1)
    for result in (
        ablate(run, mlps=1, sample=4, controls=0),
        ablate(run, mlps=1, **few),
        erase(run, target="a", layers=0, sample=4, controls=0),
        erase(run, target="a", layers=0, **few),
        steer(run, layer=0, ablate="zero", **few),
        swap(run, sample=2, points=4, controls=0, target="prediction"),
    ):
        assert result.finding.passed is None, result.kind
        assert not re.search("not shown|more than|p = ", result.finding.brief), result.finding.brief


def test_a_verdicts_card_table_and_charts_have_one_control(store):
    result = evidence(open_store(store).run(), target="intermediate", layers=1, sample=10)
    controls = result.table.filter(pl.col("test") != "erasure", criterion=4)["control"].drop_nulls().to_list()
    drawn = [row for rows in result.lead_chart().to_dict()["datasets"].values() for row in rows]
    assert [row["value"] for row in drawn if row["series"] == "random edits"] == controls
    assert result.overview().rows["random edits"].to_list() == controls
    whole = [row for rows in result.chart().to_dict()["datasets"].values() for row in rows]
    assert not any("random" in row.get("name", "") for row in whole)
