"""`extract`: run a model over a task, into a store."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..schemas.sites import Names, Numbers
from ..store.disk.folder import Folder
from ..store.disk.layout import require_destination
from ..store.stores import Store, open_store
from ..system.errors import InputError, require_at_least
from ..system.terminal import say
from ..tasks.framing import Frame
from ..tasks.registry import make_task


def extract(
    model: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    run: str | None = None,
    task: str | None = None,
    shots: int | None = None,
    prompts: Any = None,
    dataset: str | os.PathLike[str] | None = None,
    split: str | None = None,
    config: str | None = None,
    text_column: str | None = None,
    template: str | None = None,
    answer_column: str | None = None,
    choices: Names | None = None,
    mark: Sequence[str] | Mapping[str, str] | str | None = None,
    decimal: str | None = None,
    chat: bool = False,
    chat_kwargs: Mapping[str, Any] | str | None = None,
    system: str | None = None,
    prefix: str | None = None,
    sample: int | None = None,
    seed: int = 0,
    bos: bool | None = None,
    truncate: bool = False,
    skip_bad: bool = False,
    layers: Numbers | None = None,
    at: Names | None = None,
    predict: bool = True,
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    random_init: bool = False,
    dtype: str | None = None,
    device: str | None = None,
    device_map: str | None = None,
    part_rows: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Store:
    """Run a model once and save its residual stream as a run of the store `out`, which is returned.

    `model` is a name on the Hub, a folder, a folder or list of toy checkpoints (a run for each), or a loaded
    model with its `tokenizer`. The same call resumes an unfinished run, repairs a damaged one, and does
    nothing to a whole one. `dry_run` prints a preview and writes nothing.
    docs/extract.md describes each option.
    """
    if out is None and not dry_run:
        raise InputError("Name the store to write with --out, such as store.zarr.")
    if "://" in str(out):
        raise InputError("A store is written on a local disk. Publish it afterwards with `midstream push`.")
    path = Path(out or "store.zarr").expanduser()
    require_destination(path)
    require_at_least(1, sample=sample, part_rows=part_rows)
    require_at_least(0, seed=seed)
    frame = Frame.of(chat, chat_kwargs, system, prefix)
    chosen = make_task(
        task,
        sample,
        seed,
        shots=shots,
        prompts=prompts,
        dataset=dataset,
        split=split,
        config=config,
        text_column=text_column,
        template=template,
        answer_column=answer_column,
        choices=choices,
        mark=mark or None,
        decimal=decimal,
    )

    from .model.loading import open_sources
    from .pipeline.job import Job, Options, default_name
    from .pipeline.preview import preview

    options = Options(
        frame=frame,
        sample=sample,
        seed=seed,
        bos=bos,
        layers=layers,
        at=at,
        predict=predict,
        dtype=dtype,
        device=device,
        device_map=device_map,
        random_init=random_init,
        truncate=truncate,
        skip_bad=skip_bad,
        part_rows=part_rows,
        overwrite=overwrite,
    )
    sources = open_sources(model, tokenizer=tokenizer, revision=revision, trust_remote_code=trust_remote_code)
    names = []
    for source in sources:
        name = default_name(source, chosen, options)
        if run is not None:
            name = run if len(sources) == 1 else f"{run}-{source.name}"
        job = Job(source, chosen, path, name, options)
        say("\n".join(job.corpus.notes + [job.describe()] * (not dry_run)))
        if dry_run:
            print(preview(job))
            continue
        job.run()
        names.append(name)
    if dry_run:
        return Store(Folder(path.resolve()), Folder(path.resolve()), str(path))
    store = open_store(path)
    store.extracted = names
    store.refresh_catalog()
    return store
