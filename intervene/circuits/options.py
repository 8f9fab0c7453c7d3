"""The options of `circuit`."""

from typing import Annotated, Any

from ...schemas import options as o
from ...schemas.options import Flag
from ..common.experiment import MetricOptions


class CircuitOptions(MetricOptions):
    corrupted: Annotated[
        str | None,
        Flag(
            "The label with each example's corrupted prompt, or that example's id. Default: the task's own, or else "
            "another example of the same length.",
            "LABEL[=KEY]",
        ),
    ] = None
    edges: Annotated[
        int | None,
        Flag("How many to keep. Default: about the fewest whose faithfulness is within 0.1 of 1.", "N"),
    ] = None
    nodes: Annotated[bool, Flag("Keep or cut whole heads and MLPs, which --edges then counts.")] = False
    method: Annotated[str, Flag("eap-ig, or eap, which takes one gradient in place of five.")] = "eap-ig"
    steps: Annotated[
        int, Flag("Steps of learning a mask, to refine the circuit. 0 keeps the first estimate.")
    ] = 80
    circuit: Annotated[Any, Flag("Test this saved circuit, in place of finding one.", "ID")] = None
    other_model: o.OtherModel = False
    where: o.Where = None
    sample: Annotated[int, Flag("How many pairs to use, those for the test included.", "N")] = 120
    group: o.Group = None
    controls: Annotated[int, Flag("How many random circuits to try.", "N")] = 39
    out: Annotated[o.Location | None, Flag("Also write the circuit as MIB's JSON.", "FILE", saved=False)] = (
        None
    )
