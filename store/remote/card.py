"""A published store's README: what it holds, and how to load it."""

import json
import re
from collections.abc import Container, Iterable, Sequence

from ...schemas.sites import format_numbers
from ...schemas.tables import RUN_TABLES
from ..runs import Run
from .card_header import split_card, write_header

END = "<!-- midstream rewrites what is above this line, and keeps what is below. -->"


def _plain(text: object) -> str:
    """Text that Markdown leaves as text."""
    return re.sub(r"[^\w .,/+=-]", lambda match: f"&#{ord(match[0])};", str(text))


def write_card(
    url: str,
    runs: Sequence[Run],
    tables: Iterable[str],
    labelled: Container[str],
    license: str | None,
    earlier: str,
) -> str:
    """`tables` are those with a copy under `catalog/`. Runs have different labels, so each has its own configs.

    `labelled` are the tables of runs, as `RUN.examples`, that have a copy there with the labels that were added.
    The `earlier` card gives the default licence, and any YAML and text of the user's own.
    """
    front, text = split_card(earlier)
    own = text.partition(END)[2] if END in text else "\n\n" + text
    paths = {
        table if len(runs) == 1 else name: f"catalog/{name}.parquet"
        if name in labelled
        else f"{run.folder.prefix}tables/{table}.parquet"
        for run in runs
        for table in RUN_TABLES
        for name in [f"{run.name}.{table}"]
    } | {table: f"catalog/{table}.parquet" for table in tables}
    header, license = write_header(front, license, paths)
    lines = [
        (
            run.name,
            m.model.name,
            m.model.revision or "",
            m.task.name,
            m.layout.n_examples,
            format_numbers(run.layers),
            ", ".join(m.settings.sites) or "the stream",
            run.width,
            m.settings.dtype,
            "yes" if run.has_readout else "no",
        )
        for run in runs
        for m in [run.manifest]
    ]
    first, repo = runs[0], url.removeprefix("hf://datasets/")
    at = [name for name in first.manifest.settings.at if name != "all"] or ["last"]
    site = (first.manifest.settings.sites or ["resid_post"])[-1]
    table = "\n".join("| " + " | ".join(map(_plain, line)) + " |" for line in lines)
    with_datasets = (
        f'\n```python\nfrom datasets import load_dataset\n\nload_dataset("{repo}", '
        f'"{next(iter(paths))}", split="train")\n```\n'
    )
    return f"""---
{header}---

# Activations from {_plain(", ".join(dict.fromkeys(run.manifest.model.name for run in runs[:3])))}

A midstream store: a model's activations at each layer, with tables that say which token each row belongs to.

| run | model | revision | task | examples | layers | sites | width | computed in | readout |
|---|---|---|---|---|---|---|---|---|---|
{table}

## Load it

```python
from midstream.store import open_store

store = open_store({json.dumps(url)})  # fetches only what is read
store.sql("select * from examples limit 5")
store.run({json.dumps(first.name)}).activations("{site}", {first.layers[-1]}, at={json.dumps(at[0])})
```

Or copy it: `midstream pull {repo} --out store.zarr`
{with_datasets if url.startswith("hf://") else ""}
## Layout

| path | holds |
|---|---|
| `runs/<run>/<id>/activations/<site>_<layer>/` | a Zarr v3 array, with a row for each distinct token prefix |
| `runs/<run>/<id>/patterns/` | attention patterns, if they were stored |
| `runs/<run>/<id>/tables/` | `examples`, `marks`, and `tokens`, which maps each position to its `row_id` |
| `runs/<run>/<id>/manifest.json` | the model, the settings and the checksums |
| `readouts/` | each model's readout, if it was published |
| `analyses/`, `catalog/` | saved results and added labels, and copies of tables for the viewer |
| `index.json` | every record. Without it, the upload is unfinished. |

## Licence

{_plain(license)}. The prompts and the model keep their own terms. A readout (the final norm and unembedding, with
the output projections of any stored heads or neurons) is
part of its model's weights, under that model's licence. Where it is left out, `midstream restore`
rebuilds it from the model.

{END}{own}"""
