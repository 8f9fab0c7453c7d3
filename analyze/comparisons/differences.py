"""How far two models' activations are apart, token by token."""

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ...store.added_sites import BLOCK_BYTES
from ...store.runs import KEY, Run
from ...system.terminal import track
from ..common.contexts import in_context
from ..common.intervals import ratio
from ..common.samples import site_table

IN_CONTEXT, UNRELATED = 1000, 0.25


def differences(
    runs: list[Run], indexes: list[pl.DataFrame], sites: list[Site], notes: list[str]
) -> dict[str, pl.DataFrame]:
    """A distance is the length of the difference over the mean of the two lengths, so it runs from 0 to 2."""
    count, order = indexes[0].height, np.argsort(runs[0].locate(indexes[0])[1], kind="stable")
    total, largest, layer, lines = np.zeros(count), np.zeros(count), np.zeros(count, int), []
    for site in track(sites, "Measuring differences"):
        distances, step = np.empty(count), max(BLOCK_BYTES // (8 * runs[0].width_of(site)), 1)
        sums, products = 0, 0
        for some in np.split(order, range(step, count, step)):
            a, b = (run.values(site, index[some]) for run, index in zip(runs, indexes, strict=True))
            lengths = [np.linalg.norm(each, axis=1) for each in (a, b, a - b)]
            distances[some] = np.nan_to_num(ratio(2 * lengths[2], lengths[0] + lengths[1]))
            a, b = (
                each / np.maximum(size, 1e-30)[:, None] for each, size in zip((a, b), lengths, strict=False)
            )
            sums += np.stack([a.sum(0, dtype=float), b.sum(0, dtype=float)])
            products += np.array(
                [np.einsum("nd,nd->n", *each).sum(dtype=float) for each in ((a, b), (a, a), (b, b))]
            )
        left = (
            products - np.einsum("kd,kd->k", np.asarray(sums)[[0, 0, 1]], np.asarray(sums)[[1, 0, 1]]) / count
        )
        varies = min(left[1:]) > 1e-6 * count
        lines.append(
            {
                "distance": distances.mean(),
                "correlation": left[0] / np.sqrt(left[1] * left[2]) if varies else None,
            }
        )
        total, layer = total + distances, np.where(distances > largest, site.layer, layer)
        largest = np.maximum(largest, distances)
    layers = site_table(sites).hstack(
        pl.DataFrame(lines, dict.fromkeys(("distance", "correlation"), pl.Float64))
    )
    if layers["correlation"].count() and layers["correlation"].drop_nulls().to_numpy().max() < UNRELATED:
        notes.append(
            "The two models' activations are hardly correlated dimension by dimension, as in any two that were trained "
            "apart. Their distances mean nothing, and are left out; CKA needs no common basis."
        )
        return {}
    tokens = indexes[0].select(KEY).with_columns(distance=total / len(sites), largest=largest, layer=layer)
    examples = tokens.group_by("example_id").agg(pl.mean("distance"), n=pl.len().cast(pl.Int64))
    prompts = indexes[0].select("example_id", "prompt").unique("example_id")
    tables = {"compare_layers": layers, "compare_examples": _falling(examples.join(prompts, on="example_id"))}
    if runs[0].kind.has_tokenizer and not tokens["position"].null_count():
        tokens = _falling(tokens.with_columns(token=indexes[0]["token"], row_id=indexes[0]["row_id"]))
        top = in_context(
            runs[0], tokens.unique("row_id", keep="first", maintain_order=True)[:IN_CONTEXT].select(KEY)
        )
        tokens = tokens.join(top.drop("token"), on=KEY, how="left", maintain_order="left")
        tables["compare_tokens"] = tokens.drop("row_id")
    return tables


def _falling(table: pl.DataFrame) -> pl.DataFrame:
    return table.sort("distance", "example_id", descending=[True, False], maintain_order=True)
