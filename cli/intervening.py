"""Commands that edit the model as it runs."""

from typing import Annotated

from .. import intervene as api
from . import options as o
from .options import flag
from .results import analyse

Site = Annotated[str, flag("resid_pre, attn_out, resid_mid, mlp_out or resid_post.")]
Layer = Annotated[int, flag("The layer to edit, from 0.")]
Sample = Annotated[int, flag("Use a seeded sample of this many examples.", metavar="N")]


def swap(
    store: o.Store,
    run: o.Run = None,
    prompt: o.Prompt = None,
    example: o.Example = None,
    where: o.Where = None,
    sample: Sample = 3,
    site: Site = "resid_pre",
    layer: Layer = 0,
    at: Annotated[str, flag("The two marks to swap between.", metavar="MARKS")] = "op1,op2",
    target: Annotated[str, flag("The label with the answer to aim at.", metavar="LABEL")] = "swapped_answer",
    points: Annotated[int, flag("How many values of k to try. Large ones are thinned out.")] = 64,
    controls: Annotated[int, flag("How many random orders, and how many decoy answers.")] = 3,
    seed: o.Seed = 0,
    model: o.Model = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Swap dimensions between two marks until the answer changes."""
    analyse(api.swap, locals())


def patch(
    store: o.Store,
    run: o.Run = None,
    source: Annotated[str | None, flag("The example to take activations from: an id or a prompt.")] = None,
    target: Annotated[str | None, flag("The example to put them into.")] = None,
    pairs: Annotated[
        str | None, flag("A label that names each example's source.", metavar="LABEL[=KEY]")
    ] = None,
    where: o.Where = None,
    sample: Sample = 20,
    at: Annotated[str | None, flag("Marks, or all. Default: each position.", metavar="MARKS")] = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    answer: Annotated[str | None, flag("The label with each example's answer.", metavar="LABEL")] = None,
    seed: o.Seed = 0,
    model: o.Model = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Patch one example's activations into another."""
    analyse(api.patch, locals())


def steer(
    store: o.Store,
    layer: Layer,
    run: o.Run = None,
    site: Site = "resid_post",
    at: o.At = "last",
    probe: Annotated[str | None, flag("A saved probe's analysis_id.", metavar="ID")] = None,
    direction: Annotated[str | None, flag("A label, for its difference of means; or a .npy file.")] = None,
    value: Annotated[str | None, flag("The value to set, or the class to move toward.")] = None,
    mode: Annotated[str, flag("With a reverse probe: difference or overwrite.")] = "difference",
    strengths: Annotated[str, flag("The multiples of a direction to add.")] = "-2,-1,1,2",
    ablate: Annotated[str | None, flag("zero, mean or direction.")] = None,
    prompt: o.Prompt = None,
    example: o.Example = None,
    where: o.Where = None,
    sample: Sample = 50,
    watch: Annotated[str | None, flag("Follow this answer. Default: the right one.", metavar="TEXT")] = None,
    by: o.By = None,
    seed: o.Seed = 0,
    model: o.Model = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Set a label, add a direction, or ablate."""
    analyse(api.steer, locals())
