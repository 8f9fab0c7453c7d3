"""UMAP panels, side by side."""

from typing import Any

import altair as alt
import polars as pl

from ...schemas.sites import site_of
from ..common.drawing import PALETTE, chart_of, titled, tooltips
from ..common.sentences import named_site

MAX_POINTS = 1500
MAX_PROMPT = 120
SHAPES = ["circle", "triangle-up", "square", "diamond", "cross"]


def umap_chart(points: pl.DataFrame, scores: pl.DataFrame, params: dict[str, Any]) -> Any:
    """Labels past the palette's length differ by shape as well, so that no colour has to be unsafe."""
    labels = points["label"].drop_nulls().unique().sort().to_list()
    encodings: list[Any] = []
    if points["amount"].null_count() < points.height:
        encodings.append(alt.Color("amount:Q", title=params["color"], scale=alt.Scale(scheme="viridis")))
    elif labels:
        shapes = [SHAPES[i // len(PALETTE) % len(SHAPES)] for i in range(len(labels))]
        encodings.append(
            alt.Color(
                "label:N",
                title=params["color"],
                scale=alt.Scale(domain=labels, range=PALETTE),
                legend=alt.Legend(symbolOpacity=1),
            )
        )
        encodings.append(
            alt.Shape("label:N", title=params["color"], scale=alt.Scale(domain=labels, range=shapes))
        )
    panels = []
    for line in scores.iter_rows(named=True):
        frame = points.filter(**site_of(line).columns)
        details = [f"{line['n_distinct']:,} distinct vectors"]
        if frame.height > MAX_POINTS:
            details[0] += f"; {MAX_POINTS:,} points drawn"
        if line["silhouette"] is not None:
            details.append(f"silhouette {line['silhouette']:z.2f} (shuffled {line['control']:z.2f})")
        frame = frame.sample(min(frame.height, MAX_POINTS), seed=0).sort(
            "count", descending=True, maintain_order=True
        )
        frame = frame.select(
            "label", "amount", "count", pl.col("x", "y").round(3), pl.col("prompt").str.slice(-MAX_PROMPT)
        )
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
