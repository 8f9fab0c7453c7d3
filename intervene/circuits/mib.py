"""A circuit as the JSON of the Mechanistic Interpretability Benchmark."""

import os
from pathlib import Path
from typing import Any

import polars as pl

from ...schemas.graphs import EMBED, LOGITS, Graph, node_of
from ...system.errors import InputError


def require_json(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() != ".json" or path.is_dir():
        raise InputError(f"A circuit is written to a file that ends in .json, not to {path}.")
    return path


def their_name(name: str) -> str:
    """`9.9:q` is `a9.h9<q>`, `mlp0` is `m0`, and `embed` is `input`."""
    node, _, part = name.partition(":")
    if node[0].isdigit():
        return "a{}.h{}".format(*node.split(".")) + f"<{part}>" * bool(part)
    return "input" if node == EMBED else node.replace("mlp", "m")


def as_mib(graph: Graph, width: int, nodes: pl.DataFrame, edges: pl.DataFrame | None) -> dict[str, Any]:
    """Only connected edges are in the graph. A circuit of nodes has their scores, and all the edges between them."""
    kept = {*nodes.filter("kept")["node"], LOGITS}
    described: dict[str, Any] = {name: {"in_graph": name in kept} for name in [*graph.sources, LOGITS]}
    if edges is None:
        for name, score in nodes["node", "score"].rows():
            described[name]["score"] = score
        whole = Graph(graph.n_layers, graph.n_heads, graph.parallel)
        ends = [
            (whole.sources[one], whole.destinations[other]) for one, other in zip(*whole.edges, strict=True)
        ]
        lines = [
            (source, destination, 0.0, {source, node_of(destination)} <= kept) for source, destination in ends
        ]
    else:
        lines = edges["source", "destination", "score", "connected"].rows()
    shape = {"n_layers": graph.n_layers, "n_heads": graph.n_heads, "parallel_attn_mlp": graph.parallel}
    return {
        "cfg": shape | {"d_model": width},
        "nodes": {their_name(name): each for name, each in described.items()},
        "edges": {
            f"{their_name(source)}->{their_name(destination)}": {"score": score, "in_graph": inside}
            for source, destination, score, inside in lines
        },
    }
