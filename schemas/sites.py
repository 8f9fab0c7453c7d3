"""Sites, and the ways in which users name layers and lists."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import NamedTuple

from ..system.errors import InputError, require_choice

SITES = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")  # in the order of a block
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

    def terms(self) -> tuple["Site", "Site | None"]:
        """The stored site that gives this one, and the stored site to subtract from it, if any."""
        require_choice("site", self.name, SITES)
        before = Site("resid_post", self.layer - 1) if self.layer else Site("resid_pre", 0)
        middle, after = Site("resid_mid", self.layer), Site("resid_post", self.layer)
        return {
            "resid_pre": (before, None),
            "attn_out": (middle, before),
            "resid_mid": (middle, None),
            "mlp_out": (after, middle),
            "resid_post": (after, None),
        }[self.name]


def stored_sites(layers: Iterable[int]) -> list[Site]:
    """The arrays that give all five sites of each of `layers`."""
    sites = {Site(name, layer).terms()[0] for layer in layers for name in SITES}
    return sorted(sites, key=lambda site: site.order)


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
    names = parse_names(sites)
    for name in names:
        require_choice("site", name, SITES)
    chosen = [Site(name, layer) for layer in layers for name in names or ("resid_mid", "resid_post")]
    if not names and 0 in layers:
        chosen.append(Site("resid_pre", 0))
    return sorted(chosen, key=lambda site: site.order)
