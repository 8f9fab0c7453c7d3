"""Running patches: exactly, along paths, or as estimates from the gradient (attribution patching)."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ...schemas.edits import Edit
from ...schemas.sites import STREAM, Site
from ...system.terminal import progress, track
from ..common.cases import width_of
from ..common.effects import HELD_BYTES, STEP, activations, edited, effects, unedited
from ..common.featurizers import Featurizer
from ..common.metrics import Metric
from ..common.pairs import Pair, Pairs
from .cells import Cells
from .places import Places
from .shares import Cell

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor
    from ...extract.engine.variants import Values

Read = dict[int, "Values"]
"""By the number of a pair."""


class Sweep:
    """Its results are (pairs, units, places): the change in the metric, or NaN where a pair lacks the place."""

    def __init__(
        self, model: "Editor", cells: Cells, pairs: Pairs, places: Sequence[Places], metric: Metric
    ) -> None:
        self.model, self.cells, self.pairs, self.metric = model, cells, pairs, metric
        self.names = list(dict.fromkeys(name for each in places for name in each))
        self.baselines = unedited(model, pairs, metric)
        self.moves: list[dict[int, tuple[list[int], list[int]]]] = []
        """For each pair and place, the source's positions and the base's, without those that have the same values."""
        for pair, own in zip(pairs, places, strict=True):
            common = pair.common
            moved = {
                self.names.index(name): [(a, b) for a, b in zip(*both, strict=True) if a != b or a >= common]
                for name, both in own.items()
            }
            self.moves.append(
                {p: ([a for a, _ in each], [b for _, b in each]) for p, each in moved.items() if each}
            )
        self.nothing = np.array([[0.0 if name in own else np.nan for name in self.names] for own in places])

    def _blank(self) -> np.ndarray:
        return np.repeat(self.nothing[:, None], len(self.cells.units), axis=1)

    def informative(self) -> np.ndarray:
        """(units, places): whether a cell does not give the source's output by construction, in at least one pair."""
        found = np.zeros((len(self.cells.units), len(self.names)), bool)
        for (site, units), place in product(self.cells.by_site.items(), range(len(self.names))):
            having = (pair for pair in self.pairs if not np.isnan(self.nothing[pair.number, place]))
            found[units, place] = not all(self._is_whole(pair, site, place) for pair in having)
        return found

    def _is_whole(self, pair: Pair, site: Site, place: int) -> bool:
        """Whether these positions of the stream hold all by which the two prompts' outputs can differ."""
        model, base, source = self.model.run.manifest.model, pair.base, pair.source
        bypassed = site.name == "resid_mid" and model.parallel
        if (
            site.name not in STREAM
            or self.cells.receivers
            or bypassed
            or place not in self.moves[pair.number]
        ):
            return False
        taken = set(self.moves[pair.number][place][1])
        last = len(base.tokens) - 1 if base.run.kind.has_tokenizer else self.baselines[pair.number].read[-1]
        if site.layer == model.n_layers - 1 and site.name != "resid_pre":
            return last in taken
        if len(source.tokens) != len(base.tokens):
            return False
        if site != Site("resid_pre", 0):
            return taken >= set(range(pair.common, last + 1))
        noisy = [position for each in (*base.edits, *source.edits) for position in each.positions]
        return taken >= {*noisy, *np.flatnonzero(source.tokens != base.tokens).tolist()}

    def exact(self, wanted: np.ndarray) -> np.ndarray:
        """`wanted` says which (units, places) to patch. The others are left at 0."""
        changes, paths = self._blank(), bool(self.cells.receivers)
        senders = [site for site, units in self.cells.by_site.items() if wanted[units].any()]
        with progress("Patching", int(wanted.sum()) * len(self.pairs)) as advance:
            for pairs, sources, bases in self._groups(senders, with_bases=paths):
                numbers = np.array([[pair.number] for pair in pairs])
                # Patches of one site run together, so that the layers below it are computed once.
                for units in (self.cells.by_site[site] for site in senders):
                    cells = [(units[unit], place) for unit, place in np.argwhere(wanted[units]).tolist()]
                    step = max(STEP // len(pairs), 1) if paths else STEP
                    for some in (cells[start : start + step] for start in range(0, len(cells), step)):
                        found = (self._along_paths if paths else self._patched)(pairs, some, sources, bases)
                        changes[numbers, *np.transpose(some)] += np.nan_to_num(found)
                        advance(len(pairs) * len(some))
        return changes

    def estimated(self) -> np.ndarray:
        """To first order, a patch changes the metric by its difference times the gradient."""
        cells, senders, changes = self.cells, list(self.cells.by_site), self._blank()
        for pairs, sources, bases in self._groups(senders, with_bases=True, title="Estimating"):
            if not (moving := [pair.number for pair in pairs if self.moves[pair.number]]):
                continue
            firsts = [min(min(taken) for _, taken in self.moves[each].values()) for each in moving]
            gradients = partial(self.model.gradients, [self.baselines[each] for each in moving], firsts)
            through = (
                [self._of_receivers(each) for each in gradients(list(cells.receivers))]
                if cells.receivers
                else None
            )
            made = Featurizer.of(self.model.run, senders[0].name) if senders[0].is_added else None
            found = gradients([made.writes] if made else senders, through, cells.held(senders[0]))
            for pair, slopes in zip(moving, found, strict=True):
                if made:
                    slopes = {senders[0]: made.slopes(bases[pair][made.reads], slopes[made.writes])}
                for (site, units), (place, (given, taken)) in product(
                    cells.by_site.items(), self.moves[pair].items()
                ):
                    size, numbers = (
                        cells.units[units[0]].size,
                        [cells.units[each].number or 0 for each in units],
                    )
                    products = (sources[pair][site][given] - bases[pair][site][taken]) * slopes[site][taken]
                    changes[pair, units, place] = (
                        products.sum(0, dtype=float).reshape(-1, size).sum(1)[numbers]
                    )
        return changes

    def _of_receivers(self, values: "Values") -> "Values":
        """With zeros for the heads that receive nothing."""
        kept = {site: np.zeros_like(each) for site, each in values.items()}
        for site, dimensions in self.cells.receivers.items():
            kept[site][:, dimensions] = values[site][:, dimensions]
        return kept

    def _groups(
        self, senders: list[Site], with_bases: bool, title: str | None = None
    ) -> Iterator[tuple[list[Pair], Read, Read]]:
        """As many pairs at a time as memory is spared for, with the sources' values and the bases'."""
        sites = list(dict.fromkeys([*senders, *self.cells.held(senders[0]), *self.cells.receivers]))
        width = sum(width_of(self.model.run, site.name) for site in sites)
        longest = max(len(case.tokens) for pair in self.pairs for case in (pair.base, pair.source))
        count = max(HELD_BYTES // (12 * width * longest), 1)
        starts = range(0, len(self.pairs), count)
        for start in track(starts, title) if title else starts:
            pairs = self.pairs[start : start + count]
            cases = [case for pair in pairs for case in (pair.source, pair.base)[: 1 + with_bases]]
            found, numbers = activations(self.model, cases, sites), [pair.number for pair in pairs]
            sources, bases = (
                dict(zip(numbers, found[side :: 1 + with_bases], strict=False)) for side in (0, 1)
            )
            yield pairs, sources, bases if with_bases else {}

    def _sending(self, cell: Cell, sources: Read, bases: Read, pair: Pair) -> list[Edit] | None:
        """For a path, what lies on the way is held at what it gives with no patch."""
        if cell[1] not in self.moves[pair.number]:
            return None
        unit, (given, taken) = self.cells.units[cell[0]], self.moves[pair.number][cell[1]]
        onward = list(range(min(taken), len(pair.base.tokens)))
        return [
            _edit(unit.site, taken, "set", sources[pair.number][unit.site][given], unit.dimensions),
            *(
                _edit(site, onward, "set", bases[pair.number][site][onward[0] :])
                for site in self.cells.held(unit.site)
            ),
        ]

    def _patched(self, pairs: list[Pair], cells: list[Cell], sources: Read, bases: Read) -> np.ndarray:
        conditions = [partial(self._sending, cell, sources, bases) for cell in cells]
        return effects(self.model, pairs, conditions, self.metric, None).change

    def _along_paths(
        self, pairs: list[Pair], cells: list[Cell], sources: Read, bases: Read
    ) -> list[list[float]]:
        """One pass finds what reaches the receivers, and a second gives the base only that change."""
        sent = {
            (pair.number, cell): edited(self.baselines[pair.number], pair.base, edits)
            for pair, cell in product(pairs, cells)
            if (edits := self._sending(cell, sources, bases, pair))
        }

        def compute() -> list[list[float]]:
            received = dict(
                zip(sent, self.model.read(list(sent.values()), list(self.cells.receivers)), strict=True)
            )

            def receiving(cell: Cell, pair: Pair) -> list[Edit] | None:
                if (values := received.get((pair.number, cell))) is None:
                    return None
                onward = list(range(min(self.moves[pair.number][cell[1]][1]), len(pair.base.tokens)))
                return [
                    _edit(site, onward, "add", (values[site] - bases[pair.number][site])[onward], dimensions)
                    for site, dimensions in self.cells.receivers.items()
                ]

            found = effects(
                self.model, pairs, [partial(receiving, cell) for cell in cells], self.metric, None
            )
            return np.nan_to_num(found.change).tolist()

        return self.model.recall_for(
            list(sent.values()), ["paths", cells, [pair.number for pair in pairs]], compute
        )


def _edit(
    site: Site, at: list[int], operation: str, values: np.ndarray, dimensions: Sequence[int] | None = None
) -> Edit:
    return Edit(
        site=site.name, layer=site.layer, at=at, operation=operation, values=values, dimensions=dimensions
    )
