import csv
import io
import json
import subprocess
import sys

import pytest


def test_extract_info_sql_and_verify(cli, llama, tmp_path):
    out = tmp_path / "s.zarr"
    printed = cli("extract", "--model", llama, "--out", out, "--sample", 9, "--no-bos", "--no-predict")
    assert not printed.out and "9 examples" in printed.err and "about" in printed.err
    assert json.loads(cli("info", out, "--format", "json").out)[0]["n_examples"] == 9
    assert "llama-arithmetic" in cli("info", out).out and "ok" in cli("verify", out).out
    assert cli("sql", out, "select count(*) as n from examples").out.split() == ["n", "-", "9"]


def test_text_stays_text_in_every_format(cli, pristine):
    text = '[red]a,"b"\n\x1b[2J'
    query = f"select '{text}' as text, 1.5 as x, 'nan'::double as y"
    assert json.loads(cli("sql", pristine, query, "--format", "json").out) == [
        {"text": text, "x": 1.5, "y": None}
    ]
    assert (
        next(csv.DictReader(io.StringIO(cli("sql", pristine, query, "--format", "csv").out)))["text"] == text
    )
    assert '[red]a,"b"\\n\\x1b[2J' in cli("sql", pristine, query).out


def test_a_mistake_gives_a_line_and_no_traceback(cli, pristine, tmp_path):
    for args in (
        ["sql", pristine, "selec"],
        ["info", tmp_path / "none"],
        ["extract", "--model", "./none", "--out", tmp_path],
    ):
        printed = cli(*args, status=1)
        assert printed.err.startswith("Error: ") and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.parametrize(
    ("args", "banned"),
    [
        (["--help"], {"torch", "polars", "numpy", "duckdb"}),
        (["sql", "{}", "from runs"], {"torch"}),
        (["info", "{}"], {"torch"}),
    ],
)
def test_light_commands_load_nothing_heavy(args, banned, pristine):
    command = [sys.executable, "-X", "importtime", "-m", "midstream.cli", *(a.format(pristine) for a in args)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in loaded and not loaded & banned
