"""`jacobian_lens`: fit a Jacobian lens with the model, after which `lens` uses it from the store alone."""

import time
from typing import TYPE_CHECKING, Annotated

import numpy as np
import polars as pl

from ..analyze.common.asking import analysis
from ..analyze.common.intervals import ratio
from ..analyze.common.result import Computed
from ..analyze.common.samples import site_table
from ..analyze.lenses.jacobian_result import JacobianResult
from ..analyze.lenses.maps import model_of
from ..schemas import options as o
from ..schemas.options import Flag
from ..schemas.sites import STREAM, Names, Site, choose_layers, format_numbers, sweep
from ..store.runs import Run
from ..system.atomic import digest
from ..system.errors import InputError, require_at_least
from ..system.inputs import remark
from ..system.memory import require_memory
from ..system.terminal import progress
from .common.cases import draw, load_cases, matching_ids
from .common.experiment import ModelOptions, OpenEditor, obtain_with_model

if TYPE_CHECKING:
    from ..extract.engine.editor import Editor

SKIPPED, KEPT_EVERY_SECONDS = 16, 60


class JacobianOptions(ModelOptions):
    where: o.Where = None
    sample: Annotated[int, Flag("Fit on a seeded sample of this many texts.", "N")] = 100
    sites: Annotated[Names, Flag("Among resid_pre, resid_mid and resid_post.", "SITES", listed=True)] = (
        "resid_post"
    )
    layers: o.Layers = None
    skip: Annotated[
        int | None, Flag("Leave out each text's first N positions. Default: 16, or 1 for short texts.", "N")
    ] = None
    length: Annotated[int, Flag("Cut each text after this many tokens.", "N")] = 128


@analysis(JacobianOptions)
def jacobian_lens(run: Run, options: JacobianOptions) -> JacobianResult:
    """For each layer, the mean Jacobian of the last layer's stream with respect to that layer's, on the run's texts.

    `lens(jacobian=…)` then uses it on any run of the same model. docs/reference/lens.md has the definition.
    """
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    require_at_least(0, skip=options.skip)
    require_at_least(2, length=options.length)
    layers = choose_layers(options.layers, range(run.manifest.model.n_layers))
    sites, final = sweep(options.sites, layers, STREAM), Site("resid_post", run.manifest.model.n_layers - 1)
    if not (fitted := list(dict.fromkeys(site.array for site in sites if site != final))):
        raise InputError("The last layer's output needs no lens. Choose earlier layers or sites.")
    ids = draw(matching_ids(run, options.where), options.sample, options.seed)
    texts = [case.tokens[: options.length] for case in load_cases(run, ids)]
    skip = options.skip
    if skip is None and (skip := SKIPPED if np.median(list(map(len, texts))) > SKIPPED + 1 else 1) == 1:
        remark(f"The texts are short, so only their first position is left out, and not the usual {SKIPPED}.")
    if not (long := [each for each in texts if len(each) > skip + 1]):
        raise InputError(
            f"A text needs over {skip + 1} tokens, and none has. Extract longer ones, or lower --skip."
        )
    if len(long) < len(texts):
        remark(f"Left out {len(texts) - len(long):,} texts of up to {skip + 1} tokens.")
    require_memory(20 * len(fitted) * run.width**2, f"{len(fitted)} Jacobians", "Choose fewer --layers.")

    def compute(open_editor: OpenEditor) -> Computed:
        with open_editor() as editor:
            sums, squares = _sums(editor, long, skip, fitted)
        means, count = sums / len(long), len(long)
        sizes = np.einsum("sij,sij->s", means, means, dtype=float)
        errors = np.sqrt(ratio(np.maximum(squares / count - sizes, 0), (count - 1) * sizes))
        of_arrays = dict(zip(fitted, errors.tolist(), strict=True))
        table = site_table(sites).with_columns(
            error=pl.Series([of_arrays.get(site.array, 0.0) for site in sites]).fill_nan(None),
            n=pl.lit(count, pl.Int64),
        )
        arrays = {str(site): each for site, each in zip(fitted, means, strict=True)}
        return Computed({"jacobian_results": table}, {"model": model_of(run)}, arrays=arrays)

    params = options.saved(layers=format_numbers(layers), skip=skip)
    return obtain_with_model(JacobianResult, run, options, compute, params, ids)


def _sums(
    editor: "Editor", texts: list[np.ndarray], skip: int, sites: list[Site]
) -> tuple[np.ndarray, np.ndarray]:
    """Of the texts' Jacobians, and of their squared sizes. They are kept as they grow, so a kill costs little."""
    width, journal, key = (
        editor.run.width,
        editor.journal,
        digest(b"|".join(each.tobytes() for each in texts)),
    )
    state = (journal and journal.kept(key)) or {
        "sums": np.zeros((len(sites), width, width), np.float32),
        "squares": np.zeros(len(sites)),
        "done": np.zeros(1, int),
    }
    kept, done = time.monotonic(), int(state["done"][0])
    with progress("Fitting a Jacobian lens", len(texts), done=done) as advance:
        for tokens in texts[done:]:
            found = editor.jacobians(tokens, range(skip, len(tokens) - 1), sites, advance)
            state["sums"] += found
            state["squares"] += np.einsum("sij,sij->s", found, found, dtype=float)
            state["done"] += 1
            if journal and time.monotonic() - kept >= KEPT_EVERY_SECONDS:
                journal.keep(key, state)
                kept = time.monotonic()
    return state["sums"], state["squares"]
