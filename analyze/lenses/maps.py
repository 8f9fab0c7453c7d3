"""What a tuned lens and a Jacobian lens share: a saved map for each site, which leads to the last layer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from ...schemas.sites import STREAM, Names, Numbers, Site, require_site, site_of
from ...store.disk.identity import changed_keys
from ...store.runs import Run
from ...store.stores import open_store
from ...system.errors import InputError
from ..common.result import Result
from ..common.sources import find_saved, take_up


def model_of(run: Run) -> dict[str, Any]:
    """What tells whether another run is of the same model."""
    manifest = run.manifest
    known = manifest.model.model_dump(
        include={"name", "origin", "revision", "random_init", "n_layers", "config"}
    )
    hooks = manifest.signature.hooks if manifest.signature else []
    return known | {"weights": manifest.settings.weights, "dtype": manifest.settings.dtype, "hooks": hooks}


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """In another dtype the weights have another digest, so there only a commit on the Hub can vouch for them."""
    if ours["weights"] != theirs["weights"]:
        if ours["dtype"] == theirs["dtype"] or ours["name"] != theirs["name"]:
            return "other weights"
        commits = [
            each["revision"] for each in (ours, theirs) if each["origin"] == "hub" and not each["random_init"]
        ]
        if len(commits) < 2 or commits[0] is None or commits[0] != commits[1]:
            return "another dtype, so that its weights cannot be compared"
    if changed := [key for key in changed_keys(ours["config"], theirs["config"]) if "dtype" not in key]:
        return f"another {changed[0]}"
    return "other hooks" if ours["hooks"] != theirs["hooks"] else None


class LensMaps(Result):
    name: ClassVar[str]
    command: ClassVar[str]
    limit: ClassVar[str]
    """What a reader of anything that it shows has to know."""

    @property
    def function_name(self) -> str:
        return self.command.replace("-", "_")

    @classmethod
    def for_run(cls, run: Run, wanted: Result | str) -> Self:
        """Given itself, its id, or `STORE:ID`. It must be of the run's model."""
        if isinstance(wanted, Result):
            found = cls.find(run, wanted)
        else:
            place, _, name = str(wanted).rpartition(":")
            found = cls([find_saved(open_store(place) if place else run.store, cls.kind, cls.name, name)])
        if difference := _difference(found.summary["model"], model_of(run)):
            raise InputError(
                f"{found.id} was fitted on another model, {found.summary['model']['name']}: that of the run "
                f"{run.name!r} has {difference}. Make a lens for it with {cls.command}."
            )
        take_up(run, found.saved[0])
        return found

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self.saved[0].arrays()

    @cached_property
    def sites(self) -> list[Site]:
        return list(map(site_of, self.table.to_dicts()))

    def _has(self, site: Site) -> bool:
        return str(site.array) in self._arrays or site == (
            "resid_post",
            self.summary["model"]["n_layers"] - 1,
        )

    def require_sites(self, sites: Sequence[Site]) -> None:
        for site in sites:
            require_site(site.name, STREAM)
            if not self._has(site):
                names = ",".join(self.table["site"].unique(maintain_order=True))
                raise InputError(
                    f"{self.id} has no map for {site.name} of layer {site.layer}. It was fitted for {names}, in layers "
                    f"{self.params['layers']}."
                )

    def sweep(self, run: Run, sites: Names | None, layers: Numbers | None) -> list[Site]:
        """The sites given, or else those of its own that the run has."""
        own = [site for site in self.sites if run.has(site)]
        kept = run.choose_layers({site.layer for site in own} if layers is None and own else layers)
        chosen = run.sweep(sites, kept, STREAM) if sites else [site for site in own if site.layer in kept]
        missing = [Site("resid_post", layer) for layer in kept if all(site.layer != layer for site in chosen)]
        self.require_sites(chosen + missing)
        return sorted(chosen + missing, key=lambda site: site.order)

    def translate(self, values: np.ndarray, site: str, layer: int) -> np.ndarray:
        """Activations (n, width) as the last layer's. `run.readout` gives their logits."""
        self.require_sites([place := Site(site, layer)])
        return (
            self._apply(values, self._arrays[str(place.array)])
            if str(place.array) in self._arrays
            else values
        )

    def _apply(self, values: np.ndarray, array: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def usable(self, run: Run, index: pl.DataFrame, scored: bool) -> pl.DataFrame:
        """The samples that may be read through it, to be `scored` or only shown."""
        return index

    @property
    def fitted_rows(self) -> pl.DataFrame:
        """Without the last layer's output, which needs no lens."""
        return self.table.filter(
            (pl.col("site") != "resid_post") | (pl.col("layer") < self.summary["model"]["n_layers"] - 1)
        )
