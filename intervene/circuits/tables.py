"""A graph's edges and nodes as tables, in the graph's order; and the pairs."""

import numpy as np
import polars as pl

from ...schemas.graphs import Graph
from ..common.pairs import Pairs
from .pairs import TESTING
from .trials import Trials


def unit_tables(
    graph: Graph,
    scores: np.ndarray,
    kept: np.ndarray,
    live: np.ndarray,
    first: np.ndarray,
    stability: np.ndarray,
) -> dict[str, pl.DataFrame]:
    """Each array has a value for each unit. The `live` ones are those of the `kept` that can change the output."""
    nodes = pl.DataFrame({"node": graph.sources})
    units = pl.DataFrame(
        {"score": scores.astype(float), "kept": kept, "first": first, "stability": stability}
    )
    if graph.of_nodes:
        return {"circuit_nodes": nodes.hstack(units)}
    sources, destinations = graph.edges
    edges = pl.DataFrame(
        {"source": nodes["node"][sources], "destination": pl.Series(graph.destinations)[destinations]}
    )
    ends = np.concatenate([sources[live], graph.readers[destinations[live]]])
    return {
        "circuit_edges": edges.hstack(units).with_columns(connected=live),
        "circuit_nodes": nodes.with_columns(
            score=np.bincount(sources, scores), kept=np.isin(np.arange(len(nodes)), ends)
        ),
    }


def pair_table(pairs: Pairs, parts: np.ndarray, testing: Trials, mask: np.ndarray) -> pl.DataFrame:
    """Only the test's pairs have figures."""
    values = np.full((len(pairs), 4), np.nan)
    values[parts == TESTING] = np.hstack([testing.run([*testing.ends, mask])[0], testing.divergences([mask])])
    ids = pl.DataFrame(
        [(pair.base.id, pair.source.id) for pair in pairs], ["example_id", "source_id"], orient="row"
    )
    figures = pl.DataFrame(values, ["clean", "corrupted", "circuit", "kl"], orient="row").fill_nan(None)
    return ids.with_columns(part=parts).hstack(figures)
