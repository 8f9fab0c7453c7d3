"""Reading a table in blocks, such as those of the library `datasets`."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ...system.errors import InputError, listed, require_choice
from ...system.shelf import Shelf
from .records import SEEN, Reading, Records, from_frame, sample_keys
from .structures import from_polars, read_object

STREAM_BATCH = 4096
ID, KEY, PLACE, PROBLEM = "\0id", "\0key", "\0place", "\0problem"


def choose_split(splits: Collection[Any], split: str | None) -> str:
    if split is None and len(splits) > 1:
        raise InputError(f"The dataset has several splits. Choose one with --split: {listed(splits)}.")
    require_choice("split", split or next(iter(splits)), splits)
    return split or next(iter(splits))


def read_loaded(dataset: Any, reading: Reading) -> Records:
    if isinstance(dataset, dict):
        split, dataset = reading.split, dataset[choose_split(dataset, reading.split)]
    else:
        split = dataset.split and str(dataset.split)
    return replace(gather(_blocks(dataset), reading), split=split)


def gather(blocks: Iterable[Records], reading: Reading) -> Records:
    """Hold no more than the sample, which is the one that `sample_table` would take, or else shelve the long text.

    Cells that have no types yet are all kept, since a column's type follows from all of them.
    """
    draw, frames, count, kinds = sample_keys(reading.seed), [], 0, {}
    records: Records | None = None
    for block in (each for each in blocks if each.frame.height):
        records = records or replace(block, nested=set(), padded=set(), notes=[], shelved={})
        records.nested |= block.nested
        records.padded |= block.padded
        records.notes += [note for note in block.notes if note not in records.notes]
        if block.decimal != records.decimal and not reading.decimal:
            raise InputError(
                "Some of its files have semicolons and some do not, so their numbers may have different decimal "
                "signs. Save them alike, or give --decimal."
            )
        frame, sampled = block.frame, reading.sample is not None and not records.untyped
        ids = count + np.arange(frame.height)
        if not sampled:
            frame = _shelve(frame, count, reading.long, records.shelved)
        for name, kind in frame.schema.items():
            kinds.setdefault(name, set()).update(
                [] if kind == pl.Null else ["number" if kind.is_numeric() else kind]
            )
        frames.append(
            frame.with_columns(
                pl.Series(ID, ids),
                pl.Series(KEY, draw(frame.height)),
                pl.Series(PLACE, ids + 1 if block.places is None else block.places),
                pl.Series(PROBLEM, list(map(block.problems.get, range(frame.height))), pl.String),
            )
        )
        count += frame.height
        if sampled:
            frames = [_joined(frames, kinds).bottom_k(reading.sample or 0, by=KEY)]
    if not records:
        raise InputError("The dataset is empty.")
    kept = _joined(frames, kinds).sort(ID)
    mixed = (
        f"The column {name!r} mixes types, so it is kept as text." for name in kinds if len(kinds[name]) > 1
    )
    return replace(
        records,
        frame=kept.drop(ID, KEY, PLACE, PROBLEM),
        places=kept[PLACE].to_numpy(),
        ids=kept[ID].to_numpy(),
        problems=dict(kept.select(PROBLEM).with_row_index().drop_nulls().rows()),
        notes=list(dict.fromkeys([*records.notes, *mixed])),
    )


def _joined(frames: list[pl.DataFrame], kinds: dict[str, set[Any]]) -> pl.DataFrame:
    """A column whose blocks have different kinds of values is text."""
    mixed = [name for name in kinds if len(kinds[name]) > 1]
    return pl.concat(
        [each.cast({name: pl.String for name in mixed if name in each.columns}) for each in frames],
        how="diagonal_relaxed",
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


def _blocks(dataset: Any) -> Iterator[Records]:
    """A dataset with a transform gives what `dataset[i]` does, whatever the transform makes of a batch."""
    if getattr(dataset, "format", {}).get("type") != "custom":
        for batch in dataset.with_format("arrow").iter(STREAM_BATCH):
            yield from_polars(with_class_names(pl.DataFrame(batch), dataset.features))
        return
    for start in range(0, len(dataset), STREAM_BATCH):
        lines = range(start, min(start + STREAM_BATCH, len(dataset)))
        batch = read_object([dataset[line] for line in lines], Reading())
        if batch.problems:
            raise InputError(
                f"At row {start + min(batch.problems) + 1}, {batch.problems[min(batch.problems)]}."
            )
        own = pl.DataFrame(dataset.with_format("arrow")[lines.start : lines.stop])
        stored, named = (from_frame(each, batch) for each in (own, with_class_names(own, dataset.features)))
        untouched = [
            name for name in stored.columns if name in batch.frame and stored[name].equals(batch.frame[name])
        ]
        yield replace(batch, frame=batch.frame.with_columns(named[name] for name in untouched), unit="row")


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
