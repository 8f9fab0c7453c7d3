"""What a command prints by default: its finding first, and all of it on one screen."""

import csv
import io
import re
import shlex
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import typer
from rich.cells import cell_len

from midstream.analyze import probe
from midstream.analyze.common.overview import CHOSEN, Overview
from midstream.cli.app import make_app
from midstream.cli.commands import COMMANDS
from midstream.cli.help import EXAMPLES, JOBS
from midstream.extract import extract
from midstream.store import open_store
from midstream.system import terminal
from midstream.system.arguments import SWITCHES
from support import models
from support.planted import SITE, planted

ASKED = """probe --target operator2 --at op2
probe --target a --by b --layers 0
probe --target a --sites z --layers 0-1
transfer --target "a > 4" --across b --layers 0 --sites resid_post
lens --target a --against b
lens --example 0-99 --at all
tune-lens --steps 1 --layers 0
pca --color form
compare
jacobian-lens --sample 1 --layers 18-20
probe --target "a > 4" --layers 0 --pool mean,max --fpr 0.05
umap --color form --layers 0 --sites resid_post --at op1
attribute --target a
attention
attention --prompt PROMPT
direction --target "a > 4"
patch --source FIRST --target SECOND
patch --source FIRST --target SECOND --sites z --at last
ablate --mlps -1 --sample 4 --controls 3
circuit --sample 8 --edges 50 --steps 1 --controls 1 --metric kl --nodes
steer --layer -1 --direction a --value 3 --by form --sample 6 --controls 1
steer --layer 1 --direction "a > 4" --prompt "1 + 1" --max-new-tokens 60
swap --sample 1 --points 2 --controls 0
erase --target a --layers 1 --sample 4 --controls 2
align --target intermediate --layers 0 --steps 2 --sample 10
evidence --target intermediate --layers 1 --sample 10 --at last""".splitlines()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model with more sites than a screen has lines."""
    folder = tmp_path_factory.mktemp("screens")
    model = models.save(folder / "deep", num_hidden_layers=21)
    sites = "resid_pre,resid_mid,resid_post,z,pattern"
    return extract(model, out=folder / "s", sample=150, sites=sites).run()


@pytest.mark.slow
@pytest.mark.parametrize("asked", ASKED)
def test_an_analysis_opens_with_its_finding_and_fits_one_screen(asked, deep, cli):
    ids = deep.examples.unique("answer", maintain_order=True)["example_id"]
    known = {"FIRST": ids[0], "SECOND": ids[1], "PROMPT": deep.examples["prompt"][0], "0-99": ids[0]}
    name, *flags = (known.get(word, word) for word in shlex.split(asked))
    printed = cli(name, deep.store, *flags)
    lines = (printed.out + re.sub(r".* left\n", "", printed.err)).splitlines()
    assert len(lines) <= 40
    assert max(map(cell_len, lines)) <= 120
    (saved,) = re.findall(r"Saved as ([\w-]+)", printed.err)
    (finding,) = (each.record.finding for each in deep.store.saved(saved))
    assert " ".join(printed.out.split()).startswith(" ".join(finding.brief.split()))
    notes = [line for line in lines if line.startswith("Note: ")]
    assert len(notes) == len(set(notes))


def test_full_has_every_row_and_csv_is_the_whole_table(store, cli):
    table = probe(open_store(store).run(), "operator2", at="op2").table
    flags = ["probe", store, "--target", "operator2", "--at", "op2"]
    full, as_csv = cli(*flags, "--full").out, cli(*flags, "--format", "csv")
    assert len(re.findall("^resid_", full, re.MULTILINE)) == table.height + 3
    assert "margin_low" in full
    rows = list(csv.DictReader(io.StringIO(as_csv.out)))
    assert list(rows[0]) == table.columns
    assert [float(row["score"]) for row in rows] == table["score"].to_list()
    assert "A logistic probe for operator2" in as_csv.err


def test_the_rows_show_the_charts_numbers_and_bars_of_that_length(tmp_path, cli):
    values = np.random.default_rng(0).standard_normal((200, 8), np.float32)
    run = planted(tmp_path / "s", values, y=values[:, 0] + np.random.default_rng(1).standard_normal(200))
    scores = probe(run, "y").table["score"]
    rows = re.findall(
        r"resid_\w+ +(\S+) .*?(█*)$", cli("probe", run.store, "--target", "y").out, re.MULTILINE
    )
    assert [float(score) for score, _ in rows] == pytest.approx(scores, abs=0.005)
    assert [len(bar) for _, bar in rows] == pytest.approx(20 * scores, abs=0.5)
    assert probe(run, "y", **SITE).overview().cells(9).header[2:4] == ["probe", "95% interval"]


def test_a_long_table_is_thinned_evenly_and_keeps_the_chosen_row():
    rows = pl.DataFrame({"layer": range(40), CHOSEN: [each == 6 for each in range(40)]})
    cells = Overview("Scores", rows, ranked=False).cells(11)
    assert [int(layer) for (layer,) in cells.rows] == [3, 6, 7, 11, 15, 19, 23, 27, 31, 35, 39]
    assert cells.title == "Scores (11 of 40 rows)."


def test_a_layer_keeps_all_its_sites_and_the_extremes_stay():
    scores = np.eye(40)[4] - np.eye(40)[9]
    rows = pl.DataFrame({"layer": np.arange(40) // 2, "site": ["mid", "post"] * 20, "score": scores})
    shown = [
        (int(layer), site) for layer, site, _ in Overview("", rows, "score", ranked=False).cells(10).rows
    ]
    assert shown == [(2, "mid"), *((layer, site) for layer in (4, 9, 14, 19) for site in ("mid", "post"))]


def test_a_label_that_is_named_like_a_column_of_the_screen_can_split_a_result(store, cli):
    open_store(store).run().add_labels(sql="a % 2 as probe, b % 2 as random")
    assert "by probe" in cli("probe", store, "--target", "c", "--by", "probe", "--layers", 0).out
    flags = [
        "--layer",
        "0",
        "--ablate",
        "zero",
        "--by",
        "random",
        "--sample",
        "8",
        "--controls",
        "1",
        "--where",
        "c>2",
    ]
    printed = cli("steer", store, *flags)
    assert "by random" in printed.out
    assert "This is for the samples where `c>2`." in printed.err


def test_a_caution_waits_for_the_finding_but_not_for_long_work_or_an_error(capsys, monkeypatch):
    with pytest.raises(KeyError), terminal.cautions.holding():
        terminal.caution("early")
        assert not capsys.readouterr().err
        monkeypatch.setattr(terminal, "LOG_EVERY_SECONDS", 0)
        list(terminal.track([1], "Working"))
        assert capsys.readouterr().err == "Note: early\n"
        terminal.caution("early"), terminal.caution("late")
        raise KeyError
    assert capsys.readouterr().err == "Note: late\n"


def test_help_groups_the_commands_and_starts_with_an_example_and_the_usual_flags(cli):
    names = [each.name.split()[-1] for each in COMMANDS]
    assert sorted(name for each in JOBS.values() for name in each) == sorted([*names, "study"])
    assert re.search(r"Test whether the model uses it:\n +evidence ", cli("--help").out)
    assert "precedence" in cli("study", "--help").out
    text = cli("probe", "--help").out
    places = [
        text.index(each) for each in ("midstream probe store.zarr", "  --target", "  --kind", "  --format")
    ]
    assert places == sorted(places)
    assert sorted(EXAMPLES) == sorted(names)


def test_the_switches_that_python_messages_know_are_those_of_the_commands():
    program = typer.main.get_command(make_app(lambda name: True))
    commands = [*program.commands.values(), *program.commands["study"].commands.values()]
    found = {
        each.opts[0][2:] for command in commands for each in command.params if getattr(each, "is_flag", False)
    }
    assert found == SWITCHES


def test_the_time_left_is_not_shortened_by_work_that_a_resumed_job_finds_done(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(terminal, "time", clock)
    monkeypatch.setattr(terminal, "LOG_EVERY_SECONDS", 20)
    with terminal.progress("Work", 100) as advance:
        advance(70)
        for clock.now in (20, 40, 60):
            advance(1)
    assert capsys.readouterr().err.splitlines() == [
        "Work: 71%",
        "Work: 72%, 0:09:20 left",
        "Work: 73%, 0:09:00 left",
    ]
