import itertools
import os

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from torch.utils.data import DataLoader

from midstream.schemas import InputError
from midstream.store import ActivationDataset, export, exporter, open_store
from midstream.system import staging
from support.files import contents


def test_each_format_holds_the_activations_beside_their_labels(pristine, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(exporter, "GROUP_BYTES", 5000)
    run, chosen = open_store(pristine).run(), dict(at="op1,last", where="a > 5")
    expected, options = (
        run.activations("attn_out", 1, **chosen),
        dict(sites="attn_out", layers="1-2", **chosen),
    )
    table = pl.read_parquet(export(run, out=tmp_path / "a.parquet", **options))
    assert np.array_equal(table["attn_out_1"].to_numpy(), expected.values)
    assert table.drop("attn_out_1", "attn_out_2").equals(expected.index)
    assert np.array_equal(
        load_file(export(run, out=tmp_path / "a.safetensors", **options))["attn_out_1"], expected.values
    )
    assert pl.read_parquet(tmp_path / "a.labels.parquet").equals(expected.index)
    dataset = export(run, out=tmp_path / "dataset", **options).with_format("numpy")[:]
    assert np.array_equal(dataset["attn_out_1"], expected.values) and np.array_equal(
        dataset["answer"], expected.index["answer"]
    )
    assert "--overwrite" in cli("export", pristine, "--out", tmp_path / "a.parquet", status=1).err
    with pytest.raises(InputError, match="not overwritten"):
        export(run, out=tmp_path, to="dataset", overwrite=True)


@pytest.mark.parametrize("workers", [0, 3])
def test_the_torch_dataset_gives_each_vector_once_in_a_new_order_each_epoch(workers, pristine):
    run = open_store(pristine).run()
    expected = sorted(row.tobytes() for row in run.activations("mlp_out", 2).values)
    dataset = ActivationDataset(run, "mlp_out", 2, buffer_rows=200)
    loader, epochs = (
        DataLoader(dataset, batch_size=64, num_workers=workers, persistent_workers=workers > 0),
        [],
    )
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        epochs.append([row.numpy().tobytes() for batch in loader for row in batch])
        assert sorted(epochs[-1]) == expected and len(dataset) == len(expected)
    assert epochs[0] == epochs[2] != epochs[1]
    assert len(list(ActivationDataset(run, "mlp_out", 2, distinct=True))) == run.manifest.layout.n_rows


def test_several_sites_come_aligned_with_their_tokens(pristine):
    run, names = open_store(pristine).run(), ["resid_mid", "mlp_out"]
    dataset = ActivationDataset(run, names, [0, 2], where="position > 0", buffer_rows=200)
    (batch,) = DataLoader(dataset, batch_size=10**6)
    order = np.lexsort((batch["position"], batch["example_id"]))
    for name, layer in itertools.product(names, [0, 2]):
        expected = run.activations(name, layer, where="position > 0")
        assert np.array_equal(batch[f"{name}_{layer}"][order], expected.values)
    assert batch["token_id"][order].tolist() == expected.index["token_id"].to_list()
    assert "token_id" in next(iter(ActivationDataset(run, "mlp_out", 2, tokens=True)))


@pytest.mark.parametrize("failing", range(4))
def test_an_interrupted_export_leaves_tensors_only_beside_their_own_labels(
    failing, pristine, tmp_path, monkeypatch
):
    run, out, replace = open_store(pristine).run(), tmp_path / "a.safetensors", os.replace
    export(run, out=out, layers=0, where="a = 1")
    before, moves = contents(tmp_path), itertools.count()

    def interrupted(source, target):
        if out.exists():  # as a kill at this moment would leave them
            labels = pl.read_parquet(tmp_path / "a.labels.parquet")
            assert np.array_equal(load_file(out)["example_id"], labels["example_id"])
        if next(moves) == failing:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(run, out=out, layers=0, where="a = 2", overwrite=True)
    assert contents(tmp_path) == before


def test_an_export_clears_up_after_a_killed_one_and_not_after_a_living_one(pristine, tmp_path):
    with staging.staging(tmp_path) as living:
        (tmp_path / f"{staging.PREFIX}dead").mkdir()
        export(open_store(pristine).run(), out=tmp_path / "a.parquet", layers=0)
        assert set(tmp_path.iterdir()) == {living, tmp_path / "a.parquet"}


def test_exported_tensors_can_be_read_by_whoever_can_read_their_labels(pristine, tmp_path):
    export(open_store(pristine).run(), out=tmp_path / "a.safetensors", layers=0, at="last")
    modes = [each.stat().st_mode for each in tmp_path.glob("a.*")]
    assert len(modes) == 2 and modes[0] == modes[1]
