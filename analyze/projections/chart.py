"""Panels of PCA or UMAP, side by side."""

from typing import Any

import altair as alt
import polars as pl

from ...schemas.sites import site_of
from ..common.drawing import PALETTE, chart_of, titled, tooltips
from ..common.samples import site_keys
from ..common.sentences import figure, last_words, named_site

MAX_POINTS = 1500
MAX_PROMPT = 120
SHAPES = ["circle", "triangle-up", "square", "diamond", "cross"]


def _colours(points: pl.DataFrame, title: str | None) -> list[Any]:
    """Labels past the palette's length differ by shape as well, so that no colour has to be unsafe."""
    if points["amount"].null_count() < points.height:
        return [alt.Color("amount:Q", title=title, scale=alt.Scale(scheme="viridis"))]
    labels = points["label"].drop_nulls().unique().sort()
    if (numbers := labels.cast(pl.Float64, strict=False)).null_count() == 0:
        labels = labels[numbers.arg_sort()]
    names = labels.to_list()
    if not names:
        return []
    shapes = [SHAPES[i // len(PALETTE) % len(SHAPES)] for i in range(len(names))]
    legend = alt.Legend(symbolOpacity=1)
    return [
        alt.Color("label:N", title=title, scale=alt.Scale(domain=names, range=PALETTE), legend=legend),
        alt.Shape("label:N", title=title, scale=alt.Scale(domain=names, range=shapes)),
    ]


def _some(points: pl.DataFrame, details: list[str]) -> pl.DataFrame:
    """As many as can be drawn, in a random order, so that no label lies on top of the others."""
    if points.height > MAX_POINTS:
        details[0] += f"; {MAX_POINTS:,} drawn"
    some = points.sample(min(points.height, MAX_POINTS), shuffle=True, seed=0)
    return some.with_columns(
        prompt=pl.Series([last_words(text or "", MAX_PROMPT) for text in some["prompt"]])
    )


def pca_chart(points: pl.DataFrame, table: pl.DataFrame, params: dict[str, Any], apart: bool) -> Any:
    panels, encodings = [], _colours(points, params["color"])
    for part in table.partition_by(site_keys(table)):
        line, shares = part.row(0, named=True), [*part["explained"], None]
        details = [f"{line['n']:,} samples"]
        if shares[0] is None:
            details.append("they are all one vector")
        frame = _some(points.filter(**site_of(line).columns), details)
        frame = frame.select("label", "amount", "prompt", pl.col("^pc[12]$").round_sig_figs(4))
        titles = [f"PC {k + 1} ({figure(shares[k], '.1%')} of the variance)" for k in range(2)]
        scale = alt.Scale(zero=False, padding=8)
        panel = (
            chart_of(frame)
            .mark_point(filled=True, opacity=0.7, size=22)
            .encode(
                alt.X("pc1:Q", title=titles[0], scale=scale, axis=alt.Axis(grid=False, tickCount=4)),
                alt.Y("pc2:Q", title=titles[1], scale=scale, axis=alt.Axis(grid=False, tickCount=4)),
                *encodings,
                tooltip=tooltips(frame, "prompt", "label"),
            )
        )
        panels.append(titled(panel.properties(width=240, height=240), named_site(line), details))
    details = [f"Where {params['where']}"] if params["where"] else []
    if apart:
        source = f"the run {params['fit_run']}" if params["fit_run"] else "the samples"
        details.append(
            f"Fitted on {source}" + (f" where {params['fit_where']}" if params["fit_where"] else "")
        )
    return titled(alt.concat(*panels, columns=3), f"Principal components at {params['at']}", details)


def umap_chart(points: pl.DataFrame, scores: pl.DataFrame, params: dict[str, Any]) -> Any:
    panels, encodings = [], _colours(points, params["color"])
    for line in scores.iter_rows(named=True):
        details = [f"{line['n_distinct']:,} distinct vectors"]
        frame = _some(points.filter(**site_of(line).columns), details)
        if line["silhouette"] is not None:
            details.append(f"silhouette {line['silhouette']:z.2f} (shuffled {line['control']:z.2f})")
        frame = frame.sort("count", descending=True, maintain_order=True)
        frame = frame.select("label", "amount", "count", pl.col("x", "y").round(3), "prompt")
        name, scale = line["method"].upper(), alt.Scale(zero=False, padding=14)
        axis = alt.Axis(labels=False, ticks=False, grid=False)
        panel = (
            chart_of(frame)
            .mark_point(filled=True, opacity=0.7)
            .encode(
                alt.X("x:Q", title=f"{name} 1", scale=scale, axis=axis),
                alt.Y("y:Q", title=f"{name} 2", scale=scale, axis=axis),
                alt.Size(
                    "count:Q",
                    scale=alt.Scale(type="sqrt", range=[14, 420 if points["count"].max() != 1 else 14]),
                    legend=None,
                ),
                *encodings,
                tooltip=tooltips(frame, "prompt", "label", "count"),
            )
        )
        panels.append(titled(panel.properties(width=240, height=240), named_site(line), details))
    chart = alt.concat(*panels, columns=3)
    return titled(
        chart,
        f"Activations at {params['at']}",
        "A point's size shows how many samples share it. Silhouettes are computed before embedding.",
    )
