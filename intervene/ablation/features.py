"""Sets of an autoencoder's features, and other sets that are as active."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...schemas.sites import Names, Numbers, Site
from ...store.runs import Run
from ...system.errors import InputError
from ...system.inputs import remark
from ..common.cases import Case
from ..common.effects import activations
from ..common.featurizers import Featurizer
from .sets import Pool, UnitSet

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

FEATURE = "feature"


@dataclass(frozen=True)
class FeaturePool(Pool):
    site: Site

    def dimensions(self, chosen: UnitSet) -> Iterator[tuple[Site, list[int] | None]]:
        yield self.site, chosen.get(FEATURE, {}).get(self.site.layer, [])

    def as_active(
        self,
        model: "Editor",
        chosen: UnitSet,
        cases: Sequence[Case],
        at: Names,
        count: int,
        rng: np.random.Generator,
    ) -> list[UnitSet]:
        """Up to `count` sets. In each, a member's place goes to one of those that add the nearest amount to the site.

        Most features are silent on any prompt, so one that fires at all would beat features that were drawn evenly.
        """
        sizes = np.linalg.norm(Featurizer.of(self.run, self.site.name).autoencoder.decoder, axis=1)
        amounts = sizes * sum(
            np.abs(activations(model, [case], [self.site])[0][self.site][case.positions(at)]).sum(0)
            for case in cases
        )
        own = np.array(chosen[FEATURE][self.site.layer])
        if not len(firing := own[amounts[own] > 0]):
            raise InputError(
                f"None of these features fires at the edited tokens of the {len(cases)} prompts. See --at and --where."
            )
        others = np.setdiff1d(np.flatnonzero(amounts), own)
        if count:
            remark("Each random set has other features that add about as much to the site at these tokens.")
        if not (count := min(count, len(others) if len(others) >= len(firing) else 0)):
            return []
        distances = np.abs(np.log(amounts[others]) - np.log(amounts[firing])[:, None])
        nearest, sets = others[np.argsort(distances, axis=1, kind="stable")], {}
        for places in np.transpose([rng.permutation(count) for _ in firing]):
            members: list[int] = []
            for row, place in zip(nearest, places, strict=True):
                members.append(next(each for each in np.roll(row, -place).tolist() if each not in members))
            sets[tuple(sorted(members))] = None
        return [{FEATURE: {self.site.layer: list(each)}} for each in sets]


def choose_features(run: Run, sites: Names | None, features: Numbers) -> tuple[UnitSet, Pool]:
    from ...analyze.autoencoders.encoding import chosen_features, feature_site

    added = feature_site(run, sites)
    pool = FeaturePool(run, [added.site.layer], {FEATURE: added.width}, added.site)
    return {FEATURE: {added.site.layer: chosen_features(added, features)}}, pool
