"""What erasing a label does to the model's answers, beside erasures of shuffled labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.samples import codes
from ...analyze.common.shuffling import donors
from ...analyze.common.statistics import mean_interval
from ...schemas.sites import Site
from ...store.runs import Run
from ..common.cases import draw
from ..common.metrics import Metric
from ..common.outputs import outputs
from ..common.pairs import pairs_of_samples
from ..common.sample_edits import SampleEdit
from .leace import Eraser, Leace

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MAX_ROWS = 20_000


class Erasing:
    """Erasers are fitted on `fitting`, and tried on a sample of the examples of `held_out`."""

    def __init__(
        self,
        run: Run,
        fitting: pl.DataFrame,
        held_out: pl.DataFrame,
        target: str,
        group: str,
        classes: bool,
        sample: int,
        seed: int,
    ) -> None:
        self.run, self.group, self.rng = run, group, np.random.default_rng([seed, 9])
        self.fitting = fitting[np.sort(self.rng.permutation(fitting.height)[:MAX_ROWS])]
        ids = draw(held_out["example_id"].unique().sort().to_list(), sample, seed)
        self.edited = held_out.filter(pl.col("example_id").is_in(ids))
        self.pairs = pairs_of_samples(run, self.edited, group)
        if classes:
            numbered = codes(self.fitting[target])
            self.labels = (numbered[:, None] == np.arange(numbered.max() + 1)).astype(float)
        else:
            numbers = self.fitting[target].cast(pl.Float64).to_numpy()[:, None]
            self.labels = numbers / (np.abs(numbers).max() or 1)

    def shuffles(self, count: int) -> np.ndarray:
        return donors(codes(self.fitting[self.group]), codes(self.fitting["example_id"]), count, self.rng)

    def erasers(self, site: Site, shuffles: Sequence[np.ndarray] | np.ndarray = ()) -> list[Eraser]:
        """The label's, and then one for each shuffle of it."""
        leace = Leace(self.run.values(site, self.fitting))
        return [leace.fit(labels) for labels in (self.labels, *(self.labels[lines] for lines in shuffles))]

    def effect(
        self, model: "Editor", site: Site, erasers: list[Eraser], metric: Metric
    ) -> tuple[dict[str, Any], np.ndarray]:
        """A row of `erase_results`, and the harm that each eraser does."""
        stored = self.run.values(site, self.edited)
        edits = [SampleEdit(site, self.edited, eraser.moves(stored)) for eraser in erasers]
        table = outputs(model, self.pairs, edits, metric, answered=[0])
        measure, harm = (
            f"{'rise' if metric.worse > 0 else 'fall'} in {metric.words}",
            metric.worse * pl.col("effect"),
        )
        if not self.run.kind.has_tokenizer:
            measure, harm = "rise in squared error", pl.col("effect")
        elif not table["effect"].count():
            measure, harm = "share of answers changed", (pl.col("after") != pl.col("before")).cast(pl.Float64)
        table = table.with_columns(harm=harm).drop_nulls("harm")
        harms = table.group_by("trial").agg(pl.mean("harm")).sort("trial")["harm"].to_numpy()
        real, norms = table.filter(trial=0), [edit.norms(stored).mean() for edit in edits]
        _, low, high = mean_interval(real["harm"].to_numpy(), real["_group"].to_numpy())
        row = {
            "measure": measure,
            "harm": harms[0],
            "ci_low": low,
            "ci_high": high,
            "control": harms[1:].mean(),
        }
        row |= {
            "p_value": None,
            "norm": norms[0],
            "control_norm": np.mean(norms[1:]),
            "n": real["example_id"].n_unique(),
        }
        return row | {
            name: real[name].mean() for name in ("correct_before", "correct_after") if name in real
        }, harms
