"""The heat map of `transfer`, and its means by layer."""

from typing import Any

import altair as alt
import polars as pl

from ..common.drawing import BLUE, GREEN, GREY, ORANGE, chart_of, colours, titled, tooltips, with_layer_axis
from ..common.sentences import figure
from ..probes.chart import FLOOR, METRICS

MOST_WITH_INTERVALS = 12
TIPS = (
    "train",
    "test",
    "score",
    "ci_low",
    "ci_high",
    "auroc",
    "misread",
    "chance",
    "baseline",
    "site",
    "layer",
    "n",
)


def heat_map(best: pl.DataFrame, sets: list[str], params: dict[str, Any]) -> Any:
    """A map of many sets has its intervals in its tooltips."""
    middle, roomy = best.select(pl.median("chance")).item(), len(sets) <= MOST_WITH_INTERVALS
    bounds = [
        "" if low is None else f"{low:z.2f} to {high:z.2f}" for low, high in best["ci_low", "ci_high"].rows()
    ]
    frame = best.select(*TIPS, text=pl.Series(map(figure, best["score"])), bounds=pl.Series(bounds))
    cells = chart_of(frame).encode(
        alt.X("test:N", title="Tested on", scale=alt.Scale(domain=sets), axis=alt.Axis(labelAngle=-30)),
        alt.Y("train:N", title="Trained on", scale=alt.Scale(domain=sets)),
        tooltip=tooltips(frame, *TIPS),
    )
    scale = alt.Scale(
        domain=[0 if middle else -1, middle, 1],
        range=["#E8A06B", "white", "#56B4E9"],
        clamp=True,
        interpolate="rgb",
    )
    layers = [
        cells.mark_rect(stroke="white").encode(alt.Color("score:Q", title="Score", scale=scale)),
        cells.mark_text(dy=-10 * roomy, fontSize=13 if roomy else 9, fontWeight="bold").encode(text="text:N"),
    ]
    if roomy:
        layers.append(cells.mark_text(dy=4, fontSize=9).encode(text="bounds:N"))
        misread = cells.transform_filter("datum.misread").mark_text(dy=15, fontSize=9, fontStyle="italic")
        layers.append(misread.encode(text="misread:N"))
    chart = alt.layer(*layers).properties(
        width=alt.Step(72 if roomy else 28), height=alt.Step(48 if roomy else 24)
    )
    details = [METRICS[best["metric"][0]] + (", with 95% intervals" if roomy else ""), "white is chance"]
    if roomy and best["misread"].count():
        details.append("inverted: the AUROC is under 0.5; shifted: it is above, but the threshold has moved")
    if params["center"]:
        details.append("each set is centred")
    if params["where"]:
        details.append(f"where {params['where']}")
    return titled(
        chart, f"Transfer of {params['target']} across {params['across'] or 'runs'}", "; ".join(details)
    )


def transfer_chart(cells: Any, table: pl.DataFrame) -> Any:
    frame, x = with_layer_axis(table)
    across = pl.col("train") != pl.col("test")
    series = {
        "within a set": pl.col("score").filter(~across).mean(),
        "across sets": pl.col("score").filter(across).mean(),
        "inputs alone, across": pl.col("baseline").filter(across).mean(),
        "chance": pl.mean("chance"),
    }
    means = frame.group_by("x", "site", "layer", maintain_order=True).agg(**series)
    long = means.unpivot(list(series), index=["x", "site", "layer"], variable_name="series").drop_nulls(
        "value"
    )
    shades = dict(zip(series, (GREEN, BLUE, ORANGE, GREY), strict=True))
    names = [name for name in series if name in long["series"]]
    low = max(long.select(pl.min_horizontal(pl.min("value"), 0)).item(), FLOOR)
    lines = (
        chart_of(long)
        .mark_line(point=alt.OverlayMarkDef(size=14))
        .encode(
            x,
            alt.Y("value:Q", title=METRICS[table["metric"][0]], scale=alt.Scale(domain=[low, 1], clamp=True)),
            alt.Color("series:N", title=None, scale=colours(names, [shades[name] for name in names])),
            tooltip=tooltips(long, "series", "site", "layer", "value"),
        )
    )
    cut = f"Means under {FLOOR} are drawn at {FLOOR}" if (long["value"] < FLOOR).any() else ""
    lines = titled(lines.properties(width=480, height=220), "The mean of the cells at each site", cut)
    return alt.vconcat(cells, lines).resolve_scale(color="independent")
