"""The docs' tables, queries and commands, held to the code."""

import ast
import importlib
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import outputs
import pytest
import reference
import typer
import xxhash

from midstream.analyze import lens, probe
from midstream.cli.app import make_app
from midstream.extract import extract
from midstream.extract.pipeline.plan import choose_part_rows
from midstream.schemas.manifest import FORMAT, Manifest
from midstream.schemas.tables import TABLES
from midstream.store import open_store
from support.cases import usually

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def page(name):
    return next(
        path for path in (ROOT / "docs" / name, ROOT / "docs/reference" / name) if path.exists()
    ).read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def run_commands(name, cli, samples=None):
    """Returns what the last one printed. A command that holds a key of `samples` gets that --sample."""
    for line in "".join(blocks(name, "sh")).replace("\\\n", "").splitlines():
        fewer = [f"--sample={count}" for words, count in (samples or {}).items() if words in line]
        printed = cli(*shlex.split(line.removeprefix("midstream ")), *fewer)
    return printed


def first_column(text):
    return re.findall(r"^\| `([^`]+)` \|", text, re.MULTILINE)


@pytest.fixture
def analysed(store, llama):
    extract(llama, out=store, run="other", sample=20, shots=1, at="last,mean")
    run = open_store(store).run("llama-arithmetic")
    probe(run, target="answer", layers=0), lens(run, target="a")
    return store


def test_a_store_has_exactly_the_files_of_the_format_page(analysed, monkeypatch):
    files, _, manifest = re.split("## Arrays|## The manifest", page("format.md"))
    rules = {
        path: re.sub(r"<\w+>", "[^/]+", re.escape(path).replace("<run>", "runs/<name>/<id>"))
        for path in first_column(files)
    }
    found = [path.relative_to(analysed).as_posix() for path in analysed.rglob("*") if path.is_file()]
    found = [path for path in found if not path.startswith(".")]
    assert [path for path in found if not any(re.fullmatch(rule, path) for rule in rules.values())] == []
    assert [path for path, rule in rules.items() if not any(re.fullmatch(rule, each) for each in found)] == [
        "<run>/parts/<part>.exact",
        "<run>/omitted.json",
        "analyses/<id>/local.json",
        "analyses/<id>/piece.<number>.safetensors",
        "autoencoders/<checksum>.safetensors",
        "local.json",
    ]
    assert first_column(manifest) == list(Manifest.model_fields) and f"version is **{FORMAT}**" in files

    path = next(analysed.glob("runs/llama*/*/manifest.json"))
    record = json.loads(path.read_text())
    checksum = record.pop("checksum")
    assert checksum == xxhash.xxh3_128_hexdigest(
        json.dumps(record, sort_keys=True, separators=(",", ":")).encode()
    )
    assert record["files"]["shards.json"] == xxhash.xxh3_128_hexdigest(
        path.with_name("shards.json").read_bytes()
    )
    monkeypatch.chdir(analysed.parent)
    exec(blocks("format.md", "python")[0], names := {})
    assert names["array"].metadata.dimension_names == ("row", "dimension")
    assert names["everything"]["resid_post_1"].shape == (record["layout"]["n_rows"], 32)


def test_the_catalog_page_has_every_fixed_column_and_its_queries_run(analysed):
    store = open_store(analysed)
    for table, columns in TABLES.items():
        (line,) = re.findall(rf"^\| `{table}` \|(.*)", page("catalog.md"), re.MULTILINE)
        assert (
            ["run", *re.findall(r"`(\w+)`", line)]
            == list(columns)
            == store.sql(f"from {table}").columns[: len(columns)]
        )
    assert len(results := [store.sql(query) for query in blocks("catalog.md", "sql")]) == 6
    assert all(results[place].height for place in (0, 1, 3, 4))


def test_the_arithmetic_for_a_70b_model_is_the_planners():
    rows = -(-choose_part_rows(10**6, 10**6, 100, 161, 8192, on_cpu=False) // 8) * 8
    assert f"of {rows:,} rows" in page("publishing.md") and f"{161 * -(-(10**6) // rows):,} shards" in page(
        "publishing.md"
    )


def claims(text):
    """The first line of each output, without its figures, which vary a little between processors."""
    return [re.sub(r"\d+", "N", each) for each in re.findall(r"```text\n(.*)", text)]


@pytest.mark.slow
@pytest.mark.parametrize("name", usually(["tutorial.md"], [each.name for each in outputs.GUIDE]))
def test_a_page_of_the_guide_prints_what_it_shows(name, tmp_path, monkeypatch):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    assert claims(outputs.rerun(page(name))) == claims(page(name)) != []


def test_the_readme_shows_the_tutorials_verdict():
    (shown,) = re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert shown in page("tutorial.md")


def test_the_generated_pages_are_those_of_the_code():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run `make docs`."


def test_the_manual_builds_with_every_link_and_anchor(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-q", "-d", tmp_path], cwd=ROOT, check=True
    )
    assert "<table>" in (tmp_path / "glossary.html").read_text()


@pytest.mark.slow
@pytest.mark.thorough
def test_the_circuit_page_finds_gpt2s_known_heads_on_fewer_prompts(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    printed = run_commands("circuits.md", cli, {"--task": 45, "--pairs": 4, "ablate": 4, "--prompts": 15})
    store = open_store("ioi.zarr")

    def largest(table, column, count):
        query = f"from {table} where head is not null order by {column} desc limit {count}"
        return [f"{layer}.{head}" for layer, head in store.sql(query)["layer", "head"].rows()]

    assert largest("attribute_results", "logit", 3) == ["9.9", "9.6", "10.0"]
    paths = "(from patch_results where estimate is null)"
    assert set(largest(paths, "effect", 4)) == {"7.3", "7.9", "8.6", "8.10"}
    assert store.sql("from ablate_results where p_value <= 0.05 and ci_high < 0").height == 1
    induction = re.findall(r"(\d+)\W+(\d+)\W+0\.", printed.out)
    assert sorted(map(".".join, induction)) == ["5.1", "5.5", "6.9", "7.10", "7.2"]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_greater_than_page_finds_the_papers_circuit_on_fewer_prompts(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    run_commands("greater-than.md", cli, {"--corrupted": 6})
    store = open_store("years.zarr")
    mlps = store.sql("from patch_results where site = 'mlp_out' order by effect desc limit 4")
    assert set(mlps["layer"]) == {8, 9, 10, 11}
    assert store.sql("from patch_results where site = 'z' order by effect desc")["layer", "head"].row(0) == (
        9,
        1,
    )
    assert store.sql("select max(faithfulness) from ablate_results").item() > 0.85


@pytest.mark.slow
@pytest.mark.thorough
def test_the_labels_page_reads_parts_of_speech_from_gpt2(cli, tmp_path, monkeypatch):
    shutil.copy(ROOT / "docs/sentences.conllu", tmp_path)
    monkeypatch.chdir(tmp_path)
    first, *others = blocks("labels.md", "sh")[0].splitlines()
    for line in (f"{first} --layers 5 --sites resid_post", *others):
        cli(*shlex.split(line.removeprefix("midstream ")))
    query = "select score from probe_results where target = 'upos' and metric = 'balanced_accuracy'"
    assert open_store("words.zarr").sql(query).item() == pytest.approx(0.94, abs=0.02)
    assert Path("pos.html").exists()


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [
        (path, target) for path in pages for target in re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
    ]
    assert len(links) > 20 and [link for link in links if not (link[0].parent / link[1]).exists()] == []


def test_the_python_page_imports_and_describes_every_public_name():
    exec(blocks("python.md", "python")[0], imported := {})
    sections = re.split(r"^\| `midstream\.(\w+)` .*", page("python.md"), flags=re.MULTILINE)[1:]
    for folder, text in zip(sections[::2], sections[1::2], strict=True):
        public = importlib.import_module(f"midstream.{folder}").__all__
        assert set(re.findall(r"`(\w+)", "".join(re.findall(r"^\|[^|]*", text, re.MULTILINE)))) == set(public)
        assert set(public) <= set(imported)
    assert len(sections) == 12


@pytest.fixture(scope="module")
def program():
    return typer.main.get_command(make_app(lambda name: True))


def examples_in_the_manual(language):
    found = (re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL) for path in MANUAL)
    return [block for each in found for block in each]


def test_every_command_in_the_manual_is_taken_as_it_stands(program):
    lines = "".join(examples_in_the_manual("sh")).replace("\\\n", "").splitlines()
    ours = [shlex.split(line, comments=True) for line in lines if line.startswith(("midstream ", "extract "))]
    assert len(ours) > 80
    for words in ours:
        command, words = program, words[words[0] == "midstream" : words.index(">") if ">" in words else None]
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        command.make_context(command.name, words)


def test_every_flag_that_the_manual_names_exists(program):
    commands = [*program.commands.values(), *program.commands["study"].commands.values()]
    flags = {
        flag for command in commands for each in command.params for flag in each.opts + each.secondary_opts
    }
    of_benchmarks = "".join(path.read_text() for path in (ROOT / "benchmarks").glob("*.py"))
    for path in MANUAL:
        named = set(re.findall(r"`(--[a-z-]+)", path.read_text()))
        assert {each for each in named - flags - {"--help"} if f'"{each}"' not in of_benchmarks} == set(), (
            path.name
        )


def test_every_call_in_the_manual_fits_its_function():
    exec(blocks("python.md", "python")[0], public := {})
    calls = [
        node
        for block in examples_in_the_manual("python")
        for node in ast.walk(ast.parse(block))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in public
    ]
    assert len(calls) > 15
    for call in calls:
        inspect.signature(public[call.func.id]).bind(*call.args, **{each.arg: each for each in call.keywords})
