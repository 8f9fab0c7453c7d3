"""The result of `circuit`."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.overview import CHOSEN, Overview
from ...analyze.common.result import Result
from ...analyze.common.sentences import LEVEL, figure, interval_text, p_text, with_interval
from ...analyze.common.statistics import can_pass
from ...schemas.findings import Finding, Support
from ...schemas.graphs import Graph
from ...system.atomic import write_bytes
from ..common.metrics import KL
from ..common.seen import SEEN
from .mib import as_mib, require_json
from .pairs import CHOOSING, SCORING, TESTING
from .trials import FIRST, REFINED, REMOVED, TOLERANCE

if TYPE_CHECKING:
    import altair as alt

NAMED, STABLE, MOST_LISTED = 4, 0.9, 1000


class CircuitResult(Result):
    kind = "circuit"
    title = "Circuit"
    caption = (
        "An edge is one part's output as another part reads it. A circuit runs with all other edges carrying what they "
        "would on the corrupted prompt. Faithfulness is the share of the gap between the two prompts that it then "
        "gives. It is a share of a mean, so the KL divergence says better whether each output is the model's. Other "
        "circuits may do as well."
    )
    order = 5
    shown = ("circuit_results",)

    @cached_property
    def graph(self) -> Graph:
        return Graph(**self.summary["graph"])

    @cached_property
    def mask(self) -> np.ndarray:
        """For each of the graph's units, whether it is kept."""
        return self._units["kept"].to_numpy()

    @property
    def seen(self) -> np.ndarray:
        """A digest of each prompt that took part in choosing it."""
        return self.saved[0].arrays()[SEEN]

    @cached_property
    def _units(self) -> pl.DataFrame:
        return self["circuit_nodes" if self.graph.of_nodes else "circuit_edges"].drop("run", "analysis_id")

    @cached_property
    def kept(self) -> pl.DataFrame:
        """The circuit's edges, or its nodes, with the largest scores first."""
        kept = self._units.slice(self.graph.n_fixed).filter("kept").drop("kept")
        return kept.sort(pl.col("score").abs(), descending=True, maintain_order=True)

    @cached_property
    def sizes(self) -> pl.DataFrame:
        """`table`, with its count of edges or nodes as `size`."""
        return self.table.rename({"nodes" if self.graph.of_nodes else "edges": "size"})

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the JSON of the Mechanistic Interpretability Benchmark."""
        path, edges = require_json(path), None if self.graph.of_nodes else self._units
        described = as_mib(self.graph, self.summary["width"], self["circuit_nodes"], edges)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, json.dumps(described).encode())
        return path

    def conclude(self) -> Finding:
        row, rest = (
            self.sizes.row(by_predicate=each, named=True) for each in (pl.col("chosen"), _is(REMOVED))
        )
        tested, measure = self["circuit_pairs"].filter(part=TESTING), self.summary["measure"]
        subject = "Tested again, a saved" if self.params["circuit"] else "A"
        subject += f" circuit of {row['size']:,} of the model's {self.graph.n_free:,} {self.graph.units}"
        support, verdict, limit = self._test(row)
        text = f"{subject} has a faithfulness of {with_interval(row, 'faithfulness')} on {tested.height} "
        text += "held-out pairs"
        if self.params["metric"] != KL:
            clean, corrupted = tested["clean"].to_numpy().mean(), tested["corrupted"].to_numpy().mean()
            form = "z.2f" if abs(clean - corrupted) >= 0.1 else ".3g"
            text += (
                f": {measure} is {row['metric']:{form}} with it, {clean:{form}} with the whole model, and "
                f"{corrupted:{form}} on the corrupted prompts"
            )
        text += (
            f". Its KL divergence from the model is {row['kl']:.2g}, and that of the corrupted prompts "
            f"{self.summary['empty_kl']:.2g}. With it taken out, the faithfulness of the rest is "
            f"{with_interval(rest, 'faithfulness')}. {verdict}"
        )
        if self.summary.get("distance") is not None:
            text += f" The first estimate's circuit-model distance (CMD) is {self.summary['distance']:.3f}."
        ending = {
            Support.EDITED: ", and does better than random circuits",
            Support.NOT_SHOWN: ", and is not shown to do clearly better than random circuits",
        }
        of = f"is its faithfulness in {tested.height} held-out pairs{interval_text(row)}, by {measure}, where 1 is "
        of += "the whole model and 0 the corrupted prompt"
        if row["control"] is not None:
            of += f"; random circuits average {figure(row['control'])}"
            of += "" if limit else f" ({p_text(row['p_value'])})"
        explained = limit or (support is Support.NOT_SHOWN and row["p_value"] <= LEVEL)
        return Finding(
            " ".join([text, *self._about_units()]),
            support,
            f"{subject} {_extent(row)} the gap between clean and corrupted prompts{ending.get(support, '')}.",
            figure(row["faithfulness"]),
            f"{of}. With the circuit taken out, {figure(rest['faithfulness'])} is left",
            f"faithfulness, by {measure}",
            row["faithfulness"],
            row["ci_low"],
            row["ci_high"],
            row["control"],
            row["p_value"],
            limit,
            " ".join([*[verdict] * bool(explained), *self._about_units()]),
        )

    def _test(self, row: dict[str, Any]) -> tuple[Support, str, str | None]:
        """What the random circuits show, that in words, and why they can show nothing."""
        controls = self.params["controls"]
        if row["ci_low"] is None:
            text = (
                "In the held-out pairs the gap between the two prompts cannot be told from zero, so a share of it can "
                "be far off. Use more pairs, or ones that the model tells apart."
            )
            return Support.DESCRIBED, text, "no clear gap"
        if not controls:
            return Support.DESCRIBED, "No random circuit was tried.", "no controls"
        if not can_pass(controls):
            text = "Too few random circuits were tried for a test: it takes --controls 19."
            return Support.DESCRIBED, text, "too few controls"
        if (1 + (copies := self["circuit_null"]["same"].to_numpy().sum())) / (1 + controls) > LEVEL:
            text = f"There are too few other circuits for a test: {copies} of the {controls} random ones are this one."
            return Support.DESCRIBED, text, "too few other circuits"
        others = f"that of {controls} random circuits of its size ({p_text(row['p_value'])})"
        if row["p_value"] > LEVEL:
            return Support.NOT_SHOWN, f"Its faithfulness is not shown to be nearer to 1 than {others}.", None
        # Few of a random circuit's edges join up, so any that has a path can be ranked first by a hair.
        if max(abs(1 - row["ci_low"]), abs(1 - row["ci_high"])) > abs(1 - row["control"]) - TOLERANCE:
            text = f"Its faithfulness is nearer to 1 than {others}, but its interval is not nearer by {TOLERANCE}."
            return Support.NOT_SHOWN, text, None
        return Support.EDITED, f"Its faithfulness is nearer to 1 than {others}.", None

    def _about_units(self) -> list[str]:
        kept, graph = self.kept, self.graph
        if self.params["circuit"]:
            return [
                f"This is {self.params['circuit']}. The scores in its chart and tables were measured then."
            ]
        name = pl.col("node") if graph.of_nodes else pl.format("{} → {}", "source", "destination")
        largest = ", ".join(
            f"{name} ({score:+.3g})" for name, score in kept.select(name, "score").head(NAMED).rows()
        )
        stable = (kept["stability"] >= STABLE).sum()
        texts = [f"Its largest scores are {largest}."]
        if not self.params["edges"]:
            within = f"a faithfulness within {TOLERANCE} of 1"
            texts.append(f"Its size is the smallest tried that had {within} before the test.")
        if (refined := self.sizes.filter(_is(REFINED))).height:
            texts.append(
                f"Refining then replaced {(~kept['first']).sum():,} of the {graph.units}."
                if refined["chosen"][0]
                else "The refined circuit did not win on pairs set aside to compare them, so it is not kept."
            )
        texts.append(
            f"Of its {graph.units}, {stable:,} rank{'s' * (stable == 1)} in the top {kept.height:,} by score in at "
            f"least {STABLE:.0%} of resamples of the pairs."
        )
        if not graph.of_nodes and (idle := (~kept["connected"]).sum()):
            texts.append(
                f"{idle:,} lie{'s' * (idle == 1)} on no path from the embedding to the logits. The other "
                f"{kept.height - idle:,} give the same output, and are what is drawn, exported and ablated."
            )
        return texts

    def overview(self) -> Overview:
        names = {"size": "nodes" if self.graph.of_nodes else "edges", "kl": "KL", "control": "random"}
        rows = self.sizes.filter(~_is(FIRST) | (pl.col("size") < self.graph.n_free) | pl.col("chosen"))
        rows = rows.sort(_is(REMOVED), "size", maintain_order=True).select(
            pl.when("chosen").then(pl.format("{} (kept)", "circuit")).otherwise("circuit").alias("circuit"),
            *("size", "faithfulness", "ci_low", "ci_high", "control"),
            pl.col("kl").map_elements(lambda value: f"{value:.3f}", pl.String),
            pl.col("chosen").alias(CHOSEN),
        )
        title = "On the held-out pairs: faithfulness, beside that of random circuits, and KL divergence from the model"
        return Overview(title, rows.rename(names), "faithfulness", ranked=False)

    def displays(self) -> list[pl.DataFrame]:
        return [*super().displays(), self.kept]

    def details(self) -> list[pl.DataFrame]:
        return [*super().displays(), self.kept.head(MOST_LISTED)]

    def counts(self) -> str:
        scoring, choosing, testing = (
            self["circuit_pairs"].filter(part=each).height for each in (SCORING, CHOOSING, TESTING)
        )
        if not scoring:
            return f"It tested the saved circuit again, on {testing:,} pairs."
        return f"It found the circuit with {scoring + choosing:,} pairs, and tested it on {testing:,} others."

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import whole_chart

        return whole_chart(self.graph, self.sizes, self.lead_chart())

    def lead_chart(self) -> "alt.TopLevelMixin":
        from .chart import graph_chart

        return graph_chart(self.graph, self.kept, self["circuit_nodes"])


def _is(name: str) -> pl.Expr:
    return pl.col("circuit") == name


def _extent(row: dict[str, Any]) -> str:
    """How much of the gap a circuit gives, in words that its interval supports."""
    low, high = row["ci_low"], row["ci_high"]
    if low is None:
        return "gives an uncertain share of"
    if low >= 1 - TOLERANCE and high <= 1 + TOLERANCE and high >= 1 - TOLERANCE / 2:
        return "gives about all of"
    if low > 1:
        return "overshoots"
    if max(-low, high) < TOLERANCE:
        return "gives almost none of"
    if high < 0:
        return "works against"
    if low > 0.5:
        return "gives most or all of" if high >= 1 else "gives most of"
    return "gives part of" if low > 0 else "is not shown to give any of"
