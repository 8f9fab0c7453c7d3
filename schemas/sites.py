"""Sites, and the ways in which users name layers and lists."""

import re
from collections.abc import Container, Iterable, Sequence
from numbers import Integral
from typing import NamedTuple

from ..system.errors import InputError, require_choice


class SiteKind(NamedTuple):
    """What a site is, in any model. `extract/model/families.py` says where it is in each."""

    depth: float
    """How far through its layer it lies."""
    difference: tuple[str, str] | None = None
    """The two states of the stream that give it, where it is not stored. The stream itself has none."""


SITE_KINDS = {  # in the order of a block; each has the model's width
    "resid_pre": SiteKind(0.0),
    "attn_out": SiteKind(0.5, ("resid_mid", "resid_pre")),
    "resid_mid": SiteKind(0.5),
    "mlp_out": SiteKind(1.0, ("resid_post", "resid_mid")),
    "resid_post": SiteKind(1.0),
}
SITES = tuple(SITE_KINDS)
STREAM = tuple(name for name, kind in SITE_KINDS.items() if not kind.difference)
MAX_NUMBER = 100_000

Names = str | Sequence[str]
Numbers = int | str | Iterable[int]


class Site(NamedTuple):
    """A place in the model: one of `SITES` in one layer."""

    name: str
    layer: int

    def __str__(self) -> str:
        return f"{self.name}_{self.layer}"

    @property
    def order(self) -> tuple[int, int]:
        return self.layer, SITES.index(self.name)

    @property
    def array(self) -> "Site":
        """The name under which it is stored: a layer's input is the output of the one before."""
        return Site("resid_post", self.layer - 1) if self.name == "resid_pre" and self.layer else self

    def terms(self, arrays: Container["Site"]) -> tuple["Site", ...]:
        """Among `arrays`, the one that is this site, or else the two whose difference is, or else none."""
        require_choice("site", self.name, SITES)
        if self.array in arrays:
            return (self.array,)
        pair = tuple(Site(name, self.layer).array for name in SITE_KINDS[self.name].difference or ())
        return pair if all(each in arrays for each in pair) else ()


def stored_sites(layers: Iterable[int], names: Sequence[str] = ()) -> list[Site]:
    """The arrays that hold the named sites of `layers`; by default the stream, which gives all five."""
    sites = {Site(name, layer).array for layer in layers for name in names or STREAM}
    return sorted(sites, key=lambda site: site.order)


def parse_sites(sites: Names | None) -> list[str]:
    """Sites' names, checked, in the order of a block."""
    names = parse_names(sites)
    for name in names:
        require_choice("site", name, SITES)
    return sorted(names, key=SITES.index)


def parse_names(names: Names | None) -> list[str]:
    """`"a, b"` or `["a", "b"]` as a list without repeats."""
    items = names.split(",") if isinstance(names, str) else names or []
    return list(dict.fromkeys(item.strip() for item in items if item.strip()))


def parse_numbers(numbers: Numbers, what: str) -> list[int]:
    """`"0,8-12"`, one number or several, as a sorted list. Ranges are inclusive."""
    problem = InputError(f"Cannot read the {what} {numbers!r}. Write whole numbers from 0, such as 0,8-12.")
    if isinstance(numbers, str):
        found: list[int] = []
        for item in numbers.split(","):
            match = re.fullmatch(r"([0-9]{1,6})(?:\s*-\s*([0-9]{1,6}))?", item.strip())
            if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_NUMBER - len(found):
                raise problem
            found += range(int(match[1]), int(match[2] or match[1]) + 1)
    else:
        found = list(numbers) if isinstance(numbers, Iterable) else [numbers]
    if not found or not all(isinstance(number, Integral) and number >= 0 for number in found):
        raise problem
    return sorted({int(number) for number in found})


def format_numbers(numbers: Iterable[int]) -> str:
    """The inverse of `parse_numbers`."""
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and number == ranges[-1][1] + 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ranges)


def choose_layers(layers: Numbers | None, available: Sequence[int]) -> list[int]:
    """The layers asked for, which are all that are available by default."""
    if layers is None:
        return list(available)
    chosen = parse_numbers(layers, "layers")
    if missing := set(chosen) - set(available):
        raise InputError(
            f"There is no layer {format_numbers(missing)}. Choose from layers {format_numbers(available)}."
        )
    return chosen


def sweep(sites: Names | None, layers: Sequence[int]) -> list[Site]:
    """The sites of a sweep in model order; by default every distinct state of the stream."""
    names = parse_sites(sites)
    chosen = [Site(name, layer) for layer in layers for name in names or ("resid_mid", "resid_post")]
    if not names and 0 in layers:
        chosen.append(Site("resid_pre", 0))
    return sorted(chosen, key=lambda site: site.order)
