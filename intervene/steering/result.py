"""A steering result: each edit's effect beside those of the random directions."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.conclusions import Conclusion, Support
from ...analyze.common.intervals import Jackknife, number
from ...analyze.common.p_values import family_p_values, rank_p_value, relative
from ...analyze.common.result import Result
from ...analyze.common.samples import by_column, codes, slices
from ...analyze.common.sentences import LEVEL, figure, named_site, p_text, with_interval

if TYPE_CHECKING:
    import altair as alt


class SteerResult(Result):
    kind = "steer"
    title = "Steering"
    caption = (
        "The edit's effect on the output, with its 95% interval. The grey bar spans 95% of the random "
        "directions' effects: only an effect beyond it belongs to the direction itself."
    )
    order = 6
    version = 3
    shown = ("steer_results",)

    def displays(self) -> list[pl.DataFrame]:
        outputs = self["steer_outputs"]
        if "after" not in outputs.columns:
            return super().displays()
        some = outputs.filter(pl.col("example_id").is_in(outputs["example_id"].unique().sort()[:3].implode()))
        return [
            *super().displays(),
            some.pivot("edit", index=["example_id", "prompt", "strength", "before"], values="after"),
        ]

    @property
    def measure(self) -> str:
        watched = "the right answer" if self.params["watch"] is None else f"“{self.params['watch']}”"
        return (
            "the squared error" if "mse_after" in self.table.columns else f"the log-probability of {watched}"
        )

    def sentence(self) -> str:
        own, random = self.table.slice(self.summary["line"], 2).to_dicts()
        params, p_value = self.params, self.summary["p_value"]
        text = f"Editing {named_site(params)}"
        if own["strength"] is not None:
            text += f" at strength {own['strength']:g}"
        if params["by"]:
            text += f", where {params['by']} is {own[by_column(params['by'])]},"
        if own["effect"] is None:
            text += f" changes {figure(own['changed'], '.0%')} of answers; "
            text += f"{params['controls']} random directions change {figure(random['changed'], '.0%')} on average."
        else:
            text += f" changes {self.measure} by {with_interval(own, 'effect', '.3g')}; "
            text += f"{params['controls']} random directions by {random['ci_low']:.3g} to {random['ci_high']:.3g}."
        family = f", allowing for the {self.table.height // 2} edits tried" if self.table.height > 2 else ""
        if p_value <= LEVEL:
            return f"{text} That is more than a random direction does ({p_text(p_value)}{family})."
        if 1 / (params["controls"] + 1) > LEVEL:
            return f"{text} That is too few directions for a test: it takes 19."
        return f"{text} That is not distinguishable from a random direction ({p_text(p_value)}{family})."

    def conclusion(self) -> Conclusion:
        own, params = self.table.row(self.summary["line"], named=True), self.params
        numbers = figure(own["changed"], ".0%") if own["effect"] is None else f"{own['effect']:+.3g}"
        of = "of answers change" if own["effect"] is None else f"is the change in {self.measure}"
        if self.table.height > 2:
            of += f", for the one of {self.table.height // 2} edits that stands out most"
        start = f"Editing layer {params['layer']}" + (
            f" along `{params['direction']}`" if params.get("direction") else ""
        )
        if self.summary["p_value"] <= LEVEL:
            return Conclusion(
                Support.EDITED, f"{start} changes the output more than a random direction.", numbers, of
            )
        return Conclusion(
            Support.NOT_SHOWN, f"{start} is not shown to do more than a random direction.", numbers, of
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import steer_chart

        return steer_chart(self.table, self.params)


def summarise(outputs: pl.DataFrame, by: str | None) -> tuple[dict[str, pl.DataFrame], dict[str, Any]]:
    """`effect` is the mean change in the watched answer's log-probability, or in a toy model's squared error.

    `outputs` has a `direction`, which is 0 for the real one, and a `_group`. The summary is of the line that
    stands out most.
    """
    col = pl.col
    if "after" in outputs.columns:
        effect = col("logprob_after") - col("logprob_before")
        means = {
            "changed": col("after") != col("before"),
            "correct_before": col("correct_before"),
            "correct_after": col("correct_after"),
        }
    else:
        means = {
            f"mse_{when}": (col(f"output_{when}") - col("expected")) ** 2 for when in ("before", "after")
        }
        effect = means["mse_after"] - means["mse_before"]
    outputs = outputs.with_columns(effect=effect, **means)
    lines, nulls, sizes = [], [], []
    for value, rows in slices(outputs, by and "_by"):
        for part in outputs[rows].partition_by("strength"):
            each = part.group_by("direction").agg(col("effect", *means).mean()).sort("direction")
            sizes.append(
                each["changed" if each["effect"].null_count() else "effect"].abs().fill_null(0).to_numpy()
            )
            key = ({by_column(by): value} if by else {}) | {"strength": part["strength"][0]}
            nulls += [key | line for line in each[1:].to_dicts()]

            real, random = part.filter(direction=0), each["effect"][1:]
            jack = Jackknife(codes(real["_group"]))
            scores = jack.mean(
                real["effect"].fill_null(0).to_numpy(), real["effect"].is_not_null().to_numpy()
            )
            own = {"effect": number(scores[0]), **jack.interval(scores), "p_value": rank_p_value(sizes[-1])}
            spread = {"ci_low": random.quantile(0.025, "lower"), "ci_high": random.quantile(0.975, "higher")}
            shared = {"norm": real["norm"][0], "n": real["example_id"].n_unique()}
            for edit, figures, directions in (
                ("steered", own, each[:1]),
                ("random", {"effect": random.mean(), **spread, "p_value": None}, each[1:]),
            ):
                lines.append(
                    key
                    | {"edit": edit}
                    | shared
                    | figures
                    | directions.select(col(*means).mean()).row(0, named=True)
                )
    floats = dict.fromkeys(("strength", "effect", *means), pl.Float64)
    bounds = dict.fromkeys(("ci_low", "ci_high", "p_value"), pl.Float64)
    tables = {
        "steer_results": pl.DataFrame(lines, schema_overrides=floats | bounds, infer_schema_length=None),
        "steer_null": pl.DataFrame(nulls, schema_overrides=floats, infer_schema_length=None),
    }
    standing = relative(np.array(sizes))
    return tables, {"line": 2 * int(standing[:, 0].argmax()), "p_value": min(family_p_values(standing))}
