"""A circuit as a graph by layer, and its faithfulness by size."""

from typing import TYPE_CHECKING, Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import BLUE, GREEN, GREY, ORANGE, chart_of, colours, titled, tooltips
from ...analyze.common.sentences import capitalised
from ...schemas.graphs import EMBED, LOGITS, Graph
from .trials import FIRST, REMOVED

if TYPE_CHECKING:
    from .result import CircuitResult

MOST_EDGES, WIDTH = 400, 560
SIGNS = ["improves the metric", "worsens it"]
RANDOM = "random"


def _places(graph: Graph, names: set[str]) -> pl.DataFrame:
    """A layer's heads stand side by side under its MLP. MLPs are staggered, so that edges between them show."""
    lines = [(EMBED, 0.5, -1.0), (LOGITS, 0.5, graph.n_layers + 0.3)]
    for layer in range(graph.n_layers):
        heads = [name for head in range(graph.n_heads) if (name := f"{layer}.{head}") in names]
        shift = 0.3 + 0.2 * (layer % 3)
        lines += [(name, 0.82 * (place + shift) / len(heads), layer) for place, name in enumerate(heads)]
        lines += [(f"mlp{layer}", 0.88 + 0.04 * (layer % 3), layer + 0.45)] * (f"mlp{layer}" in names)
    return pl.DataFrame(lines, {"node": pl.String, "x": pl.Float64, "y": pl.Float64}, orient="row")


def graph_chart(result: "CircuitResult") -> Any:
    graph, nodes = result.graph, result["circuit_nodes"].select("node", "score", "kept")
    signed = pl.when(pl.col("score") >= 0).then(pl.lit(SIGNS[0])).otherwise(pl.lit(SIGNS[1])).alias("sign")
    colour = alt.Color(
        "sign:N", title="Score", scale=colours(SIGNS, [BLUE, ORANGE]), legend=alt.Legend(orient="top")
    )
    x = alt.X("x:Q", axis=None, scale=alt.Scale(domain=[0, 1]))
    axis = alt.Axis(values=list(range(0, graph.n_layers, 1 + graph.n_layers // 40)), format="d", grid=False)
    y = alt.Y(
        "y:Q", title="Layer", axis=axis, scale=alt.Scale(domain=[-1.4, graph.n_layers + 0.7], nice=False)
    )
    if graph.of_nodes:
        places = _places(graph, set(nodes.filter("kept")["node"])).join(nodes.slice(1), on="node")
        places = places.with_columns(signed, size=pl.col("score").abs())
        size = alt.Size("size:Q", scale=alt.Scale(range=[60, 900]), legend=None)
        marks = chart_of(places).mark_circle(opacity=0.45)
        layers = [marks.encode(x, y, colour, size, tooltip=tooltips(places, "node", "score"))]
        labels, subtitle = chart_of(places).mark_text(fontSize=10), "A larger circle has a larger score"
        layers.append(labels.encode(x, y, text="node:N", tooltip=tooltips(places, "node", "score")))
    else:
        live = result.kept.filter("connected")
        edges = live.head(MOST_EDGES).with_columns(signed, reader=pl.col("destination").str.replace(":.", ""))
        places = _places(graph, {*edges["source"], *edges["reader"]})
        edges = edges.join(places, left_on="source", right_on="node", maintain_order="left")
        edges = edges.join(
            places, left_on="reader", right_on="node", suffix="2", maintain_order="left"
        ).reverse()
        edges = edges.with_columns(
            size=(pl.col("score").abs() / pl.col("score").abs().max()).sqrt().fill_nan(1)
        )
        layers = _edge_layers(edges, places.join(nodes, on="node", how="left"), x, y, colour)
        some = f"The {MOST_EDGES} largest of its {live.height:,} connected edges. " * (
            live.height > MOST_EDGES
        )
        subtitle = f"{some}Edges run upward, and a wider one has a larger score. Click a node to see its own"
    chart = alt.layer(*layers).properties(width=WIDTH, height=min(38 * (graph.n_layers + 2), 900))
    return titled(chart, f"The circuit's {result.kept.height:,} {graph.units}", subtitle)


def _edge_layers(
    edges: pl.DataFrame, places: pl.DataFrame, x: alt.X, y: alt.Y, colour: alt.Color
) -> list[Any]:
    picked = alt.selection_point(name="picked", fields=["node"], toggle=False)
    own = "indexof(picked.node, datum.source) >= 0 || indexof(picked.node, datum.reader) >= 0"
    lines = (
        chart_of(edges)
        .transform_calculate(shown=f"!picked.node ? 0.15 + 0.75 * datum.size : {own} ? 0.9 : 0.02")
        .mark_rule()
        .encode(
            x,
            y,
            alt.X2("x2:Q"),
            alt.Y2("y2:Q"),
            colour,
            alt.StrokeWidth("size:Q", scale=alt.Scale(domain=[0, 1], range=[0.3, 5]), legend=None),
            alt.Opacity("shown:Q", scale=None),
            tooltip=tooltips(edges, "source", "destination", "score", "stability"),
        )
    )
    nodes = chart_of(places).encode(x, y, tooltip=tooltips(places, "node", "score"))
    outline = alt.condition(picked, alt.value("black"), alt.value(GREY), empty=False)
    box = "M-2.3,-1h4.6v2h-4.6Z"
    boxes = nodes.mark_point(shape=box, size=200, fill="white", opacity=1, strokeWidth=1, cursor="pointer")
    labels = nodes.mark_text(fontSize=10, cursor="pointer").encode(text="node:N")
    return [lines, boxes.encode(stroke=outline), labels.add_params(picked)]


def _by_size(result: "CircuitResult", value: str, ends: tuple[str, str], control: str, title: str) -> Any:
    table = result.sizes.filter(pl.col("circuit") != REMOVED).select(
        "circuit", "size", value=value, low=ends[0], high=ends[1], control=control
    )
    random = table.drop_nulls("control").unique("size", maintain_order=True)
    random = random.select("size", circuit=pl.lit(RANDOM), value="control")
    every = pl.concat([table.drop("control"), random], how="diagonal")
    names = every["circuit"].unique(maintain_order=True).to_list()
    palette = [{FIRST: BLUE, RANDOM: GREY}.get(name, GREEN) for name in names]
    scale, ticks = (
        alt.Scale(type="log", nice=False, padding=10),
        alt.Axis(values=[10**power for power in range(9)]),
    )
    base = chart_of(every).encode(
        alt.X("size:Q", title=capitalised(result.graph.units), scale=scale, axis=ticks),
        alt.Color("circuit:N", title=None, scale=colours(names, palette), legend=alt.Legend(orient="top")),
    )
    tips = tooltips(every, "circuit", "size", "value", "low", "high")
    axis = alt.Y("value:Q", title=title)
    bounds = base.mark_rule().encode(alt.Y("low:Q", title=title), alt.Y2("high:Q"))
    marks = base.mark_line().encode(axis) + base.mark_circle(opacity=1, size=45).encode(axis, tooltip=tips)
    return (marks + bounds).properties(width=250, height=170)


def whole_chart(result: "CircuitResult") -> Any:
    curves = alt.hconcat(
        _by_size(result, "faithfulness", ("ci_low", "ci_high"), "control", "Faithfulness (1 is the model)"),
        _by_size(result, "kl", ("kl_low", "kl_high"), "control_kl", "KL divergence from the model"),
    )
    curves = titled(curves, "Circuits of each size, on the held-out pairs", "Upright lines are 95% intervals")
    return alt.vconcat(graph_chart(result), curves).resolve_scale(color="independent")
