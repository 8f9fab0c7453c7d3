"""Each codec's size and speed on real activations, and how far off a derived site is in 16 bits."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from timing import SMALL, spread

from midstream.extract import extract, load_model
from midstream.schemas.sites import Site
from midstream.store import Run
from midstream.store.disk.exact import EXACT
from midstream.store.disk.shards import ShardShape, ShardWriter

REPEATS = int([*sys.argv, 3][1])


def megabytes_a_second(run: Run, folder: Path) -> float:
    """Of bfloat16, by one thread's own time: compressing, hashing and appending, with no wait for the disk."""
    seconds = size = 0
    for site in run.manifest.sites:
        shape = ShardShape.of(run.manifest, f"activations/{site}")
        rows = np.arange(min(shape.part_rows, run.manifest.layout.n_rows))
        bits = (run.array_rows(site, rows).view(np.uint32) >> 16).astype(np.uint16)
        start, shard = time.thread_time(), ShardWriter(folder / "shard", shape)
        shard.append(bits)
        seconds, size = seconds + time.thread_time() - start, size + bits.nbytes
        shard.discard()
    return size / seconds / 1e6


with tempfile.TemporaryDirectory() as name:
    folder, model = Path(name), load_model(SMALL, dtype="bfloat16")
    options = {"out": folder / "s", "sample": 200, "predict": False}
    runs = {
        codec: extract(model, run=codec, codec=codec, **options).run() for codec in ("lz4", "zstd", "none")
    }
    speeds = [{codec: megabytes_a_second(run, folder) for codec, run in runs.items()} for _ in range(REPEATS)]
    for codec, run in runs.items():
        size = sum(path.stat().st_size for path in run.folder.path().glob("activations/*/c.*"))
        layout = run.manifest.layout
        values = (
            len(run.manifest.sites) * -(-layout.n_rows // layout.chunk_rows) * layout.chunk_rows * run.width
        )
        print(
            f"{codec}: {size / values:.2f} bytes a value; {spread([each[codec] for each in speeds], ' MB/s', 0)}, "
            f"{spread([each[codec] / each['lz4'] for each in speeds], '×', 2)} of lz4"
        )

    exact = extract(model, run="exact", sites="attn_out,mlp_out", **options).run()
    for site in ("attn_out", "mlp_out"):
        for name, where in (("the first token", "position = 0"), ("later tokens", "position > 0")):
            errors, run = {"returned": [], "as a plain difference": []}, runs["lz4"]
            for layer in exact.layers:
                stored, read = (
                    exact.activations(site, layer, where=where),
                    run.activations(site, layer, where=where),
                )
                after, before = (run.values(each, read.index) for each in run.terms(Site(site, layer)))
                for found, values in zip(errors.values(), (read.values, after - before), strict=True):
                    found += list(
                        np.linalg.norm(values - stored.values, axis=1) / np.linalg.norm(stored.values, axis=1)
                    )
            for how, found in errors.items():
                print(
                    f"{site} at {name}, {how}: median error {np.median(found):.1%}, at most {max(found):.1%}"
                )
    kept = pq.read_metadata(run.checked(EXACT)).num_rows / (2 * len(run.layers) * run.manifest.layout.n_rows)
    print(f"kept exactly: {kept:.2%} of the vectors")
