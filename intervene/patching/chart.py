"""The heat map of `patch`."""

from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import chart_of, titled, tooltips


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
