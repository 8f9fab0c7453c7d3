"""`extract`: run a model over a task, into a store."""

import os
from pathlib import Path
from typing import Any

from ..schemas.errors import require_at_least
from ..schemas.sites import Names, Numbers
from ..store.console import say
from ..store.layout import require_destination
from ..store.stores import Store, open_store
from ..tasks.registry import make_task


def extract(
    model: Any,
    *,
    out: str | os.PathLike[str],
    run: str | None = None,
    task: str | None = None,
    shots: int | None = None,
    split: str | None = None,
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
) -> Store:
    """Run a model once and save its residual stream as a run of the store `out`, which is returned.

    `model` is a name on the Hub, a folder, a folder of toy checkpoints (a run for each), or a loaded
    model with its `tokenizer`. The same call resumes an unfinished run, repairs a damaged one, and does
    nothing to a whole one. docs/extract.md describes each option.
    """
    path = Path(out).expanduser()
    require_destination(path)
    require_at_least(1, sample=sample, part_rows=part_rows)
    require_at_least(0, seed=seed)
    chosen = make_task(task, shots=shots, split=split)

    from .job import Job, Options, default_name
    from .sources import open_sources

    options = Options(
        sample,
        seed,
        bos,
        layers,
        at,
        predict,
        dtype,
        device,
        device_map,
        random_init,
        truncate,
        skip_bad,
        part_rows,
        overwrite,
    )
    sources = open_sources(model, tokenizer=tokenizer, revision=revision, trust_remote_code=trust_remote_code)
    for source in sources:
        name = default_name(source, chosen, options)
        if run is not None:
            name = run if len(sources) == 1 else f"{run}-{source.name}"
        job = Job(source, chosen, path, name, options)
        say("\n".join([*job.corpus.notes, job.describe()]))
        job.run()
    store = open_store(path)
    store.refresh_catalog()
    return store
