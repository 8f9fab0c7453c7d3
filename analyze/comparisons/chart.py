"""CKA between all pairs of layers, beside that of the matching ones."""

from typing import Any

import altair as alt
import polars as pl

from ..common.drawing import chart_of, colours, titled, tooltips

TIPS = ("site", "layer", "other_site", "other_layer", "cka", "ci_low", "ci_high")


def compare_chart(
    table: pl.DataFrame, matched: pl.DataFrame, names: list[str], by_layer: bool, counts: str
) -> Any:
    panels, axis = [], alt.Axis(labelAngle=0, labelOverlap=True)
    for sites, part in table.select(TIPS).partition_by("site", "other_site", as_dict=True).items():
        cells = (
            chart_of(part)
            .mark_rect()
            .encode(
                alt.X("other_layer:O", title=f"Layer of {names[1]}", axis=axis),
                alt.Y("layer:O", title=f"Layer of {names[0]}", sort="descending", axis=axis),
                alt.Color("cka:Q", title="CKA", scale=alt.Scale(scheme="viridis", domain=[0, 1], clamp=True)),
                tooltip=tooltips(part, *TIPS),
            )
        )
        width, height = (min(30 * part[name].n_unique(), 300) for name in ("other_layer", "layer"))
        panels.append(
            titled(cells.properties(width=width, height=height), " and ".join(map(str, dict.fromkeys(sites))))
        )
    frame, y = matched.select(TIPS), {"title": "CKA", "scale": alt.Scale(zero=False)}
    sites = frame["site"].unique(maintain_order=True).to_list()
    base = chart_of(frame).encode(
        alt.X("layer:O", title=f"Layer of {names[0]}", axis=axis),
        color=alt.Color(
            "site:N", title=None, scale=colours(sites), legend=alt.Legend() if len(sites) > 1 else None
        ),
    )
    line = alt.layer(
        base.mark_area(opacity=0.2).encode(alt.Y("ci_low:Q", stack=None, **y), alt.Y2("ci_high:Q")),
        base.mark_line(point=True).encode(alt.Y("cka:Q", **y), tooltip=tooltips(frame, *TIPS)),
    )
    title = "Each layer with the same layer" if by_layer else "Each layer with its best match"
    panels.append(titled(line.properties(width=300, height=300), title, "The band is a 95% interval"))
    chart = alt.concat(*panels, columns=2).resolve_scale(color="independent")
    return titled(chart, f"How alike {' and '.join(dict.fromkeys(names))} are", counts)
