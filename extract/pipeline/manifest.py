"""A new run's manifest."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any, cast

import numpy as np

from ...schemas.manifest import Codec, Manifest, ModelInfo, ReadoutInfo, TaskInfo, plan_arrays
from ...schemas.options import options_of, saved_arguments
from ...schemas.sites import format_numbers
from ...store.disk.identity import Identity
from ...tasks.marking import listed_marks
from ..engine.batcher import default_batch_tokens
from ..model.adapters import Adapter
from ..model.self_checks import abilities_of
from ..options import Options
from .job import Job

LIBRARIES = ("midstream", "torch", "transformers", "tokenizers", "zarr", "numcodecs")


def make_manifest(
    job: Job,
    adapter: Adapter,
    run_id: str,
    identity: Identity,
    readout: ReadoutInfo,
    checks: dict[str, float | None],
) -> Manifest:
    source, options = job.model.source, job.options
    codec = cast(Codec, options.codec)
    return Manifest(
        name=job.name,
        id=run_id,
        settings=identity.settings,
        model=ModelInfo(
            name=source.name,
            origin=source.origin,
            revision=source.revision,
            family=adapter.family,
            n_layers=source.shape.n_layers,
            width=source.shape.width,
            inner=job.inner,
            parallel=any(layout.parallel for layout in adapter.layouts),
            whole_mlp=all(layout.whole_mlp for layout in adapter.layouts),
            random_init=options.random_init,
            spread=job.model.is_spread,
            config=identity.config,
        ),
        task=TaskInfo(
            name=job.task.name,
            options=_task_options(job),
            groups=dict(job.task.groups),
            sample=options.sample,
            seed=options.seed,
            notes=job.corpus.notes,
            generation=job.generation,
            around=job.corpus.around,
            **job.handler.task_facts(job.corpus),
        ),
        options=_repeating_options(job),
        signature=identity.signature,
        layout=job.layout,
        arrays=plan_arrays(identity.settings, job.layout, source.shape.width, job.inner, codec),
        readout=readout,
        shared=abilities_of(checks).packs,
        checks=checks,
        device=job.model.device.type,
        batch_tokens=options.batch_tokens or default_batch_tokens(adapter),
        versions={library: version(library) for library in LIBRARIES},
        columns=source.columns,
    )


def _task_options(job: Job) -> dict[str, Any]:
    return job.task.options | {name: value for name, value in asdict(job.frame).items() if value}


def _repeating_options(job: Job) -> dict[str, Any]:
    """The options that are not at their defaults, as flags take them, and with no local path."""
    source, given = job.model.source, saved_arguments(Options, vars(job.options))
    # A task has tidied its own options, and left out those that it does not use.
    given |= {"prompts": None, "dataset": None, "chat_kwargs": None}
    given |= {name: value or None for name, value in _task_options(job).items() if name != "quotes"}
    given["operands"] = job.task.options.get("operands")
    given |= {"model": source.name, "revision": source.revision, "run": job.name, "dtype": job.dtype}
    given["mark"] = listed_marks(job.options.mark) or None
    given["choices"] = ",".join(given["choices"] or ()) or None
    given["layers"] = None if given["layers"] is None else format_numbers(job.layers)
    defaults = options_of(Options)
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in given.items()
        if value is not None and value != defaults[name].default
    }
