"""Finding a run's model again, and what the run holds to check it against."""

import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...store.disk.identity import changed_keys
from ...store.disk.layout import LOCAL
from ...store.runs import Run
from ...system.errors import MidstreamError, ModelError, message_of
from ..model.adapters import Adapter
from ..model.devices import choose_device, dtype_name
from ..model.loading import HUB_NAME, open_sources
from ..model.row_check import RowCheck, StoredRows, engine_for
from .loaded_model import LoadedModel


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
        loaded = model if seed is None else model.untrained(seed, manifest.settings.dtype, device, None)
    if changed := changed_keys(info.config, loaded.source.settings()):
        raise not_the_runs(run, loaded, f"has another {changed[0]} in its config")
    if dtype_name(loaded.dtype) != manifest.settings.dtype:
        raise not_the_runs(
            run, loaded, f"has other weights, in {dtype_name(loaded.dtype)} and not {manifest.settings.dtype}"
        )
    if not loaded.has_weights([manifest.settings.weights]):
        raise not_the_runs(run, loaded, "has other weights")
    return loaded


def _load(run: Run, model: Any, device: str | None, trust_remote_code: bool, seed: int | None) -> LoadedModel:
    info = run.manifest.model
    revision = info.revision if isinstance(model, str) and model == info.name else None
    try:
        sources = open_sources(model, revision=revision, trust_remote_code=trust_remote_code)
    except MidstreamError as error:
        raise ModelError(f"The model of the run {run.name!r} cannot be loaded. {message_of(error)}") from None
    source = next((source for source in sources if source.name == info.name), sources[0])
    if source.origin == "memory" and seed is None:
        return LoadedModel(source)
    spread = info.spread and device is None and choose_device(None).type not in ("cpu", "mps")
    return LoadedModel(source, run.manifest.settings.dtype, device, "auto" if spread else None, seed)


def not_the_runs(run: Run, loaded: LoadedModel, how: str) -> ModelError:
    return ModelError(
        f"{loaded.source.name} is not the model of the run {run.name!r}: it {how}. Give that one with --model, "
        "or extract a run of this one."
    )


def prepare_row_check(run: Run, adapter: Adapter, alterable: bool) -> RowCheck:
    """Against the rows of the run's first examples."""
    tokens = next(run.pieces("tokens"))
    inputs = tokens[run.kind.input_column].to_numpy()
    starts = np.append(np.flatnonzero(tokens["position"].to_numpy() == 0), len(inputs))
    engine = engine_for(adapter, run.manifest, inputs[: starts[1]].astype(run.kind.input_dtype), alterable)
    check = RowCheck(engine, run.manifest, run.layers)
    for span in itertools.starmap(slice, itertools.pairwise(starts.tolist() if check.has_rows else ())):
        sequence = inputs[span].astype(run.kind.input_dtype)
        if check.wants(sequence) and (stored := tokens[span].drop_nulls("row_id")).height:
            check.add(
                StoredRows(
                    sequence,
                    stored["position"].to_numpy(),
                    run.array_rows(check.site, stored["row_id"].to_numpy()),
                )
            )
        if check.is_full:
            break
    return check
