import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from midstream.analyze import lens
from midstream.extract import extract, train
from midstream.extract.toys import grid as training
from midstream.extract.toys import trainer as fitting
from midstream.extract.toys.model import ToyTransformer, find_toys, load_toy
from midstream.intervene import patch
from midstream.schemas import InputError, ModelError
from midstream.tasks.sequences import sequences
from support.files import damage

pytestmark = pytest.mark.slow
QUICK = fitting.PRESETS["quick"]


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    train(out=folder, depths="1,2", widths=4, steps=20)
    return folder


def test_the_data_are_the_papers():
    (w, data), (far, outside) = sequences("train"), sequences("ood")
    assert data.shape == (4000, 130) and sequences("test")[1].shape == (1000, 130)
    assert np.array_equal(data[:, 1::2], w[:, None] * data[:, ::2]) and not set(w) & set(sequences("test")[0])
    assert np.mean(data[:, 1::2] ** 2) == pytest.approx(0.035, abs=0.001) and np.abs(data).max() <= 0.75
    magnitudes = np.abs(np.c_[far, outside[:, ::2]])
    assert magnitudes.min() >= 0.75 and magnitudes.max() <= 1 and 0.4 < np.mean(far > 0) < 0.6
    assert fitting.PRESETS["paper"] == fitting.Recipe(steps=1_260_000, rate=1e-3, batch=64)


def test_a_small_model_trains_to_well_under_the_zero_predictor():
    trainer = fitting.Trainer(ToyTransformer(depth=2, width=16), QUICK, "cpu")
    while trainer.step < QUICK.steps // 4:  # the context is still short
        trainer.advance()
    short = torch.from_numpy(sequences("test")[1][:, :8])
    assert fitting.squared_errors(trainer.model, short)[:, 1:].mean() < 0.035 / 3


def test_a_resumed_training_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "SAVE_EVERY_SECONDS", -1)
    recipe, shape, seen = replace(QUICK, steps=12), dict(depth=1, width=4, seed=3), []
    with pytest.raises(ZeroDivisionError):
        fitting.fit(tmp_path / "broken", shape, recipe, "cpu", lambda step: 1 / (step - 7))
    assert training._standing(tmp_path / "broken", shape, recipe, "cpu")[0] == 7
    fitting.fit(tmp_path / "broken", shape, recipe, "cpu", seen.append)
    fitting.fit(tmp_path / "whole", shape, recipe, "cpu", lambda step: None)
    assert (
        seen == [8, 9, 10, 11, 12]
        and len(json.loads((tmp_path / "whole/losses.json").read_text())["loss"]) == 12
    )
    for name in ("model.safetensors", "losses.json", "toy.json"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_one_model_diverging_does_not_stop_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(training.PRESETS, "quick", fitting.Recipe(steps=3, rate=100.0))
    grid = train(out=tmp_path, depths="1,12", widths=4, device="cpu")
    assert grid["diverged"].to_list() == [False, True] and "L12-H4-seed0 diverged" in capsys.readouterr().err


def test_outputs_never_depend_on_later_inputs():
    model, inputs = ToyTransformer(depth=3, width=8), torch.randn(4, 130)
    changed = torch.cat([inputs[:, :50], torch.randn(4, 80)], dim=1)
    assert torch.equal(model(inputs)[:, :50], model(changed)[:, :50]) and not torch.equal(
        model(inputs), model(changed)
    )


@torch.no_grad()
def test_each_model_is_a_run_whose_catalog_holds_every_prediction(toys, tmp_path):
    store = extract(toys, out=tmp_path / "s", task="regression", sample=30, part_rows=1000)
    grid, run = (
        store.sql("select depth, width, mse from runs order by all"),
        store.run("L2-H4-seed0-regression"),
    )
    model = load_toy(toys / "L2-H4-seed0")[0]
    inputs = torch.from_numpy(sequences("test")[1][run.examples["example_id"].to_numpy() - 4000])
    assert grid.drop("mse").rows() == [(1, 4), (2, 4)]
    assert grid["mse"][1] == pytest.approx(
        fitting.squared_errors(model, inputs)[:, 1:].mean().item(), rel=1e-4
    )
    np.testing.assert_allclose(run.tokens["output"], model(inputs).flatten(), atol=1e-6)
    first = model.embed(inputs[..., None]) + model.positions
    found = run.activations("attn_out", 0, at="x")
    np.testing.assert_allclose(found.values, model.layers[0].attn(first)[:, ::2].flatten(0, 1), atol=1e-6)
    assert found.index["context"][:3].to_list() == [0, 1, 2]
    assert (
        found.index.select(
            (pl.col("output") - pl.col("w") * pl.col("input") - pl.col("error")).abs().max()
        ).item()
        < 1e-6
    )
    source, target = run.examples["example_id"][:2]
    np.testing.assert_allclose(
        patch(run, source=source, target=target, at="all").table["effect"], 1, atol=1e-3
    )
    with pytest.raises(InputError, match="toy model"):
        lens(run, target="w")


def test_mistakes_are_explained(toys, tmp_path):
    out = dict(out=tmp_path / "s")
    with pytest.raises(InputError, match="takes numbers and not text"):
        extract(toys, prompts=["hello"], **out)
    with pytest.raises(ModelError, match="holds no model"):
        extract(tmp_path, task="regression", out=tmp_path.with_name("other.zarr"))
    with pytest.raises(InputError, match="Cannot read the depths"):
        train(depths="", **out)
    with pytest.raises(InputError, match="another preset or number of steps"):
        train(out=toys, depths=1, widths=4, steps=21)
    weights = toys / "L1-H4-seed0/model.safetensors"
    whole = weights.read_bytes()
    damage(weights, "flip")
    with pytest.raises(ModelError, match="L1-H4-seed0/model.safetensors.*midstream train"):
        extract(toys, task="regression", **out)
    train(out=toys, depths=1, widths=4, steps=20)
    assert weights.read_bytes() == whole


def test_the_kept_checkpoints_had_the_papers_training_and_give_their_error():
    folders = find_toys(Path(__file__).parents[2] / "checkpoints")
    assert folders
    for folder in folders:
        record, model = fitting.finished(folder, fitting.PRESETS["paper"]), load_toy(folder)[0]
        errors = fitting.squared_errors(model, torch.from_numpy(sequences("test")[1]))
        assert errors[:, 1:].mean().item() == pytest.approx(record["mse"], rel=1e-2)
