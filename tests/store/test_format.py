"""What format 2 adds: listed arrays, codecs, rows that are checked alone, and shared readouts."""

import json

import numpy as np
import pytest
import torch
import zarr
from hypothesis import example, given
from hypothesis import strategies as st
from numcodecs import Blosc

from midstream.extract import extract
from midstream.schemas import DamageError
from midstream.store import open_store, verify
from midstream.store.disk.bfloat16 import compress_as_float32
from support import models


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_codec_keeps_the_values_and_plain_zarr_reads_them(dtype, llama, tmp_path):
    options = dict(out=tmp_path / "s", sample=100, dtype=dtype, at="all,mean", part_rows=300, predict=False)
    runs = {
        codec: extract(llama, run=codec, codec=codec, **options).run() for codec in ("lz4", "zstd", "none")
    }
    for codec, run in runs.items():
        listed = json.loads(run.folder.path("manifest.json").read_text())["arrays"]
        assert len(listed) == 14
        for at, group, column in ((None, "activations", "row_id"), ("mean", "means", "mean_row")):
            expected = runs["lz4"].activations("resid_mid", 1, at=at)
            assert np.array_equal(run.activations("resid_mid", 1, at=at).values, expected.values)
            array, info = (
                zarr.open_array(run.folder.path(f"{group}/resid_mid_1"), mode="r")[:],
                listed[f"{group}/resid_mid_1"],
            )
            assert list(array.shape) == info["shape"] and (codec == "none" or array.dtype == np.float32)
            values = torch.from_numpy(array).view(getattr(torch, info["dtype"])).float().numpy()
            assert np.array_equal(values[expected.index[column]], expected.values)


@given(st.integers(1, 2**15), st.floats(0, 1), st.integers(0, 9))
@example(64 * 576, 1, 0)
@example(8 * 16_384, 1, 0)
@example(128, 0, 0)
def test_bfloat16_compressed_as_16_bits_decodes_as_float32(count, share, seed):
    rng = np.random.default_rng(seed)
    values = torch.tensor(rng.standard_normal(count) * (rng.random(count) < share)).bfloat16()
    frame = compress_as_float32(values.view(torch.uint16).numpy())
    assert frame or count % 8 or count < 1024
    if frame:
        assert Blosc().decode(frame) == values.float().numpy().tobytes()


def test_a_row_is_read_and_checked_without_the_rest_of_its_shard(tmp_path):
    model = models.build(hidden_size=1024, num_hidden_layers=1)
    run = extract(model, tokenizer=models.tokenizer(), out=tmp_path / "s", sample=100, predict=False).run()
    whole, shard = run.activations("resid_post", 0), run.folder.path("activations/resid_post_0/c.0.0")
    rows, layout = whole.index["row_id"].to_numpy(), run.manifest.layout
    assert layout.part_rows >= 8 * layout.chunk_rows
    data = bytearray(shard.read_bytes())
    data[100] ^= 1  # in the first chunk
    shard.write_bytes(data)
    later = run.activations("resid_post", 0, where=f"row_id >= {layout.chunk_rows}")
    assert np.array_equal(later.values, whole.values[rows >= layout.chunk_rows])
    for read in (lambda: run.activations("resid_post", 0, where="row_id = 0"), lambda: verify(run.store)):
        with pytest.raises(DamageError, match="resid_post_0/c.0.0"):
            read()


def test_runs_of_one_model_keep_one_readout_for_as_long_as_one_needs_it(llama, store, tmp_path):
    def readouts():
        return len(list(store.rglob("*.safetensors")))

    extract(llama, out=store, run="second", sample=5)
    assert readouts() == 1
    other = models.save(tmp_path / "other", seed=1)
    extract(other, out=store, run="second", sample=5, overwrite=True)
    assert readouts() == 2 and verify(store).height == 2
    extract(other, out=store, run="llama-arithmetic", sample=5, overwrite=True)
    assert readouts() == 1 and verify(store).height == 2
    models.assert_matches_plain(open_store(store).run("second"), models.load(other))
