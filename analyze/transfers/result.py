"""The result of `transfer`."""

from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from ...schemas.findings import Finding, Support
from ..common.result import Result
from ..common.samples import site_keys
from ..common.sentences import figure, scope
from ..probes.result import HEADLINES

if TYPE_CHECKING:
    import altair as alt

ACROSS = pl.col("train") != pl.col("test")
HEADLINE = pl.col("metric").is_in(list(HEADLINES))


class TransferResult(Result):
    kind = "transfer"
    title = "Transfer"
    caption = (
        "Each row is a probe that was trained on one set, at the site that did best within that set. Each column is "
        "a set that it is tested on. On the diagonal it is cross-validated. A score across sets means something only "
        "above chance, and above what the same probe does with no model."
    )
    order = 3
    about = "target"
    shown = ("transfer_results", "transfer_best")

    @property
    def best(self) -> pl.DataFrame:
        """A line for each cell: its headline metric, at the site that did best on its training samples."""
        return self["transfer_best"].filter(HEADLINE)

    @property
    def sets(self) -> str:
        return f"value of {self.params['across']}" if self.params["across"] else "run"

    def displays(self) -> list[pl.DataFrame]:
        return [super().displays()[1].filter(HEADLINE)]

    def _means(self) -> tuple[str, str, float | None]:
        """The mean score across sets and within them, and that of the inputs alone across them."""
        across, within = self.best.filter(ACROSS), self.best.filter(~ACROSS)
        scores = [figure(each.select(pl.mean("score")).item()) for each in (across, within)]
        return scores[0], scores[1], across.select(pl.mean("baseline")).item()

    def _above(self, column: str) -> tuple[int, int]:
        """How many cells across sets have their interval above a column, and how many there are."""
        cells = self.best.filter(ACROSS)
        return int((cells["ci_low"] > cells[column]).sum()), cells.height

    def _sentence(self) -> str:
        params, (across, within, baseline), (above, cells) = self.params, self._means(), self._above("chance")
        below = self.best.filter(ACROSS, pl.col("ci_high") < pl.col("chance")).height
        text = (
            f"A {params['kind']} probe for {params['target']} at {params['at']}{scope(params)}, trained on one "
            f"{self.sets} and tested on another{', each centred' if params['center'] else ''}, scores "
            f"{HEADLINES[self.best['metric'][0]]} {across} on average, against {within} within a set. The 95% interval "
            f"lies above chance in {above} of the {cells} cells across sets"
        )
        text += f", and below it in {below}." if below else "."
        return (
            text if baseline is None else f"{text} The inputs alone transfer with {baseline:z.2f} on average."
        )

    def conclude(self) -> Finding:
        """One cell among many can pass by luck, so it takes most of them."""
        (across, within, baseline), (above, cells) = self._means(), self._above("chance")
        found = partial(
            Finding,
            self._sentence(),
            measure=f"mean {self.best['metric'][0]} across sets",
            estimate=self.best.filter(ACROSS).select(pl.mean("score")).item(),
            control=self.best.select(pl.mean("chance")).item(),
        )
        start = f"A probe for `{self.params['target']}` that is trained on one {self.sets}"
        of = f"on another set, on average; within a set {within}; chance {self.best['chance'].mean():.2f}"
        if baseline is not None:
            of += f"; the inputs alone {baseline:z.2f}"
        if 2 * above <= cells:
            words = f"{start} is shown to work on another in only {above} of {cells} cases."
            return found(Support.NOT_SHOWN, words, across, of)
        words = f"{start} beats chance on " + (
            "all the others" if above == cells else f"another in {above} of {cells} cases"
        )
        if baseline is not None and 2 * self._above("baseline")[0] <= cells:
            return found(
                Support.NOT_SHOWN, f"{words}, but is mostly not shown to beat the inputs alone.", across, of
            )
        return found(Support.READ, f"{words}.", across, of)

    def lead_chart(self) -> "alt.TopLevelMixin":
        from .chart import heat_map

        return heat_map(self.best, self.summary["sets"], self.params)

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import transfer_chart

        table = self.table.filter(HEADLINE)
        if "head" in site_keys(table) or table["layer"].n_unique() == 1:
            return self.lead_chart()
        return transfer_chart(self.lead_chart(), table)
