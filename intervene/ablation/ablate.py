"""`ablate`: knock out a set of heads or neurons, and as many random sets of its size."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.intervals import Jackknife
from ...analyze.common.p_values import rank_p_value
from ...analyze.common.result import Findings
from ...analyze.common.samples import codes, default_group, require_run
from ...schemas import options as o
from ...schemas.edits import Edit
from ...schemas.kinds import TEXT
from ...schemas.options import Flag, saved_arguments
from ...schemas.sites import Names, Numbers, Site, choose_layers, format_numbers, parse_names
from ...schemas.spelling import extending
from ...schemas.units import Units, format_units, parse_units, require_within
from ...store.answers import answer_label
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.terminal import track
from ..cases import Case, draw, inner_of, load_cases, matching_ids, partners, require_in_prompt
from ..experiment import Loading, experiment
from ..patching.measures import MEASURES
from .replacements import mean_values, read_spots, spots_of
from .result import VERBS, AblationResult

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

REFERENCES = 200
"""The most examples that a mean is taken over, or that donors are drawn from."""


@analysis
def ablate(
    run: Run,
    *,
    heads: o.Heads = None,
    neurons: o.Neurons = None,
    mode: Annotated[str, Flag("zero; mean; or resample, from another example.")] = "mean",
    at: Annotated[Names, Flag("Marks, or all.", "MARKS", listed=True)] = "all",
    where: o.Where = None,
    sample: o.Sample = 20,
    answer: o.Answer = None,
    against: o.Against = None,
    reference: Annotated[
        str | None, Flag("Take means and donors from these examples. Default: all.", "SQL")
    ] = None,
    donor: o.Donor = None,
    controls: Annotated[int, Flag("How many random sets to try.", "N")] = 39,
    layers: Annotated[
        Numbers | None, Flag("Draw the random sets from these layers. Default: all.", "RANGES")
    ] = None,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
    group: o.Group = None,
) -> AblationResult:
    """Replace some `heads` or `neurons` together, and measure the answer's log-probability, or its lead over `against`.

    The run need not store them. docs/patching.md describes each option.
    """
    params = saved_arguments(ablate, locals(), apart=["group"] * (group is None))
    require_run(run).tokenizer  # noqa: B018 - a toy run has none, and says so
    require_choice("mode", mode, VERBS)
    require_at_least(0, controls=controls, seed=seed)
    if (heads is None) == (neurons is None):
        raise InputError("Name the set to ablate with --heads or with --neurons, such as --heads 9.6,9.9.")
    if donor is not None and (mode != "resample" or reference is not None):
        raise InputError("--donor goes with --mode resample, and takes the place of --reference.")
    kind, site = ("neuron", "neurons") if heads is None else ("head", "z")
    inner, n_layers = inner_of(run, [site]), run.manifest.model.n_layers
    chosen = parse_units(heads or neurons or "", kind, n_layers, inner.count(kind))
    pool, notes = choose_layers(layers, range(n_layers)), []
    require_within(chosen, kind, pool)
    params |= {f"{kind}s": format_units(chosen), "layers": format_numbers(pool)}
    sets = [chosen, *_random_sets(sum(map(len, chosen.values())), pool, inner.count(kind), controls, seed)]

    labels = [answer or answer_label(run) or "prediction", *filter(None, [against])]
    run.look_for(*labels)
    require_choice("label of an example", group or "example_id", run.examples.columns)
    cases = _choose_cases(run, labels, params, notes)
    references = [] if mode == "zero" else _references(run, cases, params)
    if mode == "resample":
        cases, references = _with_donors(cases, references, params, notes)

    def work(editor: "Editor") -> Findings:
        size = inner.width(site) // inner.count(kind)
        whole = list(map(run.answers.whole, labels))
        asking = MEASURES[TEXT].asking(
            editor, [(case, [case.labels[label] for label in whole]) for case in cases]
        )
        before, changes = _measure(editor, cases, references, asking, sets, (site, size), params)
        jack = Jackknife(
            codes(pl.Series([case.labels[group or default_group(run, at) or "example_id"] for case in cases]))
        )
        measure = (
            f"the logit of {labels[0]} less that of {against}"
            if against
            else f"the log-probability of {labels[0]}"
        )
        summary: dict[str, Any] = {"kind": kind, "measure": measure}
        # An answer that begins the other leads whatever the model does.
        both = [each["answers"] for each in asking]
        if against and not any(extending(right, wrong) or extending(wrong, right) for right, wrong in both):
            summary["preferred"] = [int((each > 0).sum()) for each in (before, before + changes[:, 0])]
        return Findings(_tables(cases, sets, before, changes, jack), summary, notes)

    ids = [[case.id for case in each] for each in (cases, references)]
    return experiment(
        AblationResult, run, params, ids, work, Loading(model, device, trust_remote_code), recompute
    )


def _random_sets(size: int, layers: list[int], count: int, controls: int, seed: int) -> list[Units]:
    """They can overlap the chosen set. Were they kept from it, any set with one strong member would beat them all."""
    rng, sets = np.random.default_rng([seed, 1]), []
    for _ in range(controls):
        units = defaultdict(list)
        for drawn in sorted(rng.choice(len(layers) * count, size, replace=False).tolist()):
            units[layers[drawn // count]].append(drawn % count)
        sets.append(dict(units))
    return sets


def _marked(run: Run, ids: list[int], at: str) -> list[int]:
    """Those that have every mark."""
    if at == "all":
        return ids
    having = set(ids)
    for mark in parse_names(at) or [""]:
        require_choice("mark", mark, [*run.marks["mark"].unique(maintain_order=True), "all"])
        require_in_prompt(run, run.marks.filter(mark=mark))
        having &= set(run.marks.filter(mark=mark)["example_id"])
    return sorted(having)


def _choose_cases(run: Run, labels: list[str], params: dict[str, Any], notes: list[str]) -> list[Case]:
    for label in labels:
        require_choice("label", label, run.examples.columns)
    chosen = matching_ids(run, params["where"])
    answers = dict(
        zip(
            run.examples["example_id"],
            zip(*(run.examples[run.answers.whole(each)] for each in labels), strict=True),
            strict=True,
        )
    )
    usable = [
        each for each in _marked(run, chosen, params["at"]) if MEASURES[TEXT].tells_apart(run, answers[each])
    ]
    needs = f"different values of {' and '.join(labels)}" if len(labels) > 1 else f"a value of {labels[0]}"
    if params["at"] != "all":
        needs += f", and the marks {params['at']}"
    if not usable:
        raise InputError(f"An example needs {needs}, and none of those chosen will do.")
    if len(usable) < len(chosen):
        notes.append(
            f"Left out {len(chosen) - len(usable):,} of {len(chosen):,} examples, since each needs {needs}."
        )
    return load_cases(run, draw(usable, params["sample"], params["seed"]))


def _references(run: Run, cases: list[Case], params: dict[str, Any]) -> list[Case]:
    if params["donor"]:
        named = partners(run, params["donor"])
        ids = sorted({named[case.id] for case in cases if case.id in named})
    else:
        ids = draw(
            _marked(run, matching_ids(run, params["reference"]), params["at"]), REFERENCES, params["seed"] + 1
        )
    if not ids or (len(cases) == 1 and ids == [cases[0].id]):
        raise InputError(
            f"No other example gives values at {params['at']} to put in. See --reference and --donor, or use "
            "--mode zero."
        )
    return load_cases(run, ids)


def _with_donors(
    cases: list[Case], references: list[Case], params: dict[str, Any], notes: list[str]
) -> tuple[list[Case], list[Case]]:
    """The examples that have a donor, and their donors: other prompts, whose positions line up with theirs."""
    marks, rng, found = parse_names(params["at"]), np.random.default_rng([params["seed"], 2]), []
    named = partners(cases[0].run, params["donor"]) if params["donor"] else None

    def shape(case: Case) -> list[str]:
        return [name for name, _ in spots_of(case, marks)]

    shapes = list(map(shape, references))
    for case in cases:
        own = shape(case)
        fitting = [
            other
            for other, theirs in zip(references, shapes, strict=True)
            if theirs == own
            and not np.array_equal(other.tokens, case.tokens)
            and (named is None or named.get(case.id) == other.id)
        ]
        if fitting:
            found.append((case, fitting[rng.integers(len(fitting))]))
    alike = "of the same length" if marks == ["all"] else "with the same marks"
    if not found:
        raise InputError(f"No example has a donor {alike}. Choose marks with --at, or use --mode mean.")
    if len(found) < len(cases):
        notes.append(f"Left out {len(cases) - len(found)} examples that have no donor {alike}.")
    return [case for case, _ in found], [other for _, other in found]


def _measure(
    editor: "Editor",
    cases: list[Case],
    references: list[Case],
    asking: list[dict[str, Any]],
    sets: list[Units],
    unit: tuple[str, int],
    params: dict[str, Any],
) -> tuple[np.ndarray, np.ndarray]:
    """Each example's own measure, and (examples, sets) its change. `unit` is a site, and a unit's dimensions in it."""
    from ...extract.engine.variants import Variant

    (name, size), marks, measure = unit, parse_names(params["at"]), MEASURES[TEXT]
    sites = [Site(name, layer) for layer in sorted({layer for each in sets for layer in each})]
    editor.open_up(sites)
    width = editor.engine.adapter.inner.width(name)
    means = mean_values(editor, references, marks, sites) if params["mode"] == "mean" else {}
    order = sorted(
        range(len(sets)), key=lambda place: min(sets[place])
    )  # a batch skips the layers below its edits
    before, changes = np.zeros(len(cases)), np.zeros((len(cases), len(sets)))
    for line, case in enumerate(track(cases, "Ablating")):
        spots = spots_of(case, marks)
        if params["mode"] == "resample":
            values = read_spots(editor, references[line], marks, sites)
        elif params["mode"] == "mean":
            values = {site: np.stack([means[site, spot] for spot, _ in spots]) for site in sites}
        else:
            values = dict.fromkeys(sites, np.zeros(width, np.float32))
        variants = []
        for place in order:
            edits = [
                Edit(
                    site=name,
                    layer=layer,
                    at=[position for _, position in spots],
                    operation="set",
                    values=values[Site(name, layer)],
                    dimensions=[size * number + offset for number in numbers for offset in range(size)],
                )
                for layer, numbers in sets[place].items()
            ]
            variants.append(Variant(case.tokens, edits, **asking[line]))
        found = editor.outcomes(variants, None)
        before[line] = measure.of(found[0].base)
        changes[line, order] = [measure.of(each) - measure.of(each.base) for each in found]
    return before, changes


def _tables(
    cases: list[Case], sets: list[Units], before: np.ndarray, changes: np.ndarray, jack: Jackknife
) -> dict[str, pl.DataFrame]:
    effects, names = changes.mean(0), list(map(format_units, sets))
    shared = {"size": sum(map(len, sets[0].values())), "n": len(cases), "before": before.mean()}
    own = {
        "after": before.mean() + effects[0],
        "effect": effects[0],
        **jack.interval(jack.mean(changes[:, 0])),
    }
    lines = [{"set": "chosen", "units": names[0], **shared, **own, "p_value": None}]
    tables = {
        "ablate_examples": pl.DataFrame(
            {"example_id": [case.id for case in cases], "before": before, "after": before + changes[:, 0]}
        )
    }
    if len(sets) > 1:
        # The same set, drawn again, differs by rounding alone, and is a tie.
        lines[0]["p_value"] = rank_p_value(np.abs(np.where(np.array(names) == names[0], effects[0], effects)))
        mean, (low, high) = effects[1:].mean(), np.quantile(effects[1:], [0.025, 0.975])
        lines.append(
            {
                "set": "random",
                **shared,
                "after": before.mean() + mean,
                "effect": mean,
                "ci_low": low,
                "ci_high": high,
            }
        )
        tables["ablate_null"] = pl.DataFrame({"units": names[1:], "effect": effects[1:]})
    floats: dict[str, Any] = dict.fromkeys(("ci_low", "ci_high", "p_value"), pl.Float64)
    return {"ablate_results": pl.DataFrame(lines, schema_overrides=floats)} | tables
