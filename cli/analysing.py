"""Commands that analyse a run with no model."""

from typing import Annotated

from .. import analyze as api
from . import options as o
from .options import flag
from .results import analyse


def lens(
    store: o.Store,
    target: Annotated[str | None, flag("The label to look for: a number or a word.", metavar="LABEL")] = None,
    run: o.Run = None,
    at: o.At = "last",
    where: o.Where = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    top_k: Annotated[int, flag("A target counts as detected within this rank.")] = 10,
    exact: Annotated[
        bool, flag("Give every rank in full, and log-probabilities. Slower.", "--exact")
    ] = False,
    match: Annotated[str, flag("whole, or first-token to score targets of several tokens.")] = "whole",
    against: Annotated[str | None, flag("A decoy label to look for as well.", metavar="LABEL")] = None,
    by: o.By = None,
    example: o.Example = None,
    prompt: o.Prompt = None,
    norm: Annotated[bool, flag("Apply the final norm.")] = True,
    seed: o.Seed = 0,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Decode each layer with the logit lens."""
    analyse(api.lens, locals())


def probe(
    store: o.Store,
    target: Annotated[str, flag("The label to read.", metavar="LABEL")],
    run: Annotated[str | None, flag("The run's name, or several to compare: a,b.", metavar="NAMES")] = None,
    at: o.At = "last",
    where: o.Where = None,
    sites: o.Sites = None,
    layers: o.Layers = None,
    kind: Annotated[
        str | None, flag("linear, logistic, means, taylor or reverse. Default: by the target.")
    ] = None,
    degree: Annotated[int | None, flag("The highest power. Default: 5 for taylor, 2 for reverse.")] = None,
    given: Annotated[
        str | None, flag("Score only what these labels do not explain.", metavar="LABELS")
    ] = None,
    by: o.By = None,
    group: Annotated[
        str | None, flag("Keep each value of this label within one fold.", metavar="LABEL")
    ] = None,
    cv: Annotated[str, flag("grouped, or random for an 80/20 split.")] = "grouped",
    test_where: Annotated[
        str | None, flag("Hold out the samples for which this holds.", metavar="SQL")
    ] = None,
    seed: o.Seed = 0,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Read a label from each layer with a probe."""
    analyse(api.probe, locals(), several_runs=True)


def apply_probe(
    store: o.Store,
    probe: Annotated[str, flag("A saved probe's analysis_id.", metavar="ID")],
    run: o.Run = None,
    at: Annotated[str | None, flag("Marks. Default: the probe's own.", metavar="MARKS")] = None,
    where: o.Where = None,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Apply a saved probe to other examples or another run."""
    analyse(api.apply_probe, locals())


def umap(
    store: o.Store,
    color: Annotated[str | None, flag("Colour the points by this label.", metavar="LABEL")] = None,
    run: o.Run = None,
    at: o.At = "last",
    where: o.Where = None,
    sites: o.Sites = None,
    layers: Annotated[
        str | None, flag("Layers. Default: the first, middle and last.", metavar="RANGES")
    ] = None,
    neighbors: Annotated[int, flag("The size of UMAP's neighbourhoods.")] = 15,
    seed: o.Seed = 0,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Draw sites in two dimensions."""
    analyse(api.umap, locals())
