"""A site's values for a run's samples: from the store, or from the model where that lacks the site."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ...store.runs import KEY, Run
from ...system.inputs import remark
from ..common.cases import draw

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MOST_READ = 500


class Streams:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._lines = pl.DataFrame()
        self._read: dict[Site, np.ndarray] = {}

    def fewer(self, index: pl.DataFrame, seed: int) -> pl.DataFrame:
        """As many of the samples as it is quick to put through the model."""
        ids = index["example_id"].unique().sort().to_list()
        if len(ids) > MOST_READ:
            remark(f"The run lacks this site, so the model gave it for {MOST_READ} of {len(ids):,} examples.")
        return index.filter(pl.col("example_id").is_in(draw(ids, MOST_READ, seed)))

    def read(self, editor: "Editor", sites: Sequence[Site], index: pl.DataFrame) -> None:
        """Take from the model those of `sites` that the run lacks."""
        if not (lacking := [site for site in sites if not self.run.has(site)]):
            return
        kind, self._lines = (
            self.run.kind,
            index.select(KEY).unique(maintain_order=True).with_row_index("_line"),
        )
        tokens = dict(
            self.run.lines_of("tokens", index["example_id"])
            .group_by("example_id")
            .agg(kind.input_column)
            .rows()
        )
        wanted = self._lines.group_by("example_id", maintain_order=True).agg("position", "_line")
        sequences = [np.array(tokens[each], kind.input_dtype) for each in wanted["example_id"]]
        found = editor.read_at(sequences, wanted["position"].to_list(), lacking)
        order = np.argsort(wanted["_line"].explode().to_numpy())
        self._read = {site: np.concatenate([each[site] for each in found])[order] for site in lacking}

    def values(self, site: Site, index: pl.DataFrame) -> np.ndarray:
        if site not in self._read:
            return self.run.values(site, index)
        return self._read[site][index.select(KEY).join(self._lines, on=KEY, maintain_order="left")["_line"]]

    def blocks(self, site: Site, index: pl.DataFrame) -> Iterable[np.ndarray]:
        """`values`, some lines at a time and in any order."""
        if site in self._read:
            return [self.values(site, index)]
        return (values for _, values in self.run.stream(site, index))

    def mean(self, site: Site, index: pl.DataFrame) -> np.ndarray:
        return (
            np.sum([values.sum(0, dtype=float) for values in self.blocks(site, index)], axis=0) / index.height
        )
