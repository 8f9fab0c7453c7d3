"""Choosing the samples of an analysis, with clear errors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...schemas.sites import HEAD_SITES, Names, Numbers, Site, format_numbers, parse_names, parse_numbers
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from .near_duplicates import KEPT_TOGETHER, NEAR_DUPLICATES
from .pooling import Texts

BY = "_by"
RESULT_COLUMNS = {
    *("run", "analysis_id", "target", "site", "layer", "metric", "score", "ci_low", "ci_high", "control"),
    *("baseline", "ceiling", "n", "degree", "polynomial", "penalty", "within", "detected", "share", "pooled"),
    *("p_value", "chance", "baseline_kind", "margin", "margin_low", "margin_high", "chosen_by"),
    *("direction", "own_output", "n_own_output"),
    *("strength", "edit", "norm", "effect", "changed", "correct_before", "correct_after"),
    *(
        "shuffled",
        "decoy",
        "n_decoy",
        "targets",
        "first_layer",
        "attention",
        "mlp",
        "attention_alone",
        "mlp_alone",
    ),
}


def require_run(run: Any) -> Run:
    if not isinstance(run, Run):
        cure = "store.run()" if hasattr(run, "all_runs") else "open_store(path).run()"
        raise InputError(f"This takes a run, not {type(run).__name__}: {cure}")
    return run


def choose_samples(
    run: Run, at: Names | None, where: str | None, labels: Sequence[str | None]
) -> pl.DataFrame:
    """The index at some marks, which must have each of `labels` and at least one line."""
    index = require_run(run).samples(at=at, where=where)
    run.look_for(*labels)
    for label in filter(None, labels):
        require_choice("label", label, index.columns)
        if index[label].dtype.is_nested():
            raise InputError(f"The label {label!r} holds lists or records. An analysis needs plain values.")
    if index.is_empty():
        raise InputError(f"No example of {run.name!r} is left at {', '.join(parse_names(at))} where {where}.")
    return index


def drop_missing(index: pl.DataFrame, labels: Sequence[str | None], notes: list[str]) -> pl.DataFrame:
    for label in filter(None, labels):
        column = index[label]
        present = column.is_finite().fill_null(False) if column.dtype.is_float() else column.is_not_null()
        if not present.any():
            raise InputError(f"The label {label!r} is missing from all {index.height:,} chosen samples.")
        if missing := (~present).sum():
            notes.append(f"Left out {missing:,} of {index.height:,} samples that have no {label}.")
        index = index.filter(present)
    return index


def codes(column: pl.Series) -> np.ndarray:
    """Equal values as equal integers from 0, in sorted order. Null is a value too."""
    if column.dtype in (pl.Boolean, pl.Null):
        column = column.cast(pl.Int8)
    return np.unique(column.rank("dense").fill_null(0).to_numpy(), return_inverse=True)[1]


def row_keys(run: Run, index: pl.DataFrame) -> np.ndarray:
    """Equal where two samples are the same vector at every site."""
    if not index["row_id"].null_count():
        return codes(index["row_id"])
    ends = (
        run.lines_of("tokens", index["example_id"])
        .group_by("example_id")
        .agg(_key=pl.col(run.kind.input_column))
    )
    sequences = index.select("example_id").join(ends, on="example_id", how="left", maintain_order="left")[
        "_key"
    ]
    return codes(sequences.cast(pl.List(pl.String)).list.join(" "))


def input_spans(run: Run, index: pl.DataFrame) -> tuple[Texts, np.ndarray]:
    """Each sample's whole example, and the line of its own token there. That of a mean is the last."""
    texts = Texts.of(run, run.lines_of("tokens", index["example_id"].unique()), index)
    positions = texts.sizes - 1 if index["position"].null_count() else index["position"].to_numpy()
    return texts, texts.starts + positions


def link(keys: list[np.ndarray]) -> np.ndarray:
    """Number the sets of samples that are joined, however indirectly, by an equal value of any key."""
    n = len(keys[0])
    firsts = [first[inverse] for _, first, inverse in (np.unique(key, True, True) for key in keys)]
    edges = np.tile(np.arange(n), len(keys)), np.concatenate(firsts)
    return connected_components(
        coo_array((np.ones(n * len(keys), bool), edges), shape=(n, n)), directed=False
    )[1]


def distinct_rows(values: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The first line of each distinct row, and each line's place among those."""
    places: dict[str, int] = {}
    rows = np.array([places.setdefault(digest(row.tobytes()), len(places)) for row in values])
    return np.unique(rows, return_index=True)[1], rows


def default_group(run: Run, at: Names | None) -> str | None:
    """The label that the run's task keeps together at all of these marks; or else that of any near-duplicates.

    Samples of one prompt are related too.
    """
    groups = run.manifest.task.groups
    named = {groups.get(mark, groups.get("*")) for mark in parse_names(at) or ["*"]}
    group = named.pop() if len(named) == 1 else None
    if group is None and NEAR_DUPLICATES in run.derived:
        remark(KEPT_TOGETHER)
        return NEAR_DUPLICATES
    group = "prompt_id" if run.samples_per_prompt > 1 and group in (None, "example_id") else group
    run.look_for(group)
    return group


def related(run: Run, index: pl.DataFrame, at: Names | None, group: str | None) -> np.ndarray:
    """The units of an interval: samples that share a row, or a value of `group` or of the task's own."""
    return link([row_keys(run, index), codes(index[group or default_group(run, at) or "example_id"])])


def slices(index: pl.DataFrame, by: str | None) -> Iterator[tuple[Any, np.ndarray]]:
    """Each value of a label with its lines, in order."""
    if by is None:
        yield None, np.arange(index.height)
        return
    numbered = codes(index[by])
    order = np.argsort(numbered, kind="stable")
    for lines in np.split(order, np.flatnonzero(np.diff(numbered[order])) + 1):
        yield index[by][int(lines[0])], lines


def by_column(by: str) -> str:
    """The name under which a result's tables hold the label that splits it."""
    return f"by_{by}" if by.lower() in RESULT_COLUMNS else by


def with_own_by(table: pl.DataFrame, by: str | None) -> pl.DataFrame:
    """A result's table with that label as `BY`, so that a chart can add columns of any name."""
    return table.rename({by_column(by): BY}) if by else table


def site_keys(table: pl.DataFrame) -> list[str]:
    """The columns that say which site a line of a result is about."""
    has_heads = "head" in table.columns and table["site"].is_in(HEAD_SITES).any()
    return ["site", "layer", "head"] if has_heads else ["site", "layer"]


def site_table(sites: Sequence[Site]) -> pl.DataFrame:
    """Those columns, with a line for each site."""
    schema = {"site": pl.String, "layer": pl.Int64}
    if any(site.head is not None for site in sites):
        schema["head"] = pl.Int64
    return pl.DataFrame([site.columns for site in sites], schema=schema)


def with_site(frame: pl.DataFrame, site: Site) -> pl.DataFrame:
    return frame.join(site_table([site]), how="cross", maintain_order="left")


def require_apart_from_heads(by: str | None, sites: Sequence[Site]) -> None:
    if by == "head" and any(site.head is not None for site in sites):
        raise InputError(
            "A result over heads has its own column head, so --by needs a label of another name."
        )


def find_examples(run: Run, example: Numbers | None, prompt: str | None) -> list[int]:
    """The ids of stored examples, given by id or by text. A final space or a preamble may be left out."""
    examples = run.examples
    if example is not None:
        if prompt is not None:
            raise InputError("Give --example or --prompt, not both.")
        ids = parse_numbers(example, "example")
        if missing := set(ids) - set(examples["example_id"]):
            some = ", ".join(map(str, examples["example_id"][:5]))
            raise InputError(
                f"The run {run.name!r} has no example {format_numbers(missing)}. It has {some}, …"
            )
        return ids
    text, stored = str(prompt), pl.col("prompt")
    loose = stored.str.strip_chars_end()
    for condition in (stored == text, loose == text.rstrip(), loose.str.ends_with(f"\n{text.rstrip()}")):
        if len(ids := examples.filter(condition)["example_id"]):
            return [ids[0]]
    raise InputError(
        f"The run {run.name!r} has no prompt {prompt!r}. Its prompts are such as {examples['prompt'][0]!r}; "
        "extract others with --prompts."
    )
