"""A graph's edges and nodes as tables, in the graph's order."""

import numpy as np
import polars as pl

from ...schemas.graphs import Graph


def unit_tables(
    graph: Graph, scores: np.ndarray, kept: np.ndarray, first: np.ndarray, stability: np.ndarray
) -> dict[str, pl.DataFrame]:
    """Each array has a value for each unit. A node's score is the sum of those of the edges that leave it."""
    nodes = pl.DataFrame({"node": graph.sources})
    units = pl.DataFrame(
        {"score": scores.astype(float), "kept": kept, "first": first, "stability": stability}
    )
    if graph.of_nodes:
        return {"circuit_nodes": nodes.hstack(units)}
    (sources, destinations), connected = graph.edges, graph.connected(kept)
    edges = pl.DataFrame(
        {"source": nodes["node"][sources], "destination": pl.Series(graph.destinations)[destinations]}
    )
    return {
        "circuit_edges": edges.hstack(units).with_columns(connected=connected),
        "circuit_nodes": nodes.with_columns(
            score=np.bincount(sources, scores), kept=np.bincount(sources, connected) > 0
        ),
    }
