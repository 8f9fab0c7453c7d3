"""The regression study's result."""

from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.result import Result

if TYPE_CHECKING:
    import altair as alt


class RegressionResult(Result):
    kind = "regression"
    version = 3
    title = "The linear-regression study"
    shown = ("regression_models",)

    def displays(self) -> list[pl.DataFrame]:
        columns = ("depth", "width", "seed", "mse", "linear_r2", "quadratic_r2", "quadratic_site", "variance")
        return [
            self.table.select(*columns, pl.col("^(overwrite|difference)_(w|class)$"), pl.col("^align_score$"))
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
