"""The pieces from which a result says, in a sentence, what its tables show."""

from typing import Any

import polars as pl

from ...schemas.sites import STREAM, Site, site_of

LEVEL = 0.05
"""A sentence reports an effect when its p-value is at most this."""


def p_text(p_value: float) -> str:
    return f"p = {p_value:.2g}"


def capitalised(text: str) -> str:
    """Labels and initials within it keep their case."""
    return text[:1].upper() + text[1:]


def last_words(text: str, most: int) -> str:
    """The end of a text in at most `most` characters, from the start of a word if there is one."""
    if len(text) <= most:
        return text
    _, space, words = text[-most:].partition(" ")
    return "…" + (words if space and words.strip() else text[1 - most :])


def figure(value: float | None, form: str = ".2f") -> str:
    return "none" if value is None else format(value, f"z{form}")


def span(values: pl.Series, form: str = ".2f") -> str:
    """From the least to the greatest, or the one figure that they all have."""
    ordered = values.drop_nulls().sort().to_list() or [None]
    return " to ".join(dict.fromkeys(figure(end, form) for end in (ordered[0], ordered[-1])))


def with_interval(row: dict[str, Any], column: str = "score", form: str = ".2f") -> str:
    bounds = "" if row.get("ci_low") is None else f" ({row['ci_low']:z{form}} to {row['ci_high']:z{form}})"
    return figure(row[column], form) + bounds


def interval_text(row: dict[str, Any], form: str = ".2f") -> str:
    """With the space before it, or empty."""
    ends = row.get("ci_low"), row.get("ci_high")
    return "" if None in ends else f" (95% interval {figure(ends[0], form)} to {figure(ends[1], form)})"


def named_site(row: dict[str, Any]) -> str:
    if Site(row["site"], 0).is_added:
        return row["site"] if row.get("feature") is None else f"feature {row['feature']} of {row['site']}"
    if row["site"] == "neurons" and row.get("neuron") is not None:
        return f"neuron {row['layer']}.{row['neuron']}"
    if (head := site_of(row).head) is not None:
        return f"{row['site']} of head {row['layer']}.{head}"
    return f"{row['site']} of layer {row['layer']}"


def short_site(row: dict[str, Any]) -> str:
    """For a headline, in which the stream's sites go by their layer."""
    return f"layer {row['layer']}" if row["site"] in STREAM else named_site(row)


def part_name(row: dict[str, Any]) -> str:
    if row["part"] == "head":
        return f"head {row['layer']}.{row['head']}"
    return row["part"] if row["layer"] is None else f"{row['part']} {row['layer']}"


def highest(table: pl.DataFrame, column: str) -> dict[str, Any]:
    return table.sort(column, descending=True, nulls_last=True, maintain_order=True).row(0, named=True)


def pooled(table: pl.DataFrame) -> pl.DataFrame:
    return table.filter("pooled") if "pooled" in table.columns else table


def scope(params: dict[str, Any]) -> str:
    """What sets an analysis apart from others of its kind and target."""
    words = []
    if params.get("where"):
        words.append(f"where {params['where']}")
    if params.get("subspace"):
        words.append(f"within {params['subspace']}")
    if params.get("given"):
        words.append(f"given {params['given']}")
    if params.get("test_where"):
        words.append(f"tested where {params['test_where']}")
    elif params.get("cv"):
        words.append("random split" if params["cv"] == "random" else "grouped folds")
    return f" ({'; '.join(words)})" if words else ""
