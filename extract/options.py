"""The options of `extract`: its signature, its flags, and what a run records in order to be repeated."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from ..schemas import options as o
from ..schemas.options import Flag
from ..schemas.sites import Names, Numbers


@dataclass(frozen=True)
class Options:
    model: Annotated[Any, Flag("A model on the Hub, a local folder, or a folder of toy models.")]
    _: KW_ONLY
    out: Annotated[o.Location | None, Flag("The store to create or add to.", "STORE", saved=False)] = None
    run: o.NewRun = None
    task: Annotated[str | None, Flag("arithmetic (the default), ioi, greater-than or regression.")] = None
    shots: o.Shots = None
    prompts: o.Prompts = None
    dataset: Annotated[o.Location | None, Flag("A dataset on the Hub, or its folder.", "NAME")] = None
    split: Annotated[
        str | None,
        Flag("A dataset's split, a workbook's sheet, a JSON list, or for regression: test, ood, train."),
    ] = None
    config: Annotated[str | None, Flag("A dataset's configuration.")] = None
    text_column: o.TextColumn = None
    template: Annotated[
        str | None, Flag("Build each prompt from columns: 'The capital of {country} is'.")
    ] = None
    answer_column: Annotated[str | None, Flag("The column with the right answer.")] = None
    choices: Annotated[Names | None, Flag("Judge among these answers only, such as True,False.")] = None
    mark: Annotated[
        Sequence[str] | Mapping[str, str] | str | None,
        Flag(
            "Mark a column's text, or a /pattern/; with every:NAME, each match; with reply:NAME, thoughts:NAME "
            "or response:NAME, in that text of the model's. Can be repeated.",
            "NAME=COLUMN",
            repeated=True,
        ),
    ] = None
    decimal: o.Decimal = None
    chat: Annotated[bool, Flag("Apply the model's chat template.")] = False
    chat_kwargs: o.ChatKwargs = None
    system: o.System = None
    prefix: Annotated[str | None, Flag("Text to put before every prompt.")] = None
    sample: o.SampleOrAll = None
    seed: o.Seed = 0
    bos: o.Bos = None
    truncate: Annotated[bool, Flag("Keep the start of a prompt that is too long.")] = False
    skip_bad: Annotated[bool, Flag("Leave out and count examples that cannot be used.")] = False
    layers: o.Layers = None
    at: Annotated[
        Names | None, Flag("Store only these marks, or mean. Default: all tokens.", "MARKS", listed=True)
    ] = None
    predict: Annotated[bool, Flag("Generate and judge the model's answers.")] = True
    tokenizer: Any = None
    revision: o.Revision = None
    trust_remote_code: o.Trust = False
    random_init: Annotated[bool, Flag("Use untrained weights, as a control.")] = False
    dtype: o.Dtype = None
    device: o.Device = None
    device_map: Annotated[str | None, Flag("auto spreads a large model over the GPUs.", saved=False)] = None
    part_rows: Annotated[int | None, Flag("Rows in a part, the unit of resuming. Default: by size.")] = None
    overwrite: Annotated[
        bool, Flag("Replace a run of the same name, once the new one is whole.", saved=False)
    ] = False
    dry_run: Annotated[
        bool, Flag("Show some prompts as tokens, and the size. Load no weights.", saved=False)
    ] = False
    sites: Annotated[
        Names | None,
        Flag(
            "Store these: resid_pre, attn_out, resid_mid, mlp_out, resid_post, z, head_out, pattern, neurons. "
            "Default: the stream; for the ioi task, also z and pattern.",
            "SITES",
            listed=True,
        ),
    ] = None
    batch_tokens: Annotated[int | None, Flag("The most tokens in a batch. Default: by free memory.", "N")] = (
        None
    )
    codec: Annotated[str, Flag("lz4; zstd, for smaller and slower; or none, for the fastest.")] = "lz4"
    generate: Annotated[int | None, Flag("Also keep up to this many tokens of the model's own.", "N")] = None
    temperature: o.Temperature = None
    top_p: o.TopP = None
    samples: o.Samples = None
    batch_size: o.BatchSize = None
    answer_pattern: Annotated[
        str | None, Flag("The answer is this pattern's last match in the generated text.", "PATTERN")
    ] = None
    mean_over: Annotated[
        str | None,
        Flag("What --at mean averages: prompt, reply, thoughts or response. Default: reply with --generate."),
    ] = None
    columns: o.Columns = None
    quotes: o.Quotes = None
    fill: Annotated[
        Names | None,
        Flag("Put these columns into each prompt's own {}, and mark them.", "COLUMNS", listed=True),
    ] = None
    words: o.Words = None
    tags: o.Tags = None
    spans: o.Spans = None
    operands: Annotated[Numbers | None, Flag("The arithmetic task's operands. Default: 1-9.", "RANGES")] = (
        None
    )
    window: Annotated[int | None, Flag("Cut each text into examples of this many tokens.", "N")] = None
    encoding: o.Encoding = None
    against: Annotated[
        str | None,
        Flag("The column with a wrong answer, to see which of the two the model prefers.", "COLUMN"),
    ] = None
    join: o.Join = None
    description: Annotated[str | None, Flag(o.DESCRIPTION, saved=False)] = None
    offload: Annotated[
        bool, Flag("Load a layer at a time, for a model that is larger than memory.", saved=False)
    ] = False
