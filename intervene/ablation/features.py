"""Sets of an autoencoder's features, and other sets that move the site as far."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from ...schemas.edits import Edit
from ...schemas.sites import Names, Numbers, Site, parse_names
from ...store.added_sites import AddedSite
from ...store.runs import Run
from ...system.errors import InputError
from ...system.inputs import remark
from ..common.effects import Condition, activations
from ..common.featurizers import Featurizer
from ..common.pairs import Pair, Pairs
from .sets import UnitSet

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Values

Shares = dict[int, float]
"""For each feature of a set, what its change is multiplied by."""


@dataclass(frozen=True)
class FeatureSet:
    added: AddedSite
    numbers: list[int]

    @classmethod
    def choose(cls, run: Run, sites: Names | None, features: Numbers, keep: bool) -> Self:
        from ...analyze.autoencoders.encoding import chosen_features, feature_site

        numbers = chosen_features(added := feature_site(run, sites), features)
        if keep and len(numbers) == added.width:
            raise InputError("With --keep, that leaves nothing to ablate.")
        return cls(added, numbers)

    @property
    def site(self) -> Site:
        return self.added.site

    def conditions(
        self,
        model: "Editor",
        pairs: Pairs,
        values: Callable[[Pair], "Values"],
        at: Names,
        keep: bool,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[list[UnitSet], list[Condition]]:
        """This set and up to `count` others, each with its edit. With `keep`, a last edit keeps nothing."""
        site, about = self.site, self.added.about.autoencoder
        if spared := bool(about and about.outsized and parse_names(at) == ["all"]):
            remark("First tokens are far larger than any other, so their features are left as they are.")

        @lru_cache(1)
        def changes(place: int) -> np.ndarray:
            """(positions, features): what ablating each would add to it."""
            positions = np.array(pairs[place].base.positions(at))
            (found,) = activations(model, [pairs[place].base], [site])
            return (values(pairs[place])[site] - found[site][positions]) * ((positions > 0) | (not spared))[
                :, None
            ]

        def ablation(shares: Shares, pair: Pair) -> list[Edit]:
            own = np.zeros(self.added.width, np.float32)
            own[list(shares)] = list(shares.values())
            added = changes(places[pair.number]) * (1 - own if keep else own)
            return [
                Edit(
                    site=site.name,
                    layer=site.layer,
                    at=pair.base.positions(at),
                    operation="add",
                    values=added,
                )
            ]

        places = {pair.number: place for place, pair in enumerate(pairs)}
        sizes = np.linalg.norm(Featurizer.of(model.run, site.name).autoencoder.decoder, axis=1)
        amounts = sizes * sum(np.abs(changes(place)).sum(0) for place in range(len(pairs)))
        sets = [dict.fromkeys(self.numbers, 1.0), *self._others(amounts, count, rng)]
        named: list[UnitSet] = [{"feature": {site.layer: sorted(each)}} for each in sets]
        return named, [partial(ablation, each) for each in sets + [{}] * keep]

    def _others(self, amounts: np.ndarray, count: int, rng: np.random.Generator) -> list[Shares]:
        """A member's place goes to one of those whose ablation is nearest in size, and is scaled to just that size.

        Most features are silent on any prompt, so one that fires at all would beat features that were drawn evenly.
        """
        if not (changed := [each for each in self.numbers if amounts[each]]):
            raise InputError("None of these features fires at the edited tokens. See --at and --where.")
        if silent := len(self.numbers) - len(changed):
            remark(
                f"{silent:,} of these features do not fire at the edited tokens, and have no match in a random set."
            )
        others = np.setdiff1d(np.flatnonzero(amounts), self.numbers)
        if not (count := min(count, len(others) if len(others) >= len(changed) else 0)):
            return []
        remark(
            "Each random set has other features that fire at these tokens, scaled to move the site as far."
        )
        distances = np.abs(np.log(amounts[others]) - np.log(amounts[changed])[:, None])
        nearest, sets = others[np.argsort(distances, axis=1, kind="stable")], {}
        for places in np.transpose([rng.permutation(count) for _ in changed]):
            shares: Shares = {}
            for member, row, place in zip(changed, nearest, places, strict=True):
                other = next(each for each in np.roll(row, -place).tolist() if each not in shares)
                shares[other] = amounts[member] / amounts[other]
            sets[frozenset(shares)] = shares
        return list(sets.values())
