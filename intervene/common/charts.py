"""A chart of scores by site, each beside its controls."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import PALETTE, chart_of, colours, titled, tooltips

Panel = tuple[str, pl.DataFrame, dict[str, str], str]
"""A title; lines with a site and a layer; the columns to draw, with their names; and the axis's title."""


def scores_by_site(panels: Sequence[Panel], title: str) -> Any:
    """The interval in `ci_low` and `ci_high` is that of a panel's first column."""
    charts = [titled(_panel(table, series, axis), name) for name, table, series, axis in panels]
    return titled(alt.vconcat(*charts).resolve_scale(color="independent"), title, "Bars are 95% intervals")


def _panel(table: pl.DataFrame, series: dict[str, str], axis: str) -> Any:
    several = table["site"].n_unique() > 1
    table = table.with_columns(
        place=pl.format("{} {}", "layer", "site") if several else pl.col("layer").cast(pl.String)
    )
    series = {column: name for column, name in series.items() if table[column].null_count() < table.height}
    long = pl.concat(
        table.select("place", series=pl.lit(name), value=column) for column, name in series.items()
    )
    x = alt.X(
        "place:N",
        title="Layer and site" if several else f"Layer ({table['site'][0]})",
        scale=alt.Scale(domain=table["place"].to_list()),
        axis=alt.Axis(labelAngle=-45 if several else 0, labelOverlap=True),
    )
    colour = alt.Color("series:N", title=None, scale=colours(list(series.values())))
    base = chart_of(long.reverse()).encode(x, alt.Y("value:Q", title=axis), colour)
    bars = chart_of(table.select("place", "ci_low", "ci_high")).mark_rule(color=PALETTE[0], strokeWidth=2)
    layers = [
        base.mark_line(strokeWidth=1),
        base.mark_circle(size=50, opacity=1).encode(tooltip=tooltips(long, *long.columns)),
        bars.encode(x, alt.Y("ci_low:Q", title=axis), alt.Y2("ci_high:Q")),
    ]
    return alt.layer(*layers).properties(width=420, height=220)
