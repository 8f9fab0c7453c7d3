"""What a researcher first types in Python works, or says what to write."""

from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

from midstream.analyze import probe
from midstream.extract import extract
from midstream.intervene import run_edits, steer
from midstream.schemas import Edit, InputError
from midstream.store import ActivationDataset, open_store
from midstream.system.arguments import for_caller, on_command_line
from support import models

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def run(store):
    return open_store(store).run()


@pytest.mark.parametrize(
    ("message", "in_python"),
    [
        ("Give --test-where or --cv random, not both.", 'Give test_where= or cv="random", not both.'),
        ("Use --dtype float32.", 'Use dtype="float32".'),
        ("It takes --controls 19.", "It takes controls=19."),
        ("Add --no-predict or --overwrite.", "Add predict=False or overwrite=True."),
        ("It exists, with another --predict.", "It exists, with another predict=."),
        ("--key goes with --from.", "key= goes with source=."),
        ("The run's prompt 'ls --all' needs --at.", "The run's prompt 'ls --all' needs at=."),
        ("Cannot read data/--old/a.csv.", "Cannot read data/--old/a.csv."),
        ("Restore it with: midstream restore s --run a", "Restore it with: midstream restore s --run a"),
    ],
)
def test_a_message_names_pythons_arguments_and_on_the_command_line_its_flags(message, in_python):
    assert str(InputError(message)) == for_caller(message) == in_python
    with on_command_line():
        assert str(InputError(message)) == message


def test_minus_one_is_the_models_last_layer(run, llama, tmp_path):
    assert probe(run, "a", layers=-1).id == probe(run, target="a", layers=2).id
    assert probe(run, "a", layers="0,-2").table["layer"].unique().to_list() == [0, 1]
    fitted = probe(run, "a", layers=-1).fitted
    assert (fitted("resid_post", -1).weights == fitted("resid_post", 2).weights).all()
    assert steer(run, layer=-1, ablate="zero", sample=2, controls=1).params["layer"] == 2
    assert ActivationDataset(run, "resid_post", -1).sites == [("resid_post", 2)]
    assert extract(llama, out=tmp_path / "last", sample=5, layers=-1).run().layers == [2]
    first = int(run.examples["example_id"][0])
    edits = [Edit(site="mlp_out", layer=each, at="last", function=torch.zeros_like) for each in (-1, 2, 1)]
    last, same, other = run_edits(run, [(first, [each]) for each in edits]).values
    np.testing.assert_allclose(last, same, atol=1e-5)
    assert not np.allclose(last, other, atol=1e-3)
    early = extract(llama, out=tmp_path / "early", sample=5, layers="0-1").run()
    with pytest.raises(InputError, match="There is no layer 2"):
        early.activations("resid_post", -1)


def test_a_list_of_layers_adds_an_axis_in_the_order_given(run, llama):
    found = run.activations("resid_post", [1, -3], at="last")
    ids = models.token_ids(run)[found.index["example_id"][0]]
    with torch.no_grad():
        states = models.load(llama)(torch.tensor([ids]), output_hidden_states=True).hidden_states
    assert found.values.shape == (300, 2, 32)
    np.testing.assert_allclose(found.values[0], torch.stack([states[2][0, -1], states[1][0, -1]]), atol=1e-4)


def test_an_array_as_a_target_is_told_what_to_write_and_that_works(run):
    values = run.activations("resid_post", 0, at="last").values[:, 0]
    with pytest.raises(InputError, match="target= takes a label's name, not ndarray") as refusal:
        probe(run, values)
    exec(str(refusal.value).split("`")[1], {"run": run, "values": values})
    assert probe(run, "mine", layers=0, sites="resid_post").finding.estimate > 0.99


def test_a_slip_in_a_call_is_named(run):
    with pytest.raises(TypeError, match="Did you mean layers=?"):
        probe(run, "a", layer=1)
    with pytest.raises(TypeError, match="After the run, name each: layer="):
        steer(run, 1)
    with pytest.raises(InputError, match=r"store\.run\(\)"):
        probe(run.store, "a")


def test_a_result_a_run_and_a_store_show_what_they_hold(run):
    run.add_labels(sql='a as "<b>a"')
    result = probe(run, "<b>a", layers=0)
    page = result._repr_html_()
    assert (
        page.index("A probe reads")
        < page.index(f"{result.finding.estimate:.2f} is its R²")
        < page.index("<svg")
    )
    assert repr(result).startswith(result.finding.headline[:60])
    assert "Operator precedence" in repr(run)
    assert "op1" in run._repr_html_()
    assert "Results: probe <b>a" in repr(run.store)
    assert not any("<b>" in each._repr_html_() for each in (result, run, run.store))


@pytest.mark.slow
@pytest.mark.thorough
def test_the_example_notebook_runs_and_finds_what_it_shows(tmp_path):
    def headlines(notebook):
        outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
        return [each.data["text/plain"].splitlines()[0] for each in outputs if "<svg" in str(each)]

    (tmp_path / "examples").mkdir()
    (tmp_path / "agreement.csv").symlink_to(DOCS / "agreement.csv")
    notebook = nbformat.read(DOCS / "examples/tour.ipynb", 4)
    shown = headlines(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "examples"}}).execute()
    assert headlines(notebook) == shown
    assert shown[1].startswith("The model uses `number`")
    (verdict,) = (cell for cell in notebook.cells if cell.source.startswith("evidence("))
    assert "Note:" not in "".join(each.get("text", "") for each in verdict.outputs)  # they follow the finding
    assert "stay on one side of every split" in verdict.outputs[-1].data["text/html"]
