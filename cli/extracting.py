"""Commands that run or train a model."""

from pathlib import Path
from typing import Annotated

from .. import extract as api
from .. import store as stores
from . import options as o
from .options import flag
from .output import print_table


def extract(
    model: Annotated[str, flag("A model on the Hub, a local folder, or a folder of toy models.")],
    out: Annotated[str | None, flag("The store to create or add to.", metavar="STORE")] = None,
    run: Annotated[str | None, flag("The run's name. Default: from the model and the task.")] = None,
    task: Annotated[str | None, flag("arithmetic (the default) or regression.")] = None,
    shots: o.Shots = None,
    prompts: Annotated[
        Path | None, flag("Your prompts: txt, csv, tsv, json, jsonl, parquet or xlsx.", metavar="FILE")
    ] = None,
    dataset: Annotated[str | None, flag("A dataset on the Hub, or its folder.", metavar="NAME")] = None,
    split: Annotated[
        str | None, flag("A dataset's split, a workbook's sheet, or for regression: test, ood, train.")
    ] = None,
    config: Annotated[str | None, flag("A dataset's configuration.")] = None,
    text_column: Annotated[
        str | None, flag("The column with the text. Default: prompt, text or messages.")
    ] = None,
    template: Annotated[
        str | None, flag("Build each prompt from columns: 'The capital of {country} is'.")
    ] = None,
    answer_column: Annotated[str | None, flag("The column with the right answer.")] = None,
    choices: Annotated[str | None, flag("Judge among these answers only, such as True,False.")] = None,
    mark: Annotated[
        list[str] | None,
        flag("Mark a column's text, or a /pattern/. Can be repeated.", metavar="NAME=COLUMN"),
    ] = None,
    decimal: Annotated[str | None, flag("The decimal sign, where a file's numbers are ambiguous.")] = None,
    chat: Annotated[bool, flag("Apply the model's chat template.", "--chat")] = False,
    chat_kwargs: Annotated[str | None, flag("The chat template's options.", metavar="JSON")] = None,
    system: Annotated[str | None, flag("A system message for every prompt.")] = None,
    prefix: Annotated[str | None, flag("Text to put before every prompt.")] = None,
    sample: o.Sample = None,
    seed: o.Seed = 0,
    bos: o.Bos = None,
    truncate: Annotated[bool, flag("Keep the start of a prompt that is too long.", "--truncate")] = False,
    skip_bad: Annotated[
        bool, flag("Leave out and count examples that cannot be used.", "--skip-bad")
    ] = False,
    layers: o.Layers = None,
    at: Annotated[
        str | None, flag("Store only these marks, or mean. Default: all tokens.", metavar="MARKS")
    ] = None,
    predict: Annotated[bool, flag("Generate and judge the model's answers.")] = True,
    revision: o.Revision = None,
    trust_remote_code: o.Trust = False,
    random_init: Annotated[bool, flag("Use untrained weights, as a control.", "--random-init")] = False,
    dtype: o.Dtype = None,
    device: o.Device = None,
    device_map: Annotated[str | None, flag("auto spreads a large model over the GPUs.")] = None,
    part_rows: Annotated[int | None, flag("Rows in a part, the unit of resuming. Default: by size.")] = None,
    overwrite: Annotated[
        bool, flag("Replace a run of the same name, once the new one is whole.", "--overwrite")
    ] = False,
    dry_run: Annotated[
        bool, flag("Show some prompts as tokens, and the size. Load no weights.", "--dry-run")
    ] = False,
) -> None:
    """Run a model over a task, and save every layer into a store."""
    api.extract(**locals())


def train(
    out: Annotated[Path, flag("The folder for the checkpoints.")],
    preset: o.Preset = "quick",
    depths: o.Depths = "1-5",
    widths: o.Widths = "2,4,8,16,32",
    seeds: o.Seeds = "0",
    steps: o.Steps = None,
    device: o.Device = None,
    format: o.Format = "table",
) -> None:
    """Train a grid of toy transformers on linear regression."""
    print_table(api.train(**o.arguments(locals())), format)


def restore(
    store: o.Store, run: o.Run = None, model: o.Model = None, trust_remote_code: o.Trust = False
) -> None:
    """Rebuild a downloaded run's readout from its model."""
    api.restore(stores.open_store(store).run(run), **o.arguments(locals()))
