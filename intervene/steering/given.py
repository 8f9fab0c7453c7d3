"""A direction as a user gives it: a vector, a file or a saved result."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ...analyze.common.result import Result
from ...schemas.manifest import ModelId
from ...schemas.sites import SITES, Numbers, Site, choose_layers, format_numbers, require_site, site_of
from ...store.disk.results import Saved
from ...system.errors import InputError, first_line
from ...system.inputs import note_file

DIRECTION = "direction"
"""The kind of a saved one."""
SUFFIXES = (".npy", ".safetensors")


def is_file(direction: Any) -> bool:
    return isinstance(direction, os.PathLike) or str(direction).lower().endswith(SUFFIXES)


def direction_name(params: dict[str, Any]) -> str | None:
    """From a result's parameters."""
    if params.get("features"):
        return f"feature{'s' * (not params['features'].isdigit())} {params['features']} of {params['sites']}"
    return params.get("direction")


class Given(NamedTuple):
    name: str
    vectors: dict[Site, np.ndarray] | np.ndarray
    """One for each site, or one for any."""
    model: ModelId | None = None
    """The one that it was measured on, where that is known."""

    @classmethod
    def of_saved(cls, saved: Saved) -> Self:
        if (record := saved.record).kind != DIRECTION:
            raise InputError(f"A direction cannot be a result of {record.kind}.")
        arrays, sites = saved.arrays(), map(site_of, saved.table("direction_results").to_dicts())
        model = record.model or ModelId(name=record.summary["model"])
        return cls(record.id, {site: arrays[str(site)] for site in sites}, model)

    @classmethod
    def read(cls, direction: Any) -> Self:
        if isinstance(direction, Result):
            return cls.of_saved(direction.saved[0])
        try:
            if not isinstance(direction, str | os.PathLike):
                return cls("(a vector)", _numbers(direction))
            note_file(path := Path(direction).expanduser())
            if path.suffix.lower() != ".safetensors":
                return cls(path.name, _numbers(np.load(path, allow_pickle=False)))
            from safetensors import SafetensorError, safe_open
            from safetensors.torch import load_file

            try:
                tensors = load_file(path)
                with safe_open(path, "pt") as file:
                    model = _model_in(file.metadata() or {})
            except SafetensorError as error:
                raise ValueError(first_line(error)) from None
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise InputError(f"Cannot read the direction as numbers: {first_line(error)}") from None
        named = {key: re.fullmatch(rf"({'|'.join(SITES)})_(\d+)", key) for key in tensors}
        if sited := {
            Site(site[1], int(site[2])): _numbers(tensors[key]) for key, site in named.items() if site
        }:
            return cls(path.name, sited, model)
        if len(tensors) != 1:
            raise InputError(
                f"{path} must hold one tensor, or tensors with names such as resid_post_12. It has "
                f"{', '.join(list(tensors)[:5]) or 'none'}."
            )
        return cls(path.name, _numbers(*tensors.values()), model)

    @property
    def sites(self) -> list[Site]:
        return list(self.vectors) if isinstance(self.vectors, dict) else []

    def at(self, site: Site, width: int) -> np.ndarray:
        if isinstance(self.vectors, dict) and site not in self.vectors:
            layers = format_numbers({each.layer for each in self.vectors})
            raise InputError(
                f"{self.name} has no direction at {site.name} of layer {site.layer}. It has "
                f"{', '.join(sorted({each.name for each in self.vectors}))} of layers {layers}."
            )
        vector = self.vectors[site] if isinstance(self.vectors, dict) else self.vectors
        if vector.shape != (width,):
            raise InputError(f"The direction has shape {vector.shape}, and the model has width {width}.")
        if not np.isfinite(vector).all():
            raise InputError("The direction must be finite, and has NaN or infinity.")
        return vector


def _model_in(metadata: dict[str, str]) -> ModelId | None:
    """A file that `direction` wrote names its model."""
    if not {"model", "toward"} <= metadata.keys():
        return None
    return ModelId.model_validate(metadata | {"name": metadata["model"]})


def _numbers(values: Any) -> np.ndarray:
    """A tensor can be on a GPU, or of a dtype that NumPy lacks."""
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, float)


def sites_to_steer(
    given: Given | None, site: str | None, layer: int | None, layers: Numbers | None, n_layers: int
) -> list[Site]:
    """A saved direction gives the site, and the layer if it has only one."""
    own = given.sites if given else []
    if layer is not None and layers is not None:
        raise InputError("Give --layer or --layers, not both.")
    if layer is None and layers is None:
        if len(own) != 1:
            raise InputError("Choose where to edit with --layer, or --layers for several.")
        layer = own[0].layer
    name = site or (own[0].name if len({each.name for each in own}) == 1 else "resid_post")
    require_site(name, SITES)
    return [Site(name, each) for each in choose_layers(layer if layers is None else layers, range(n_layers))]
