"""From the lens's ranks to its counts."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ..common.intervals import Jackknife, number, ratio
from ..common.samples import by_column, site_table, slices
from .ranks import BEYOND
from .targets import Targets

SOURCES = {"resid_pre": "earlier", "resid_mid": "attention", "resid_post": "mlp"}
FLOATS = dict.fromkeys(
    ("share", "ci_low", "ci_high", "shuffled", "decoy", "first_layer", "p_value"), pl.Float64
)


def found(ranks: np.ndarray, within: int) -> np.ndarray:
    return (ranks != BEYOND) & (ranks <= within)


def first_sites(ranks: np.ndarray, within: int) -> np.ndarray:
    """(n, sets): the index of the first site where each target is found, or -1. `ranks` is (sites, n, sets)."""
    hits = found(ranks, within)
    return np.where(hits.any(0), hits.argmax(0), -1)


def rank_table(
    index: pl.DataFrame, sites: list[Site], ranks: np.ndarray, logprobs: np.ndarray, names: list[str]
) -> pl.DataFrame:
    places, prefixes = site_table(sites), ["" if name == "target" else f"{name}_" for name in names]
    table = places.join(index.select("example_id", "position"), how="cross", maintain_order="left_right")
    return table.select("example_id", "position", *places.columns).with_columns(
        *(
            pl.Series(f"{own}rank", ranks[..., s].ravel()).replace(BEYOND, None)
            for s, own in enumerate(prefixes)
        ),
        *(
            pl.Series(f"{own}logprob", logprobs[..., s].ravel()).fill_nan(None)
            for s, own in enumerate(prefixes)
        ),
    )


def logprob_table(targets: Targets, sites: list[Site], logprobs: np.ndarray) -> pl.DataFrame:
    """Each set's mean at each site, over the samples that count in all the sets."""
    lines = (targets.tokens.max(2) >= 0).all(1) & ~targets.own.any(1)
    means = ratio(logprobs[:, lines].sum(1), np.array(lines.sum()))
    columns = {name: pl.Series(means[:, s]).fill_nan(None) for s, name in enumerate(targets.names)}
    return site_table(sites).with_columns(n=pl.lit(lines.sum(), pl.Int64), **columns)


def first_table(
    targets: Targets,
    sites: list[Site],
    firsts: dict[int, np.ndarray],
    alone: np.ndarray | None,
) -> pl.DataFrame:
    """A line for each target that is found. `alone` is (thresholds, 2, n, sets): found in `attn_out`, in `mlp_out`."""
    frames = []
    for t, (within, first) in enumerate(firsts.items()):
        lines, sets = np.nonzero(first >= 0)
        at = [sites[site] for site in first[lines, sets]]
        unknown = pl.lit(None, pl.Boolean)
        frames.append(
            targets.index[lines]
            .select("example_id", "position")
            .with_columns(
                _line=lines,
                targets=pl.Series(targets.names)[sets],
                own_output=targets.own[lines, sets],
                within=pl.lit(within, pl.Int64),
                **site_table(sites)[first[lines, sets]].to_dict(),
                source=pl.Series(
                    [None if alone is None else SOURCES[site.name] for site in at], dtype=pl.String
                ),
                attention_alone=unknown if alone is None else alone[t, 0, lines, sets],
                mlp_alone=unknown if alone is None else alone[t, 1, lines, sets],
            )
        )
    return pl.concat(frames)


class Sightings(NamedTuple):
    ranks: np.ndarray
    """(sites, n, sets)"""
    on_top: np.ndarray
    """(sites, n): the token of any sample's target that leads, or -1."""
    first: pl.DataFrame


def _counts(jack: Jackknife, hits: np.ndarray, scored: np.ndarray, own: np.ndarray) -> dict[str, Any]:
    counted = scored & ~own
    shares = jack.mean(hits, counted)
    low, high = jack.share_bounds(shares[0], float(jack.variance(shares)))
    return {
        "n": int(counted.sum()),
        "detected": int((hits & counted).sum()),
        "share": number(shares[0]),
        "ci_low": number(low),
        "ci_high": number(high),
        "n_own_output": int(own.sum()),
        "own_output": int((hits & own).sum()),
    }


def count_tables(
    targets: Targets, sites: list[Site], seen: Sightings, units: np.ndarray, params: dict[str, Any]
) -> dict[str, pl.DataFrame]:
    """Detection at each site, and anywhere: for all samples, then for each value of `by`."""
    detection, summary, by, first = [], [], params["by"], seen.first
    parts = [(True, *part) for part in slices(targets.index, None)]
    if by:
        parts += [(False, *part) for part in slices(targets.index, by)]
    for pooled, value, lines in parts:
        jack, here = (
            Jackknife(units[lines]),
            first.filter(pl.col("_line").is_in(lines), ~pl.col("own_output")),
        )
        scored, own = targets.tokens[lines].max(2) >= 0, targets.own[lines]
        part: dict[str, Any] = {"pooled": pooled, by_column(by): value} if by else {}
        for within in dict.fromkeys((1, params["top_k"])):
            hits = found(seen.ranks[:, lines], within)
            for site, hit in zip(sites, hits, strict=True):
                counts, *others = (_counts(jack, *each) for each in zip(hit.T, scored.T, own.T, strict=True))
                shares = {name: each["share"] for name, each in zip(targets.names[1:], others, strict=True)}
                place = {"within": within} | site.columns
                detection.append(part | place | counts | {"decoy": None} | shares)
            for s, name in enumerate(targets.names):
                sources = here.filter(targets=name, within=within).select(
                    first_layer=pl.col("layer").median(),
                    attention=(pl.col("source") == "attention").sum(),
                    mlp=(pl.col("source") == "mlp").sum(),
                    attention_alone=pl.col("attention_alone").sum(),
                    mlp_alone=pl.col("mlp_alone").sum(),
                )
                if first["source"].null_count():
                    sources = sources.select("first_layer")
                line = _counts(jack, hits.max(0)[:, s], scored[:, s], own[:, s]) | {"p_value": None}
                if within == 1 and name == "target":
                    line["p_value"] = targets.p_value(seen.on_top, units, lines, params["seed"])
                summary.append(part | {"within": within, "targets": name} | line | sources.row(0, named=True))
    return {
        name: pl.DataFrame(lines, infer_schema_length=None).cast(
            {k: v for k, v in FLOATS.items() if k in lines[0]}
        )  # type: ignore[arg-type]
        for name, lines in (("lens_detection", detection), ("lens_summary", summary))
    }
