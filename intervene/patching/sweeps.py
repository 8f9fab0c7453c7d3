"""Running patches: exactly, along paths, or as estimates from the gradient."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ...extract.engine.editor import Editor
from ...extract.engine.variants import Values, Variant, digest_variants
from ...schemas.edits import Edit
from ...schemas.sites import SITES, STREAM, Site
from ...system.terminal import progress, track
from ..cases import Case, inner_of
from .cells import Cells, Unit
from .measures import MEASURES
from .pairs import Pair

MIN_GAP = 100
"""A pair's difference must be this many noise floors, or dividing by it would magnify rounding."""
HELD_BYTES = 2**28
STEP = 512
"""The most patches that are made ready at once."""


class Side(NamedTuple):
    case: Case
    variant: Variant
    """Its prompt, with any noise, asking for the measure."""


@dataclass(frozen=True)
class Trial:
    """A pair, as activations flow in it."""

    pair: Pair
    giver: Side
    taker: Side
    places: dict[str, tuple[list[int], list[int]]]
    gap: float = 0.0
    base: float = 0.0
    """The taker's measure."""

    @cached_property
    def moves(self) -> list[tuple[list[int], list[int]]]:
        """For each place, the giver's positions and the taker's, without those at which the two are one row."""
        common = self.pair.common
        kept = [
            [(a, b) for a, b in zip(*both, strict=True) if a != b or a >= common]
            for both in self.places.values()
        ]
        return [([a for a, _ in each], [b for _, b in each]) for each in kept]


def make_trials(editor: Editor, pairs: Sequence[Pair], params: dict[str, Any]) -> list[Trial]:
    """Those whose two sides differ in the measure."""
    measure, trials = MEASURES[editor.run.kind], []
    spread = _embedding_spread(editor) if params["noise"] else 0
    asking = iter(
        measure.asking(
            editor, [(case, pair.answers) for pair in pairs for case in (pair.clean, pair.corrupted)]
        )
    )
    for pair in pairs:
        noise = []
        if pair.noisy:
            drawn = np.random.default_rng([params["seed"], pair.clean.id]).normal(
                size=(len(pair.noisy), editor.run.width)
            )
            values = np.float32(params["noise_scale"] * spread * drawn)
            noise = [Edit(site="resid_pre", layer=0, at=pair.noisy, operation="add", values=values)]
        clean, corrupted = (
            Side(case, Variant(case.tokens, edits, **next(asking)))
            for case, edits in ((pair.clean, []), (pair.corrupted, noise))
        )
        if params["direction"] == "restore":
            trials.append(Trial(pair, clean, corrupted, pair.places))
        else:
            trials.append(
                Trial(pair, corrupted, clean, {name: (b, a) for name, (a, b) in pair.places.items()})
            )
    ends = editor.outcomes(
        [side.variant for each in trials for side in (each.giver, each.taker)], "Baselines"
    )
    found = np.reshape(list(map(measure.of, ends)), (-1, 2)).tolist()
    trials = [
        replace(each, gap=given - own, base=own) for each, (given, own) in zip(trials, found, strict=True)
    ]
    return [each for each in trials if abs(each.gap) >= MIN_GAP * editor.noise_floor]


def _embedding_spread(editor: Editor) -> float:
    """The standard deviation of an embedding's dimension across tokens, with all of the model's scaling."""
    start, inputs = Site("resid_pre", 0), editor.engine.adapter.fixed_inputs(256)
    found = editor.read([Variant(each) for each in inputs[:, None]], [start])
    return float(np.sqrt(np.concatenate([each[start] for each in found]).var(0).mean()))


class Sweep:
    """Its results are, for each trial, (units, places): the change in the measure."""

    def __init__(self, editor: Editor, cells: Cells, trials: list[Trial]) -> None:
        self.editor, self.cells, self.trials, self.measure = editor, cells, trials, MEASURES[editor.run.kind]

    def informative(self) -> set[tuple[int, str]]:
        """The cells that do not give the other prompt's output by construction, in at least one pair."""
        cells = set[tuple[int, str]]()
        for trial in self.trials:
            for place, (_, taken) in zip(trial.places, trial.moves, strict=True):
                whole = {site for site in self.cells.by_site if self._is_whole(trial, site, set(taken))}
                cells |= {
                    (u, place)
                    for site, units in self.cells.by_site.items()
                    if site not in whole
                    for u in units
                }
        return cells

    def _is_whole(self, trial: Trial, site: Site, taken: set[int]) -> bool:
        """Whether these positions of the stream hold all by which the two prompts' outputs can differ."""
        model, taker, giver = self.editor.run.manifest.model, trial.taker.variant, trial.giver.variant
        if site.name not in STREAM or self.cells.receivers:
            return False
        last = taker.read[-1] if taker.read else len(taker.tokens) - 1
        if site.layer == model.n_layers - 1 and site.name not in ("resid_pre", "resid_mid" * model.parallel):
            return last in taken
        if len(giver.tokens) != len(taker.tokens) or (site.name == "resid_mid" and model.parallel):
            return False
        differing = set(trial.pair.noisy or np.flatnonzero(giver.tokens != taker.tokens).tolist())
        first = site == Site("resid_pre", 0)
        return taken >= (differing if first else set(range(trial.pair.common, last + 1)))

    def exact(self, wanted: list[np.ndarray]) -> list[np.ndarray]:
        """`wanted` says which cells to patch in each trial. The others are NaN."""
        changes = [np.where(each, 0.0, np.nan) for each in wanted]
        used = np.any([each.any(1) for each in wanted], axis=0)
        senders = [site for site, units in self.cells.by_site.items() if used[units].any()]
        with progress("Patching", sum(int(each.sum()) for each in wanted)) as advance:
            for group, given, own in self._groups(senders, with_own=bool(self.cells.receivers)):
                # Patches of one site run together, so that the layers below it are computed once.
                for site in senders:
                    units = self.cells.by_site[site]
                    asked = [
                        (t, units[u], p) for t in group for u, p in np.argwhere(wanted[t][units]).tolist()
                    ]
                    moving = [(t, u, p) for t, u, p in asked if self.trials[t].moves[p][0]]
                    advance(len(asked) - len(moving))
                    for start in range(0, len(moving), STEP):
                        step = moving[start : start + STEP]
                        for (t, u, p), change in zip(step, self._patch(step, given, own), strict=True):
                            changes[t][u, p] = change
                        advance(len(step))
        return changes

    def estimated(self) -> list[np.ndarray]:
        """To first order, a patch changes the measure by its difference times the gradient."""
        cells, senders = self.cells, list(self.cells.by_site)
        changes = [np.zeros((len(cells.units), len(each.places))) for each in self.trials]
        for group, given, own in self._groups(senders, with_own=True, title="Estimating"):
            if not (moving := [t for t in group if any(taken for _, taken in self.trials[t].moves)]):
                continue
            variants = [self.trials[t].taker.variant for t in moving]
            firsts = [
                min(position for _, taken in self.trials[t].moves for position in taken) for t in moving
            ]
            gradients = partial(
                self.editor.gradients, variants, firsts, signs=self.measure.signs(self.trials[0].pair.answers)
            )
            through = None
            if cells.receivers:
                through = [self._of_receivers(each) for each in gradients(list(cells.receivers))]
            for t, slopes in zip(moving, gradients(senders, through=through), strict=True):
                for site, units in cells.by_site.items():
                    size, numbers = cells.units[units[0]].size, [cells.units[u].number or 0 for u in units]
                    for p, (gave, taken) in enumerate(self.trials[t].moves):
                        products = (given[t][site][gave] - own[t][site][taken]) * slopes[site][taken]
                        changes[t][units, p] = products.sum(0, dtype=float).reshape(-1, size).sum(1)[numbers]
        return changes

    def _of_receivers(self, values: Values) -> Values:
        """With zeros for the heads that receive nothing."""
        kept = {site: np.zeros_like(each) for site, each in values.items()}
        for site, dimensions in self.cells.receivers.items():
            kept[site][:, dimensions] = values[site][:, dimensions]
        return kept

    def _groups(
        self, senders: list[Site], with_own: bool, title: str | None = None
    ) -> Iterator[tuple[list[int], dict[int, Values], dict[int, Values]]]:
        """As many trials at a time as memory is spared for, with the givers' values, and the takers' own."""
        run, cells = self.editor.run, self.cells
        sites = list(dict.fromkeys([*senders, *cells.frozen(senders[0]), *cells.receivers]))
        width = sum(run.width if site.name in SITES else inner_of(run, []).width(site.name) for site in sites)
        longest = max(len(side.case.tokens) for each in self.trials for side in (each.giver, each.taker))
        count = max(HELD_BYTES // (12 * width * longest), 1)
        starts = range(0, len(self.trials), count)
        for start in track(starts, title) if title else starts:
            group = list(range(len(self.trials))[start : start + count])
            sides = [[self.trials[t].giver, *([self.trials[t].taker] if with_own else [])] for t in group]
            found = self.editor.read([side.variant for both in sides for side in both], sites)
            step = len(sides[0])
            yield (
                group,
                dict(zip(group, found[::step], strict=True)),
                dict(zip(group, found[1::2], strict=False)) if with_own else {},
            )

    def _patch(
        self, step: list[tuple[int, int, int]], given: dict[int, Values], own: dict[int, Values]
    ) -> list[float]:
        """Each is a trial, a unit and a place."""
        variants = [
            self._patched(self.trials[t], self.cells.units[u], p, given[t], own.get(t, {}))
            for t, u, p in step
        ]

        def along_paths() -> list[float]:
            received = self.editor.read(variants, list(self.cells.receivers))
            return measured(
                [
                    self._receiving(self.trials[t], p, each, own[t])
                    for (t, _, p), each in zip(step, received, strict=True)
                ]
            )

        def measured(variants: list[Variant]) -> list[float]:
            """From the baseline of the same batch, where that is the taker's."""
            found, trials = self.editor.outcomes(variants, None), [self.trials[t] for t, _, _ in step]
            return [
                self.measure.of(each)
                - (trial.base if trial.taker.variant.edits else self.measure.of(each.base))
                for trial, each in zip(trials, found, strict=True)
            ]

        if self.cells.receivers:
            return self.editor.recall(digest_variants(variants, "paths"), along_paths)
        return measured(variants)

    def _patched(self, trial: Trial, unit: Unit, place: int, given: Values, own: Values) -> Variant:
        """For a path, the later heads are held at what they give with no patch."""
        (gave, taken), taker = trial.moves[place], trial.taker.variant
        edits = [_edit(unit.site, taken, "set", given[unit.site][gave], unit.dimensions)]
        onward = list(range(min(taken), len(taker.tokens)))
        edits += [_edit(site, onward, "set", own[site][onward[0] :]) for site in self.cells.frozen(unit.site)]
        return replace(taker, edits=[*taker.edits, *edits])

    def _receiving(self, trial: Trial, place: int, received: Values, own: Values) -> Variant:
        """The taker, with only the change that reached the receivers' inputs."""
        taker = trial.taker.variant
        onward = list(range(min(trial.moves[place][1]), len(taker.tokens)))
        edits = [
            _edit(site, onward, "add", (received[site] - own[site])[onward], dimensions)
            for site, dimensions in self.cells.receivers.items()
        ]
        return replace(taker, edits=[*taker.edits, *edits])


def _edit(
    site: Site, at: list[int], operation: str, values: np.ndarray, dimensions: Sequence[int] | None = None
) -> Edit:
    return Edit(
        site=site.name, layer=site.layer, at=at, operation=operation, values=values, dimensions=dimensions
    )
