"""The result of `transfer`."""

from functools import cached_property
from typing import TYPE_CHECKING

import polars as pl

from ...schemas.findings import Finding, Support
from ..common.overview import MOST_COLUMNS, Overview
from ..common.result import Result
from ..common.samples import site_keys
from ..common.sentences import capitalised, figure, scope, span
from ..probes.findings import HEADLINES, NAMES
from ..probes.result import HEADLINE
from ..probes.thresholds import INVERTED, SHIFTED, misreading

if TYPE_CHECKING:
    import altair as alt

ACROSS = pl.col("train") != pl.col("test")
MEANINGS = {
    INVERTED: "is inverted, and reads the label backwards",
    SHIFTED: "still ranks the samples above chance, but its threshold has moved",
}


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

    @cached_property
    def best(self) -> pl.DataFrame:
        """A line for each cell: its headline metric, at the site that did best on its training samples."""
        return self["transfer_best"].filter(HEADLINE)

    @property
    def sets(self) -> str:
        return f"value of `{self.params['across']}`" if self.params["across"] else "run"

    def displays(self) -> list[pl.DataFrame]:
        return [super().displays()[1].filter(HEADLINE)]

    @cached_property
    def cells(self) -> pl.DataFrame:
        """`best`, with each cell's `auroc`; and for two classes, whether the probe is `misread` across sets."""
        areas = {
            (row["train"], row["test"]): row
            for row in self["transfer_best"].filter(metric="auroc").to_dicts()
        }
        two, rows = self.best.select(pl.min("chance")).item() == 0.5, self.best.to_dicts()
        own = [areas.get((row["train"], row["test"])) for row in rows]
        misread = [
            misreading(row["score"], area) if two and row["train"] != row["test"] else None
            for row, area in zip(rows, own, strict=True)
        ]
        return self.best.with_columns(
            auroc=pl.Series([each and each["score"] for each in own], dtype=pl.Float64),
            misread=pl.Series(misread, dtype=pl.String),
        )

    def _misread(self) -> list[str]:
        """A sentence for each way in which the scores mislead."""
        said = []
        for way, meaning in MEANINGS.items():
            if (cells := self.cells.filter(misread=way)).height:
                one = cells.sort((pl.col("auroc") - pl.col("score")).abs(), descending=True).row(
                    0, named=True
                )
                others = f" In all {cells.height} such cases it is {span(cells['auroc'])}." * (
                    cells.height > 1
                )
                said.append(
                    f"From {one['train']!r} to {one['test']!r} the probe {meaning}: it scores {one['score']:.2f}, "
                    f"but its AUROC is {one['auroc']:.2f}.{others}"
                )
        return said

    def conclude(self) -> Finding:
        """One cell among many can pass by luck, so it takes most of them."""
        params, cells, metric = self.params, self.cells.filter(ACROSS), self.best["metric"][0]
        mean, chance, baseline = cells.select(pl.mean("score", "chance", "baseline")).row(0)
        within = figure(self.best.filter(~ACROSS).select(pl.mean("score")).item())
        above, below, beating = cells.select(
            above=(pl.col("ci_low") > pl.col("chance")).sum(),
            below=(pl.col("ci_high") < pl.col("chance")).sum(),
            beating=(pl.col("ci_low") > pl.col("baseline")).sum(),
        ).row(0)
        sentence = (
            f"A {params['kind']} probe for {params['target']} at {params['at']}{scope(params)}, trained on one "
            f"{self.sets.replace('`', '')} and tested on another{', each centred' if params['center'] else ''}, scores "
            f"{HEADLINES[metric]} {figure(mean)} on average, against {within} within a set. The 95% interval "
            f"lies above chance in {above} of the {cells.height} cells across sets"
        )
        sentence += f", and below it in {below}." if below else "."
        sentence += "" if baseline is None else f" The inputs alone transfer with {baseline:z.2f} on average."
        caveats = self._misread()
        high = pl.col("score") >= (1 + pl.col("chance")) / 2
        if wide := cells.filter(high, pl.col("ci_low") <= pl.col("chance")).height:
            caveats.append(
                f"{wide} of the cases score high, but on so few samples that the interval reaches chance."
            )
        if metric == "r2" and below and not params["center"]:
            caveats.append(
                "An R² under 0 can come from a shift between the sets alone. --center takes that out."
            )

        passed = 2 * above > cells.height
        claim = f"is shown to beat chance on another in {above} of {cells.height} cases"
        if passed and baseline is not None and 2 * beating <= cells.height:
            passed, claim = False, f"{claim}, but mostly not to beat the inputs alone"
        if count := cells.filter(misread=INVERTED).height:
            claim += f"; in {count} it is inverted"
        if count := cells.filter(misread=SHIFTED).height:
            claim += f"; in {count} it still ranks the samples, but its threshold has moved"
        sets = self.sets + ", each centred" * params["center"]
        headline = f"Trained on one {sets}, a probe for `{params['target']}` {claim}."
        of = f"is its mean {NAMES[metric]} on another set"
        if " to " in span(cells["score"]):
            of += f" (from {span(cells['score'])})"
        of += f", against {within} within a set; chance is {chance:.2f}"
        if baseline is not None:
            of += f", and the inputs alone give {baseline:z.2f}"
        return Finding(
            " ".join([sentence, *caveats]),
            Support.READ if passed else Support.NOT_SHOWN,
            headline,
            figure(mean),
            of,
            f"mean {metric} across sets",
            mean,
            control=chance,
            caveat=" ".join(caveats),
        )

    def overview(self) -> Overview:
        """The map itself."""
        sets = self.summary["sets"][:MOST_COLUMNS]
        text = {
            (row["train"], row["test"]): f"{figure(row['score'])} {row['misread'] or ''}".strip()
            for row in self.cells.to_dicts()
        }
        columns = {f"on {test}": [text[train, test] for train in self.summary["sets"]] for test in sets}
        some = f" (the first {len(sets)})" * (len(sets) < len(self.summary["sets"]))
        title = f"{capitalised(NAMES[self.best['metric'][0]])} on each {self.sets.replace('`', '')}{some}"
        return Overview(title, pl.DataFrame({"trained on": self.summary["sets"]} | columns))

    def lead_chart(self) -> "alt.TopLevelMixin":
        from .chart import heat_map

        return heat_map(self.cells, self.summary["sets"], self.params)

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import transfer_chart

        table = self.table.filter(HEADLINE)
        if "head" in site_keys(table) or table["layer"].n_unique() == 1:
            return self.lead_chart()
        return transfer_chart(self.lead_chart(), table)
