"""`export`: some sites with their labels, in a format that other tools read."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ..schemas import options as o
from ..schemas.options import Flag
from ..schemas.sites import Site
from ..system.errors import InputError, require_choice
from ..system.staging import install, staging
from ..system.terminal import track
from .disk.tensors import as_a_plain_write
from .runs import Run

FORMATS = ("parquet", "safetensors", "dataset")
GROUP_BYTES = 2**27


def export(
    run: Run,
    *,
    out: Annotated[
        str | os.PathLike[str], Flag("A .parquet or .safetensors file, or a folder for a dataset.")
    ],
    sites: o.Sites = None,
    layers: o.Layers = None,
    heads: o.Heads = None,
    at: o.At = "last",
    where: o.Where = None,
    to: Annotated[str | None, Flag("parquet, safetensors or dataset. Default: by the suffix.")] = None,
    overwrite: Annotated[bool, Flag("Replace an earlier export.")] = False,
) -> Any:
    """Write a row for each sample, in the order of `Run.activations`, with a column for each site.

    A site's heads lie side by side in its column, unless `heads` names some, which get a column each.
    `to` follows from the suffix of `out`. Returns the path, or for `dataset` the `datasets.Dataset`.
    Beside a safetensors file go its labels, as `NAME.labels.parquet`.
    """
    path = Path(out).expanduser()
    run.refresh()
    to = to or path.suffix[1:] or "dataset"
    require_choice("export format", to, FORMATS)
    labels = path.with_suffix(".labels.parquet")
    for existing in [path, labels] if to == "safetensors" else [path]:
        if existing.exists() and not overwrite:
            raise InputError(f"{existing} exists. Choose another --out, or pass --overwrite.")
        if existing.is_dir() and not (to == "dataset" and (existing / "dataset_info.json").exists()):
            raise InputError(f"{existing} is a folder that no export wrote, so it is not overwritten.")
    kept = run.choose_layers(layers)
    chosen = run.sweep_all(sites, kept) if heads is None else run.sweep_heads(sites, kept, heads)
    run = run.sparing(chosen)
    if (index := run.samples(at=at, where=where)).is_empty():
        raise InputError(f"No sample of {run.name!r} is left where {where}.")
    run.announce(chosen)
    index = index.rename({str(site): f"label_{site}" for site in chosen}, strict=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with staging(path.parent) as folder:
        _write(run, chosen, index, to, folder, labels.name)
        beside = {folder / "labels": labels} if to == "safetensors" else {}
        install(beside | {folder / "new": path}, folder)
    if to == "dataset":
        import datasets

        return datasets.load_from_disk(str(path))
    return path


def _write(run: Run, chosen: Sequence[Site], index: pl.DataFrame, to: str, folder: Path, labels: str) -> None:
    """Write `new` in the folder. Its maps end when it returns, since Windows cannot delete a mapped file."""
    scratch = folder / "new"
    arrays = {}
    for site in track(chosen, "Exporting"):  # through the disk, since rows are stored in another order
        array = arrays[str(site)] = np.memmap(
            Path(folder, str(site)), np.float32, "w+", shape=(index.height, run.width_of(site))
        )
        for lines, values in run.stream(site, index):
            array[lines] = values
    if to == "safetensors":
        from safetensors.numpy import save_file

        pq.write_table(index.to_arrow(), folder / "labels")
        tensors = {**arrays, "example_id": index["example_id"].to_numpy()}
        with as_a_plain_write(scratch):
            save_file(tensors, scratch, {"run": run.name, "labels": labels})
    elif to == "parquet":
        _write_parquet(scratch, index, arrays)
    else:
        import datasets

        _write_parquet(folder / "all.parquet", index, arrays)
        pattern = glob.escape(str(folder / "all.parquet"))
        loaded: Any = datasets.Dataset.from_parquet(pattern, cache_dir=str(folder))
        loaded.save_to_disk(scratch)


def _write_parquet(path: Path, index: pl.DataFrame, arrays: dict[str, np.ndarray]) -> None:
    step = max(1, GROUP_BYTES // sum(array[0].nbytes for array in arrays.values()))

    def group(start: int) -> pa.Table:
        table = index.slice(start, step).to_arrow()
        for name, array in arrays.items():
            table = table.append_column(
                name, pa.FixedSizeListArray.from_arrays(array[start : start + step].ravel(), array.shape[1])
            )
        return table

    with pq.ParquetWriter(path, group(0).schema, compression="zstd") as writer:
        for start in range(0, index.height, step):
            writer.write_table(group(start))
