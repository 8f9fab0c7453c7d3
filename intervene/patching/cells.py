"""What a sweep of patches covers: sites, with the heads or neurons of each, and any heads that receive them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl

from ...schemas.sites import (
    EDITABLE,
    SITE_KINDS,
    SITES,
    Names,
    Numbers,
    Site,
    choose_layers,
    parse_names,
    sweep,
)
from ...schemas.units import parse_units, require_within
from ...store.runs import Run
from ...system.errors import InputError
from ..cases import inner_of


class Unit(NamedTuple):
    """A whole site, or one head or neuron of it."""

    site: Site
    number: int | None
    size: int
    """How many dimensions it has."""

    @property
    def dimensions(self) -> range | None:
        return None if self.number is None else range(self.number * self.size, (self.number + 1) * self.size)


@dataclass(frozen=True)
class Cells:
    units: list[Unit]
    receivers: dict[Site, list[int]]
    """For a patch of paths, the dimensions of `q`, `k` and `v` that take it."""

    @cached_property
    def by_site(self) -> dict[Site, list[int]]:
        """Each site's places in `units`."""
        found = defaultdict(list)
        for index, unit in enumerate(self.units):
            found[unit.site].append(index)
        return dict(found)

    def frozen(self, sender: Site) -> list[Site]:
        """The heads' outputs that lie between a sender and the last receiver."""
        first = sender.layer + (sender.name != "resid_pre")
        return [
            Site("z", layer)
            for layer in range(first, max((each.layer for each in self.receivers), default=0))
        ]

    def table(self) -> pl.DataFrame:
        """A line for each of `units`, with a column for heads and for neurons if there are any."""
        table = pl.DataFrame(
            [(*unit.site, unit.number) for unit in self.units],
            {"site": pl.String, "layer": pl.Int64, "number": pl.Int64},
            orient="row",
        )
        for kind in ("head", "neuron"):
            if names := [site.name for site in self.by_site if SITE_KINDS[site.name].unit == kind]:
                table = table.with_columns(pl.when(pl.col("site").is_in(names)).then("number").alias(kind))
        return table.drop("number").with_row_index("_unit")


def choose_cells(
    run: Run,
    sites: Names | None,
    layers: Numbers | None,
    heads: Names | None,
    neurons: Names | None,
    into: Names | None,
) -> Cells:
    """The run need not store any of them. To patch a head's output is to patch its `z`."""
    n_layers, named = run.manifest.model.n_layers, {"head": heads, "neuron": neurons}
    names = ["z" if name == "head_out" else name for name in parse_names(sites)]
    names = names or [name for name, given in (("z", heads), ("neurons", neurons)) if given is not None]
    if into is not None:
        names = names or ["z"]
    elif not names:
        names = [name for name in parse_names(run.choose_sites(None)) if name in SITES]
    by_default = all(each is None for each in (layers, heads, neurons, into))
    kept = run.layers if by_default else choose_layers(layers, range(n_layers))
    swept, receivers = sweep(names, kept, EDITABLE), {} if into is None else _receivers(run, into)
    if receivers:
        swept = _senders(swept, max(site.layer for site in receivers))

    kinds, chosen = {SITE_KINDS[name].unit for name in names} - {None}, {}
    inner = inner_of(run, names) if kinds else None
    for kind, given in named.items():
        if given is not None and not (inner and kind in kinds):
            raise InputError(
                f"--{kind}s needs a site that has them in --sites: {'z' if kind == 'head' else 'neurons'}."
            )
        if inner and kind in kinds:
            every = {layer: list(range(inner.count(kind))) for layer in kept}
            chosen[kind] = every if given is None else parse_units(given, kind, n_layers, inner.count(kind))
            require_within(chosen[kind], kind, kept)
    units = []
    for site in swept:
        if inner and (kind := SITE_KINDS[site.name].unit):
            size = inner.width(site.name) // inner.count(kind)
            units += [Unit(site, number, size) for number in chosen[kind].get(site.layer, [])]
        else:
            units.append(Unit(site, None, run.width))
    named_layers = {layer for kind, given in named.items() if given is not None for layer in chosen[kind]}
    if late := named_layers - {unit.site.layer for unit in units}:
        raise InputError(
            f"Layer {min(late)} does not come before {','.join(parse_names(into))}, so no path leads there."
        )
    if not units:
        raise InputError(
            f"None of the chosen sites comes before {','.join(parse_names(into))}, so no path leads there."
        )
    return Cells(units, receivers)


def _receivers(run: Run, into: Names) -> dict[Site, list[int]]:
    inner, found = inner_of(run, []), defaultdict(set)
    for item in parse_names(into) or [""]:
        if not (match := re.fullmatch(r"([^:]+):([qkv]{1,3})", item)):
            raise InputError(
                f"Cannot read --into {item!r}. Write each head with its input, such as 8.6:v,9.9:q."
            )
        for layer, heads in parse_units(match[1], "head", run.manifest.model.n_layers, inner.heads).items():
            for name in match[2]:
                for head in heads:
                    found[Site(name, layer)].update(
                        range(head * inner.head_size, (head + 1) * inner.head_size)
                    )
    return {site: sorted(found[site]) for site in sorted(found, key=lambda site: site.order)}


def _senders(sites: list[Site], last: int) -> list[Site]:
    if any(site.name in ("q", "k", "v") for site in sites):
        raise InputError(
            "A path starts at what is written to the stream, so with --into, --sites cannot be q, k or v."
        )
    return [site for site in sites if site.layer < last or site == Site("resid_pre", last)]
