"""Heads and neurons: how many a layer has, and how users name them."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from ..system.errors import InputError
from .sites import HEAD_SITES, Names, Site, format_numbers, make_site, parse_names, parse_numbers

Units = dict[int, list[int]]
"""Some heads, or some neurons, by layer."""
_Size = Annotated[int, Field(ge=0, le=2**20)]


class Inner(BaseModel):
    """The sizes inside a layer. One that is 0 is unknown, as are the neurons of a mixture of experts."""

    heads: _Size
    head_size: _Size
    neurons: _Size

    def count(self, unit: str) -> int:
        return self.heads if unit == "head" else self.neurons

    def width(self, site: str) -> int:
        """Of the site's array. A pattern has a line for each token that is attended to."""
        return {"neurons": self.neurons, "pattern": self.heads}.get(site, self.heads * self.head_size)


def parse_units(named: Names, unit: str, n_layers: int, count: int) -> Units:
    """`9.6,10.0-3` as heads or neurons of a model that has `count` of them in each layer."""
    found: dict[int, set[int]] = {}
    for item in parse_names(named) or [""]:
        if not (match := re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6}(?:-[0-9]{1,6})?)", item)):
            raise InputError(
                f"Cannot read the {unit} {item!r}. Write LAYER.{unit.upper()}, such as 9.6,10.0-3."
            )
        layer, numbers = int(match[1]), parse_numbers(match[2], f"{unit}s")
        if layer >= n_layers or numbers[-1] >= count:
            raise InputError(
                f"There is no {unit} {layer}.{numbers[-1]}. The model has layers 0-{n_layers - 1}, each with "
                f"{unit}s {format_numbers(range(count))}."
            )
        found.setdefault(layer, set()).update(numbers)
    return {layer: sorted(found[layer]) for layer in sorted(found)}


def format_units(units: Units) -> str:
    """The inverse of `parse_units`."""
    return ",".join(
        f"{layer}.{span}" for layer, own in units.items() for span in format_numbers(own).split(",")
    )


def require_within(units: Units, unit: str, layers: Sequence[int]) -> None:
    for layer, own in units.items():
        if layer not in layers:
            raise InputError(
                f"The {unit} {layer}.{own[0]} is outside the chosen or stored layers, {format_numbers(layers)}."
            )


def by_head(sites: Sequence[Site], heads: Units) -> list[Site]:
    """The sites, with each one that has heads split into these."""
    return [
        make_site(site.name, site.layer, head)
        for site in sites
        for head in (heads.get(site.layer, []) if site.name in HEAD_SITES else [None])
    ]
