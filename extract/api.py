"""`extract`: run a model over a task, into a store."""

from pathlib import Path
from typing import TYPE_CHECKING, get_args

from ..schemas.manifest import Codec
from ..schemas.options import require_sound, takes
from ..store.disk.folder import Folder
from ..store.disk.layout import require_destination
from ..store.labels.api import label
from ..store.labels.descriptions import require_description
from ..store.outdated import Outdated
from ..store.stores import Store, open_store
from ..system.errors import InputError, require_at_least, require_choice
from ..system.terminal import caution, say, status
from .options import Options
from .pipeline.asked import Asked

if TYPE_CHECKING:
    from .engine.loaded_model import LoadedModel


@takes(Options)
def extract(options: Options) -> Store:
    """Run a model once and save its residual stream as a run of the store `out`, which is returned.

    `model` is a name on the Hub, a folder, a folder or list of toy checkpoints (a run for each), what
    `load_model` returns, or a PyTorch model with its `tokenizer`. The same call resumes an unfinished run,
    repairs a damaged one, and does nothing to a whole one. `dry_run` prints a preview and writes nothing.
    docs/reference/extract.md describes each option.
    """
    if options.out is None and not options.dry_run:
        raise InputError("Name the store to write with --out, such as store.zarr.")
    if "://" in str(options.out):
        raise InputError("A store is written on a local disk. Publish it afterwards with `midstream push`.")
    path = Path(options.out or "store.zarr").expanduser()
    require_destination(path)
    require_at_least(1, sample=options.sample, part_rows=options.part_rows, batch_tokens=options.batch_tokens)
    require_choice("codec", options.codec, get_args(Codec))
    require_sound(Options, vars(options))
    require_description(options.description)
    if options.offload and (options.random_init or options.device_map):
        other = "--random-init" if options.random_init else "--device-map"
        raise InputError(f"--offload reads a checkpoint onto one device, so it does not go with {other}.")
    asked = Asked.of(options)

    from .pipeline.execution import execute
    from .pipeline.job import Job, default_name
    from .pipeline.preview import preview

    models, names = _open_models(options), []
    several = len(models) > 1
    while models:
        model = models.pop(0)  # so that its weights are freed once its run is done
        name = default_name(model.source, asked.task, options)
        if options.run is not None:
            name = f"{options.run}-{model.source.name}" if several else options.run
        job = Job(model, asked, path, name, options)
        for note in job.corpus.notes:
            say(note)
        if options.dry_run:
            print(preview(job))
            continue
        status(job.describe())
        execute(job)
        names.append(name)
    if options.dry_run:
        return Store(Folder(path.resolve()), Folder(path.resolve()), str(path))
    store = open_store(path)
    store.extracted = names
    for run in map(store.run_files, names):
        if options.description is not None and run.manifest.complete:
            label(store.run(run.name), description=options.description)
        for note in Outdated(run, store.added_to(run, skip_damaged=True)).notes(path):
            caution(note)
    store.refresh_catalog()
    return store


def _open_models(options: Options) -> list["LoadedModel"]:
    """None has loaded its weights yet, unless it was given so."""
    from .engine.loaded_model import LoadedModel
    from .model.loading import open_sources

    several = isinstance(options.model, list | tuple) and options.model
    seed, found = options.seed if options.random_init else None, []
    for model in options.model if several else [options.model]:
        if not isinstance(model, LoadedModel):
            sources = open_sources(
                model,
                tokenizer=options.tokenizer,
                revision=options.revision,
                trust_remote_code=options.trust_remote_code,
            )
            found += [
                LoadedModel(each, options.dtype, options.device, options.device_map, seed, options.offload)
                for each in sources
            ]
        elif options.offload:
            raise InputError("--offload does not take a loaded model. Give its name or folder.")
        elif seed is None:
            model.require(options.dtype, options.device, options.tokenizer, options.revision)
            found.append(model)
        else:
            model.require(None, None, options.tokenizer, options.revision)
            found.append(model.untrained(seed, options.dtype, options.device, options.device_map))
    return found
