"""`extract`: run a model over a task, into a store."""

from pathlib import Path

from ..schemas.options import takes
from ..store.disk.folder import Folder
from ..store.disk.layout import require_destination
from ..store.stores import Store, open_store
from ..system.errors import InputError, require_at_least
from ..system.terminal import say
from ..tasks.framing import Frame
from ..tasks.registry import make_task
from .options import Options


@takes(Options)
def extract(options: Options) -> Store:
    """Run a model once and save its residual stream as a run of the store `out`, which is returned.

    `model` is a name on the Hub, a folder, a folder or list of toy checkpoints (a run for each), or a loaded
    model with its `tokenizer`. The same call resumes an unfinished run, repairs a damaged one, and does
    nothing to a whole one. `dry_run` prints a preview and writes nothing.
    docs/extract.md describes each option.
    """
    if options.out is None and not options.dry_run:
        raise InputError("Name the store to write with --out, such as store.zarr.")
    if "://" in str(options.out):
        raise InputError("A store is written on a local disk. Publish it afterwards with `midstream push`.")
    path = Path(options.out or "store.zarr").expanduser()
    require_destination(path)
    require_at_least(1, sample=options.sample, part_rows=options.part_rows)
    require_at_least(0, seed=options.seed)
    frame = Frame.of(options.chat, options.chat_kwargs, options.system, options.prefix)
    task = make_task(vars(options) | {"mark": options.mark or None})

    from .model.loading import open_sources
    from .pipeline.job import Job, default_name
    from .pipeline.preview import preview

    sources = open_sources(
        options.model,
        tokenizer=options.tokenizer,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
    )
    names = []
    for source in sources:
        name = default_name(source, task, options)
        if options.run is not None:
            name = options.run if len(sources) == 1 else f"{options.run}-{source.name}"
        job = Job(source, task, frame, path, name, options)
        for note in job.corpus.notes:
            say(note)
        if options.dry_run:
            print(preview(job))
            continue
        say(job.describe())
        job.run()
        names.append(name)
    if options.dry_run:
        return Store(Folder(path.resolve()), Folder(path.resolve()), str(path))
    store = open_store(path)
    store.extracted = names
    store.refresh_catalog()
    return store
