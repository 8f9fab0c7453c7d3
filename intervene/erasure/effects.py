"""What erasing a label does to the model's answers, beside erasures of shuffled labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.intervals import Jackknife
from ...analyze.common.samples import codes
from ...analyze.common.shuffling import donors
from ...schemas.sites import Site
from ...store.runs import Run
from ..cases import draw
from ..steering.changes import Change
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
        self, editor: "Editor", site: Site, erasers: list[Eraser]
    ) -> tuple[dict[str, Any], np.ndarray]:
        """A line of `erase_results`, and the harm that each eraser does."""
        from ..steering.trials import try_changes

        stored = self.run.values(site, self.edited)
        changes = [Change("add", eraser.moves(stored)) for eraser in erasers]
        outputs = try_changes(editor, self.edited, [(site, change) for change in changes], answered=range(2))
        measure, harm = _harm(outputs)
        groups = self.edited.unique("example_id").select("example_id", _group=self.group)
        outputs = (
            outputs.with_columns(harm=harm)
            .drop_nulls("harm")
            .join(groups, on="example_id", maintain_order="left")
        )
        harms = outputs.group_by("trial").agg(pl.mean("harm")).sort("trial")["harm"].to_numpy()
        own = outputs.filter(trial=0)
        jack, norms = Jackknife(codes(own["_group"])), [change.norms(stored).mean() for change in changes]
        line = {
            "measure": measure,
            "harm": harms[0],
            **jack.interval(jack.mean(own["harm"].to_numpy())),
            "control": harms[1:].mean(),
            "p_value": None,
            "norm": norms[0],
            "control_norm": np.mean(norms[1:]),
            "n": own["example_id"].n_unique(),
        }
        if "correct_after" in own.columns:
            line |= {name: own[name].mean() for name in ("correct_before", "correct_after")}
        return line, harms


def _harm(outputs: pl.DataFrame) -> tuple[str, pl.Expr]:
    if "output_after" in outputs.columns:
        after, before = (
            (pl.col(name) - pl.col("expected")) ** 2 for name in ("output_after", "output_before")
        )
        return "rise in squared error", after - before
    if outputs["logprob_after"].is_not_null().any():
        return "fall in the answer's log-probability", pl.col("logprob_before") - pl.col("logprob_after")
    return "share of answers changed", (pl.col("after") != pl.col("before")).cast(pl.Float64)
