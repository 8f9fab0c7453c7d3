"""What a sweep of patches covers: sites, with the heads or neurons of each, and any heads or MLPs that receive them."""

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
    Site,
    choose_layers,
    parse_names,
    sweep,
)
from ...schemas.units import parse_units, require_within
from ...store.runs import Run
from ...system.errors import InputError
from ..common.cases import inner_of
from .options import PatchOptions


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
    """For a patch of paths, the dimensions of `q`, `k`, `v` and `neurons` that take it."""

    @cached_property
    def by_site(self) -> dict[Site, list[int]]:
        """Each site's places in `units`."""
        found = defaultdict(list)
        for index, unit in enumerate(self.units):
            found[unit.site].append(index)
        return dict(found)

    def held(self, sender: Site) -> list[Site]:
        """What a path from a sender does not go through: heads' outputs, and those of MLPs that are receivers."""
        if not self.receivers:
            return []
        last = max(each.order for each in self.receivers)
        outputs = [Site("z", layer) for layer in range(sender.layer, last[0] + 1)]
        outputs += [Site("mlp_out", each.layer) for each in self.receivers if each.name == "neurons"]
        return [each for each in outputs if sender.order < each.order < last]

    @cached_property
    def table(self) -> pl.DataFrame:
        """A row for each of `units`, with a column for heads and for neurons if there are any."""
        table = pl.DataFrame(
            [(*unit.site, unit.number) for unit in self.units],
            {"site": pl.String, "layer": pl.Int64, "number": pl.Int64},
            orient="row",
        )
        for kind in ("head", "neuron", "feature"):
            if names := [site.name for site in self.by_site if unit_of(site.name) == kind]:
                table = table.with_columns(pl.when(pl.col("site").is_in(names)).then("number").alias(kind))
        return table.drop("number")


def unit_of(site: str) -> str | None:
    return SITE_KINDS[site].unit if site in SITE_KINDS else "feature"


def _features(run: Run, options: PatchOptions) -> Cells:
    from ...analyze.autoencoders.encoding import chosen_features, feature_site

    if any(each is not None for each in (options.layers, options.heads, options.neurons, options.into)):
        raise InputError("Features are patched alone, with no --layers, --heads, --neurons or --into.")
    added = feature_site(run, options.sites)
    numbers = range(added.width) if options.features is None else chosen_features(added, options.features)
    return Cells([Unit(added.site, number, 1) for number in numbers], {})


def choose_cells(run: Run, options: PatchOptions) -> Cells:
    """The run need not store any of them. To patch a head's output is to patch its `z`."""
    if options.features is not None or run.additions.sites.keys() & parse_names(options.sites):
        return _features(run, options)
    layers, heads, neurons, into = options.layers, options.heads, options.neurons, options.into
    n_layers, named = run.manifest.model.n_layers, {"head": heads, "neuron": neurons}
    names = ["z" if name == "head_out" else name for name in parse_names(options.sites)]
    names = names or [name for name, given in (("z", heads), ("neurons", neurons)) if given is not None]
    if into is not None:
        names = names or ["z"]
    elif not names:
        names = [name for name in parse_names(run.choose_sites(None)) if name in SITES]
    by_default = all(each is None for each in (layers, heads, neurons, into))
    kept = run.layers if by_default else choose_layers(layers, range(n_layers))
    swept, receivers = sweep(names, kept, EDITABLE), {} if into is None else _receivers(run, into)
    if receivers:
        swept = _senders(swept, list(receivers))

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
        if match := re.fullmatch(r"mlp([0-9-]+)", item):
            for layer in choose_layers(match[1], range(run.manifest.model.n_layers)):
                found[Site("neurons", layer)].update(range(inner_of(run, ["neurons"]).neurons))
            continue
        if not (match := re.fullmatch(r"([^:]+):([qkv]{1,3})", item)):
            raise InputError(
                f"Cannot read --into {item!r}. Write each head with its input, or an MLP, such as 8.6:v,9.9:q,mlp10."
            )
        for layer, heads in parse_units(match[1], "head", run.manifest.model.n_layers, inner.heads).items():
            for name in match[2]:
                for head in heads:
                    found[Site(name, layer)].update(
                        range(head * inner.head_size, (head + 1) * inner.head_size)
                    )
    return {site: sorted(found[site]) for site in sorted(found, key=lambda site: site.order)}


def _senders(sites: list[Site], receivers: list[Site]) -> list[Site]:
    if any(site.name in ("q", "k", "v") for site in sites):
        raise InputError(
            "A path starts at what is written to the stream, so with --into, --sites cannot be q, k or v."
        )
    return [site for site in sites if site.order < receivers[-1].order and site not in receivers]
