"""The swap's charts: the curves against k, the controls, and influence by dimension."""

from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import BLUE, GREEN, GREY, ORANGE, PINK, chart_of, colours, titled, tooltips
from ...analyze.common.sentences import last_words

MAX_PROMPTS = 4
SIZE = {"width": 300, "height": 190}


def swap_chart(
    results: pl.DataFrame, curves: pl.DataFrame, influence: pl.DataFrame, params: dict[str, Any]
) -> Any:
    rows = []
    for line in results.filter(search="influence").head(MAX_PROMPTS).iter_rows(named=True):
        own = {"example_id": line["example_id"]}
        measure = "Logit" if line["measure"] == "logit" else "Log-probability"
        panels = (
            _curves(curves.filter(**own), line, measure),
            _controls(curves.filter(**own), measure),
            _influence(influence.filter(**own), measure),
        )
        outcome = (
            "is never the answer"
            if line["least_k"] is None
            else f"is first the answer at k = {line['least_k']}"
        )
        row = alt.hconcat(*panels).resolve_scale(color="independent", strokeDash="independent")
        rows.append(titled(row, f"{last_words(line['prompt'], 60)!r}: {line['goal']} {outcome}"))
    if results["example_id"].n_unique() > 1:
        rows.append(_spread(results))
    subtitle = f"{params['site']} of layer {params['layer']}, between {params['at'].replace(',', ' and ')}"
    return titled(alt.vconcat(*rows).resolve_scale(color="independent"), "Partial embedding swap", subtitle)


def _k_axis(largest: Any, field: str = "k", title: str = "Dimensions swapped, k") -> alt.X:
    ticks = [0, *(4**power for power in range(10) if 4**power <= largest)]
    return alt.X(
        f"{field}:Q", title=title, scale=alt.Scale(type="symlog", nice=False), axis=alt.Axis(values=ticks)
    )


def _legend() -> alt.Legend:
    return alt.Legend(orient="bottom", columns=2, labelLimit=170)


def _curves(curves: pl.DataFrame, line: dict[str, Any], measure: str) -> Any:
    names = {
        "target": f"target {line['goal']}",
        "answer": f"true answer {line['answer']}",
        "exchanged": f"marks exchanged {line['exchanged']}",
        "top": "top token",
    }
    own = curves.filter(search="influence")
    long = pl.concat(
        own.select("k", "top_token", series=pl.lit(name), value=column) for column, name in names.items()
    )
    return (
        chart_of(long.drop_nulls("value"))
        .mark_line()
        .encode(
            _k_axis(own["k"].max()),
            alt.Y("value:Q", title=measure, scale=alt.Scale(zero=False)),
            alt.Color(
                "series:N",
                title=None,
                scale=colours(list(names.values()), [ORANGE, BLUE, GREEN, "#000000"]),
                legend=_legend(),
            ),
            strokeDash=alt.condition("datum.series == 'top token'", alt.value([2, 3]), alt.value([1, 0])),
            tooltip=tooltips(long, *long.columns),
        )
        .properties(**SIZE)
    )


def _controls(curves: pl.DataFrame, measure: str) -> Any:
    frame = curves.select("k", "search", "repeat", "goal", gap=pl.col("target") - pl.col("top"))
    return (
        chart_of(frame)
        .mark_line(strokeWidth=1.5)
        .encode(
            _k_axis(frame["k"].max()),
            alt.Y("gap:Q", title=f"{measure} of the goal, less the top token's"),
            alt.Color(
                "search:N",
                title=None,
                scale=colours(["influence", "random order", "decoy"], [ORANGE, GREY, PINK]),
                legend=_legend(),
            ),
            detail="repeat:N",
            tooltip=tooltips(frame, *frame.columns),
        )
        .properties(**SIZE)
    )


def _influence(influence: pl.DataFrame, measure: str) -> Any:
    frame = influence.select("dimension", "rank", pl.col("influence").round(6))
    return (
        chart_of(frame)
        .mark_circle(size=10, color=BLUE, opacity=0.7)
        .encode(
            alt.X("dimension:Q", title="Dimension", scale=alt.Scale(nice=False)),
            alt.Y("influence:Q", title=f"Change in the target's {measure.lower()}"),
            tooltip=tooltips(frame, *frame.columns),
        )
        .properties(**SIZE)
    )


def _spread(results: pl.DataFrame) -> Any:
    reached = pl.col("least_k").is_not_null().sum().over("search")
    frame = results.with_columns(
        line=pl.format("{} ({} of {} reached)", "search", reached, pl.len().over("search"))
    )
    frame = frame.select("line", "prompt", "goal", "least_k")
    return (
        chart_of(frame.drop_nulls("least_k"))
        .mark_circle(size=60, color=BLUE, opacity=0.6)
        .encode(
            _k_axis(frame["least_k"].max() or 1, "least_k", "Least k, over all prompts"),
            alt.Y(
                "line:N",
                title="Search",
                scale=alt.Scale(domain=frame["line"].unique(maintain_order=True).to_list()),
            ),
            tooltip=tooltips(frame, "prompt", "goal", "least_k"),
        )
        .properties(width=500)
    )
