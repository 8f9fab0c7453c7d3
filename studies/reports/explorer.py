"""What the report's explorer shows of some prompts: the lens, each probe's output, and each head's attention."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from scipy.special import softmax

from ...analyze.common.result import Result
from ...analyze.common.samples import site_keys
from ...analyze.common.sentences import highest, last_words, named_site, short_site
from ...analyze.lenses.grid import grid_table
from ...analyze.probes.result import ProbeResult
from ...schemas.sites import STREAM, Site, parse_names, parse_numbers, site_of
from ...store.runs import KEY, Run
from ...system.errors import InputError
from .opening import answers_of

PROMPTS, MAX_PROMPTS = 12, 40
TOKENS, TOP_K, PROBES, LONGEST_PROMPT = 32, 3, 6, 5000
MAX_CELLS, MAX_PRODUCTS = 8000, 3e11
"""Of the lens: the positions times the sites, and the multiplications that they take."""
MAX_WEIGHTS = 500_000


def explorer_data(run: Run, results: Sequence[Result], wanted: list[int] | None) -> dict[str, Any] | None:
    """From the arrays. `wanted` are the examples; by default those of saved lens grids, or some spread over the run."""
    sites = _lens_sites(run)
    ids = (
        _examples(run, results)
        if wanted is None
        else run.examples.filter(pl.col("example_id").is_in(wanted))["example_id"].to_list()
    )
    tokens = run.lines_of("tokens", ids).filter(
        pl.col("position") > pl.max("position").over("example_id") - TOKENS
    )
    tokens = tokens.select(*KEY, "row_id", "token")
    cells = MAX_CELLS if not sites else min(MAX_CELLS, MAX_PRODUCTS / run.readout.n_tokens / run.width)
    sizes = (
        tokens.group_by("example_id", maintain_order=True)
        .agg(pl.count("row_id"))
        .filter(pl.col("row_id") > 0)
    )
    fitting = sizes.filter(pl.col("row_id").cum_sum().shift(fill_value=0) * len(sites) < cells).head(
        MAX_PROMPTS
    )
    tokens = tokens.join(fitting, on="example_id", how="semi", maintain_order="left")
    index = tokens.drop_nulls("row_id").join(run.examples, on="example_id", maintain_order="left")
    if index.is_empty():
        return None

    def normalised(site: Site, samples: pl.DataFrame) -> np.ndarray:
        return run.readout.normalise(run.values(site, samples))

    labels = _marked_labels(run, results)
    grid = grid_table(run, index, sites, normalised, TOP_K, labels, False) if sites else None
    data = _prompts(tokens, index, grid, labels) | {"probes": _probes(run, results, index)}
    for prompt in data["prompts"]:
        prompt["answers"] = answers_of(run, index.row(prompt["first"], named=True))
    if any(run.has(Site("pattern", layer)) for layer in run.layers):
        data |= _attention(run, results, tokens, data["prompts"])
    if wanted and fitting.height < len(ids):
        data["note"] = f"There is room for {fitting.height} of the {len(ids):,} examples that were asked for."
    return data if sites or data["probes"] or "heads" in data else None


def saved_data(results: Sequence[Result]) -> dict[str, Any] | None:
    """For a store whose arrays are not at hand: the first saved grid of the plain lens."""
    for result in _grids(results):
        if (
            not (result.params.get("tuned") or result.params.get("jacobian"))
            and result.params["norm"]
            and not result.table["position"].null_count()
        ):
            grid = result.table.filter(
                pl.col("example_id").rank("dense") <= MAX_PROMPTS, pl.col("rank") <= TOP_K
            )
            token = pl.col("input") if "input" in grid.columns else pl.format("position {}", "position")
            index = grid.select(*KEY, "prompt", token=token).unique(KEY, keep="first", maintain_order=True)
            labels = [label for label in (result.params["target"], result.params["against"]) if label]
            return _prompts(index, index, grid, labels) | {"probes": []}
    return None


def _grids(results: Sequence[Result]) -> list[Result]:
    return [each for each in results if "lens_grid" in each.tables]


def _lens_sites(run: Run) -> list[Site]:
    """The embedding, and the last stored state of the stream in each layer."""
    stored = [Site(name, layer) for layer in run.layers for name in STREAM if run.has(Site(name, layer))]
    last = {site.layer: site for site in stored}
    return list(dict.fromkeys([*stored[:1], *last.values()])) if run.has_readout else []


def _examples(run: Run, results: Sequence[Result]) -> list[int]:
    saved = [
        each for result in _grids(results) for each in parse_numbers(result.params["example"], "example")
    ]
    answered = run.examples.drop_nulls("correct")
    ids = (answered if answered.height else run.examples)["example_id"]
    return saved or ids.sample(min(PROMPTS, len(ids)), seed=0).to_list()


def _marked_labels(run: Run, results: Sequence[Result]) -> list[str]:
    """The first two that were looked for among the tokens."""
    looking = [*_grids(results), *(each for each in results if each.kind in ("lens", "attribute"))]
    named = (each.params[name] for each in looking for name in ("target", "against"))
    return [name for name in dict.fromkeys(named) if name in run.examples.columns][:2]


def _prompts(
    tokens: pl.DataFrame, index: pl.DataFrame, grid: pl.DataFrame | None, labels: list[str]
) -> dict[str, Any]:
    """Each prompt's `stored` tokens have lines of `index`, counted from `first`. Its `lens` is by site and line."""
    prompts, sites = [], []
    if grid is not None:
        sites = [
            named_site(row) for row in grid.select(site_keys(grid)).unique(maintain_order=True).to_dicts()
        ]
        top = pl.struct("token", pl.col("probability").round(3), "spells")
        grid = grid.group_by(*site_keys(grid), *KEY, maintain_order=True).agg(top=top)
    for own in index.with_row_index("_line").partition_by("example_id"):
        example, shown = own["example_id"][0], tokens.filter(example_id=own["example_id"][0])
        prompt = {
            "name": f"{example}: {last_words(own['prompt'][0], 100)}",
            "text": last_words(own["prompt"][0], LONGEST_PROMPT),
            "wrong": "correct" in own.columns and own["correct"][0] is False,
            "tokens": shown["token"].to_list(),
            "cut": shown["position"][0] > 0,
            "stored": shown["position"].is_in(own["position"].implode()).arg_true().to_list(),
            "first": own["_line"][0],
        }
        if grid is not None:
            parts = grid.filter(example_id=example).partition_by(site_keys(grid))
            prompt["lens"] = [
                [[list(top.values()) for top in cell] for cell in part["top"].to_list()] for part in parts
            ]
        prompts.append(prompt)
    return {"prompts": prompts, "sites": sites, "labels": labels}


def _probes(run: Run, results: Sequence[Result], index: pl.DataFrame) -> list[dict[str, Any]]:
    """For the probes that give one number or class, the output at their best site for each line of `index`."""
    found: list[dict[str, Any]] = []
    for result in results:
        if len(found) < PROBES and isinstance(result, ProbeResult):
            params, plain = result.params, "dimensions" not in result.summary and not result.params["by"]
            if plain and params["kind"] in ("linear", "logistic", "means") and "probe" not in params:
                with suppress(InputError):  # it has no weights that apply alone, or this copy lacks its layer
                    found.append(_outputs(run, result, index))
    return found


def _outputs(run: Run, result: ProbeResult, index: pl.DataFrame) -> dict[str, Any]:
    best, params = result.best.row(0, named=True), result.params
    fitted = result.fitted(*(site := site_of(best)))
    scores = fitted(run.values(site, index))
    marks = run.marks.filter(pl.col("mark").is_in(parse_names(params["at"]))).unique(KEY)
    tested = index.select(KEY).join(marks, on=KEY, how="left", maintain_order="left")["mark"].is_not_null()
    found = {
        "name": f"{params['target']}, from {short_site(best)}",
        "at": params["at"] or "all",
        "tested": (tested | (params["at"] in (None, "all"))).to_list(),
        "classes": list(map(str, fitted.classes)),
    }
    if not fitted.classes:
        return found | {"values": pl.Series(scores).round_sig_figs(3).fill_nan(None).to_list()}
    chances = softmax(scores, axis=1).max(1).round(2).tolist() if fitted.kind == "logistic" else None
    return found | {"values": scores.argmax(1).tolist(), "chances": chances}


def _attention(
    run: Run, results: Sequence[Result], tokens: pl.DataFrame, prompts: list[dict[str, Any]]
) -> dict[str, Any]:
    """Gives each prompt its `attention`: a byte of percent for each head, stored token and token up to that."""
    pairs = tokens.drop_nulls("row_id").join(
        tokens.select("example_id", key="position"), on="example_id", maintain_order="left_right"
    )
    pairs = pairs.filter(pl.col("key") <= pl.col("position"))
    rows, keys = pairs["row_id"].to_numpy(), pairs["key"].to_numpy()
    weights = np.hstack(
        [np.rint(100 * run.patterns.weights(layer, rows, keys)).astype(np.uint8) for layer in run.layers]
    )
    names = [f"{layer}.{head}" for layer in run.layers for head in range(run.n_heads)]
    first = _notable_head(results)
    interest = weights[keys > 0].sum(0, dtype=float) + np.where(np.array(names) == first, np.inf, 0)
    kept = np.sort(np.argsort(-interest, kind="stable")[: max(MAX_WEIGHTS // pairs.height, 1)])
    for prompt, example in zip(prompts, pairs["example_id"].unique(maintain_order=True), strict=True):
        own = weights[pairs["example_id"].to_numpy() == example][:, kept]
        prompt["attention"] = base64.b64encode(own.T.tobytes()).decode()
    heads = [names[place] for place in kept]
    return {"heads": heads, "head": heads.index(first) if first in heads else 0, "all_heads": len(names)}


def _notable_head(results: Sequence[Result]) -> str | None:
    """The one to show first."""
    for table, column in (("attribute_results", "logit"), ("attention_results", "attention")):
        for result in results:
            if table in result.tables and (heads := result[table].drop_nulls("head")).height:
                row = highest(heads, column)
                return f"{row['layer']}.{row['head']}"
    return None
