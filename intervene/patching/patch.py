"""`patch`: put one example's stored activations into another's pass, a site and a position at a time."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.result import Findings, Result
from ...analyze.common.samples import find_examples, require_run
from ...analyze.common.sentences import named_site, with_interval
from ...schemas import options as o
from ...schemas.edits import Edit
from ...schemas.examples import common_prefix
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, Site, format_numbers, parse_names
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ..cases import Case, draw, load_cases, matching_ids, partners
from ..experiment import Loading, answer_label, experiment
from .effects import average, best_cell
from .measures import MEASURES

if TYPE_CHECKING:
    import altair as alt

    from ...extract.engine.editor import Editor

MIN_GAP = 100
"""A pair's difference must be this many noise floors, or dividing by it would magnify rounding."""


class PatchResult(Result):
    kind = "patch"
    title = "Patching"
    caption = (
        "How far putting the source's activation at one site and position moves the target's output toward "
        "the source's."
    )
    order = 5
    version = 2
    shown = ("patch_results",)

    def displays(self) -> list[pl.DataFrame]:
        return [self.table.pivot("place", index=["site", "layer"], values="effect")]

    def sentence(self) -> str | None:
        if not (best := self.summary.get("best")):
            return None
        place, effect = f"{named_site(best)}, position {best['place']}", with_interval(best, "effect")
        if best["couples"] == 1:
            return f"In this one pair, patching does most at {place}: {effect} of the way to the source."
        often = "most often " if best["chosen_by"] < 1 else ""
        text = (
            f"Over {best['n']} pairs, patching where it does most for the other pairs ({often}{place}) moves the "
            f"output {effect} of the way to the source."
        )
        if best["ci_low"] is None:
            return f"{text} The pairs' mean gap cannot be told from zero, so that share has no interval."
        return (
            f"{text} That is not distinguishable from no effect."
            if best["ci_low"] <= 0 <= best["ci_high"]
            else text
        )

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import patch_chart

        return patch_chart(self.table, self.summary)


@dataclass(frozen=True)
class Pair:
    source: Case
    target: Case
    places: dict[str, tuple[list[int], list[int]]]
    """For each column of the heat map, the source's positions and the target's."""
    answers: list[Any]


def patch(
    run: Run,
    *,
    source: Annotated[
        int | str | None, Flag("The example to take activations from: an id or a prompt.")
    ] = None,
    target: Annotated[int | str | None, Flag("The example to put them into.")] = None,
    pairs: Annotated[str | None, Flag("A label that names each example's source.", "LABEL[=KEY]")] = None,
    where: o.Where = None,
    sample: o.Sample = 20,
    at: Annotated[Names | None, Flag("Marks, or all. Default: each position.", "MARKS", listed=True)] = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    answer: Annotated[str | None, Flag("The label with each example's answer.", "LABEL")] = None,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
) -> PatchResult:
    """Patch from `source` into `target` (each an id or a prompt), or over the `pairs` that a label names.

    The effect is the normalised logit difference between the two answers: 0 as in the target, 1 as in the
    source. docs/interventions.md describes each option.
    """
    kept, notes = require_run(run).choose_layers(layers), []
    params = saved_arguments(patch, locals(), apart=("source", "target", "pairs", "where", "sample", "seed"))
    params["layers"] = format_numbers(kept)
    if pairs is not None and source is None and target is None:
        named, chosen = partners(run, pairs), matching_ids(run, where)
        if not (having := [each for each in chosen if each in named]):
            raise InputError(f"No chosen example has a partner in {pairs}.")
        if len(having) < len(chosen):
            notes.append(f"{len(chosen) - len(having):,} examples have no partner in the run.")
        ids = [(named[each], each) for each in draw(having, sample, seed)]
        params |= {"pairs": pairs, "where": where, "sample": sample, "seed": seed}
    elif pairs is None and source is not None and target is not None:
        ids = [(_find(run, source), _find(run, target))]
        params |= {"source": ids[0][0], "target": ids[0][1]}
    else:
        raise InputError("Give a --source and a --target, or a label of --pairs.")
    label = answer or answer_label(run) or "prediction"
    require_choice("label", label, run.examples.columns)
    cases = list(zip(*(load_cases(run, side) for side in zip(*ids, strict=True)), strict=True))
    by_position = at is None and len({len(case.tokens) for pair in cases for case in pair}) == 1
    built = [
        Pair(
            one,
            other,
            _align(one, other, parse_names(at), by_position, len(cases) == 1),
            [one.labels[label], other.labels[label]],
        )
        for one, other in cases
    ]
    usable = [each for each in built if MEASURES[run.kind].tells_apart(each.answers)]
    if not usable:
        raise InputError(
            f"The source and the target need different values of {label!r}. Choose others, or see --answer."
        )
    if len(usable) < len(built):
        notes.append(f"Left out {len(built) - len(usable)} pairs whose {label} is missing or the same.")

    swept = run.sweep(sites, kept)

    def work(editor: "Editor") -> Findings:
        lines = [line for pair in usable for line in _sweep(editor, pair, swept)]
        if not lines:
            raise InputError(
                "The source and the target give the same logit difference, so there is no effect to measure."
            )
        table = pl.DataFrame(lines)
        if flat := len(usable) - table["example_id"].n_unique():
            notes.append(f"Left out {flat} pairs whose two examples give the same logit difference.")
        if (rounding := table.select(pl.max("rounding")).item()) > 0.01:
            notes.append(
                f"Effects can be off by {rounding:.2f}: patching a source into itself moves it that much, since "
                f"the run was computed in {run.manifest.settings.dtype}. Choose examples that the model tells "
                "apart more clearly, or extract with --dtype float32."
            )
        signed = table.with_columns(_way=MEASURES[run.kind].right_sign(pl.col("gap")))
        results = average(signed)
        if wrong := signed.filter(pl.col("gap") * pl.col("_way") < 0)["example_id"].n_unique():
            notes.append(
                f"In {wrong} of {table['example_id'].n_unique()} pairs the gap has the wrong sign: the source's "
                "answer does better in the target than in the source. They count in the means as they are."
            )
        best = best_cell(signed)
        if best["couples"] > 1 and results["ci_low"].null_count():
            notes.append(
                "The pairs' mean gap cannot be told from zero, so effects that are shares of it have no interval, "
                "and can be far off. Choose more pairs, or ones that the model tells apart."
            )
        summary = {
            "wrong_sign": wrong,
            "best": best,
            "pairs": table["example_id"].n_unique(),
            "prompts": [usable[0].source.labels["prompt"], usable[0].target.labels["prompt"]],
        }
        return Findings({"patch_results": results, "patch_pairs": table}, summary, notes)

    return experiment(
        PatchResult, run, params, ids, work, Loading(model, device, trust_remote_code), recompute, swept
    )


def _find(run: Run, example: int | str) -> int:
    text = isinstance(example, str) and not example.isdecimal()
    return find_examples(run, None if text else int(example), str(example) if text else None)[0]


def _align(
    source: Case, target: Case, marks: list[str], by_position: bool, alone: bool
) -> dict[str, tuple[list[int], list[int]]]:
    run, lengths = source.run, (len(source.tokens), len(target.tokens))
    if by_position:
        texts = run.tokens.filter(example_id=target.id)["token"]
        return {f"{p} {texts[p]!r}" if alone and texts[p] else str(p): ([p], [p]) for p in range(lengths[0])}
    if marks == ["all"] and lengths[0] == lengths[1]:
        return {"all": (list(range(lengths[0])),) * 2}  # type: ignore[dict-item]
    shared = sorted((mark for mark in target.marks if mark in source.marks), key=target.marks.__getitem__)
    if marks == ["all"] or (not marks and shared == ["last"]):
        raise InputError(
            f"The examples differ in length ({source} has {lengths[0]} tokens, {target} {lengths[1]}), and have "
            "no marks to align them. Extract with --mark, or patch --at last."
        )
    for mark in marks:
        require_choice(f"mark of both {source} and {target}", mark, shared)
    for mark in marks or shared:
        if len(source.marks[mark]) != len(target.marks[mark]):
            raise InputError(f"The mark {mark!r} does not occur equally often in {source} and {target}.")
    return {mark: (source.marks[mark], target.marks[mark]) for mark in marks or shared}


def _sweep(editor: "Editor", pair: Pair, sites: list[Site]) -> list[dict[str, Any]]:
    from ...extract.engine.variants import Variant

    run, source, target = editor.run, pair.source, pair.target
    stored = run.tokens.filter(example_id=source.id)
    wanted = sorted({position for own, _ in pair.places.values() for position in own})
    if stored[wanted]["row_id"].null_count():
        raise InputError(
            f"The run stores only the marks {', '.join(run.manifest.settings.at)}. Choose among them with --at."
        )

    difference = MEASURES[run.kind].of
    of_source, of_target = (
        partial(Variant, case.tokens, **MEASURES[run.kind].asking(case, pair.answers))
        for case in (source, target)
    )
    common = common_prefix(source.tokens, target.tokens)
    variants, selves = {}, []
    for site in sites:
        values = run.values(site, stored[wanted])
        itself = Edit(site=site.name, layer=site.layer, at=wanted, operation="set", values=values)
        selves.append(of_source([source.place(itself)]))  # should do nothing, but for stored rounding
        for place, (own, other) in pair.places.items():
            if own != other or max(own) >= common:  # before the prompts part, the two are the same row
                edit = Edit(
                    site=site.name,
                    layer=site.layer,
                    at=other,
                    operation="set",
                    values=values[np.searchsorted(wanted, own)],
                )
                variants[site, place] = of_target([target.place(edit)])
    ends = editor.outcomes([of_source([]), of_target([])], "Baselines")
    gap = difference(ends[0]) - difference(ends[1])
    if abs(gap) < MIN_GAP * editor.noise_floor:
        return []
    rounding = max(
        abs(difference(each) - difference(each.base)) for each in editor.outcomes(selves, "Control")
    )
    found = editor.outcomes(list(variants.values()), f"Patching {target}")
    changes = {
        key: difference(each) - difference(each.base) for key, each in zip(variants, found, strict=True)
    }
    return [
        {
            "example_id": target.id,
            "source_id": source.id,
            "site": site.name,
            "layer": site.layer,
            "place": place,
        }
        | {
            "position": other[0],
            "change": changes.get((site, place), 0.0),
            "gap": gap,
            "rounding": rounding / abs(gap),
            "effect": changes.get((site, place), 0.0) / gap,
        }
        for site in sites
        for place, (_, other) in pair.places.items()
    ]
