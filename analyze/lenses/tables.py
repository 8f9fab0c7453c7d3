"""From the lens's ranks to its counts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ..common.intervals import Bootstrap, interval, number
from ..common.samples import by_column, slices
from .ranks import BEYOND

SOURCES = {"resid_pre": "earlier", "resid_mid": "attention", "resid_post": "mlp"}
FLOATS = dict.fromkeys(("share", "ci_low", "ci_high", "shuffled", "decoy", "first_layer"), pl.Float64)


def found(ranks: np.ndarray, within: int) -> np.ndarray:
    return (ranks != BEYOND) & (ranks <= within)


def first_sites(ranks: np.ndarray, within: int) -> np.ndarray:
    """(n, sets): the index of the first site where each target is found, or -1. `ranks` is (sites, n, sets)."""
    hits = found(ranks, within)
    return np.where(hits.any(0), hits.argmax(0), -1)


def rank_table(
    index: pl.DataFrame, sites: list[Site], ranks: np.ndarray, logprobs: np.ndarray, names: list[str]
) -> pl.DataFrame:
    columns = {
        "rank" if name == "target" else f"{name}_rank": ranks[..., s].ravel() for s, name in enumerate(names)
    }
    places = pl.DataFrame(sites, schema={"site": pl.String, "layer": pl.Int64}, orient="row")
    table = places.join(index.select("example_id", "position"), how="cross", maintain_order="left_right")
    return table.select("example_id", "position", "site", "layer").with_columns(
        *(pl.Series(name, values).replace(BEYOND, None) for name, values in columns.items()),
        logprob=pl.Series(logprobs.ravel()).fill_nan(None),
    )


def first_table(
    index: pl.DataFrame,
    sites: list[Site],
    firsts: dict[int, np.ndarray],
    alone: np.ndarray | None,
    names: list[str],
) -> pl.DataFrame:
    """A line for each target that is found. `alone` is (thresholds, 2, n, sets): found in `attn_out`, in `mlp_out`."""
    frames = []
    for t, (within, first) in enumerate(firsts.items()):
        lines, sets = np.nonzero(first >= 0)
        at = [sites[site] for site in first[lines, sets]]
        unknown = pl.lit(None, pl.Boolean)
        frames.append(
            index[lines]
            .select("example_id", "position")
            .with_columns(
                _line=lines,
                targets=pl.Series(names)[sets],
                within=pl.lit(within, pl.Int64),
                site=pl.Series([site.name for site in at], dtype=pl.String),
                layer=pl.Series([site.layer for site in at], dtype=pl.Int64),
                source=pl.Series(
                    [None if alone is None else SOURCES[site.name] for site in at], dtype=pl.String
                ),
                attention_alone=unknown if alone is None else alone[t, 0, lines, sets],
                mlp_alone=unknown if alone is None else alone[t, 1, lines, sets],
            )
        )
    return pl.concat(frames)


def count_tables(
    index: pl.DataFrame,
    sites: list[Site],
    ranks: np.ndarray,
    scored: np.ndarray,
    first: pl.DataFrame,
    names: list[str],
    thresholds: list[int],
    by: str | None,
    bootstrap: Callable[[np.ndarray], Bootstrap],
) -> dict[str, pl.DataFrame]:
    """Detection at each site, and anywhere: for all samples, then for each value of `by`."""
    detection, summary = [], []
    parts = [(True, *part) for part in slices(index, None)] + [
        (False, *part) for part in slices(index, by) if by
    ]
    for pooled, value, lines in parts:
        boot, here = bootstrap(lines), first.filter(pl.col("_line").is_in(lines))
        part: dict[str, Any] = {"pooled": pooled, by_column(by): value} if by else {}
        for within in thresholds:
            hits = found(ranks[:, lines], within)

            def counts(
                hit: np.ndarray, s: int, lines: np.ndarray = lines, boot: Bootstrap = boot
            ) -> dict[str, Any]:
                shares = boot.mean(hit[:, s], scored[lines, s])
                return {
                    "n": int(scored[lines, s].sum()),
                    "detected": int(hit[:, s].sum()),
                    "share": number(shares[0]),
                    **interval(shares),
                }

            for site, hit in zip(sites, hits, strict=True):
                others = {name: counts(hit, s)["share"] for s, name in enumerate(names) if s}
                detection.append(
                    part
                    | {"within": within, "site": site.name, "layer": site.layer}
                    | counts(hit, 0)
                    | {"decoy": None}
                    | others
                )
            for s, name in enumerate(names):
                known = first["source"].null_count() == 0
                sources = here.filter(targets=name, within=within).select(
                    first_layer=pl.col("layer").median(),
                    attention=(pl.col("source") == "attention").sum(),
                    mlp=(pl.col("source") == "mlp").sum(),
                    attention_alone=pl.col("attention_alone").sum(),
                    mlp_alone=pl.col("mlp_alone").sum(),
                )
                line = (sources if known else sources.select("first_layer")).row(0, named=True)
                summary.append(part | {"within": within, "targets": name} | counts(hits.max(0), s) | line)
    return {
        name: pl.DataFrame(lines, infer_schema_length=None).cast(
            {k: v for k, v in FLOATS.items() if k in lines[0]}
        )  # type: ignore[arg-type]
        for name, lines in (("lens_detection", detection), ("lens_summary", summary))
    }
