"""`compare`: how alike two runs' layers are, and at which tokens they differ most."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import VECTORS, Names, Numbers, Site, format_numbers, parse_marks, parse_names
from ...store.runs import KEY, Run
from ...system.errors import InputError, require_at_least
from ...system.memory import require_memory
from ...system.terminal import track
from ..common.aligning import common_samples, require_same_tokens, same_tokens
from ..common.asking import analysis
from ..common.outliers import OUTSIZED, outsized
from ..common.result import Computed, fingerprint
from ..common.samples import choose_samples, codes, default_group, link, row_keys
from ..probes.cautions import FEW_GROUPS
from .cka import Kernels, alignments
from .differences import differences
from .result import CompareResult

FEWEST = 6


class CompareOptions(Options):
    at: Annotated[
        Names | None,
        Flag(
            "Marks, mean or all. Default: all if the runs have the same tokens, or else last.",
            "MARKS",
            listed=True,
        ),
    ] = None
    where: o.Where = None
    sites: Annotated[Names | None, Flag("Default: resid_post.", "SITES", listed=True)] = None
    layers: o.Layers = None
    other_sites: Annotated[
        Names | None, Flag("The second run's. Default: the same.", "SITES", listed=True)
    ] = None
    other_layers: Annotated[Numbers | None, Flag("The second run's. Default: as --layers.", "RANGES")] = None
    points: Annotated[int, Flag("CKA takes a seeded sample of at most this many samples.", "N")] = 2000
    group: Annotated[str | None, Flag("Samples with one value of this label are related.", "LABEL")] = None
    sample: o.Narrowing = None
    seed: o.Seed = 0


@analysis(CompareOptions)
def compare(run: Run | Sequence[Run], options: CompareOptions) -> CompareResult:
    """Debiased CKA between each layer of one run and each of another of the same examples; or of one run with itself.

    Where the widths agree, also the tokens and examples that differ most. docs/reference/compare.md has the method.
    """
    runs = [run, run] if isinstance(run, Run) else [*run, *run][:2] if len(run) == 1 else list(run)
    if len(runs) != 2 or runs[0].store.root.root != runs[1].store.root.root:
        raise InputError("This compares two runs of one store, as with --run base,chat.")
    require_at_least(FEWEST, points=options.points)
    notes: list[str] = []
    marks = _marks(runs, options.at, notes)
    layers = options.layers, options.layers if options.other_layers is None else options.other_layers
    kept = [each.choose_layers(own) for each, own in zip(runs, layers, strict=True)]
    names = options.sites or _usual_site(runs)
    sites = [
        each.sweep_all(own, some, VECTORS)
        for each, own, some in zip(runs, (names, options.other_sites or names), kept, strict=True)
    ]
    runs = [each.sparing(own) for each, own in zip(runs, sites, strict=True)]
    indexes = _samples(runs, marks, options)
    group = options.group or default_group(runs[0], marks) or "example_id"

    def compute() -> Computed:
        found = _alignment(runs, indexes, sites, group, options, notes)
        shared = [
            site for site in sites[0] if site in sites[1] and runs[0].width_of(site) == runs[1].width_of(site)
        ]
        if unlike := _unlike_tokens(*indexes):
            found.summary["unlike_tokens"] = True
            notes.append(unlike)
        elif shared and runs[0].name != runs[1].name:
            found.tables |= differences(runs, indexes, shared, notes)
        found.summary["n_layers"] = [each.manifest.model.n_layers for each in runs]
        return found

    params = options.saved(
        at=marks, sites=names, layers=format_numbers(kept[0]), other_layers=format_numbers(kept[1])
    )
    params["run"] = ",".join(each.name for each in runs)
    chosen = [runs[1].id, group, *(fingerprint(index, *KEY) for index in indexes)]
    runs[1].announce(sites[1])
    return CompareResult.obtain(runs[0], params, chosen, compute, options.recompute, sites[0]).announce()


def _usual_site(runs: list[Run]) -> str:
    stored = [parse_names(run.choose_sites(None)) or ["resid_post"] for run in runs]
    return next((name for name in stored[0][::-1] if name in stored[1] and name in VECTORS), "resid_post")


def _marks(runs: list[Run], at: Names | None, notes: list[str]) -> str:
    if at is not None:
        if (marks := ",".join(parse_marks(at)) or "all") == "all":
            require_same_tokens(runs)
        return marks
    kept = [run.manifest.settings.at for run in runs]
    if not all("all" in each for each in kept):
        shared = (
            name
            for name in ("last", *kept[0], *kept[1])
            if all(name in each or ("all" in each and name != "mean") for each in kept)
        )
        return next(shared, "last")
    if same_tokens(runs):
        return "all"
    notes.append(
        "The runs have different tokens, so they are compared at the last. Choose other marks with --at."
    )
    return "last"


def _samples(runs: list[Run], marks: str, options: CompareOptions) -> list[pl.DataFrame]:
    """`where` is about the first run."""
    chosen = choose_samples(runs[0], marks, options.where, [options.group])
    whole = [chosen if each is runs[0] and options.where is None else each.samples(at=marks) for each in runs]
    if marks == "all":  # either may lack some tokens, so they are matched by position
        whole = [
            one.join(other[KEY], on=KEY, how="semi", maintain_order="left")
            for one, other in (whole, whole[::-1])
        ]
    first, second = common_samples(runs, whole, [], reads_labels=False)
    lines = first.select(KEY).with_row_index("line").unique(KEY, keep="first", maintain_order=True)
    lines = lines.join(chosen[KEY], on=KEY, how="semi", nulls_equal=True, maintain_order="left")["line"]
    if lines.is_empty():
        raise InputError("The runs have none of these samples in common.")
    return [first[lines], second[lines]]


def _unlike_tokens(one: pl.DataFrame, other: pl.DataFrame) -> str | None:
    """A caution, if most samples are at another token in each run. Two tokenizers may end one word differently."""
    a, b = (pl.col(name).str.strip_chars(" ") for name in "ab")
    pairs = pl.DataFrame({"a": one["token"], "b": other["token"]}).cast(pl.String).drop_nulls()
    unlike = pairs.filter(~a.str.ends_with(b), ~b.str.ends_with(a))
    if 2 * unlike.height <= pairs.height:
        return None
    return (
        f"In {unlike.height / pairs.height:.0%} of the samples the runs are read at different tokens, such as "
        f"{unlike['a'][0]!r} and {unlike['b'][0]!r}, as when only one has a chat template. That "
        "lowers CKA whatever the "
        "models, and distances are left out. To compare the models, give both the same text."
    )


def _alignment(
    runs: list[Run],
    indexes: list[pl.DataFrame],
    sites: list[list[Site]],
    group: str,
    options: CompareOptions,
    notes: list[str],
) -> Computed:
    distinct = np.unique(row_keys(runs[0], indexes[0]), return_index=True)[1]
    lines = np.sort(np.random.default_rng(options.seed).permutation(distinct)[: options.points])
    needed = 4 * len(lines) ** 2 * (sum(map(len, sites)) + 8)
    require_memory(needed, f"CKA of {len(lines):,} samples", "Choose fewer --points or --layers.")
    large = np.zeros(len(lines), bool)
    for run, index, own in zip(runs, indexes, sites, strict=True):
        for site in (each for each in own if not each.is_added):
            large |= outsized(run.values(site, index[lines]))
    count = f"{large.sum():,} of {len(lines):,} samples"
    size = f"over {OUTSIZED} times the usual length at some layer"
    if large.mean() >= 0.5:
        notes.append(f"{count} are {size}, and may decide CKA there.")
    elif large.any():
        notes.append(
            f"CKA leaves out {count} as {size}, which first tokens and full stops can be. They would decide it."
        )
        lines = lines[~large]
    index = indexes[0][lines]
    units = link([codes(index[name]) for name in ("example_id", options.group or "example_id")])
    if units.max() + 1 < FEWEST:
        raise InputError(
            f"CKA compares each sample with those of other {'groups' if options.group else 'examples'}, and needs "
            f"{FEWEST} different ones. These samples have {units.max() + 1}."
        )
    if (groups := link([units, codes(index[group])])).max() + 1 < FEW_GROUPS:
        notes.append(
            f"The samples form only {groups.max() + 1} independent groups, so the intervals are rough or missing."
        )
    kernels = [Kernels(units, len(own)) for own in sites]
    for run, whole, own, kernel in zip(runs, indexes, sites, kernels, strict=True):
        for place, site in enumerate(track(own, f"Reading {run.name}")):
            kernel.put(place, run.values(site, whole[lines]))
    pairs = [(*one, *other) for one in sites[0] for other in sites[1]]
    table = pl.DataFrame(pairs, ["site", "layer", "other_site", "other_layer"], orient="row")
    figures = zip(("cka", "ci_low", "ci_high"), alignments(kernels[0], kernels[1], groups), strict=True)
    table = table.with_columns(
        **{name: each.ravel() for name, each in figures}, n=pl.lit(len(lines), pl.Int64)
    )
    if not options.other_sites:
        table = table.filter(pl.col("site") == pl.col("other_site"))
    if not table["cka"].is_finite().any():
        raise InputError("These sites are the same in all the samples, so there is nothing to compare.")
    return Computed(
        {"compare_results": table.fill_nan(None)},
        {"samples": indexes[0].height, "groups": int(groups.max() + 1)},
        notes,
    )
