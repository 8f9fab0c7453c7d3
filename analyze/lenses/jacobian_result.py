"""A Jacobian lens, as a saved result."""

from typing import TYPE_CHECKING

import numpy as np

from ...schemas.findings import Finding
from ..common.overview import Overview, by_site
from ..common.sentences import span
from .maps import LensMaps

if TYPE_CHECKING:
    import altair as alt

ON_AVERAGE = (
    "A Jacobian lens shows what a state would tend to make the model say, now or later, to first order and on average "
    "over other texts. The model need not go on to say it here."
)


class JacobianResult(LensMaps):
    kind = "jacobian"
    title = "Fitting a Jacobian lens"
    caption = "How far each layer's matrix is likely to be from that of many more such texts. " + ON_AVERAGE
    order = 1
    shown = ("jacobian_results",)
    name, command, limit = "Jacobian lens", "jacobian-lens", ON_AVERAGE

    def matrix(self, site: str, layer: int) -> np.ndarray:
        """(width, width): a row for each dimension of the last layer."""
        return self.translate(np.eye(len(next(iter(self._arrays.values()))), dtype=np.float32), site, layer).T

    def _apply(self, values: np.ndarray, array: np.ndarray) -> np.ndarray:
        return values @ array.T

    def conclude(self) -> Finding:
        table = self.fitted_rows
        text = (
            f"A Jacobian lens was fitted at {table.height} sites, on {table['n'][0]:,} "
            f"text{'s' * (table['n'][0] > 1)}."
        )
        if table["error"].count():
            text += (
                f" The standard error of a matrix is {span(table['error'], '.0%')} of its size; four "
                "times the texts halve that."
            )
        return Finding(text)

    def overview(self) -> Overview:
        return by_site(
            "Each matrix's standard error, as a share of its size",
            self.fitted_rows,
            {"error": "error"},
            ".0%",
        )

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ..common.drawing import BLUE, chart_of, titled, tooltips, with_layer_axis

        frame, x = with_layer_axis(self.fitted_rows.select("site", "layer", "error"))
        y = alt.Y("error:Q", title="Standard error, as a share of the matrix", axis=alt.Axis(format="%"))
        chart = (
            chart_of(frame)
            .mark_line(point=True, color=BLUE)
            .encode(x, y, tooltip=tooltips(frame, "site", "layer", "error"))
        )
        return titled(
            chart.properties(width=560, height=240),
            "How well the Jacobian lens is determined",
            f"From {self.table['n'][0]:,} texts",
        )
