"""Prompts that are nearly the same text. Where nothing else says which samples are related, these stay together."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from ...store.labels.own_text import OwnText
from ...store.labels.tables import Derived
from ...store.runs import Run
from ...system.errors import InputError
from ...system.inputs import Inputs

NEAR_DUPLICATES = "near_duplicates"
"""The label that numbers their sets, for the length of an analysis."""
KEPT_TOGETHER = (
    "Some prompts are near-duplicates, and each set of those counts as one group. To say yourself which prompts are "
    "related, name a label with --group."
)
SIMILARITIES = (0.55, 0.65, 0.75, 0.85, 0.95)
"""Texts are linked at the first. A set that is too large is linked again at the next, and after the last not at all."""
LARGEST, LARGEST_PIECE = 0.2, 0.1
"""A set with a larger share of the texts is a template; and so is such a piece of one, with one filler."""
WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|\S"
OF_TEMPLATE = 0.9
"""A word in so many of the texts makes no pair, which would only count its neighbour again. Nor does a word in one."""
RARE = 0.1
"""Terms in fewer of the texts all weigh the same, so that one serial number does not outweigh a sentence."""
ENDS = 1000
"""Of a longer text, so many characters at each end are compared."""
MOST_PRODUCTS, AT_ONCE = 2e8, 2**22


def similar_pairs(texts: pl.Series) -> coo_array:
    """The cosines between distinct texts that reach the least similarity.

    A text is its words and pairs of words, each weighted by how rare it is, so a shared template weighs nothing.
    """
    count, words = len(texts), pl.col("text").str.to_lowercase().str.extract_all(WORD)
    lines = texts.to_frame("text").with_row_index("line").select("line", word=words).explode("word")
    own = pl.when(pl.col("line").n_unique().over("word").is_between(2, OF_TEMPLATE * count)).then("word")
    lines = lines.with_columns(own=own).with_columns(
        pair=pl.concat_str("own", pl.col("own").shift(-1).over("line"), separator=" ")
    )
    terms = pl.concat([lines.select("line", term=name).drop_nulls() for name in ("word", "pair")]).unique()
    line, term = terms["line"].to_numpy(), terms["term"].rank("dense").to_numpy()
    holders = np.bincount(term)
    # In a large set the commonest terms are left out, since they weigh least and cost most.
    order = np.argsort(holders, kind="stable")
    commonest = holders[order][np.cumsum(holders[order].astype(float) ** 2) <= MOST_PRODUCTS].max()
    weights = np.log(np.minimum(count / holders[term], 1 / RARE)) * (holders[term] <= commonest)
    lengths = np.sqrt(np.bincount(line, weights**2, count))
    kept = (weights > 0) & (holders[term] > 1)
    vectors = csr_array(
        (weights[kept] / lengths[line[kept]], (line[kept], term[kept])), (count, len(holders))
    )
    found, step = [], max(int(AT_ONCE * count / max((holders[term[kept]]).sum(), 1)), 1)
    for start in range(0, count, step):
        block = coo_array(vectors[start : start + step] @ vectors.T)
        near = (block.data >= SIMILARITIES[0]) & (block.row + start < block.col)
        found.append((block.data[near], block.row[near] + start, block.col[near]))
    cosines, *ends = map(np.concatenate, zip(*found, strict=True))
    return coo_array((cosines, tuple(ends)), (count, count))


def near_duplicate_sets(texts: pl.Series, slices: np.ndarray) -> np.ndarray | None:
    """A number for each text's set, or None if no two distinct texts share one. No set is too large in any slice."""
    half = pl.concat_str(pl.col("text").str.head(ENDS), pl.col("text").str.slice(ENDS).str.tail(ENDS))
    texts = texts.to_frame("text").select(half.fill_null("")).to_series()
    distinct, places = texts.unique().sort(), (texts.rank("dense") - 1).to_numpy().astype(int)
    pairs, members = similar_pairs(distinct), np.unique(np.stack([places, slices], 1), axis=0)
    counts, largest = np.bincount(members[:, 1]), np.full(len(distinct), LARGEST)
    linked = np.ones(pairs.nnz, bool)
    for least in (*SIMILARITIES[1:], np.inf, np.inf):
        graph = coo_array((linked[linked], (pairs.row[linked], pairs.col[linked])), pairs.shape)
        sets = connected_components(graph, directed=False)[1]
        cells, sizes = np.unique(
            np.stack([sets[members[:, 0]], members[:, 1]], 1), axis=0, return_counts=True
        )
        allowed = largest[np.unique(sets, return_index=True)[1]][cells[:, 0]] * counts[cells[:, 1]]
        too_large = cells[(sizes > 1) & (sizes > allowed), 0]
        largest[np.isin(sets, too_large)] = LARGEST_PIECE
        linked &= ~np.isin(sets[pairs.row], too_large) | (pairs.data >= least)
    return sets[places] if linked.any() else None  # type: ignore


def with_near_duplicates(runs: Sequence[Run], options: Mapping[str, Any]) -> list[Run]:
    """The runs with the label `NEAR_DUPLICATES`, if the examples that an analysis will take have any."""
    first = runs[0]
    if (
        first.manifest.task.name != "prompts"
        or first.manifest.task.groups
        or NEAR_DUPLICATES in first.derived
    ):
        return list(runs)
    target, split = options.get("target"), options.get("by") or options.get("across")
    chosen = [_chosen(run, options, target, split) for run in runs]
    lines = pl.concat(chosen, how="vertical_relaxed")
    of_runs = np.repeat(np.arange(len(runs)), list(map(len, chosen)))
    slices = np.unique(
        np.stack([of_runs, lines["slice"].rank("dense").fill_null(0)], 1), axis=0, return_inverse=True
    )[1]
    if lines.is_empty() or (sets := near_duplicate_sets(lines["text"], slices.ravel())) is None:
        return list(runs)
    classes = lines.select("class", set=sets).drop_nulls().group_by("class").n_unique()["set"]
    if len(classes) and 2 * (classes == 1).sum() > len(classes):  # the label says which wording a prompt has
        return list(runs)
    found, start = [], int(sets.max()) + 1
    for number, (run, own) in enumerate(zip(runs, chosen, strict=True)):
        ids = run.examples["example_id"]
        values = ids.replace_strict(own["example_id"], sets[of_runs == number], default=ids + start)
        found.append(
            run.with_derived({NEAR_DUPLICATES: Derived("examples", values.alias(NEAR_DUPLICATES), Inputs())})
        )
    return found


def _chosen(run: Run, options: Mapping[str, Any], target: Any, split: Any) -> pl.DataFrame:
    """For each example that passes `where` and has the target: its own text, its slice, and any class of its."""
    ids, columns = None, run.columns("examples")
    if options.get("where"):
        with suppress(InputError):  # the analysis will choose other marks, or say what is wrong
            ids = run.samples(at=options.get("at") or "last", where=options["where"])["example_id"].unique()
    lines = run.examples if ids is None else run.lines_of("examples", ids)
    labelled = isinstance(target, str) and target in columns
    lines, own = lines.drop_nulls(target) if labelled else lines, OwnText(run.manifest)
    named = labelled and lines[target].dtype == pl.String
    return lines.select(
        "example_id",
        text=own.of_column(pl.col("prompt")),
        slice=pl.col(split).cast(pl.String) if split in columns else pl.lit(None, pl.String),
        **{"class": pl.col(target) if named else pl.lit(None, pl.String)},
    )
