"""What `steer` does to a site, worked out from the store alone."""

from typing import Any

import numpy as np
import polars as pl

from ...analyze.common.classes import class_toward
from ...analyze.common.samples import drop_missing, slices
from ...analyze.probes.result import ProbeResult
from ...analyze.probes.solvers.fits import directions
from ...schemas.sites import Site
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from ..common.sample_edits import SampleEdit
from .streams import Streams


def encode(probe: ProbeResult, site: Site, index: pl.DataFrame, values: pl.Series) -> np.ndarray:
    """The activations that a reverse probe gives each sample for a value of its label."""
    by = probe.params["by"]
    if by:
        require_choice("label", by, index.columns)
    parts = [
        (lines, probe.fitted(*site, by=key)(values[lines].to_numpy())) for key, lines in slices(index, by)
    ]
    out = np.empty((index.height, parts[0][1].shape[1]))
    for lines, encoded in parts:
        out[lines] = encoded
    return out


def set_label(
    probe: ProbeResult, site: Site, index: pl.DataFrame, new: pl.Series | None, mode: str
) -> SampleEdit:
    """Overwrite the site with the probe's output for the new value, or add what that differs by from the old."""
    target = probe.params["target"]
    require_choice("mode", mode, ("difference", "overwrite"))
    if new is None and mode == "difference":
        raise InputError(
            f"Give the --value to set {target} to. Without one, --mode overwrite writes each sample's own."
        )
    if new is None or mode == "difference":
        require_choice("label", target, index.columns)
        if index[target].null_count():
            raise InputError(f"Some samples have no {target}. Leave them out with --where.")
    wanted = encode(probe, site, index, index[target] if new is None else new)
    if mode == "overwrite":
        return SampleEdit(site, index, wanted, "set")
    return SampleEdit(site, index, wanted - encode(probe, site, index, index[target]))


def _gap(
    streams: Streams, site: Site, reference: pl.DataFrame, label: str, value: Any
) -> tuple[Any, np.ndarray]:
    """A class, and its mean less that of the other samples."""
    reference = drop_missing(reference, [label], [])
    toward = class_toward(reference[label].unique().sort().to_list(), label, value)
    has = reference[label] == toward
    return toward, streams.mean(site, reference.filter(has)) - streams.mean(site, reference.filter(~has))


def find_direction(
    streams: Streams,
    site: Site,
    reference: pl.DataFrame,
    probe: ProbeResult | None,
    direction: str | None,
    value: Any,
) -> np.ndarray:
    """The vector that a strength of 1 adds, for a probe or a label, measured on the `reference` samples.

    For classes it spans the gap between their means; for a number, one standard deviation of the stream.
    """
    run = streams.run
    if probe is None:
        toward, gap = _gap(streams, site, reference, str(direction), value)
        remark(
            f"Positive strengths move toward {direction} = {toward}; 1 is the gap between the class means."
        )
        return _nonzero(gap)

    label, fitted, record = probe.params["target"], probe.fitted(*site), probe.saved[0].record
    if len(fitted.weights) != run.width:
        raise InputError(f"The probe has width {len(fitted.weights)}, and the model has width {run.width}.")
    toward = class_toward(fitted.classes, label, value) if fitted.classes else None
    place = fitted.classes.index(toward) if fitted.classes else 0
    unit, whose = _nonzero(directions(fitted.weights)[:, place]), run.name
    if record.run_id != run.id and fitted.spans is not None:
        span, whose = fitted.spans[place], record.run
    elif fitted.classes:
        require_choice("label", label, reference.columns)
        span = abs(_gap(streams, site, reference, label, toward)[1] @ unit)
    else:
        span = np.concatenate([values @ unit for values in streams.blocks(site, reference)]).std()
    if not span > 0:
        raise InputError(
            f"The samples of {whose!r} do not vary along the probe's direction, so it has no scale."
        )
    if fitted.classes:
        remark(
            f"Positive strengths move toward {label} = {toward}; 1 is the gap between the class means in {whose!r}."
        )
    else:
        remark(
            f"A strength of 1 is a standard deviation in {whose!r}, and raises the probe's {label} by "
            f"{span * (unit @ fitted.weights[:, 0]):.3g}."
        )
    return unit * span


def _nonzero(vector: np.ndarray) -> np.ndarray:
    if not vector.any():
        raise InputError("The direction is zero at this site. Choose a later one.")
    return vector
