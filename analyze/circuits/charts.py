"""The charts of `attribute` and `attention`."""

from typing import Any

import altair as alt
import polars as pl

from ..common.drawing import BLUE, ORANGE, both_ways, chart_of, head_map, titled, token_label, tooltips
from ..common.sentences import part_name, with_interval

BARS = 16
MAX_PATTERNS = 12
MAX_TOKENS = 48


def attribution_chart(
    parts: pl.DataFrame,
    largest: pl.DataFrame,
    neurons: pl.DataFrame | None,
    summary: dict[str, Any],
    params: dict[str, Any],
) -> Any:
    largest, heads = largest.head(BARS), parts.filter(part="head")
    panels = [_bars(largest, list(map(part_name, largest.to_dicts())), "The largest parts")]
    if heads.height:
        panel = head_map(heads, "logit", "Logit", both_ways(heads["logit"]), "ci_low", "ci_high")
        panels.insert(0, titled(panel, "Heads"))
    if neurons is not None:
        neurons = neurons.head(BARS)
        names = [f"{layer}.{neuron}" for layer, neuron in neurons.select("layer", "neuron").rows()]
        panels.append(_bars(neurons, names, "The largest neurons"))
    against = f" against {params['against']}" if params["against"] else ""
    return titled(
        alt.hconcat(*panels).resolve_scale(color="independent"),
        f"Direct attribution to {params['target']}{against}, at {params['at']}",
        f"The whole is {with_interval(summary, 'logit')}, over {summary['n']:,} samples; "
        "lines are 95% intervals",
    )


def _bars(frame: pl.DataFrame, names: list[str], title: str) -> Any:
    frame = frame.select("logit", "ci_low", "ci_high", name=pl.Series(names))
    base = chart_of(frame).encode(
        alt.Y("name:N", title=None, sort=names), tooltip=tooltips(frame, *frame.columns)
    )
    colour = alt.when(alt.datum.logit > 0).then(alt.value(BLUE)).otherwise(alt.value(ORANGE))
    bars = base.mark_bar().encode(alt.X("logit:Q", title="Logit"), color=colour)
    bounds = base.mark_rule().encode(alt.X("ci_low:Q", title="Logit"), alt.X2("ci_high:Q"))
    return titled(alt.layer(bars, bounds).properties(width=220, height=alt.Step(15)), title)


def attention_chart(table: pl.DataFrame) -> Any:
    scale = alt.Scale(scheme="blues", domain=[0, 1])
    panels = [
        titled(
            head_map(part, "attention", "Attention", scale, "ci_low", "ci_high"),
            f"From {source} to {name}",
            f"{part['n'][0]:,} samples; an even spread gives {part['even'][0]:.2f}",
        )
        for (source, name), part in table.partition_by("from_mark", "to_mark", as_dict=True).items()
    ]
    return titled(alt.concat(*panels, columns=3), "Mean attention of each head")


def pattern_chart(table: pl.DataFrame) -> Any:
    heads, details = (
        table.partition_by("layer", "head"),
        ["Each row is a token, and shows where it looks; · is a space"],
    )
    if len(heads) > MAX_PATTERNS:
        details.append(
            f"The {MAX_PATTERNS} of {len(heads)} heads that attend least to the first token; see --heads"
        )
        resting = pl.Series([part.filter(to_position=0)["attention"].sum() for part in heads])
        heads = [heads[place] for place in sorted(resting.arg_sort()[:MAX_PATTERNS])]
    rows = table["position"].unique().sort()
    if len(rows) > MAX_TOKENS:
        details.append(f"The last {MAX_TOKENS} rows; see --at")
    tokens = table.select("to_position", "to_token").unique().sort("to_position").rows()
    names = {position: token_label(position, token) for position, token in tokens}
    shown, panels = rows[-MAX_TOKENS:].to_list(), []
    for part in heads:
        frame = part.filter(pl.col("position").is_in(shown), pl.col("attention") >= 0.005).select(
            pl.col("attention").round(3),
            asking=pl.col("position").replace_strict(names),
            asked=pl.col("to_position").replace_strict(names),
        )
        axis = alt.Axis(labelOverlap=len(names) > MAX_TOKENS, labelFontSize=9)
        panel = (
            chart_of(frame)
            .mark_rect()
            .encode(
                alt.X("asked:O", title="To", scale=alt.Scale(domain=list(names.values())), axis=axis),
                alt.Y(
                    "asking:O",
                    title="From",
                    scale=alt.Scale(domain=[names[each] for each in shown]),
                    axis=axis,
                ),
                alt.Color(
                    "attention:Q",
                    title="Attention",
                    scale=alt.Scale(range=["#ffffff", BLUE], domain=[0, 1], interpolate="rgb"),
                ),
                tooltip=tooltips(frame, "asking", "asked", "attention"),
            )
        )
        size = {"width": 11 * min(len(names), MAX_TOKENS), "height": 11 * len(shown)}
        panels.append(titled(panel.properties(**size), f"Head {part['layer'][0]}.{part['head'][0]}"))
    title = f"Attention in example {table['example_id'][0]}"
    return titled(alt.concat(*panels, columns=4 if len(names) <= 24 else 2), title, details)
