"""Reading a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from pydantic import TypeAdapter, ValidationError

from ..schemas.manifest import Manifest, ShardChecksums
from ..schemas.sites import Names, Numbers, Site, choose_layers, format_numbers, parse_names, stored_sites
from ..system.errors import DamageError, InputError, StoreError, require_choice
from .disk.folder import Folder
from .disk.layout import OMITTED, SHARDS, TOKENIZER
from .disk.shards import read_rows, shard_name
from .readout import READOUT, Readout

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from .stores import Store

KEY = ["example_id", "position"]


@dataclass(frozen=True)
class Activations:
    """`values` (n, width), and a line of `index` for each."""

    values: np.ndarray
    index: pl.DataFrame


class Run:
    """One model over one set of examples. Get one from `Store.run`."""

    def __init__(self, store: "Store", folder: Folder, manifest: Manifest) -> None:
        self.store, self.folder, self.manifest = store, folder, manifest
        self.name, self.id, self.width = manifest.name, manifest.id, manifest.model.width
        omitted = folder.sealed(OMITTED) if folder.path(OMITTED).exists() else {}
        self.layers = [layer for layer in manifest.settings.layers if layer not in omitted.get("layers", [])]
        self.has_readout = not omitted.get("readout") or folder.path(READOUT).exists()

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.manifest.layout.n_examples:,} examples, width {self.width}>"

    def activations(
        self, site: str, layer: int, *, at: Names | None = None, where: str | None = None
    ) -> Activations:
        """A site's values at some marks (by default at every stored token), by example and position."""
        self.choose_layers(layer)
        index = self.samples(at=at, where=where)
        return Activations(self.values(Site(site, layer), index), index)

    @cached_property
    def readout(self) -> Readout:
        """Call it on vectors (n, width) for the logits (n, vocabulary)."""
        self.require_readout()
        return Readout.from_bytes(self.manifest.readout, self.read(READOUT))

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        if self.manifest.is_toy:
            raise InputError(f"The run {self.name!r} is of a toy model, which has no tokens to decode.")
        return Tokenizer.from_buffer(self.read(TOKENIZER))

    @cached_property
    def examples(self) -> pl.DataFrame:
        return self._table("examples")

    @cached_property
    def tokens(self) -> pl.DataFrame:
        return self._table("tokens")

    @cached_property
    def marks(self) -> pl.DataFrame:
        return self._table("marks")

    def samples(self, *, at: Names | None = None, where: str | None = None) -> pl.DataFrame:
        """The `index` that `activations` would return."""
        names = parse_names(at)
        kept = self.manifest.settings.at
        if "mean" in names:
            if len(names) > 1:
                raise InputError("A mean is not a position: ask for `mean` apart from other marks.")
            if "mean" not in kept:
                raise InputError(f"The run {self.name!r} has no means. Extract it with --at mean.")
            nothing = pl.lit(None, pl.Int64)
            index = self.examples.select("example_id", position=nothing, row_id=nothing, mark=pl.lit("mean"))
        elif names and names != ["all"]:
            valid = self.marks["mark"].unique(maintain_order=True).to_list()
            for name in names:
                require_choice("mark", name, valid + ["mean"] * ("mean" in kept))
            index = self.marks.filter(pl.col("mark").is_in(names)).join(self.tokens, on=KEY, how="left")
        else:
            index = self.tokens.drop_nulls("row_id")
        index = index.join(self.examples, on="example_id", how="left").sort(KEY, maintain_order=True)
        if where is not None:
            index = index.filter(self.store.matches(index.with_columns(run=pl.lit(self.name)), where))
        if names != ["mean"] and (index["row_id"].null_count() or not self.manifest.layout.n_rows):
            raise InputError(
                f"The run {self.name!r} was extracted only at {', '.join(kept)}, and so lacks activations "
                f"at {', '.join(names) or 'tokens'}."
            )
        return index.select(*KEY, "row_id", pl.exclude(*KEY, "row_id"))

    def values(self, site: Site, index: pl.DataFrame) -> np.ndarray:
        """A site's values for the lines of an index from `samples`, in any order."""
        out = np.empty((index.height, self.width), np.float32)
        for lines, values in self.stream(site, index):
            out[lines] = values
        return out

    def stream(self, site: Site, index: pl.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`values` a part at a time: the lines of `index` that the part holds, and their values."""
        self.choose_layers(site.layer)
        group, rows = self.locate(index)
        for part, lines in self.parts(group, rows):
            yield lines, self.read_part(site, group, part, rows[lines])

    def locate(self, index: pl.DataFrame) -> tuple[str, np.ndarray]:
        """The Zarr group that holds the lines of an index, and their rows there."""
        means = "mark" in index.columns and (index["mark"] == "mean").any()
        return "means" if means else "activations", index["mean_row" if means else "row_id"].to_numpy()

    def parts(self, group: str, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each part that holds some of `rows`, with their places in it."""
        parts = rows // self.manifest.layout.shape(group)[1]
        order = np.argsort(parts, kind="stable")
        for lines in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1) if len(order) else []:
            yield int(parts[lines[0]]), lines

    def read_part(self, site: Site, group: str, part: int, rows: np.ndarray) -> np.ndarray:
        _, part_rows, chunk_rows = self.manifest.layout.shape(group)

        def read(stored: Site) -> np.ndarray:
            shard = self.read(shard_name(f"{group}/{stored}", part))
            return read_rows(shard, rows % part_rows, self.width, part_rows, chunk_rows)

        plus, minus = site.terms()
        return read(plus) if minus is None else read(plus) - read(minus)

    def choose_layers(self, layers: Numbers | None) -> list[int]:
        if len(self.layers) < len(self.manifest.settings.layers):
            chosen = choose_layers(layers, self.manifest.settings.layers)
            if layers is not None and (absent := format_numbers(set(chosen) - set(self.layers))):
                raise InputError(
                    f"This copy of {self.name!r} has layers {format_numbers(self.layers)} only. "
                    f"Fetch the others with `midstream pull` and --layers {absent}."
                )
        return choose_layers(layers, self.layers)

    def files(self, layers: list[int] | None = None, readout: bool | None = None) -> dict[str, str]:
        """The checksum of each file of the run for some layers; by default those that this copy holds."""
        arrays = set(map(str, stored_sites(self.layers if layers is None else layers)))
        files = self.manifest.files | self._shards
        if not (self.has_readout if readout is None else readout):
            files.pop(READOUT, None)
        return {
            name: sum_ for name, sum_ in files.items() if name.count("/") < 2 or name.split("/")[1] in arrays
        }

    def read(self, name: str) -> bytes:
        self.require_complete()
        checksum = self.manifest.files.get(name) or (name != SHARDS and self._shards.get(name))
        if not checksum:
            raise DamageError(f"The run {self.name!r} does not list {name}. {self.folder.cure}")
        try:
            return self.folder.read(name, checksum)
        except DamageError:
            self.require_id(self.id if self.folder.path().exists() else None)
            raise

    def require_readout(self) -> None:
        if not self.has_readout:
            raise StoreError(
                f"The run {self.name!r} was published without its readout, which is part of the model's "
                f"weights. Restore it from the model with: midstream restore {self.store} --run {self.name}"
            )

    def require_id(self, run_id: str | None) -> None:
        if run_id != self.id:
            raise StoreError(f"The run {self.name!r} was replaced or removed. Open it again.") from None

    def require_complete(self) -> None:
        if not self.manifest.complete:
            done = len(list(self.folder.path("parts").glob("[0-9]*.json")))
            raise StoreError(
                f"The run {self.name!r} is unfinished: {done} of {self.manifest.layout.n_parts} parts are "
                "done. Run the same `extract` or `pull` again to finish it."
            )

    @cached_property
    def _shards(self) -> dict[str, str]:
        try:
            return TypeAdapter(ShardChecksums).validate_json(self.read(SHARDS))
        except ValidationError:
            raise DamageError(
                f"{self.folder.path(SHARDS)} is not a list of shards. {self.folder.cure}"
            ) from None

    def _table(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(self.read(f"tables/{name}.parquet")).drop("run")
