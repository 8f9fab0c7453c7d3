"""Sets of heads, MLPs and neurons: the one that a user names, its complement, and random ones like it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...analyze.common.result import Result
from ...analyze.common.sources import find_saved, use
from ...schemas.graphs import EMBED
from ...schemas.sites import Names, Numbers, Site, choose_layers, format_numbers
from ...schemas.units import Units, format_units, parse_units, require_within
from ...store.runs import Run
from ...system.errors import InputError
from ...system.inputs import remark
from ..common.cases import inner_of, width_of
from ..common.seen import SEEN

SITES = {"head": "z", "neuron": "neurons", "MLP": "mlp_out"}
UnitSet = dict[str, Units]
"""By kind. A layer has one MLP, whose number is 0."""


@dataclass(frozen=True)
class Pool:
    """All the units of some kinds in some layers."""

    run: Run
    layers: list[int]
    counts: dict[str, int]
    """How many of each kind a layer has."""

    def at_random(self, like: UnitSet, rng: np.random.Generator) -> UnitSet:
        """It can overlap the other. Were it kept from that, any set with one strong member would beat them all."""
        drawn = {kind: defaultdict(list) for kind in like}
        for kind, count in self.counts.items():
            for each in sorted(
                rng.choice(len(self.layers) * count, size_of(like[kind]), replace=False).tolist()
            ):
                drawn[kind][self.layers[each // count]].append(each % count)
        return {kind: dict(units) for kind, units in drawn.items()}

    def without(self, kept: UnitSet) -> UnitSet:
        def others(kind: str, layer: int) -> list[int]:
            return sorted(set(range(self.counts[kind])) - set(kept.get(kind, {}).get(layer, ())))

        return {
            kind: {layer: rest for layer in self.layers if (rest := others(kind, layer))}
            for kind in self.counts
        }

    def dimensions(self, chosen: UnitSet) -> Iterator[tuple[Site, list[int] | None]]:
        """Each site that a set has units in, with theirs, or None if that is all."""
        for kind, units in chosen.items():
            size = width_of(self.run, SITES[kind]) // self.counts[kind]
            for layer, numbers in units.items():
                some = [size * number + offset for number in numbers for offset in range(size)]
                yield Site(SITES[kind], layer), None if len(numbers) == self.counts[kind] else some


def choose_set(
    run: Run,
    heads: Names | None,
    neurons: Names | None,
    mlps: Numbers | None,
    layers: Numbers | None,
    both: bool,
) -> tuple[UnitSet, Pool]:
    """With `both`, the pool has heads and MLPs even if the set has only one kind."""
    if (heads is None and mlps is None) == (neurons is None):
        raise InputError(
            "Name the set with --heads, --mlps or both, such as --heads 9.6,9.9 --mlps 8-11; or with --neurons or "
            "--features alone."
        )
    n_layers, chosen, counts = run.manifest.model.n_layers, UnitSet(), {}
    pool = choose_layers(layers, range(n_layers))
    for kind, named in (("head", heads), ("neuron", neurons)):
        if named is not None:
            counts[kind] = inner_of(run, [SITES[kind]]).count(kind)
            chosen[kind] = parse_units(named, kind, n_layers, counts[kind])
            require_within(chosen[kind], kind, pool)
    if mlps is not None:
        chosen["MLP"], counts["MLP"] = {layer: [0] for layer in choose_layers(mlps, pool, n_layers)}, 1
    if both:
        chosen = {kind: chosen.get(kind, {}) for kind in ("head", "MLP")}
        counts = {"head": inner_of(run, ["z"]).heads, "MLP": 1}
    return chosen, Pool(run, pool, counts)


class SavedCircuit(NamedTuple):
    id: str
    heads: list[str] | None
    mlps: list[int] | None
    seen: set[int]

    @classmethod
    def find(cls, run: Run, wanted: Result | str, other_model: bool) -> "SavedCircuit":
        saved = (
            wanted.saved[0]
            if isinstance(wanted, Result)
            else find_saved(run.store, "circuit", "circuit", wanted)
        )
        if saved.record.kind != "circuit":
            raise InputError("--circuit takes the result of `circuit`.")
        use(run, saved, other_model)
        name, nodes = saved.record.id, set(saved.table("circuit_nodes").filter("kept")["node"]) - {EMBED}
        if not nodes:
            raise InputError(f"No head or MLP of {name} lies on a path from the embedding to the logits.")
        remark(f"These are the whole heads and MLPs of {name}, with all their edges.")
        mlps = sorted(int(each.removeprefix("mlp")) for each in nodes if each.startswith("mlp"))
        heads = sorted(each for each in nodes if "." in each)
        return cls(name, heads or None, mlps or None, set(saved.arrays()[SEEN].tolist()))


def size_of(units: Units) -> int:
    return sum(map(len, units.values()))


def listing(kind: str, units: Units) -> str:
    """As its flag takes it."""
    if kind == "feature":
        return format_numbers(number for numbers in units.values() for number in numbers)
    return format_numbers(units) if kind == "MLP" else format_units(units)


def name_of(chosen: UnitSet) -> str:
    """Such as 8.11,9.1,mlp8-11."""
    return ",".join(
        "mlp" * (kind == "MLP") + each
        for kind, units in chosen.items()
        for each in listing(kind, units).split(",")
        if each
    )


def in_words(chosen: UnitSet, counted: bool = False) -> str:
    """Such as `heads 8.11,9.1 and MLPs 8-11`. A long list is counted."""
    words = []
    for kind, units in filter(lambda each: each[1], chosen.items()):
        names, plural = listing(kind, units), kind + "s" * (size_of(units) != 1)
        words.append(f"{size_of(units):,} {plural}" if counted or len(names) >= 60 else f"{plural} {names}")
    return " and ".join(words)
