"""What each result shows, in a sentence computed from its tables, and how to read its chart."""

from collections.abc import Callable
from typing import Any

import polars as pl

from ...analyze.common.result import Result
from ..evidence_test.verdicts import RULE

METRICS = {"r2": "R²", "variance_explained": "a share of variance of"}


def figure(value: float | None, form: str = ".2f") -> str:
    return "none" if value is None else format(value, f"z{form}")


def with_interval(row: dict[str, Any], column: str = "score", form: str = ".2f") -> str:
    bounds = "" if row.get("ci_low") is None else f" ({row['ci_low']:{form}} to {row['ci_high']:{form}})"
    return figure(row[column], form) + bounds


def place(row: dict[str, Any]) -> str:
    return f"{row['site']} of layer {row['layer']}"


def highest(table: pl.DataFrame, column: str) -> dict[str, Any]:
    return table.sort(column, descending=True, nulls_last=True, maintain_order=True).row(0, named=True)


def pooled(table: pl.DataFrame) -> pl.DataFrame:
    return table.filter("pooled") if "pooled" in table.columns else table


def scope(params: dict[str, Any]) -> str:
    """What sets an analysis apart from others of its kind and target."""
    words = [f"where {params['where']}"] if params.get("where") else []
    words += [f"given {params['given']}"] if params.get("given") else []
    words += [f"tested where {params['test_where']}"] if params.get("test_where") else []
    words += {"random": ["random split"], "grouped": ["grouped folds"]}.get(
        not params.get("test_where") and params.get("cv") or "", []
    )
    return f" ({'; '.join(words)})" if words else ""


def _probe(result: Result) -> str:
    params, table = result.params, result.table
    best = highest(table.filter(metric=table["metric"][0]), "score")
    if best["score"] is None:
        return f"A saved probe predicted {params['target']} for {best['n']:,} samples."
    beside = [
        f"{name} {best[column]:z.2f}"
        for column, name in (
            ("baseline", "inputs alone"),
            ("control", "shuffled labels"),
            ("ceiling", "ceiling"),
        )
        if best[column] is not None
    ]
    return (
        f"{'A saved' if 'probe' in params else 'A'} {params['kind']} probe for {params['target']} at "
        f"{params['at']}{scope(params)} peaks at "
        f"{METRICS.get(best['metric'], best['metric'])} {with_interval(best)}, at {place(best)}"
        f"{' for one value of ' + params['by'] if params['by'] else ''}; {', '.join(beside)}."
    )


def _lens(result: Result) -> str | None:
    if "lens_summary" not in result.tables:
        return None
    rows = {
        row["targets"]: row for row in pooled(result["lens_summary"]).filter(within=1).iter_rows(named=True)
    }
    own = rows["target"]
    decoy = f", decoy {figure(rows['decoy']['share'], '.0%')}" if "decoy" in rows else ""
    text = (
        f"The lens puts {result.params['target']} on top in some layer for {own['detected']:,} of {own['n']:,} "
        f"samples{scope(result.params)}: {with_interval(own, 'share', '.0%')}; shuffled targets "
        f"{rows['shuffled']['share']:.0%}{decoy}."
    )
    if own["detected"] and own.get("mlp") is not None:
        text += f" An MLP brings it there in {own['mlp'] / own['detected']:.0%} of those."
    return text


def _umap(result: Result) -> str | None:
    best = highest(result.table, "silhouette")
    if best["silhouette"] is None:
        return None
    return (
        f"Clusters by {result.params['color']} at {result.params['at']} are clearest at {place(best)}: "
        f"silhouette {with_interval(best, 'silhouette')}; shuffled labels {best['control']:z.2f}."
    )


def _swap(result: Result) -> str:
    own, counts = (
        result.table.filter(search="influence"),
        {row["search"]: row for row in result["swap_summary"].iter_rows(named=True)},
    )
    if own.height == 1:
        row = own.row(0, named=True)
        outcome = (
            "never gives"
            if row["least_k"] is None
            else f"needs {row['least_k']:,} of {result.summary['width']:,} dimensions to give"
        )
        text = f"{outcome} {row['goal']} for “{row['prompt'].strip()[-60:]}” (unedited: {row['unedited']})"
    else:
        text = (
            f"reaches {result.params['target']} in {counts['influence']['reached']} of "
            f"{counts['influence']['n']} prompts"
        )
    controls = "".join(
        f"; {name} reaches its goal in {row['reached']} of {row['n']}"
        for name, row in counts.items()
        if name != "influence"
    )
    return f"Swapping {place(result.params)} {text}{controls}."


def _patch(result: Result) -> str:
    best = highest(result.table, "effect")
    return (
        f"Over {best['n']} pairs, patching does most at {place(best)}, position {best['place']}: "
        f"{with_interval(best, 'effect')} of the way to the source."
    )


def _steer(result: Result) -> str:
    table = result.table.with_columns(random=pl.col("effect").shift(-1), size=pl.col("effect").abs())
    best = highest(table.filter(edit="steered"), "size")
    strength = "" if best["strength"] is None else f" at strength {best['strength']:g}"
    if best["effect"] is None:
        return f"Editing {place(result.params)}{strength} changes {figure(best.get('changed'), '.0%')} of answers."
    watched = "the right answer" if result.params["watch"] is None else f"“{result.params['watch']}”"
    what = "the squared error" if "mse_after" in best else f"the log-probability of {watched}"
    return (
        f"Editing {place(result.params)}{strength} changes {what} by "
        f"{with_interval(best, 'effect', '.3g')}; a random direction by {figure(best['random'], '.3g')}."
    )


def _evidence(result: Result) -> str:
    *criteria, whole = result["evidence_verdicts"].select("name", "verdict").rows()
    listed = "; ".join(f"{name}: {verdict}" for name, verdict in criteria if verdict != "describes")
    return f"Is {result.params['target']} used? {whole[1].capitalize()} ({listed})."


FINDINGS: dict[str, Callable[[Result], str | None]] = {
    "lens": _lens,
    "probe": _probe,
    "umap": _umap,
    "swap": _swap,
    "patch": _patch,
    "steer": _steer,
    "evidence": _evidence,
}
CAPTIONS = {
    "lens": "The share of samples whose target is among the top tokens at each depth. Only the gap above the shuffled "
    "targets and the decoy says that the model holds this example's value. The bars show where it first appears.",
    "probe": "The score on samples that the probe was not fitted on. It means something only above the other lines: "
    "what the tokens give with no model, and what shuffled labels give. No function of the activation can pass the "
    "ceiling. A peak is the best of many sites, so it is slightly optimistic.",
    "umap": "Each point is a distinct activation; hover to see a prompt. Distances between clusters mean little, so "
    "trust the silhouette, which is computed before embedding: 1 is perfect separation, and 0 none.",
    "swap": "Left: the answers as the k most influential dimensions are swapped. Middle: a search succeeds where its "
    "line touches 0. If decoys succeed as readily, reaching the target says nothing. Right: each dimension alone.",
    "patch": (
        "How far putting the source's activation at one site and position moves the target's output "
        "toward the source's."
    ),
    "steer": "The edit's effect on the output. Only the gap from the random direction is due to the direction itself.",
    "evidence": RULE,
}
