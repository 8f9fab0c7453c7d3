"""`tune_lens`: a tuned lens, from the store alone."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import STREAM, Names, Site, format_numbers
from ...store.runs import Run
from ...system.errors import InputError, require_at_least
from ...system.terminal import progress
from ..common.asking import analysis
from ..common.fitted_on import FITTED_ON, recorded
from ..common.intervals import Jackknife, number
from ..common.result import Computed, fingerprint
from ..common.samples import choose_samples, codes, default_group
from .maps import model_of
from .translators import Descent, Moments, Teacher, translate
from .tuned_result import TunedResult

BATCH = 256
MIN_GROUPS = 10
CHOOSING, TESTED = 768, 2048
"""At most so many samples choose between the fits, and so many others score the one that is chosen."""
MEMORY_BYTES = 2**30


class TuningOptions(Options):
    at: o.At = "all"
    where: o.Where = None
    sites: Annotated[
        Names | None,
        Flag("Among resid_pre, resid_mid and resid_post. Default: the stream.", "SITES", listed=True),
    ] = None
    layers: o.Layers = None
    steps: Annotated[int, Flag("Steps of descent after least squares, of 256 samples each.")] = 32
    group: o.Group = None
    seed: o.Seed = 0


@analysis(TuningOptions)
def tune_lens(run: Run, options: TuningOptions) -> TunedResult:
    """Fit an affine map for each site, after which the readout comes nearest to the model's own output.

    `lens(tuned=…)` then uses it on any run of the same model. docs/reference/lens.md has the method.
    """
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    require_at_least(0, steps=options.steps)
    final = run.final_site("A tuned lens learns from it")
    kept = run.choose_layers(options.layers)
    stored = [name for name in run.manifest.settings.sites if name in STREAM]
    chosen = run.sweep(options.sites or (stored if run.choose_sites(None) else None), kept, STREAM)
    index = choose_samples(run, options.at, options.where, [options.group])
    if index["position"].null_count():
        raise InputError("A mean is not a position, so it has no output. Choose a mark, or all.")
    together = options.group or default_group(run, options.at) or "example_id"
    params = options.saved() | {"layers": format_numbers(kept)}

    def compute() -> Computed:
        split = _split(index, together, options.seed)
        found = _tune(run, chosen, final, split, options.steps)
        found.arrays |= recorded(run, pl.concat([split.train, split.choosing]))
        if split.train.height < 10 * run.width:
            found.notes.append(
                f"It was fitted on {split.train.height:,} distinct samples, which is few for a width of {run.width}. "
                "It may do worse on other kinds of text than on these."
            )
        return found

    key = [fingerprint(index, "example_id", "position"), FITTED_ON]
    return TunedResult.obtain(run, params, key, compute, options.recompute, chosen).announce()


class Split(NamedTuple):
    """Samples of different groups, each in a random order."""

    train: pl.DataFrame
    choosing: pl.DataFrame
    test: pl.DataFrame


def _split(index: pl.DataFrame, group: str, seed: int) -> Split:
    """Seven, one and two tenths of the groups. A row that examples share counts once, for the first of them."""
    rng, index = np.random.default_rng(seed), index.unique("row_id", keep="first", maintain_order=True)
    groups = codes(index[group])
    if (count := groups.max() + 1) < MIN_GROUPS:
        raise InputError(
            f"A tuned lens is scored on texts that it has not seen, so it needs {MIN_GROUPS} values of {group} or "
            f"more, and these samples have {count}. Extract more texts, or cut long ones into passages."
        )
    lines = index.select(
        "example_id", "position", "row_id", group=groups, tenth=rng.permutation(count)[groups] % 10
    )
    lines, tenth = lines[rng.permutation(lines.height)], pl.col("tenth")
    return Split(
        lines.filter(tenth > 2), lines.filter(tenth == 2)[:CHOOSING], lines.filter(tenth < 2)[:TESTED]
    )


def _tune(run: Run, sites: list[Site], final: Site, split: Split, steps: int) -> Computed:
    """Sites are taken as many at a time as fit in memory, and those share the work on the model's own output."""
    fitted = list(dict.fromkeys(site.array for site in sites if site != final))
    if not fitted:
        raise InputError("The last layer's output needs no tuning. Choose earlier layers or sites.")
    held = min(steps * BATCH, split.train.height) + CHOOSING + TESTED
    at_once = max(MEMORY_BYTES // (4 * run.width * (held + 5 * run.width)), 1)
    arrays, scores = {}, {final: np.zeros((split.test.height, 2))}
    with progress(f"Tuning a lens on {run.name}", len(fitted) * (steps + 24)) as advance:
        for start in range(0, len(fitted), at_once):
            some = fitted[start : start + at_once]
            candidates = _candidates(run, some, final, split, steps, advance)
            losses = _divergences(run, candidates, final, split.choosing)
            best = {site: candidates[site][losses[site].mean(0).argmin()] for site in some}
            scores |= _divergences(
                run, {site: [best[site], 0 * best[site]] for site in some}, final, split.test
            )
            arrays |= {str(site): best[site] for site in some}
            advance(15 * len(some))
    jack = Jackknife(split.test["group"].to_numpy())
    lines = [site.columns | _score(jack, scores[site.array]) for site in sites]
    floats: dict[str, Any] = dict.fromkeys(("kl", "plain_kl", "gain", "ci_low", "ci_high"), pl.Float64)
    summary = {"model": model_of(run), "trained_on": split.train.height, "tested_groups": jack.count}
    return Computed({"tuned_results": pl.DataFrame(lines, schema_overrides=floats)}, summary, arrays=arrays)


def _candidates(
    run: Run, sites: list[Site], final: Site, split: Split, steps: int, advance: Callable[[float], None]
) -> dict[Site, list[np.ndarray]]:
    """For each site: the identity, least squares on all the training samples, and that after descent."""
    readout, some = run.readout, split.train[: max(steps, 1) * BATCH]
    finals, choosing = run.values(final, some), run.values(final, split.choosing)
    candidates, descents, first = {}, [], Teacher(readout, finals[:BATCH])
    for site in sites:
        moments = Moments(readout, _side_by_side(run, site, final, split.train))
        values, fits = (
            run.values(site, some),
            moments.least_squares(run.values(site, split.choosing), choosing),
        )
        start = fits[np.argmin([first.divergence(translate(values[:BATCH], fit)).mean() for fit in fits])]
        candidates[site] = [0 * start, start]
        if steps:
            descents.append((site, values, Descent(start, moments, first, values[:BATCH])))
        advance(9)
    for step in range(steps):
        lines = np.arange(step * BATCH, step * BATCH + min(BATCH, len(finals))) % len(finals)
        teacher = Teacher(readout, finals[lines])
        for _, values, descent in descents:
            descent.step(teacher, values[lines], 1 - step / steps)
        advance(len(sites))
    for site, _, descent in descents:
        if np.isfinite(descent.translator).all():
            candidates[site].append(descent.translator)
    return candidates


def _side_by_side(
    run: Run, site: Site, final: Site, index: pl.DataFrame
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for (_, values), (_, finals) in zip(run.stream(site, index), run.stream(final, index), strict=True):
        yield values, finals


def _divergences(
    run: Run, translators: dict[Site, list[np.ndarray]], final: Site, index: pl.DataFrame
) -> dict[Site, np.ndarray]:
    """For each site, (samples, its translators)."""
    finals, values = run.values(final, index), {site: run.values(site, index) for site in translators}
    found = {site: np.empty((index.height, len(own))) for site, own in translators.items()}
    for start in range(0, index.height, BATCH):
        teacher = Teacher(run.readout, finals[lines := slice(start, start + BATCH)])
        for site, own in translators.items():
            for place, translator in enumerate(own):
                found[site][lines, place] = teacher.divergence(translate(values[site][lines], translator))
    return found


def _score(jack: Jackknife, divergences: np.ndarray) -> dict[str, Any]:
    tuned, plain = divergences.T
    gains = jack.mean(plain - tuned)
    return {
        "kl": tuned.mean(),
        "plain_kl": plain.mean(),
        "gain": number(gains[0]),
        **jack.interval(gains),
        "n": len(tuned),
    }
