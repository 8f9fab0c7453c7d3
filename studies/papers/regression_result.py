"""The regression study's result."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from ...analyze.common.overview import Overview, renamed
from ...analyze.common.result import Result
from ...analyze.common.sentences import figure
from ...schemas.findings import Finding, Support

if TYPE_CHECKING:
    import altair as alt

LEARNED = pl.col("mse") < 0.001


class RegressionResult(Result):
    kind = "regression"
    version = 5
    title = "The linear-regression study"
    shown = ("regression_models",)

    def displays(self) -> list[pl.DataFrame]:
        columns = ("depth", "width", "seed", "mse", "linear_r2", "quadratic_r2", "quadratic_site", "variance")
        return [
            self.table.select(*columns, pl.col("^(overwrite|difference)_(w|class)$"), pl.col("^align_score$"))
        ]

    def conclude(self) -> Finding | None:
        """Each model is saved alone, and says nothing of the grid."""
        return self.conclusions()["intervention"] if len(self.saved) > 1 else None

    def overview(self) -> Overview:
        names = {
            "depth": "layers",
            "width": "width",
            "seed": "seed",
            "mse": "MSE",
            "quadratic_r2": "probe's R²",
        }
        names |= {"overwrite_class": "overwriting w", "align_score": "learned subspace"}
        return Overview("Each model", renamed(self.table.sort("depth", "width", "seed"), names), form=".2g")

    def figures(self) -> dict[str, tuple[Any, str]]:
        """The paper's five figures by name, each with a caption."""
        return self._figures

    @cached_property
    def _figures(self) -> dict[str, tuple[Any, str]]:
        from .regression_charts import figures

        ratios = self["regression_ratios"] if self._of_this_version else None
        return figures(self.table, self["regression_curves"], self["regression_slopes"], ratios)

    def figure(self, name: str) -> Any:
        return self._figures[name][0]

    def conclusions(self) -> dict[str, Finding]:
        """Each under the name of its figure."""
        models, n = self.table, self.table.height

        def some(count: int) -> str:
            return "no model" if not count else "most models" if 2 * count > n else "some models"

        moved, holding = (
            models.filter(overwrite_class="succeeds").height,
            models.filter(pl.col("quadratic_r2") >= 0.5).height,
        )
        of = "models follow the new slope"
        if "align_score" in models.columns:
            halfway = (models["align_score"] >= 0.5).sum()
            of += f"; a subspace learned from another sequence moves it half the way or more in {halfway} of {n}"
        untrained, inputs = map(
            figure, models.select(pl.max("quadratic_untrained", "quadratic_baseline")).row(0)
        )
        found = {
            "intervention": _card(
                Support.EDITED if moved else Support.NOT_SHOWN,
                f"Overwriting the slope w inside the model sets it in {some(moved)}.",
                f"{moved} of {n}",
                of,
            ),
            "encoding": _card(
                Support.DESCRIBED,
                f"A probe reads half of the slope's variance or more in {some(holding)}.",
                f"{holding} of {n}",
                f"reach an R² of 0.5; untrained models reach at most {untrained}, and the inputs alone {inputs}",
            ),
        }
        if (good := models.filter(LEARNED).drop_nulls("tracking_r")).height:
            found["error"] = _card(
                Support.DESCRIBED,
                "This is how the probe's error and the model's go together, as the context grows.",
                figure(good.select(pl.median("tracking_r")).item()),
                f"is their median correlation, in the {good.height} models with an MSE under 0.001",
            )
        if 2 * (learned := self.learned) < n:
            caveat = (
                f"Only {learned} of the {n} models learned the task well, and these counts include the others."
                if learned
                else f"None of the {n} models learned the task well, so this says little of ones that do."
            )
            found = {name: replace(each, caveat=caveat) for name, each in found.items()}
        return found

    @property
    def learned(self) -> int:
        """How many models have an MSE under 0.001."""
        return self.table.filter(LEARNED).height

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        return alt.vconcat(*(chart for chart, _ in self.figures().values())).resolve_scale(
            color="independent"
        )


def _card(support: Support, headline: str, number: str, of: str) -> Finding:
    return Finding(f"{headline} {number} {of}.", support, headline, number, of)
