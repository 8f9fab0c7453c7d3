"""Flags that several commands share, so that each means the same everywhere."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option


def flag(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar)


Store = Annotated[str, Argument(help="A store: a folder, hf://datasets/user/name or s3://bucket/path.")]
Format = Annotated[Literal["table", "csv", "json"], flag("How to print the table.")]
Results = Annotated[Path | None, flag("Keep results in this folder, and only read the store.", metavar="DIR")]
Run = Annotated[str | None, flag("The run's name. A store with one run needs none.", metavar="NAME")]
Layers = Annotated[str | None, flag("Layers, from 0, such as 0,8-12. Default: all.", metavar="RANGES")]
Seed = Annotated[int, flag("The seed of every random choice.")]
Sample = Annotated[int | None, flag("Use a seeded sample of this many examples.", metavar="N")]
Device = Annotated[str | None, flag("cuda, cuda:1, mps or cpu. Default: the first that is available.")]
Revision = Annotated[str | None, flag("A branch, tag or commit of the repo being read.")]
Trust = Annotated[bool, flag("Let the model's repo run its own code.", "--trust-remote-code")]
Shots = Annotated[int | None, flag("Put this many worked examples before each prompt.", metavar="K")]
Dtype = Annotated[
    str | None, flag("float32, bfloat16 or float16. Default: the checkpoint's, if it runs well.")
]
At = Annotated[str, flag("Marks, such as last or op1,op2; or mean, or all.", metavar="MARKS")]
Where = Annotated[str | None, flag("Keep the samples for which this SQL condition holds.", metavar="SQL")]
Sites = Annotated[
    str | None, flag("resid_pre, attn_out, resid_mid, mlp_out, resid_post. Default: the stream.")
]
By = Annotated[str | None, flag("Split the result by this label.", metavar="LABEL")]
Example = Annotated[str | None, flag("A stored example's id.", metavar="ID")]
Prompt = Annotated[str | None, flag("A stored example's text.", metavar="TEXT")]
Chart = Annotated[Path | None, flag("Save the chart: .html, .svg, .png or .pdf.", metavar="FILE")]
Recompute = Annotated[bool, flag("Do not return a saved result.", "--recompute")]
Model = Annotated[str | None, flag("Where the run's model is now, if it has moved.")]
Bos = Annotated[bool | None, flag("Start with BOS or not. Default: as the tokenizer does.", "--bos/--no-bos")]
Preset = Annotated[str, flag("quick, or paper for the paper's settings.")]
Depths = Annotated[str, flag("The numbers of layers in the grid.", metavar="RANGES")]
Widths = Annotated[str, flag("The widths in the grid.", metavar="RANGES")]
Seeds = Annotated[str, flag("A model is trained for each of these seeds.", metavar="RANGES")]
Steps = Annotated[int | None, flag("Train for this many steps instead of the preset's.")]


def arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """A command's flags that its function takes: all but those about printing and opening the store."""
    return {
        name: value
        for name, value in flags.items()
        if name not in ("format", "chart", "store", "results", "run")
    }
