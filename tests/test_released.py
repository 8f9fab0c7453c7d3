"""What has been released keeps working: public names, flags, and stores."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

from midstream.analyze import probe
from midstream.cli.app import make_app
from midstream.cli.commands import COMMANDS
from midstream.store import open_store, verify
from midstream.studies import report

FIXTURES = Path(__file__).parent / "fixtures"
METHODS = {
    "Store": ["run", "runs", "sql"],
    "Run": ["activations", "readout", "samples", "examples", "tokens", "marks"],
    "Result": ["table", "tables", "chart", "save_chart", "__getitem__"],
    "ProbeResult": ["fitted"],
    "ActivationDataset": ["set_epoch"],
}


def arguments(function):
    """Each as `name`, `name=default` or `*name=default` if it is keyword-only."""
    if not callable(function) or (inspect.isclass(function) and issubclass(function, Exception)):
        return []
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + name + f"={p.default!r}" * (p.default is not p.empty)
        for name, p in inspect.signature(function).parameters.items()
    ]


def commands(group, prefix="midstream"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def surface():
    found = {}
    for folder in ("schemas", "store", "extract", "analyze", "intervene", "studies", "cli"):
        module = importlib.import_module(f"midstream.{folder}")
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{folder}.{name}"] = (
                [] if name in ("Store", "Run", "Result", "ProbeResult", "LoadedModel") else arguments(value)
            )
            found |= {
                f"{folder}.{name}.{each}": arguments(getattr(value, each)) for each in METHODS.get(name, [])
            }
    for name, command in commands(typer.main.get_command(make_app(lambda name: True))):
        found[name] = [flag for each in command.params for flag in each.opts + each.secondary_opts]
    return {name: " ".join(each) for name, each in found.items()}


def test_public_names_and_flags_are_those_pinned():
    def comparable(names):
        """The order of a function's arguments matters, and that of a command's flags does not."""
        return {
            name: sorted(text.split(), key=lambda word: word if word[0] == "-" else "")
            if name.startswith("midstream")
            else text
            for name, text in names.items()
        }

    assert comparable(surface()) == comparable(json.loads((FIXTURES / "public.json").read_text()))


def test_each_argument_of_a_command_has_a_flag_with_its_default():
    made = dict(commands(typer.main.get_command(make_app(lambda name: True))))
    for command in COMMANDS:
        flags = {flag.name: flag for flag in made[f"midstream {command.name}"].params}
        for name, parameter in inspect.signature(command.function).parameters.items():
            if parameter.default is not parameter.empty and name != "tokenizer":
                assert flags[name].default == parameter.default, (command.name, name)


def test_a_store_of_format_1_opens_whole(tmp_path):
    path = shutil.copytree(FIXTURES / "format-1.zarr", tmp_path / "old.zarr")
    store, expected = open_store(path), json.loads((FIXTURES / "format-1.json").read_text())
    assert set(verify(path)["status"]) == {"ok"} and store.runs == ["language", "toy"]
    kinds = store.sql("select distinct kind from analyses order by all")["kind"].to_list()
    assert kinds == ["evidence", "lens", "patch", "probe", "regression", "steer", "swap", "umap"]
    for name, want in expected.items():  # from plain PyTorch, when the store was written
        run = store.run(name)
        first = run.activations("resid_post", 0, at="x" if name == "toy" else "last")
        values = first.values[(first.index["example_id"] == first.index["example_id"][0]).to_numpy()][-1:]
        np.testing.assert_allclose(values[0], want["resid_post"], atol=1e-5)
        np.testing.assert_allclose(run.readout(values)[0, :4], want["logits"], atol=1e-4)
    old = store.sql("select score from probe_results where target = 'a'")["score"].to_list()
    assert probe(store.run("language"), target="a", recompute=True).table["score"].to_list() == pytest.approx(
        old, abs=1e-6
    )
    assert "Findings" in report(store, out=tmp_path / "r.html").read_text()
