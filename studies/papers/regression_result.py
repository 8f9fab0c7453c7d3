"""The regression study's result, and the rule that classes each model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.result import Result

if TYPE_CHECKING:
    import altair as alt

NEW_W = 0.5
ZERO_MSE = (0.75**2 / 3) ** 2
"""The error of always predicting zero."""
CLASSES = ["succeeds", "partial", "partial, sign lost", "fails", "edit destructive"]
RULE = (
    "Progress is the share by which the edit cuts the median distance of ŵ from 0.5. A model whose error is over "
    "half that of predicting zero fails. Otherwise the edit is destructive if writing the true w takes the error "
    "over halfway to that of predicting zero. Otherwise it succeeds with progress of 0.8; is partial with the sign "
    "lost if |ŵ| makes progress of 0.5 while a quarter of ŵ stay negative; is partial with progress of 0.25; or fails."
)


def classify(slopes: pl.DataFrame, mse: float, true_w_mse: float | None) -> str:
    """`RULE`, given each sequence's slope before and after the edit."""
    before, after = slopes["w_before"].to_numpy(), slopes["w_after"].to_numpy()

    def progress(before: np.ndarray, after: np.ndarray) -> float:
        return float(1 - np.median(np.abs(after - NEW_W)) / np.median(np.abs(before - NEW_W)))

    if mse > ZERO_MSE / 2:
        return "fails"
    if true_w_mse is not None and true_w_mse > (mse + ZERO_MSE) / 2:
        return "edit destructive"
    if progress(before, after) >= 0.8:
        return "succeeds"
    if progress(np.abs(before), np.abs(after)) >= 0.5 and np.mean(after < 0) >= 0.25:
        return "partial, sign lost"
    return "partial" if progress(before, after) >= 0.25 else "fails"


class RegressionResult(Result):
    kind = "regression"
    shown = ("regression_models",)

    def displays(self) -> list[pl.DataFrame]:
        columns = ("depth", "width", "seed", "mse", "linear_r2", "quadratic_r2", "quadratic_site", "variance")
        return [
            self.table.select(*columns, "overwrite_w", "overwrite_class", "difference_w", "difference_class")
        ]

    def figures(self) -> dict[str, tuple[Any, str]]:
        """The paper's five figures by name, each with a caption."""
        from .regression_charts import figures

        return figures(self.table, self["regression_curves"], self["regression_slopes"])

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        return alt.vconcat(*(chart for chart, _ in self.figures().values())).resolve_scale(
            color="independent"
        )
