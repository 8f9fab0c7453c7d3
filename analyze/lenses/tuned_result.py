"""A tuned lens, as a saved result."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...schemas.findings import Finding, Support
from ...store.runs import Run
from ...system.inputs import remark
from ..common.fitted_on import held_out, were_fitted_on
from ..common.overview import Overview, by_site
from .maps import LensMaps
from .translators import translate

if TYPE_CHECKING:
    import altair as alt

FORESIGHT = (
    "A tuned lens is trained to foresee the model's output. What it shows at a layer may be its own forecast from "
    "that layer, which the model has not yet made."
)


class TunedResult(LensMaps):
    kind = "tuned"
    title = "Tuning a lens"
    caption = (
        "How far each layer's distribution is from the model's output, on texts that the lens was not fitted on. "
        "Lower is nearer. " + FORESIGHT
    )
    order = 1
    shown = ("tuned_results",)
    name, command, limit = "tuned lens", "tune-lens", FORESIGHT

    def _apply(self, values: np.ndarray, array: np.ndarray) -> np.ndarray:
        return translate(values, array)

    def usable(self, run: Run, index: pl.DataFrame, scored: bool) -> pl.DataFrame:
        if scored:
            return held_out(run, index, self.saved[0].record, self._arrays)
        if were_fitted_on(run, index, self.saved[0].record, self._arrays).any():
            remark(
                f"This text is not held out from fitting {self.id}, which can repeat its output at any layer."
            )
        return index

    def _sentence(self) -> str:
        table = self.fitted_rows
        lower, shown = (table["gain"] > 0).sum(), (table["ci_low"] > 0).sum()
        return (
            f"On {table['n'][0]:,} held-out samples, the tuned lens is nearer to the model's output than the plain "
            f"one at {lower} of {table.height} sites, and the 95% interval shows that at {shown}. Its KL divergence "
            f"averages {table['kl'].mean():.3g} nats over them, against {table['plain_kl'].mean():.3g}. It is "
            "trained to foresee the output, so it does not show what a layer has already computed."
        )

    def conclude(self) -> Finding:
        table = self.fitted_rows
        return Finding(
            self._sentence(),
            Support.DESCRIBED,
            f"A lens trained to foresee the output comes nearer to it than the plain lens at "
            f"{(table['gain'] > 0).sum()} of {table.height} sites.",
            f"{table['kl'].mean():.2f}",
            f"nats is its mean KL divergence from the output on new texts, against {table['plain_kl'].mean():.2f}",
            measure="mean KL divergence from the output",
            estimate=table["kl"].to_numpy().mean(),
            control=table["plain_kl"].to_numpy().mean(),
            caveat=FORESIGHT,
        )

    def overview(self) -> Overview:
        table = self.table.drop("ci_low", "ci_high")  # that is of their difference
        return by_site("KL divergence from the output, in nats", table, {"kl": "tuned", "plain_kl": "plain"})

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ..common.drawing import BLUE, ORANGE, chart_of, colours, titled, tooltips, with_layer_axis

        frame, x = with_layer_axis(self.table)
        series = {"kl": "tuned", "plain_kl": "plain"}
        long = pl.concat(
            frame.select("x", "site", "layer", lens=pl.lit(name), value=column)
            for column, name in series.items()
        )
        ticks = [0, 0.5, 1, 2, 5, 10, 20, 50, 100, 200]
        chart = (
            chart_of(long)
            .mark_line(point=True)
            .encode(
                x,
                alt.Y(
                    "value:Q",
                    title="KL divergence from the output (nats)",
                    scale=alt.Scale(type="symlog"),
                    axis=alt.Axis(values=ticks, format="~g"),
                ),
                alt.Color("lens:N", title="Lens", scale=colours(list(series.values()), [BLUE, ORANGE])),
                tooltip=tooltips(long, "lens", "site", "layer", "value"),
            )
        )
        details = f"On {frame['n'][0]:,} held-out samples. The tuned lens is trained to foresee the output."
        return titled(chart.properties(width=560, height=280), "The tuned lens beside the plain one", details)
