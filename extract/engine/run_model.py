"""Finding a run's model again, and what the run holds to check it against."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ...schemas.sites import stored_sites
from ...store.disk.identity import changed_keys
from ...store.disk.layout import LOCAL
from ...store.runs import Run
from ...system.errors import MidstreamError, ModelError
from ..model.behaviour import StoredRows
from ..model.devices import choose_device, dtype_name
from ..model.loading import HUB_NAME, open_sources
from .loaded_model import LoadedModel

CHECKED_EXAMPLES = 3


def _where_model_was(run: Run) -> str | Path:
    info, cure = run.manifest.model, "Say where it is with --model."
    if info.origin == "hub":
        if not re.fullmatch(HUB_NAME, info.name):
            raise ModelError(f"The run's model, {info.name!r}, is not a name on the Hub. {cure}")
        return info.name
    places = run.folder.sealed(LOCAL).get("model", []) if run.folder.path(LOCAL).exists() else []
    for place in places:
        if (path := Path(run.store.root.root, place)).is_dir():
            return path
    where = (
        "was given in memory"
        if info.origin == "memory"
        else "is no longer in its folder, or is on another machine"
    )
    raise ModelError(f"The model of the run {run.name!r}, {info.name}, {where}. {cure}")


def model_of(run: Run, model: Any, device: str | None, trust_remote_code: bool) -> LoadedModel:
    """The run's model, from where it came or from `model`, with the run's weights and config.

    A store never causes remote code to run.
    """
    manifest, info = run.manifest, run.manifest.model
    seed = manifest.task.seed if info.random_init else None
    if not isinstance(model, LoadedModel):
        loaded = _load(
            run, _where_model_was(run) if model is None else model, device, trust_remote_code, seed
        )
    else:
        loaded = model if seed is None else model.untrained(seed, manifest.settings.dtype, device)
    if changed := changed_keys(info.config, loaded.source.settings()):
        raise not_the_runs(run, loaded, f"has another {changed[0]} in its config")
    if dtype_name(loaded.dtype) != manifest.settings.dtype:
        raise not_the_runs(
            run, loaded, f"has other weights, in {dtype_name(loaded.dtype)} and not {manifest.settings.dtype}"
        )
    if loaded.weights_digest() != manifest.settings.weights:
        raise not_the_runs(run, loaded, "has other weights")
    return loaded


def _load(run: Run, model: Any, device: str | None, trust_remote_code: bool, seed: int | None) -> LoadedModel:
    info = run.manifest.model
    revision = info.revision if isinstance(model, str) and model == info.name else None
    try:
        sources = open_sources(model, revision=revision, trust_remote_code=trust_remote_code)
    except MidstreamError as error:
        raise ModelError(f"The model of the run {run.name!r} cannot be loaded. {error}") from None
    source = next((source for source in sources if source.name == info.name), sources[0])
    if source.origin == "memory" and seed is None:
        return LoadedModel(source)
    spread = info.spread and device is None and choose_device(None).type == "cuda"
    return LoadedModel(source, run.manifest.settings.dtype, device, "auto" if spread else None, seed)


def not_the_runs(run: Run, loaded: LoadedModel, how: str) -> ModelError:
    return ModelError(
        f"{loaded.source.name} is not the model of the run {run.name!r}: it {how}. Give that one with --model, "
        "or extract a run of this one."
    )


def stored_rows(run: Run) -> StoredRows | None:
    """The deepest stored site in a few examples. A run that holds only means has none."""
    if not run.manifest.layout.n_rows:
        return None
    ids = run.tokens.drop_nulls("row_id")["example_id"].unique().sort()
    ids = ids[np.unique(np.linspace(0, len(ids) - 1, CHECKED_EXAMPLES).astype(int))]
    site = stored_sites(run.layers, run.manifest.settings.sites)[-1]
    examples = run.tokens.filter(pl.col("example_id").is_in(ids.implode()))
    stored = examples.drop_nulls("row_id")
    rows = stored["row_id"].to_numpy()
    values = np.empty((len(rows), run.width), np.float32)
    for part, lines in run.parts("activations", rows):
        values[lines] = run.read_rows(f"activations/{site}", part, rows[lines])
    return StoredRows(
        site,
        [
            each[run.kind.input_column].to_numpy().astype(run.kind.input_dtype)
            for each in examples.partition_by("example_id")
        ],
        [each["position"].to_numpy() for each in stored.partition_by("example_id")],
        values,
    )
