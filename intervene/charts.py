"""The charts of `patch` and `steer`."""

from typing import Any

import altair as alt
import polars as pl

from ..analyze.drawing import BLUE, GREY, chart_of, colours, titled, tooltips
from ..analyze.samples import by_column

MAX_PANELS = 6


def patch_chart(table: pl.DataFrame, summary: dict[str, Any]) -> Any:
    frame = table.drop("run", "analysis_id").with_columns(line=pl.format("{} {}", "layer", "site"))
    places, lines = (frame[name].unique(maintain_order=True).to_list() for name in ("place", "line"))
    scale = alt.Scale(scheme="redblue", domain=[-1, 1], clamp=True)
    chart = (
        chart_of(frame)
        .mark_rect()
        .encode(
            alt.X(
                "place:O",
                title="Position or mark patched",
                sort=places,
                axis=alt.Axis(labelAngle=-45, labelOverlap=True),
            ),
            alt.Y("line:O", title="Layer and site", sort=lines[::-1], axis=alt.Axis(labelOverlap=True)),
            alt.Color("effect:Q", title=["Normalised", "logit difference"], scale=scale),
            tooltip=tooltips(frame, "site", "layer", "place", "effect", "ci_low", "ci_high", "n"),
        )
        .properties(width=min(max(40 * len(places), 160), 700), height=min(16 * len(lines), 520))
    )
    source, target = summary["prompts"]
    subject = (
        f"from {source[-50:]!r} into {target[-50:]!r}"
        if source and summary["pairs"] == 1
        else f"the mean over {summary['pairs']} pairs"
    )
    return titled(chart, "Activation patching", [subject, "0 is the target's own output, and 1 the source's"])


def steer_chart(table: pl.DataFrame, params: dict[str, Any]) -> Any:
    by = params["by"]
    parts = table.partition_by(by_column(by))[:MAX_PANELS] if by else [table]
    watched = "the right answer" if params["watch"] is None else repr(params["watch"])
    effect = (
        "Change in squared error"
        if "mse_after" in table.columns
        else f"Change in log-probability of {watched}"
    )
    rows = []
    for part in parts:
        panels = [_steer_panel(part, "effect", effect)] if part["effect"].null_count() < part.height else []
        panels += (
            [_steer_panel(part, "changed", "Share of answers changed")] if "changed" in part.columns else []
        )
        rows.append(titled(alt.hconcat(*panels), f"{by} is {part[by_column(by)][0]}" if by else ""))
    how = f"{params['ablate']} ablation" if params["ablate"] else params.get("direction") or params["probe"]
    subtitle = f"{params['site']} of layer {params['layer']} at {params['at']}; {how}; bars are 95% intervals"
    return titled(alt.vconcat(*rows), "Steering, beside a random direction of the same norm", subtitle)


def _steer_panel(part: pl.DataFrame, column: str, title: str) -> Any:
    frame = part.select("strength", "edit", "norm", "n", "ci_low", "ci_high", column)
    swept = frame["strength"].null_count() == 0
    if swept:  # a strength of 0 does nothing, and the lines must show it
        unedited = frame.unique("edit", maintain_order=True).select(
            "edit", "n", pl.lit(0.0).alias(column), strength=0.0
        )
        frame = pl.concat([frame.filter(pl.col("strength") != 0), unedited], how="diagonal")
    x = (
        alt.X("strength:Q", title="Strength")
        if swept
        else alt.X("edit:N", title="Edit", axis=alt.Axis(labelAngle=0))
    )
    base = chart_of(frame).encode(
        x, alt.Color("edit:N", title=None, scale=colours(["steered", "random"], [BLUE, GREY]))
    )
    y = alt.Y(f"{column}:Q", title=title)
    layers = [base.mark_circle(size=60, opacity=1).encode(y, tooltip=tooltips(frame, *frame.columns))]
    layers += [base.mark_line().encode(y)] if swept else []
    layers += (
        [base.mark_rule().encode(alt.Y("ci_low:Q", title=title), alt.Y2("ci_high:Q"))]
        if column == "effect"
        else []
    )
    return alt.layer(*layers).properties(width=280, height=240)
