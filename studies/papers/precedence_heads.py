"""Which heads of layer 0 bring an operator its order of evaluation."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze import probe
from ...analyze.common.overview import Overview
from ...analyze.common.result import Computed, Result, fingerprint
from ...analyze.common.sentences import figure, span
from ...schemas.findings import Finding, Support
from ...store import Run
from ...system.inputs import unrecorded
from ...system.terminal import hushed

if TYPE_CHECKING:
    import altair as alt

    from ...extract import LoadedModel

MARKS = "op1,op2"
MOST = 0.8
"""The sentence names the fewest heads that write this much of the gap."""


class OrderHeadsResult(Result):
    kind = "order_heads"
    title = "The heads that bring the order of evaluation"
    caption = (
        "Layer 0's attention writes one thing at an operator that is evaluated first, and another where it comes "
        "second. The bars split that gap among the heads, and add up to 1. They describe these prompts, and do not "
        "show that the model uses the gap. The accuracy is a probe's, on that head alone."
    )
    order = 2
    shown = ("order_heads_results",)

    @property
    def leading(self) -> pl.DataFrame:
        ranked = self.table.sort("share", descending=True, maintain_order=True)
        return ranked.head(int((ranked["share"].cum_sum() >= MOST).arg_max() or 0) + 1)

    def writers(self) -> str:
        named = ", ".join(f"0.{head} ({share:.0%})" for head, share in self.leading["head", "share"].rows())
        return (
            f"{self.leading.height} of {self.table.height} heads write {self.leading['share'].sum():.0%} of the gap "
            f"between first and second: {named}"
        )

    def control(self) -> str:
        scores = span(self.table["accuracy"], ".1%")
        return (
            f"a probe reads the order from any one head with {scores} accuracy, and from the tokens alone with "
            f"{figure(self.table['baseline'][0], '.1%')}"
        )

    def conclude(self) -> Finding:
        heads = ", ".join(f"0.{head}" for head in self.leading["head"])
        return Finding(
            f"In layer 0, on prompts with parentheses, {self.writers()}. For comparison, {self.control()}.",
            Support.DESCRIBED,
            f"Heads {heads} write most of what tells an operator, in layer 0, whether it comes first.",
            f"{self.leading['share'].sum():.0%}",
            f"of that difference is written by these {self.leading.height} of {self.table.height} heads",
        )

    def overview(self) -> Overview:
        rows = self.table.sort("share", descending=True, maintain_order=True)
        rows = rows.select("head", pl.col("share").alias("share of the gap"), "accuracy", "ci_low", "ci_high")
        return Overview("Each head of layer 0, and a probe on it alone", rows, "share of the gap", ".0%")

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ...analyze.common.drawing import BLUE, chart_of, titled, tooltips

        frame = self.table.select("head", "share", "accuracy", "ci_low", "ci_high")
        base = chart_of(frame).encode(
            alt.X("head:O", title="Head of layer 0", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
            tooltip=tooltips(frame, *frame.columns),
        )
        base = base.properties(width=min(28 * frame.height, 560), height=150)
        shares = base.mark_bar(color=BLUE).encode(alt.Y("share:Q", title="Share of the gap"))
        scale, axis = alt.Scale(domain=[0, 1]), "Probe's accuracy"
        scores = base.mark_point(color=BLUE, filled=True).encode(alt.Y("accuracy:Q", title=axis, scale=scale))
        bounds = base.mark_rule(color=BLUE).encode(alt.Y("ci_low:Q", title=axis), alt.Y2("ci_high:Q"))
        return titled(
            alt.vconcat(shares, scores + bounds),
            self.title,
            "At both operators of the prompts with parentheses; lines are 95% intervals",
        )


def order_heads(run: Run, model: "LoadedModel", where: str, options: dict[str, Any]) -> OrderHeadsResult:
    """`options` are those that `run` was extracted with. The heads go to a store of their own, which is not kept."""
    from ...extract import extract

    chosen = run.samples(at=MARKS, where=where)

    def compute() -> Computed:
        among = f"example_id in ({', '.join(map(str, chosen['example_id'].unique().sort()))})"
        with tempfile.TemporaryDirectory() as folder, hushed(), unrecorded():
            out = Path(folder, "heads.zarr")
            heads = extract(model, out=out, sites="z", layers=0, at=MARKS, predict=False, **options).run()
            scores = probe(heads, target="evaluated", at=MARKS, sites="z", where=among).table
            table = scores.filter(metric="accuracy").select(
                "head",
                pl.Series("share", gap_shares(heads, among)),
                pl.col("score").alias("accuracy"),
                *("ci_low", "ci_high", "p_value", "control", "baseline", "n"),
            )
        return Computed({"order_heads_results": table})

    key = fingerprint(chosen, "example_id", "position")
    return OrderHeadsResult.obtain(run, {"where": where}, key, compute, False)


def gap_shares(run: Run, where: str) -> np.ndarray:
    """Each head's part of the gap, along the whole gap. A gap is taken within one mark and one operator."""
    index = run.samples(at=MARKS, where=where).with_row_index("line")
    operator = pl.when(pl.col("mark") == "op1").then("operator1").otherwise("operator2")
    sides = [
        [side["line"].to_numpy() for side in part.partition_by("evaluated")]
        for _, part in index.group_by("mark", operator, maintain_order=True)
        if part["evaluated"].n_unique() == 2
    ]
    gaps = []
    for head in range(run.n_heads):
        values = run.activations("head_out", 0, head=head, at=MARKS, where=where).values.astype(float)
        gaps.append(np.ravel([values[one].mean(0) - values[other].mean(0) for one, other in sides]))
    whole = np.sum(gaps, 0)
    return np.array(gaps) @ whole / (whole @ whole)
