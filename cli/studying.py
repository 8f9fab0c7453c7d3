"""Commands that put analyses together."""

from pathlib import Path
from typing import Annotated

from .. import store as stores
from .. import studies as api
from . import options as o
from .options import flag
from .output import print_table
from .results import analyse

Out = Annotated[Path, flag("The store to create or add to.")]
Report = Annotated[Path | None, flag("Where to write the report. Default: beside the store.", metavar="FILE")]


def evidence(
    store: o.Store,
    target: Annotated[str, flag("The label that the model may use.", metavar="LABEL")],
    run: o.Run = None,
    at: Annotated[str | None, flag("Marks. Default: where the model answers.", metavar="MARKS")] = None,
    where: o.Where = None,
    sites: Annotated[str | None, flag("The sites to choose from. Default: resid_post.")] = None,
    layers: o.Layers = None,
    given: Annotated[str | None, flag("The labels that state the input.", metavar="LABELS")] = None,
    group: Annotated[str | None, flag("Keep each value of this label together.", metavar="LABEL")] = None,
    untrained: Annotated[
        str | None, flag("The untrained run. Default: one that matches.", metavar="NAME")
    ] = None,
    donor: Annotated[
        str | None, flag("A label that names each example's donor.", metavar="LABEL[=KEY]")
    ] = None,
    counterfactual: Annotated[
        str | None, flag("The answer under the donor's value.", metavar="LABEL")
    ] = None,
    sample: Annotated[int, flag("How many examples to edit.", metavar="N")] = 150,
    seed: o.Seed = 0,
    model: o.Model = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
    chart: o.Chart = None,
    results: o.Results = None,
    format: o.Format = "table",
) -> None:
    """Test whether the model uses a quantity."""
    analyse(api.evidence, locals())


def report(
    store: o.Store,
    out: Annotated[Path, flag("The page to write.", metavar="FILE")] = Path("report.html"),
    figures: Annotated[
        Path | None, flag("Also save each chart here: SVG, PNG and PDF.", metavar="DIR")
    ] = None,
    results: o.Results = None,
) -> None:
    """Write one page with every analysis of a store."""
    print(api.report(stores.open_store(store, results=results), out=out, figures=figures))


def study_precedence(
    model: Annotated[str, flag("A model on the Hub, or a local folder.")],
    out: Out,
    run: Annotated[str | None, flag("The run's name. Default: from the model and the task.")] = None,
    sample: o.Sample = None,
    shots: o.Shots = None,
    bos: o.Bos = None,
    revision: o.Revision = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    report: Report = None,
) -> None:
    """Operator precedence in a language model."""
    print(api.study_precedence(**locals()))


def study_regression(
    out: Out,
    models: Annotated[Path | None, flag("The checkpoints' folder. Default: beside the store.")] = None,
    preset: o.Preset = "quick",
    depths: o.Depths = "1-5",
    widths: o.Widths = "2,4,8,16,32",
    seeds: o.Seeds = "0",
    steps: o.Steps = None,
    sample: o.Sample = None,
    device: o.Device = None,
    report: Report = None,
    format: o.Format = "table",
) -> None:
    """Linear regression in a grid of toy transformers."""
    result = api.study_regression(**o.arguments(locals()))
    print_table(result.displays()[0] if format == "table" else result.table, format)
