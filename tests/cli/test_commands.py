import csv
import io
import json
import os
import subprocess
import sys

from midstream.extract import extract
from support.hub import TOKEN, Hub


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


SESSION = """
import shlex, sys
from midstream.cli import main

for line in sys.stdin:
    sys.argv = ["midstream", *shlex.split(line)]
    try:
        main()
    except SystemExit as ended:
        assert not ended.code, line
    banned = {"torch", "transformers", *["polars", "numpy", "duckdb"] * ("--help" in line)}
    assert not banned & set(sys.modules), line
"""
LIGHT = """--help
sql s "from runs"
info s
verify s
label s --sql "a + b as total"
probe s --target total --layers 0 --sites resid_post
lens s --target a --layers 0
umap s --layers 0 --sites resid_pre --at op1
pca s --layers 1
tune-lens s --layers 0 --steps 1
transfer s --target b --across "a > 4" --layers 0 --sites resid_post
attribute s --target a
attention s --to op1 --layers 0
report s
export s --out a.parquet --layers 0
export s --out a.safetensors --layers 0
push s me/acts
pull me/acts --out copy
"""


def test_commands_that_run_no_model_load_neither_torch_nor_transformers(llama, tmp_path):
    extract(llama, out=tmp_path / "s", sample=60, sites="resid_pre,resid_post,z,pattern")
    (tmp_path / "temporary").symlink_to(tmp_path)  # on macOS, the temporary folder is behind a link
    hub = Hub()
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
    env["TMPDIR"] = str(tmp_path / "temporary")
    try:
        subprocess.run(
            [sys.executable, "-c", SESSION], input=LIGHT.encode(), cwd=tmp_path, env=env, check=True
        )
    finally:
        hub.shutdown()
    assert (tmp_path / "report.html").exists() and (tmp_path / "copy/zarr.json").exists()
