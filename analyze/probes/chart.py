"""A probe's scores by depth, with what stands beside them."""

from typing import Any

import altair as alt
import polars as pl

from ..common.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RELATIVE_DEPTH,
    chart_of,
    colours,
    head_map,
    split_heads,
    titled,
    tooltips,
    with_depth,
    with_layer_axis,
)
from ..common.samples import BY, with_own_by
from ..common.sentences import figure
from .findings import SERIES

METRICS = {
    "r2": "R²",
    "balanced_accuracy": "balanced accuracy",
    "variance_explained": "share of variance",
    "accuracy": "accuracy",
    "tpr": "true-positive rate",
}
"""The first of these that a table has is drawn."""
FLOOR = -0.25
MAX_LINES = 8
TIPS = ("line", "site", "layer", "score", "ci_low", "ci_high", "control", "baseline", "ceiling", "n")


def probe_chart(table: pl.DataFrame, params: dict[str, Any], n_layers: dict[str, int]) -> Any:
    """Lines by depth, one for each run, degree or value of `by`; a heat map when there would be too many."""
    chart = _of_metric(table, next(name for name in METRICS if name in table["metric"]), params, n_layers)
    if table.filter(metric="tpr")["score"].count():
        rates = table.with_columns(
            pl.lit(None, pl.Float64).alias(name) for name in ("control", "baseline", "ceiling")
        )
        rates = _of_metric(rates, "tpr", params, n_layers)
        title = f"At the threshold for a false-positive rate of {100 * params['fpr']:.3g}%"
        chart = alt.vconcat(chart, titled(rates, title)).resolve_scale(
            color="independent", strokeDash="independent"
        )
    return chart


def _of_metric(table: pl.DataFrame, metric: str, params: dict[str, Any], n_layers: dict[str, int]) -> Any:
    by, title = params["by"], f"{'Held-out' if params['held_out'] else 'Not held out:'} {METRICS[metric]}"
    frame = with_depth(with_own_by(table, by).filter(metric=metric))
    axes = {"run": "run", "degree": "degree", **({BY: by} if by else {})}
    axes |= {"pool": "pool"} if params.get("pool") else {}
    varying = {column: title for column, title in axes.items() if frame[column].n_unique() > 1}
    if len(varying) > 1 and "degree" in varying:
        frame = frame.filter(pl.col("degree") == pl.col("degree").max())
        del varying["degree"]
    line = pl.concat_str(
        [pl.col(column).cast(pl.String) for column in varying] or [pl.lit("probe")], separator=", "
    )
    every = frame.with_columns(line=line)
    names, legend = every["line"].unique(maintain_order=True).to_list(), ", ".join(varying.values())
    frame, heads = split_heads(every)
    frame = frame.select(*TIPS, "depth", "place", "run")
    if relative := len(set(n_layers.values())) > 1:
        frame = frame.with_columns(x=pl.col("depth") / pl.col("run").replace_strict(n_layers))
    if frame.is_empty():
        charts = []
    elif len(names) > MAX_LINES:
        charts = [_heat_map(frame, names, legend, title)]
    else:
        family = pl.when(pl.col("site").str.starts_with("resid")).then(pl.lit("stream")).otherwise("site")
        panels = frame.with_columns(family=family).partition_by("family", as_dict=True)
        charts = [_lines(part, names, legend, title, relative) for part in panels.values()]
        if list(panels) != [("stream",)]:
            charts = [each.properties(title=name) for each, (name,) in zip(charts, panels, strict=True)]
    if heads.height:
        chart = alt.vconcat(*charts, head_maps(heads, title)).resolve_scale(color="independent")
    else:  # each wrapping copies the chart, which a report of hundreds waits for
        chart = charts[0] if len(charts) == 1 and charts[0].title is alt.Undefined else alt.vconcat(*charts)
    split = (
        "held-out slice"
        if params.get("test_where")
        else "random 80/20 split"
        if params.get("cv") == "random"
        else "grouped folds"
    )
    details = [f"applied from {params['probe']}" if "probe" in params else split]
    if frame.height:
        details.append("bands are 95% intervals")
    details += [f"{name} {params[name]}" for name in ("where", "given", "pool", "best_k") if params.get(name)]
    if (frame["score"] < FLOOR).any():
        details.append(f"scores under {FLOOR} are drawn at {FLOOR}")
    at = (
        f"{'pooled over' if params.get('pool') else 'at'} {params['at']}{' tokens' * (params['at'] == 'all')}"
    )
    return titled(
        chart,
        f"{params['kind'].capitalize()} probe for {params['target']} {at}",
        "; ".join(details),
    )


def predictions_chart(predictions: pl.DataFrame, target: str, pooled: bool) -> Any:
    """For samples with no label, which have no score: what was predicted at each site."""
    frame, y = with_depth(predictions), alt.Y("place:N", title="Layer and site", sort=None)
    frame = frame.with_columns(place=pl.format("{}, {}", "place", "pool")) if pooled else frame
    if "predicted_class" in frame.columns:
        counts = frame.group_by("place", "predicted_class", maintain_order=True).len("samples")
        colour = alt.Color("predicted_class:N", title=None)
        chart = chart_of(counts).mark_bar().encode(alt.X("samples:Q", title="Samples"), y, colour)
        return titled(chart, f"Predicted {target}")
    quantiles = {"low": 0.05, "median": 0.5, "high": 0.95}
    spread = frame.group_by("place", maintain_order=True).agg(
        **{name: pl.quantile("predicted", each) for name, each in quantiles.items()}
    )
    base = chart_of(spread).encode(y)
    chart = base.mark_rule(color=BLUE).encode(alt.X("low:Q", title="Prediction"), alt.X2("high:Q"))
    chart += base.mark_circle(color=BLUE, size=60, opacity=1).encode(alt.X("median:Q", title="Prediction"))
    return titled(chart, f"Predicted {target}", "The median, and the middle 90% of the samples")


def head_maps(frame: pl.DataFrame, metric: str) -> Any:
    """A map for each site and `line`. Its title has what the colours must be held against."""
    scale, panels = alt.Scale(scheme="viridis", domain=[0, 1], clamp=True), []
    for (site, line), part in frame.partition_by("site", "line", as_dict=True).items():
        controls = part.select(pl.col("baseline", "control").max()).row(0)
        details = f"inputs alone {figure(controls[0])}; shuffled labels at most {figure(controls[1])}"
        panel = head_map(part, "score", metric, scale, "ci_low", "ci_high", "p_value", "control")
        panels.append(titled(panel, f"{site}" if line == "probe" else f"{site}: {line}", details))
    return alt.concat(*panels, columns=3)


def _lines(frame: pl.DataFrame, names: list[str], legend: str, metric: str, relative: bool) -> Any:
    low = frame.select(pl.min_horizontal(pl.col("score", "ci_low", "control", "baseline").min(), 0)).item()
    scale = alt.Scale(domain=[max(low, FLOOR), 1], clamp=True)
    frame, x = (frame, RELATIVE_DEPTH) if relative else with_layer_axis(frame)
    long = frame.with_columns(
        **{name: pl.col(column) for column, name in SERIES.items() if column != "ceiling"}, top="ceiling"
    )
    long = long.unpivot(
        [*list(SERIES.values())[:3], "top"],
        index=[*TIPS, "x"],
        variable_name="series",
        value_name="value",
    )
    long = long.drop_nulls("value").with_columns(pl.col("series").replace("top", "ceiling"))
    series = [name for name in SERIES.values() if name in long["series"]]
    several = len(names) > 1
    own = dict(zip(SERIES.values(), (BLUE, ORANGE, GREY, GREEN), strict=True))
    dashes = dict(zip(SERIES.values(), ([1, 0], [6, 3], [2, 2], [10, 3, 2, 3]), strict=True))
    colour = (
        alt.Color(
            "line:N", title=legend, scale=colours(names), legend=alt.Legend(labelLimit=320, symbolOpacity=1)
        )
        if several
        else alt.Color(
            "series:N",
            title=None,
            scale=colours(series, [own[name] for name in series]),
            legend=alt.Legend(symbolOpacity=1, symbolType="stroke", symbolSize=500),
        )
    )
    y = alt.Y("value:Q", title=metric, scale=scale)
    dash = alt.StrokeDash(
        "series:N",
        title=None,
        scale=alt.Scale(domain=series, range=[dashes[name] for name in series]),
        legend=alt.Legend(symbolType="stroke", symbolSize=500),
    )
    band, alone = chart_of(long.filter(series="probe")), frame["x"].n_unique() == 1
    band = band.mark_rule(opacity=0.15, size=24) if alone else band.mark_area(opacity=0.15)
    band = band.encode(x, alt.Y("ci_low:Q", title=metric, scale=scale), alt.Y2("ci_high:Q"), colour)
    lines = chart_of(long).mark_line().encode(x, y, colour, dash, alt.Detail("line:N"))
    dotted = long if alone else long.filter(series="probe")
    points = (
        chart_of(dotted).mark_circle(size=28, opacity=1).encode(x, y, colour, tooltip=tooltips(frame, *TIPS))
    )
    return alt.layer(band, lines, points, width=160 if alone else 560, height=280)


def _heat_map(frame: pl.DataFrame, names: list[str], legend: str, metric: str) -> Any:
    places = frame["place"].unique(maintain_order=True).to_list()
    return (
        chart_of(frame)
        .mark_rect()
        .encode(
            alt.X("line:O", title=legend, sort=names, axis=alt.Axis(labelOverlap=True)),
            alt.Y("place:O", title="Layer and site", sort=places[::-1]),
            alt.Color("score:Q", title=metric, scale=alt.Scale(scheme="viridis", domain=[0, 1], clamp=True)),
            tooltip=tooltips(frame, *TIPS),
        )
        .properties(width=560, height=alt.Step(14))
    )
