"""What `steer` does to a site, worked out from the store alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ...analyze.common.samples import drop_missing, slices
from ...analyze.probes.result import ProbeResult
from ...schemas.examples import as_text
from ...schemas.sites import Site
from ...store.runs import Run
from ...system.errors import InputError, first_line, require_choice, unknown


@dataclass(frozen=True)
class Change:
    """An operation, with a vector for each sample."""

    operation: str
    values: np.ndarray
    strength: float | None = None

    def norms(self, stored: np.ndarray) -> np.ndarray:
        """How far it moves each sample."""
        if self.operation == "project":
            return np.abs((stored * self.values).sum(1)) / np.linalg.norm(self.values, axis=1)
        return np.linalg.norm(self.values - stored if self.operation == "set" else self.values, axis=1)


def parse_value(value: Any, classes: list[Any]) -> Any:
    """A label's value from the command line: one of the classes, or else a number."""
    if classes:
        matches = [each for each in classes if as_text(each) == as_text(value)]
        matches = matches or [each for each in classes if as_text(each).lower() == as_text(value).lower()]
        if len(matches) != 1:
            raise unknown("class", value, classes)
        return matches[0]
    try:
        return float(value)
    except ValueError:
        raise InputError(f"--value must be a number, not {value!r}.") from None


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
) -> Change:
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
    return (
        Change("set", wanted)
        if mode == "overwrite"
        else Change("add", wanted - encode(probe, site, index, index[target]))
    )


def mean_values(run: Run, site: Site, index: pl.DataFrame) -> np.ndarray:
    return (
        np.sum([values.sum(0, dtype=float) for _, values in run.stream(site, index)], axis=0) / index.height
    )


def _sides(reference: pl.DataFrame, label: str, value: Any) -> tuple[Any, np.ndarray]:
    """The class to move toward (by default the last of two), and which samples have it."""
    classes = reference[label].unique().sort().to_list()
    if len(classes) < 2:
        raise InputError(f"{label!r} has only one class, so it gives no direction.")
    if value is None and len(classes) > 2:
        raise InputError(f"{label!r} has {len(classes)} values. Name the one to move toward with --value.")
    toward = classes[-1] if value is None else parse_value(value, classes)
    return toward, (reference[label] == toward).to_numpy()


def find_direction(
    run: Run,
    site: Site,
    reference: pl.DataFrame,
    probe: ProbeResult | None,
    direction: Any,
    value: Any,
    notes: list[str],
) -> np.ndarray:
    """The vector that a strength of 1 adds, measured on the `reference` samples.

    For classes it spans the gap between their means; for a number, one standard deviation of the stream.
    """
    if probe is None and (not isinstance(direction, str) or direction.endswith(".npy")):
        return given_vector(direction, run.width)
    label = probe.params["target"] if probe else direction
    fitted = probe and probe.fitted(*site)
    if fitted and len(fitted.weights) != run.width:
        raise InputError(f"The probe has width {len(fitted.weights)}, and the model has width {run.width}.")
    if fitted and not fitted.classes:
        unit = _unit(fitted.weights[:, 0])
        along = np.concatenate([values @ unit for _, values in run.stream(site, reference)])
        notes.append(
            f"A strength of 1 raises the probe's {label} by {along.std() * np.linalg.norm(fitted.weights):.3g}."
        )
        return unit * along.std()
    require_choice("label", label, reference.columns)
    reference = drop_missing(reference, [label], [])
    toward, has = _sides(reference, label, value)
    gap = mean_values(run, site, reference.filter(has)) - mean_values(run, site, reference.filter(~has))
    notes.append(f"Positive strengths move toward {label} = {toward}; 1 is the gap between the class means.")
    if not fitted:
        return _unit(gap) * np.linalg.norm(gap)
    place = fitted.classes.index(parse_value(toward, fitted.classes))
    unit = _unit(fitted.weights[:, place] - np.delete(fitted.weights, place, axis=1).mean(1))
    return unit * abs(gap @ unit)


def _unit(vector: np.ndarray) -> np.ndarray:
    if not vector.any():
        raise InputError("The direction is zero at this site. Choose a later one.")
    return vector / np.linalg.norm(vector)


def given_vector(direction: Any, width: int) -> np.ndarray:
    try:
        loaded = np.load(direction, allow_pickle=False) if isinstance(direction, str | Path) else direction
        vector = np.asarray(loaded, float)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"Cannot read the direction as numbers: {first_line(error)}") from None
    if vector.shape != (width,):
        raise InputError(f"The direction has shape {vector.shape}, and the model has width {width}.")
    return vector
