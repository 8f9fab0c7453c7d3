"""A steering result: each edit's effect beside those of the random directions."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.overview import CHOSEN, Overview, form_for, renamed, sliced
from ...analyze.common.result import Result
from ...analyze.common.samples import by_column, slices
from ...analyze.common.sentences import LEVEL, figure, interval_text, named_site, p_text, span, with_interval
from ...analyze.common.statistics import can_pass, family_p_values, mean_interval, rank_p_value, relative
from ...schemas.findings import Finding, Support
from .given import direction_name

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
    version = 4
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

    def conclude(self) -> Finding:
        real, random = self.table.slice(self.summary["line"], 2).to_dicts()
        params, p_value, tried = self.params, self.summary["p_value"], self.table.height // 2
        text, others = f"Editing {named_site(params)}", f"{params['controls']} random directions"
        metric = self.summary["measure"]
        if real["strength"] is not None:
            text += f" at strength {real['strength']:g}"
        if params["by"]:
            text += f", where {params['by']} is {real[by_column(params['by'])]},"
        if real["effect"] is None:
            column, measure, number, of = (
                "changed",
                "share of answers changed",
                figure(real["changed"], ".0%"),
                f"of answers change, against {figure(random['changed'], '.0%')} with random directions",
            )
            text += f" changes {number} of answers; {others} change {figure(random['changed'], '.0%')} on average."
        else:
            column, measure, number = (
                "effect",
                f"change in {metric}",
                f"{real['effect']:+.2g}" if abs(real["effect"]) < 10 else f"{real['effect']:+.0f}",
            )
            of = f"is the {measure}{interval_text(real, '.2g')}"
            of += f"; random directions give {span(pl.Series([random['ci_low'], random['ci_high']]), '.2g')}"
            text += f" changes {metric} by {with_interval(real, 'effect', '.3g')}; "
            text += f"{others} by {random['ci_low']:.3g} to {random['ci_high']:.3g}."
        test = p_text(p_value) + f", allowing for the {tried} edits tried" * (tried > 1)
        best, limit = f", for the one of {tried} edits that stands out most" * (tried > 1), None
        if p_value <= LEVEL:
            support, claim = Support.EDITED, "changes the output more than random directions tend to"
            text += f" That is more than a random direction does ({test})."
        elif can_pass(params["controls"]):
            support, claim = Support.NOT_SHOWN, "is not shown to do more than a random direction"
            text += f" That is not distinguishable from a random direction ({test})."
        else:
            support, claim, limit = (
                Support.DESCRIBED,
                "was measured, with too few random directions for a test",
                "too few controls",
            )
            text += " That is too few directions for a test: it takes 19."
        along = f" along `{name}`" if (name := direction_name(params)) else ""
        figures = real[column], real["ci_low"], real["ci_high"], random[column], p_value
        headline = f"Editing layer {params['layer']}{along} {claim}."
        which = [f"strength {real['strength']:g}"] if real["strength"] is not None else []
        which += [f"{params['by']} {real[by_column(params['by'])]}"] if params["by"] else []
        caveat = f"That is for {' and '.join(which)}, which stands out most of the {tried} edits." * (
            tried > 1
        )
        caveat += " A test takes --controls 19." * bool(limit)
        rivals = round(real["p_value"] * (params["controls"] + 1)) - 1
        of += f"; {rivals} of the {params['controls']} did as much ({p_text(p_value)})" * (not limit)
        return Finding(text, support, headline, number, of, measure + best, *figures, limit, caveat.strip())

    def overview(self) -> Overview:
        real, random = (self.table.filter(edit=each) for each in ("steered", "random"))
        (real, names), form = sliced(real, self.params["by"]), form_for(real["effect"])
        ranges = [
            None if None in ends else span(pl.Series(ends), form)
            for ends in random["ci_low", "ci_high"].rows()
        ]
        rows = real.with_columns(
            (pl.int_range(pl.len()) == self.summary["line"] // 2).alias(CHOSEN),
            strength=pl.Series([None if each is None else f"{each:g}" for each in real["strength"]]),
            random=pl.Series(ranges),
        )
        names |= {"strength": "strength", "effect": "steered"}
        names["random"] = "random directions"
        if "changed" in real.columns:
            pairs = zip(real["changed"], random["changed"], strict=True)
            rows = rows.with_columns(
                changed=pl.Series(
                    f"{figure(own, '.0%')} (random {figure(other, '.0%')})" for own, other in pairs
                )
            )
            names["changed"] = "answers changed"
        title = f"Change in {self.summary['measure']}" if real["effect"].count() else "Each edit"
        return Overview(title, renamed(rows, names), form=form, ranked=False)

    def counts(self) -> str | None:
        return None if self.params["by"] else f"It edited {self.table['n'][0]:,} examples."

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import steer_chart

        return steer_chart(self.table, self.params, self.summary["measure"])


def summarise(outputs: pl.DataFrame, by: str | None) -> tuple[dict[str, pl.DataFrame], dict[str, Any]]:
    """`effect` is the mean change in the metric, or in a toy model's squared error.

    `outputs` has a `direction`, which is 0 for the real one, and a `_group`. The summary is of the line that
    stands out most.
    """
    col = pl.col
    if "after" in outputs.columns:
        means = {
            "changed": col("after") != col("before"),
            "correct_before": col("correct_before"),
            "correct_after": col("correct_after"),
        }
    else:
        means = {
            f"mse_{when}": (col(f"output_{when}") - col("expected")) ** 2 for when in ("before", "after")
        }
    outputs = outputs.with_columns(**means)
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
            mean, low, high = mean_interval(real["effect"].to_numpy(), real["_group"].to_numpy())
            own = {"effect": mean, "ci_low": low, "ci_high": high, "p_value": rank_p_value(sizes[-1])}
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
