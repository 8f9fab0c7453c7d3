"""`swap`: exchange dimensions of the stream between two marks, and see how few change the answer."""

import itertools
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.intervals import wilson
from ...analyze.common.result import Computed
from ...schemas import options as o
from ...schemas.edits import Edit
from ...schemas.options import Flag
from ...schemas.sites import SITES, Names, format_numbers, parse_names, require_site
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ..common.answers import spell
from ..common.cases import Case, draw, load_cases, matching_ids
from ..common.experiment import ModelOptions, experiment
from .expressions import named_cases
from .ranking import rank_test
from .result import SwapResult
from .search import Search, k_grid

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

TOP_SHARE = 0.02


class SwapOptions(ModelOptions):
    prompt: o.Prompt = None
    example: o.ExampleIds = None
    where: o.Where = None
    sample: o.Sample = 3
    site: o.OneSite = "resid_pre"
    layer: o.OneLayer = 0
    at: Annotated[Names, Flag("The two marks to swap between.", "MARKS", listed=True)] = "op1,op2"
    target: Annotated[str, Flag("The label with the answer to aim at.", "LABEL")] = "swapped_answer"
    points: Annotated[int, Flag("How many values of k to try. Large ones are thinned out.")] = 64
    controls: Annotated[int, Flag("How many random orders, and how many decoy answers.")] = 3


@analysis(SwapOptions)
def swap(run: Run, options: SwapOptions) -> SwapResult:
    """Rank dimensions by how swapping each moves the model toward `target`, then swap the top k together.

    Both controls run `controls` times: dimensions in random order, and the same search aimed at an
    unrelated answer. docs/reference/interventions.md describes each option.
    """
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    require_choice("label", options.target, run.examples.columns)
    require_at_least(2, points=options.points)
    require_at_least(0, controls=options.controls, seed=options.seed)
    marks, notes = parse_names(options.at), []
    params = options.saved("prompt", "example", "where", "sample")
    if options.prompt is not None or options.example is not None:
        cases = named_cases(run, options.example, options.prompt)
        for case in cases:
            if problem := _unusable(run, case.labels, options.target):
                raise InputError(f"The {options.target} of {case} {problem}, so there is nothing to aim at.")
        stored = set(run.examples["example_id"]) >= {case.id for case in cases}
        params |= (
            {"example": format_numbers(case.id for case in cases)}
            if stored
            else {"prompt": cases[0].labels["expression"]}
        )
    else:
        chosen = run.examples.filter(pl.col("example_id").is_in(matching_ids(run, options.where)))
        usable = [
            row["example_id"]
            for row in chosen.iter_rows(named=True)
            if not _unusable(run, row, options.target)
        ]
        if not usable:
            raise InputError(
                f"In every chosen example, {options.target} is missing or equals the true answer."
            )
        if left_out := chosen.height - len(usable):
            notes.append(
                f"Left out {left_out:,} examples whose {options.target} is missing or equals the true answer."
            )
        cases = load_cases(run, draw(usable, options.sample, options.seed))
        params |= {"where": options.where, "sample": options.sample}
    require_site(options.site, SITES)
    edits = [
        case.place(Edit(site=options.site, layer=options.layer, at=marks, operation="swap")) for case in cases
    ]

    def work(editor: "Editor") -> Computed:
        spell(editor, [(case, case.labels[options.target]) for case in cases])  # all of them choose any join
        found = [_search(editor, case, edit, options) for case, edit in zip(cases, edits, strict=True)]
        tables = {
            name: pl.concat([each[name] for each in found], how="diagonal_relaxed") for name in found[0]
        }
        tables["swap_summary"], summary = _summarise(
            tables["swap_results"], tables["swap_influence"], run.width
        )
        if run.width > options.points:
            notes.append(
                f"k is thinned to {options.points} of {run.width:,} values, filled in just below the first success, "
                "so a success between two larger values of k can be missed."
            )
        if already := tables["swap_results"].filter(search="influence", least_k=0).height:
            notes.append(
                f"In {already} prompts the model gives the target with no swap. They are not counted in the summary."
            )
        if summary["recurrence"] is not None:
            notes.append(
                f"Two prompts share {summary['recurrence']:.0%} of their {summary['top']} most influential "
                f"dimensions, on average; chance is {summary['top'] / run.width:.0%}."
            )
        return Computed(tables, summary, notes)

    return experiment(SwapResult, run, options, work, params, [case.id for case in cases])


def _unusable(run: Run, labels: dict[str, Any], target: str) -> str | None:
    aims, right = (
        {text.strip() for text in run.answers.texts(labels.get(name or ""))}
        for name in (target, run.answers.right)
    )
    return "is missing" if not aims else "equals the true answer" if aims & right else None


def _search(editor: "Editor", case: Case, edit: Edit, options: SwapOptions) -> dict[str, pl.DataFrame]:
    search, width = Search(editor, case, edit, options.target), case.run.width
    goals = [search.target, *search.decoys(options.controls)]
    influence = search.influence(goals)
    orders = np.argsort(-influence, axis=0, kind="stable").T
    rng = np.random.default_rng([options.seed, case.id])
    searches = [("influence", 0, goals[0], orders[0])]
    searches += [("random order", i, goals[0], rng.permutation(width)) for i in range(options.controls)]
    searches += [
        ("decoy", i, goal, order) for i, (goal, order) in enumerate(zip(goals[1:], orders[1:], strict=True))
    ]
    results, curves = [], []
    for name, repeat, goal, order in searches:
        lines, k = search.curve(order, goal, k_grid(width, options.points))
        key = {"example_id": case.id, "search": name, "repeat": repeat, "goal": goal}
        curves += [key | line for line in lines]
        results.append(
            key
            | {"least_k": k, "share_of_width": None if k is None else k / width}
            | {
                "measure": "logit" if search.by_logit else "logprob",
                "start": lines[0]["target"],
                "peak": max(line["target"] for line in lines),
            }
            | {
                "prompt": case.labels["prompt"],
                "answer": search.answer,
                "unedited": search.before,
                "exchanged": search.exchanged,
            }
        )
    return {
        "swap_results": pl.DataFrame(
            results, schema_overrides={"least_k": pl.Int64, "share_of_width": pl.Float64}
        ),
        "swap_curves": pl.DataFrame(
            curves, schema_overrides=dict.fromkeys(("answer", "exchanged"), pl.Float64)
        ),
        "swap_influence": pl.DataFrame(
            {
                "example_id": [case.id] * width,
                "dimension": range(width),
                "influence": influence[:, 0],
                "rank": np.argsort(orders[0]) + 1,
            }
        ),
    }


def _summarise(
    results: pl.DataFrame, influence: pl.DataFrame, width: int
) -> tuple[pl.DataFrame, dict[str, Any]]:
    lines = []
    for (name,), part in results.partition_by("search", as_dict=True).items():
        tried = part.filter(pl.col("least_k").ne_missing(0))
        ks = tried["least_k"].drop_nulls()
        line = {"search": name, "n": tried.height, "reached": len(ks), **wilson(len(ks), tried.height)}
        line |= {
            "min_k": ks.min(),
            "median_k": ks.median(),
            "max_k": ks.max(),
            "p_value": None,
            "least_p": None,
        }
        lines.append(line if name == "influence" else line | rank_test(results, name))
    top = max(1, round(TOP_SHARE * width))
    leaders = [
        set(part["dimension"]) for part in influence.filter(pl.col("rank") <= top).partition_by("example_id")
    ]
    overlaps = [len(one & other) / top for one, other in itertools.combinations(leaders, 2)]
    types: dict[str, Any] = dict.fromkeys(
        ("share", "ci_low", "ci_high", "median_k", "p_value", "least_p"), pl.Float64
    )
    types |= {"min_k": pl.Int64, "max_k": pl.Int64}
    summary = {"top": top, "recurrence": float(np.mean(overlaps)) if overlaps else None, "width": width}
    return pl.DataFrame(lines, schema_overrides=types), summary
