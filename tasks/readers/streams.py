"""Reading through the library `datasets`."""

import glob
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ...system.errors import InputError, MidstreamError, first_line, require_choice
from ...system.shelf import Shelf
from .records import SEEN, Reading, Records, from_frame, sample_keys
from .structures import read_object

STREAM_BATCH = 4096


def read_dataset(name: str, config: str | None, reading: Reading) -> Records:
    import datasets

    # By its bare name, a folder such as `text` or `csv` would be taken for one of the library's readers.
    whole = str(Path(name).resolve()) if Path(name).is_dir() else name
    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded: Any = datasets.load_from_disk(name)
        elif Path(name).is_dir() and glob.escape(whole) != whole:
            raise InputError(
                f"The library datasets takes the [, * or ? in {whole} for a pattern. Rename the folder, or give one "
                "of its files with --prompts."
            )
        else:
            loaded = datasets.load_dataset(whole, config, streaming=True)
        return read_loaded(loaded, reading)
    except MidstreamError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read the dataset {name}: {first_line(error)}") from error


def read_loaded(dataset: Any, reading: Reading) -> Records:
    """Read in batches, holding no more than the sample. It is the sample that `sample_table` would take."""
    split = reading.split
    if not isinstance(dataset, dict):
        split = dataset.split and str(dataset.split)
    elif split is None and len(dataset) > 1:
        raise InputError(
            f"The dataset has several splits. Choose one with --split: {', '.join(map(str, dataset))}."
        )
    else:
        require_choice("split", split or next(iter(dataset)), dataset)
        dataset = dataset[split or next(iter(dataset))]
    draw, frames, count = sample_keys(reading.seed), [], 0
    records = Records(pl.DataFrame(), "row", split=split)
    for frame in _batches(dataset, records):
        if reading.sample is None:
            frame = _shelve(frame, count, reading.long, records.shelved)
        frames.append(
            frame.with_columns(
                pl.Series("\0id", count + np.arange(frame.height)), pl.Series("\0key", draw(frame.height))
            )
        )
        count += frame.height
        if reading.sample is not None:
            frames = [pl.concat(frames, how="diagonal_relaxed").bottom_k(reading.sample, by="\0key")]
    if not frames:
        raise InputError("The dataset is empty.")
    kept = pl.concat(frames, how="diagonal_relaxed").sort("\0id")
    ids = kept["\0id"].to_numpy()
    return replace(
        records,
        frame=kept.drop("\0id", "\0key"),
        places=ids + 1,
        ids=ids,
        notes=list(dict.fromkeys(records.notes)),
    )


def _shelve(frame: pl.DataFrame, before: int, long: Sequence[str], shelves: dict[str, Shelf]) -> pl.DataFrame:
    """A batch without its long columns' text. `before` lines came before it."""
    if not before:
        texts = frame.select(pl.col(pl.String)).columns
        shelves |= {name: Shelf() for name in texts if name.lower() in long}
    for name, shelf in shelves.items():
        cells = frame[name].cast(pl.String).to_list() if name in frame else [None] * frame.height
        for cell in cells:
            shelf.append(pickle.dumps(cell))
        seen = cells[: max(SEEN - before, 0)]
        frame = frame.with_columns(pl.Series(name, seen + [None] * (len(cells) - len(seen)), pl.String))
    return frame


def _batches(dataset: Any, records: Records) -> Iterator[pl.DataFrame]:
    """A dataset with a transform gives what `dataset[i]` does, whatever the transform makes of a batch."""
    if getattr(dataset, "format", {}).get("type") != "custom":
        for batch in dataset.with_format("arrow").iter(STREAM_BATCH):
            yield from_frame(with_class_names(pl.DataFrame(batch), dataset.features), records)
        return
    for start in range(0, len(dataset), STREAM_BATCH):
        lines = range(start, min(start + STREAM_BATCH, len(dataset)))
        batch = read_object([dataset[line] for line in lines], Reading())
        if batch.problems:
            raise InputError(
                f"At row {start + min(batch.problems) + 1}, {batch.problems[min(batch.problems)]}."
            )
        records.nested |= batch.nested
        records.notes += batch.notes
        own = pl.DataFrame(dataset.with_format("arrow")[lines.start : lines.stop])
        stored, named = (from_frame(each, batch) for each in (own, with_class_names(own, dataset.features)))
        untouched = [
            name for name in stored.columns if name in batch.frame and stored[name].equals(batch.frame[name])
        ]
        yield batch.frame.with_columns(named[name] for name in untouched)


def with_class_names(frame: pl.DataFrame, features: Any) -> pl.DataFrame:
    """Each `ClassLabel`, or list of them, by its names. Any other number, such as −1, is a missing value."""

    def named(column: pl.Expr, feature: Any) -> pl.Expr | None:
        if names := getattr(feature, "names", None):
            return column.replace_strict(dict(enumerate(names)), default=None, return_dtype=pl.String)
        if not hasattr(feature, "feature") or (inner := named(pl.element(), feature.feature)) is None:
            return None
        return column.cast(pl.List(pl.Int64)).list.eval(inner)

    found = (named(pl.nth(place), (features or {}).get(name)) for place, name in enumerate(frame.columns))
    return frame.with_columns(each for each in found if each is not None)
