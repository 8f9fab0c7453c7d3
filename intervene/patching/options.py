"""The options of `patch`."""

from typing import Annotated

from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import Names
from ..common.experiment import MetricOptions


class PatchOptions(MetricOptions):
    corrupted: o.Corrupted = None
    pairs: Annotated[
        str | None, Flag("Or the example is corrupted, and this label has its clean one.", "LABEL[=KEY]")
    ] = None
    source: Annotated[int | str | None, Flag("Or one clean example: an id or a prompt.")] = None
    target: Annotated[int | str | None, Flag("Its corrupted example.")] = None
    where: o.Where = None
    sample: o.Sample = 20
    group: o.Group = None
    at: Annotated[Names | None, Flag("Marks, or all. Default: each position.", "MARKS", listed=True)] = None
    sites: o.Sites = None
    layers: o.Layers = None
    heads: o.Heads = None
    neurons: o.Neurons = None
    features: o.Features = None
    into: Annotated[
        Names | None,
        Flag("Patch only the paths into these inputs: 8.6:v,9.9:q,mlp10.", "INPUTS", listed=True),
    ] = None
    direction: Annotated[
        str, Flag("restore the corrupted prompt from the clean one, or corrupt the clean one from it.")
    ] = "restore"
    noise: Annotated[
        Names | None, Flag("Corrupt each example by noise on these marks.", "MARKS", listed=True)
    ] = None
    noise_scale: Annotated[float, Flag("The noise's size, in standard deviations of the embeddings.")] = 3.0
    method: Annotated[str, Flag("exact, or gradient to estimate every cell from one backward pass.")] = (
        "exact"
    )
    top: Annotated[int, Flag("How many of the largest estimates to patch exactly.", "N")] = 10
