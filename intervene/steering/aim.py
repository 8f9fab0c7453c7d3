"""What `steer` is asked to do to the stream, whichever prompts it does it to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from ...analyze.common.result import Result
from ...analyze.common.sentences import named_site
from ...analyze.common.sources import find_saved, require_same_model, use
from ...analyze.probes.result import ProbeResult
from ...schemas.sites import SITES, Site, format_numbers
from ...store.runs import Run
from ...system.atomic import digest
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from .given import DIRECTION, Given, is_file, sites_to_steer
from .options import SteerOptions
from .streams import Streams
from .vectors import find_direction


@dataclass(frozen=True)
class Aim:
    sites: list[Site]
    probe: ProbeResult | None
    label: str | None
    given: Given | None
    ablate: str | None
    value: Any
    other_model: bool
    features: tuple[str, str] | None = None
    """Their site and their numbers."""

    @classmethod
    def of(cls, run: Run, options: SteerOptions) -> Self:
        direction, ablate, label, given = options.direction, options.ablate, None, None
        meant, probe = options.other_model, options.probe
        if options.features is not None:
            return cls._of_features(run, options)
        if options.sites is not None:
            raise InputError("--sites names the site of --features. For a site of the model, give --site.")
        if probe is not None:
            probe = ProbeResult.to_apply(run, probe, meant)
            run.look_for(probe.params["target"], probe.params["by"])
        if ablate is not None:
            require_choice("--ablate", ablate, ("zero", "mean", "direction"))
        if (probe is not None) + (direction is not None) + (ablate in ("zero", "mean")) != 1:
            raise InputError("Give one of --probe, --direction, --features, --ablate zero and --ablate mean.")
        if isinstance(direction, str) and not is_file(direction):
            run.look_for(direction)
            if direction.startswith(f"{DIRECTION}-") and direction not in run.examples.columns:
                direction = Result([find_saved(run.store, DIRECTION, DIRECTION, direction)])
            else:
                label, direction = direction, None
        if direction is not None:
            given = Given.read(direction)
        if isinstance(direction, Result):
            use(run, direction.saved[0], meant)
        if given and given.model and is_file(direction):
            require_same_model(given.name, given.model, run.manifest.model_id, meant)
        n_layers = run.manifest.model.n_layers
        sites = sites_to_steer(given, options.site, options.layer, options.layers, n_layers)
        return cls(sites, probe, label, given, ablate, options.value, meant)

    @classmethod
    def _of_features(cls, run: Run, options: SteerOptions) -> Self:
        """A strength of 1 adds each at its highest activation in the run."""
        from ...analyze.autoencoders.api import described
        from ...analyze.autoencoders.encoding import autoencoder_of, chosen_features, feature_site, made_by

        if options.ablate is not None:
            raise InputError("To set features to zero, use `ablate` with --features.")
        if any(
            each is not None for each in (options.probe, options.direction, options.layers, options.value)
        ):
            raise InputError("--features takes the place of --probe, --direction, --layers and --value.")
        added = feature_site(run, options.sites or (options.site if options.site not in SITES else None))
        about, numbers = made_by(added), chosen_features(added, options.features)
        if (
            (site := Site(*about.writes)).name not in SITES
            or options.layer not in (None, site.layer)
            or options.site not in (None, site.name, added.name)
        ):
            raise InputError(
                f"{added.name} is of {named_site(site.columns)}. Steering takes features of the "
                "stream, at their own site."
            )
        peaks = described(run, added).profiles(numbers)["max"]
        if peaks.has_nulls():
            raise InputError(
                f"Feature {numbers[peaks.is_null().arg_max() or 0]} never fires in this run, so a strength has no unit."
            )
        remark(f"A strength of 1 adds each feature at its highest activation in {run.name!r}.")
        vector = about.scale * peaks.to_numpy() @ autoencoder_of(run, added).decoder[numbers].astype(float)
        return cls(
            [site],
            None,
            None,
            Given(added.name, vector),
            None,
            None,
            False,
            (added.name, format_numbers(numbers)),
        )

    @property
    def sets_label(self) -> bool:
        return bool(self.probe and self.probe.params["kind"] == "reverse")

    @property
    def params(self) -> dict[str, Any]:
        own = {
            "probe": self.probe and self.probe.id,
            "value": None if self.value is None else str(self.value),
        }
        if self.features:
            own["sites"], own["features"] = self.features
        elif name := self.given.name if self.given else self.label:
            own["direction"] = name
        return own | {"site": self.sites[0].name, "other_model": self.other_model}

    def digests(self, width: int) -> list[str]:
        """Of the vectors that `params` do not decide."""
        return [digest(np.float32(self.given.at(site, width)).tobytes()) for site in self.sites if self.given]

    def vector(self, streams: Streams, site: Site, reference: pl.DataFrame) -> np.ndarray:
        """What a strength of 1 adds."""
        if self.given:
            return self.given.at(site, streams.run.width)
        return find_direction(streams, site, reference, self.probe, self.label, self.value)


def parse_strengths(strengths: str | Sequence[float]) -> list[float]:
    try:
        numbers = sorted(
            {
                float(each)
                for each in (strengths.split(",") if isinstance(strengths, str) else np.ravel(strengths))
            }
        )
    except ValueError:
        numbers = []
    if not numbers or not np.isfinite(numbers).all():
        raise InputError(f"Cannot read the strengths {strengths!r}. Write numbers, such as -2,1,4.")
    return numbers
