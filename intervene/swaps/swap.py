"""`swap`: exchange dimensions of the stream between two marks, and see how few change the answer."""

import itertools
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.conclusions import Conclusion, Support
from ...analyze.common.intervals import wilson
from ...analyze.common.result import Findings, Result
from ...analyze.common.samples import require_run
from ...analyze.common.sentences import LEVEL, last_words, named_site, p_text
from ...schemas import options as o
from ...schemas.edits import Edit
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import SITES, Names, format_numbers, parse_names, require_site
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ..answers import spell
from ..cases import Case, draw, load_cases, matching_ids, named_cases
from ..experiment import Loading, experiment
from .ranking import rank_test

if TYPE_CHECKING:
    import altair as alt

    from ...extract.engine.editor import Editor

TOP_SHARE = 0.02


class SwapResult(Result):
    kind = "swap"
    title = "Partial swap"
    caption = (
        "Left: the answers as the k most influential dimensions are swapped. Middle: a search succeeds "
        "where its line touches 0. If decoys succeed as readily, reaching the target says nothing. Right: "
        "each dimension alone."
    )
    order = 4
    version = 2
    about = "target"
    shown = ("swap_results", "swap_summary")
    shown_when_null = ("least_k",)

    def sentence(self) -> str:
        own, counts = (
            self.table.filter(search="influence"),
            {row["search"]: row for row in self["swap_summary"].iter_rows(named=True)},
        )
        if own.height == 1:
            row = own.row(0, named=True)
            outcome = (
                "never gives"
                if row["least_k"] is None
                else f"needs {row['least_k']:,} of {self.summary['width']:,} dimensions to give"
            )
            prompt = last_words(row["prompt"].strip(), 60)
            text = f"{outcome} {row['goal']} for “{prompt}” (unedited: {row['unedited']})"
        else:
            text = (
                f"reaches {self.params['target']} in {counts['influence']['reached']} of "
                f"{counts['influence']['n']} prompts"
            )
        controls = "".join(
            f"; {name} reaches its goal in {row['reached']} of {row['n']}"
            for name, row in counts.items()
            if name != "influence"
        )
        return f"Swapping {named_site(self.params)} {text}{controls}. {self.verdict()}".strip()

    def verdict(self) -> str:
        """The target must come sooner than by both controls: its dimensions matter, and it is not any answer."""
        own, *controls = self["swap_summary"].to_dicts()
        if not own["reached"]:
            return ""
        if len(controls) < 2:
            return "Without both controls, that says nothing of what those dimensions hold."
        p_value, least = (max(row[name] for row in controls) for name in ("p_value", "least_p"))
        if p_value <= LEVEL:
            return f"The target comes sooner than by random orders, and sooner than decoys do ({p_text(p_value)})."
        if least > LEVEL:
            return (
                f"That is too little for a verdict ({p_text(p_value)}): with so few prompts and controls, p cannot "
                f"fall below {least:.2g}."
            )
        return f"That is not distinguishable from the controls ({p_text(p_value)})."

    def conclusion(self) -> Conclusion:
        own, *controls = self["swap_summary"].to_dicts()
        marks = self.params["at"].replace(",", "` and `")
        start = f"Swapping dimensions between `{marks}` in layer {self.params['layer']}"
        numbers, target = (
            (f"{own['reached']} of {own['n']}", "prompts reach it"),
            f"`{self.params['target']}`",
        )
        if own["reached"] and len(controls) > 1 and all(row["p_value"] <= LEVEL for row in controls):
            return Conclusion(
                Support.EDITED, f"{start} gives {target}, sooner than the controls do.", *numbers
            )
        return Conclusion(
            Support.NOT_SHOWN, f"{start} is not shown to give {target} sooner than controls.", *numbers
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import swap_chart

        return swap_chart(self.table, self["swap_curves"], self["swap_influence"], self.params)


@analysis
def swap(
    run: Run,
    *,
    prompt: o.Prompt = None,
    example: o.ExampleIds = None,
    where: o.Where = None,
    sample: o.Sample = 3,
    site: o.OneSite = "resid_pre",
    layer: o.OneLayer = 0,
    at: Annotated[Names, Flag("The two marks to swap between.", "MARKS", listed=True)] = "op1,op2",
    target: Annotated[str, Flag("The label with the answer to aim at.", "LABEL")] = "swapped_answer",
    points: Annotated[int, Flag("How many values of k to try. Large ones are thinned out.")] = 64,
    controls: Annotated[int, Flag("How many random orders, and how many decoy answers.")] = 3,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
) -> SwapResult:
    """Rank dimensions by how swapping each moves the model toward `target`, then swap the top k together.

    Both controls run `controls` times: dimensions in random order, and the same search aimed at an
    unrelated answer. docs/interventions.md describes each option.
    """
    require_run(run).tokenizer  # noqa: B018 - a toy run has none, and says so
    require_choice("label", target, run.examples.columns)
    require_at_least(2, points=points)
    require_at_least(0, controls=controls, seed=seed)
    marks, notes = parse_names(at), []
    params = saved_arguments(swap, locals(), apart=("prompt", "example", "where", "sample"))
    if prompt is not None or example is not None:
        cases = named_cases(run, example, prompt)
        for case in cases:
            if problem := _unusable(run, case.labels, target):
                raise InputError(f"The {target} of {case} {problem}, so there is nothing to aim at.")
        stored = set(run.examples["example_id"]) >= {case.id for case in cases}
        params |= (
            {"example": format_numbers(case.id for case in cases)}
            if stored
            else {"prompt": cases[0].labels["expression"]}
        )
    else:
        chosen = run.examples.filter(pl.col("example_id").is_in(matching_ids(run, where)))
        usable = [
            row["example_id"] for row in chosen.iter_rows(named=True) if not _unusable(run, row, target)
        ]
        if not usable:
            raise InputError(f"In every chosen example, {target} is missing or equals the true answer.")
        if left_out := chosen.height - len(usable):
            notes.append(
                f"Left out {left_out:,} examples whose {target} is missing or equals the true answer."
            )
        cases = load_cases(run, draw(usable, sample, seed))
        params |= {"where": where, "sample": sample}
    require_site(site, SITES)
    edits = [case.place(Edit(site=site, layer=layer, at=marks, operation="swap")) for case in cases]

    def work(editor: "Editor") -> Findings:
        spell(editor, [(case, case.labels[target]) for case in cases])  # all of them choose any join
        found = [_search(editor, case, edit, params) for case, edit in zip(cases, edits, strict=True)]
        tables = {
            name: pl.concat([each[name] for each in found], how="diagonal_relaxed") for name in found[0]
        }
        tables["swap_summary"], summary = _summarise(
            tables["swap_results"], tables["swap_influence"], run.width
        )
        if run.width > points:
            notes.append(
                f"k is thinned to {points} of {run.width:,} values, filled in just below the first success, "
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
        return Findings(tables, summary, notes)

    loading = Loading(model, device, trust_remote_code)
    return experiment(SwapResult, run, params, [case.id for case in cases], work, loading, recompute)


def _unusable(run: Run, labels: dict[str, Any], target: str) -> str | None:
    aims, right = (
        {text.strip() for text in run.answers.texts(labels.get(name or ""))}
        for name in (target, run.answers.right)
    )
    return "is missing" if not aims else "equals the true answer" if aims & right else None


def _search(editor: "Editor", case: Case, edit: Edit, params: dict[str, Any]) -> dict[str, pl.DataFrame]:
    from .search import Search, k_grid

    search, width = Search(editor, case, edit, params["target"]), case.run.width
    goals = [search.target, *search.decoys(params["controls"])]
    influence = search.influence(goals)
    orders = np.argsort(-influence, axis=0, kind="stable").T
    rng = np.random.default_rng([params["seed"], case.id])
    searches = [("influence", 0, goals[0], orders[0])]
    searches += [("random order", i, goals[0], rng.permutation(width)) for i in range(params["controls"])]
    searches += [
        ("decoy", i, goal, order) for i, (goal, order) in enumerate(zip(goals[1:], orders[1:], strict=True))
    ]
    results, curves = [], []
    for name, repeat, goal, order in searches:
        lines, k = search.curve(order, goal, k_grid(width, params["points"]))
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
