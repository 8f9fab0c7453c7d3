"""The result of `align`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.overview import Overview, by_site
from ...analyze.common.result import Result
from ...analyze.common.sentences import figure, interval_text, named_site, scope, with_interval
from ...analyze.common.subspaces import Subspaces
from ...schemas.findings import Finding, Support
from ...schemas.sites import Site
from ..counterfactuals.scoring import MARGIN

if TYPE_CHECKING:
    import altair as alt

CONTROLS = {"control": "a random subspace", "decoy": "a decoy", "untrained": "an untrained model"}


class AlignResult(Result):
    kind = "align"
    title = "Alignment"
    caption = (
        "How near the model comes to the counterfactual answer when a learned subspace is taken from a donor, on "
        "groups that it was not learned on. A high score shows that the subspace carries the label or whatever "
        "determines it, and not that the model uses the label itself."
    )
    order = 7
    about = "target"
    version = 2
    shown = ("align_results",)

    def basis(self, site: str, layer: int, *, rank: int | None = None, mark: str | None = None) -> np.ndarray:
        """(width, rank), with orthonormal columns. The rank and the mark are needed if there are several."""
        return Subspaces(self.saved[0], rank).basis(Site(site, layer), mark)

    def conclude(self) -> Finding:
        row, target = self.table.row(by_predicate=pl.col("chosen"), named=True), self.params["target"]
        controls = {name: row[column] for column, name in CONTROLS.items() if row[column] is not None}
        how = ", which did best in training," if self.table.height > 1 else ""
        verb = "makes the counterfactual lead" if "leads" in row["metric"] else "gives the counterfactual"
        score = (
            f"makes progress of {with_interval(row)} toward the counterfactual"
            if row["metric"] == "progress"
            else f"{verb} in a share of {with_interval(row)}"
        )
        text = (
            f"A subspace of rank {row['rank']} for {target} at {self.params['at']}{scope(self.params)}, in "
            f"{named_site(row)}{how} {score} on held-out groups; "
            + ", ".join(f"{name} {figure(value)}" for name, value in controls.items())
        )
        highest = max(self.summary["chance"], *controls.values())
        if carries := row["ci_low"] is not None and row["ci_low"] > highest + MARGIN:
            text += f". So it carries {target}, or what determines it."
            headline = f"A subspace of rank {row['rank']} in layer {row['layer']} carries `{target}`"
            headline += ", or what determines it."
        else:
            text += f". That does not show that it carries {target}."
            headline = f"No learned subspace is shown to carry `{target}`."
        return Finding(
            text,
            Support.EDITED if carries else Support.NOT_SHOWN,
            headline,
            figure(row["score"]),
            f"is its score on held-out groups{interval_text(row)}, against "
            + ", ".join(f"{figure(value)} for {name}" for name, value in controls.items())
            + f" and {self.summary['chance']:.2f} by chance",
            *(row[name] for name in ("metric", "score", "ci_low", "ci_high", "control")),
            caveat="That does not show that the model uses the label itself: `evidence` tests that."
            * carries,
        )

    def overview(self) -> Overview:
        names = {"score": "learned"} | CONTROLS | {"whole": "the whole site"}
        chosen = self.table.row(by_predicate=pl.col("chosen"), named=True)
        return by_site(chosen["metric"].capitalize(), self.table, names, chosen=chosen)

    def chart(self) -> "alt.TopLevelMixin":
        from ..common.charts import scores_by_site

        series: dict[str, Any] = {
            "score": "learned",
            "complement": "its complement",
            "whole": "the whole site",
        }
        panels = {
            f"Rank {rank}": part for (rank,), part in self.table.partition_by("rank", as_dict=True).items()
        }
        return scores_by_site(
            [
                (name, part, series | CONTROLS, part["metric"][0].capitalize())
                for name, part in panels.items()
            ],
            f"Interchanging {self.params['target']} at {self.params['at']}",
        )
