"""A circuit as a graph by layer, and its faithfulness by size."""

from typing import Any

import altair as alt
import polars as pl

from ...analyze.common.drawing import BLUE, GREEN, GREY, ORANGE, chart_of, colours, titled, tooltips
from ...analyze.common.sentences import capitalised
from ...schemas.graphs import EMBED, LOGITS, Graph
from .trials import FIRST, REMOVED

MOST_EDGES, WIDTH = 400, 560
SIGNS = ["improves the metric", "worsens it"]
SIGN = pl.when(pl.col("score") >= 0).then(pl.lit(SIGNS[0])).otherwise(pl.lit(SIGNS[1])).alias("sign")
INPUTS = ["a query", "a key", "any other input"]
RANDOM, BOX, TOP = "random", "M-2.3,-1h4.6v2h-4.6Z", alt.Legend(orient="top")


def _places(graph: Graph, names: set[str]) -> pl.DataFrame:
    """A layer's heads stand side by side under its MLP. MLPs are staggered, so that edges between them show."""
    lines = [(EMBED, 0.5, -1.0), (LOGITS, 0.5, graph.n_layers + 0.3)]
    for layer in range(graph.n_layers):
        heads = [name for head in range(graph.n_heads) if (name := f"{layer}.{head}") in names]
        shift = 0.3 + 0.2 * (layer % 3)
        lines += [(name, 0.82 * (place + shift) / len(heads), layer) for place, name in enumerate(heads)]
        lines += [(f"mlp{layer}", 0.88 + 0.04 * (layer % 3), layer + 0.45)] * (f"mlp{layer}" in names)
    return pl.DataFrame(lines, {"node": pl.String, "x": pl.Float64, "y": pl.Float64}, orient="row")


def graph_chart(graph: Graph, kept: pl.DataFrame, nodes: pl.DataFrame) -> Any:
    colour = alt.Color("sign:N", title="Score", scale=colours(SIGNS, [BLUE, ORANGE]), legend=TOP)
    x = alt.X("x:Q", axis=None, scale=alt.Scale(domain=[0, 1]))
    axis = alt.Axis(values=list(range(0, graph.n_layers, 1 + graph.n_layers // 40)), format="d", grid=False)
    y = alt.Y(
        "y:Q", title="Layer", axis=axis, scale=alt.Scale(domain=[-1.4, graph.n_layers + 0.7], nice=False)
    )
    if graph.of_nodes:
        layers = _node_layers(_places(graph, set(kept["node"])).join(kept, on="node"), x, y, colour)
        title, subtitle = (
            f"The circuit's {kept.height:,} {graph.units}",
            ["A larger circle has a larger score."],
        )
    else:
        live = kept.filter("connected")
        layers = _edge_layers(graph, live.head(MOST_EDGES), nodes, x, y, colour)
        title = f"The circuit's {live.height:,} {'connected ' * (live.height < kept.height)}edges"
        largest = max(map(abs, live["score"]), default=0)
        subtitle = [f"Edges run upward. Width goes with the root of the score's size, up to {largest:.3g}."]
        subtitle += [f"Only the {MOST_EDGES} largest are drawn."] * (live.height > MOST_EDGES)
        subtitle += ["In a browser, a click on a node shows its edges alone."]
    chart = alt.layer(*layers).properties(width=WIDTH, height=min(38 * (graph.n_layers + 2), 900))
    return titled(chart, title, " ".join(subtitle))


def _node_layers(places: pl.DataFrame, x: alt.X, y: alt.Y, colour: alt.Color) -> list[Any]:
    base = chart_of(places.with_columns(SIGN, size=pl.col("score").abs()))
    base = base.encode(x, y, tooltip=tooltips(places, "node", "score", "stability"))
    size = alt.Size("size:Q", scale=alt.Scale(range=[60, 900]), legend=None)
    return [
        base.mark_circle(opacity=0.45).encode(colour, size),
        base.mark_text(fontSize=10).encode(text="node:N"),
    ]


def _edge_layers(
    graph: Graph, edges: pl.DataFrame, nodes: pl.DataFrame, x: alt.X, y: alt.Y, colour: alt.Color
) -> list[Any]:
    edges = edges.reverse().with_columns(
        SIGN,
        reader=pl.col("destination").str.replace(":.", ""),
        into=pl.col("destination")
        .str.tail(2)
        .replace_strict({":q": INPUTS[0], ":k": INPUTS[1]}, default=INPUTS[2]),
        size=(pl.col("score").abs() / pl.col("score").abs().max()).sqrt().fill_nan(1),
    )
    places = _places(graph, {*edges["source"], *edges["reader"]})
    edges = edges.join(places, left_on="source", right_on="node", maintain_order="left")
    edges = edges.join(places, left_on="reader", right_on="node", suffix="2", maintain_order="left")
    dashes = alt.Scale(domain=INPUTS, range=[[7, 3], [2, 2], [1, 0]])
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
            alt.StrokeDash("into:N", title="Into", scale=dashes, legend=TOP),
            alt.Opacity("shown:Q", scale=None),
            tooltip=tooltips(edges, "source", "destination", "score", "stability"),
        )
    )
    places = places.join(nodes.select("node", "score"), on="node", how="left")
    base = chart_of(places).encode(x, y, tooltip=tooltips(places, "node", "score"))
    outline = alt.condition(picked, alt.value("black"), alt.value(GREY), empty=False)
    boxes = base.mark_point(shape=BOX, size=200, fill="white", opacity=1, strokeWidth=1, cursor="pointer")
    labels = base.mark_text(fontSize=10, cursor="pointer").encode(text="node:N")
    return [lines, boxes.encode(stroke=outline), labels.add_params(picked)]


def _by_size(
    graph: Graph, sizes: pl.DataFrame, value: str, ends: tuple[str, str], control: str, title: str
) -> Any:
    table = sizes.filter(pl.col("circuit") != REMOVED).select(
        "circuit", "size", "chosen", value=value, low=ends[0], high=ends[1], control=control
    )
    random = table.drop_nulls("control").unique("size", maintain_order=True)
    random = random.select("size", circuit=pl.lit(RANDOM), value="control")
    every = pl.concat([table.drop("control"), random], how="diagonal")
    names = every["circuit"].unique(maintain_order=True).to_list()
    palette = [{FIRST: BLUE, RANDOM: GREY}.get(name, GREEN) for name in names]
    scale = alt.Scale(type="log", domain=[min(every["size"]) / 2, graph.n_free], nice=False, padding=6)
    ticks = alt.Axis(values=[10**power for power in range(9)])
    base = chart_of(every).encode(
        alt.X("size:Q", title=capitalised(graph.units), scale=scale, axis=ticks),
        alt.Color("circuit:N", title=None, scale=colours(names, palette), legend=TOP),
    )
    tips = tooltips(every, "circuit", "size", "value", "low", "high")
    axis = alt.Y("value:Q", title=title)
    bounds = base.mark_rule().encode(alt.Y("low:Q", title=title), alt.Y2("high:Q"))
    marks = base.mark_line().encode(axis) + base.mark_circle(opacity=1, size=45).encode(axis, tooltip=tips)
    ring = (
        base.transform_filter("datum.chosen")
        .mark_point(size=170, opacity=1)
        .encode(axis, color=alt.value("black"))
    )
    return (marks + bounds + ring).properties(width=250, height=170)


def whole_chart(graph: Graph, sizes: pl.DataFrame, drawing: Any) -> Any:
    curves = alt.hconcat(
        _by_size(
            graph, sizes, "faithfulness", ("ci_low", "ci_high"), "control", "Faithfulness (1 is the model)"
        ),
        _by_size(graph, sizes, "kl", ("kl_low", "kl_high"), "control_kl", "KL divergence from the model"),
    )
    curves = titled(
        curves, "The test on held-out pairs", "The circuit is ringed. Upright lines are 95% intervals."
    )
    return alt.vconcat(drawing, curves).resolve_scale(color="independent", strokeDash="independent")
