"""Sites, and the ways in which users name layers and lists."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

from ..system.errors import InputError, require_choice


class SiteKind(NamedTuple):
    """What a site is, in any model. `extract/model/families.py` says where it is in each."""

    depth: float
    """How far through its layer it lies."""
    difference: tuple[str, str] | None = None
    """The two states of the stream that give it, where it is not stored."""
    unit: str | None = None
    """What a site inside attention or the MLP is made of: `head` or `neuron`."""


SITE_KINDS = {  # in the order of a block
    "resid_pre": SiteKind(0.0),
    **dict.fromkeys(("q", "k", "v", "pattern", "z", "head_out"), SiteKind(0.5, unit="head")),
    "attn_out": SiteKind(0.5, ("resid_mid", "resid_pre")),
    "resid_mid": SiteKind(0.5),
    "neurons": SiteKind(1.0, unit="neuron"),
    "mlp_out": SiteKind(1.0, ("resid_post", "resid_mid")),
    "resid_post": SiteKind(1.0),
}
ALL_SITES = tuple(SITE_KINDS)
SITES = tuple(name for name, kind in SITE_KINDS.items() if not kind.unit)
"""Those that have the model's width."""
STREAM = tuple(name for name in SITES if not SITE_KINDS[name].difference)
HEAD_SITES = tuple(name for name, kind in SITE_KINDS.items() if kind.unit == "head")
HEAD_INPUTS = ("q", "k", "v")
READABLE = tuple(name for name in ALL_SITES if name not in HEAD_INPUTS)
VECTORS = tuple(name for name in READABLE if name != "pattern")
"""Those whose width is the same at every token."""
EDITABLE = tuple(name for name in ALL_SITES if name not in ("pattern", "head_out"))
MAX_NUMBER = 100_000

Names = str | Sequence[str]
Numbers = int | str | Iterable[int]


class Site(NamedTuple):
    """A place in the model, which is one of `ALL_SITES` in one layer; or a site that was added to a run."""

    name: str
    layer: int

    def __str__(self) -> str:
        return self.name if self.is_added else "_".join(map(str, self))

    @property
    def is_added(self) -> bool:
        return self.name not in SITE_KINDS

    @property
    def head(self) -> int | None:
        return None

    @property
    def order(self) -> tuple[int, int, int]:
        return self.layer, len(ALL_SITES) if self.is_added else ALL_SITES.index(self.name), self.head or 0

    @property
    def columns(self) -> dict[str, Any]:
        """How a result's tables name it."""
        return dict(zip(("site", "layer", "head"), self, strict=False))

    @property
    def array(self) -> "Site":
        """The name under which it is stored. A layer's input is the output of the one before."""
        if self.name == "resid_pre" and self.layer:
            return Site("resid_post", self.layer - 1)
        return Site("z" if self.name == "head_out" else self.name, self.layer)

    def terms(self, arrays: Container["Site"]) -> tuple["Site", ...]:
        """Among `arrays`, the one that gives this site, or else the two whose difference is, or else none."""
        require_site(self.name, READABLE)
        if self.array in arrays:
            return (self.array,)
        pair = tuple(Site(name, self.layer).array for name in SITE_KINDS[self.name].difference or ())
        return pair if all(each in arrays for each in pair) else ()


class HeadSite(Site):
    """One head's part of a site: (name, layer, head)."""

    def __new__(cls, name: str, layer: int, head: int) -> Self:
        return tuple.__new__(cls, (name, layer, head))

    def __repr__(self) -> str:
        return f"HeadSite{tuple(self)}"

    @property
    def head(self) -> int:
        return list(self)[-1]  # type: ignore[return-value]


def make_site(name: str, layer: int, head: int | None = None) -> Site:
    if head is None:
        return Site(name, layer)
    if name not in HEAD_SITES:
        raise InputError(f"The site {name} has no heads. These have: {', '.join(HEAD_SITES)}.")
    return HeadSite(name, layer, head)


def site_of(line: Mapping[str, Any]) -> Site:
    """The site that a line of a result is about. Elsewhere, `head` can be a user's label."""
    return make_site(line["site"], line["layer"], line.get("head") if line["site"] in HEAD_SITES else None)


def require_site(name: str, valid: Sequence[str]) -> None:
    if name in ALL_SITES and name not in valid:
        reason = "is for edits, and is never stored" if name in HEAD_INPUTS else "cannot be used here"
        raise InputError(f"The site {name} {reason}. Choose from: {', '.join(valid)}.")
    require_choice("site", name, valid)


def stored_sites(layers: Iterable[int], names: Sequence[str] = ()) -> list[Site]:
    """The arrays that hold the named sites of `layers`; by default the stream, which gives all of `SITES`."""
    sites = {Site(name, layer).array for layer in layers for name in names or STREAM}
    return sorted(sites, key=lambda site: site.order)


def parse_sites(sites: Names | None, valid: Sequence[str] = SITES) -> list[str]:
    """Sites' names, checked, in the order of a block."""
    names = parse_names(sites)
    for name in names:
        require_site(name, valid)
    return sorted(names, key=ALL_SITES.index)


def parse_names(names: Names | None) -> list[str]:
    """`"a, b"` or `["a", "b"]` as a list without repeats."""
    given = names.split(",") if isinstance(names, str) else names or []
    items = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"Cannot read {names!r}. Write names as text, such as 'last' or '8.10'.")
    return list(dict.fromkeys(item.strip() for item in items if item.strip()))


def parse_labels(labels: Names | None) -> list[str]:
    """As `parse_names`, where each may be a SQL expression with commas of its own."""
    if not isinstance(labels, str):
        return parse_names(labels)
    items, depth = [""], 0
    for piece in re.findall(r"""(?s)'[^']*'|"[^"]*"|.""", labels):
        depth += (piece in ("(", "[")) - (piece in (")", "]"))
        if piece == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += piece
    return parse_names(items)


def parse_marks(at: Names | None) -> list[str]:
    """None stands for a default. An empty text is more likely a shell's variable that was not set."""
    if not (names := parse_names(at)) and isinstance(at, str):
        raise InputError("--at is empty. Name marks, such as last; or all, for every token.")
    return names


def is_every_token(at: Names | None) -> bool:
    """Where no marks stands for all tokens."""
    return parse_marks(at) in ([], ["all"])


def parse_numbers(numbers: Numbers, what: str) -> list[int]:
    """`"0,8-12"`, one number or several, as a sorted list. Ranges are inclusive."""
    problem = InputError(f"Cannot read the {what} {numbers!r}. Write whole numbers from 0, such as 0,8-12.")
    if isinstance(numbers, str):
        found: list[int] = []
        for item in numbers.split(","):
            match = re.fullmatch(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?", item.strip())
            if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
                raise problem
            if len(found) + len(span) > MAX_NUMBER + 1:
                raise InputError(f"The {what} {numbers!r} stands for more than {MAX_NUMBER:,} numbers.")
            found += span
    else:
        found = list(numbers) if isinstance(numbers, Iterable) else [numbers]
    if not found or not all(isinstance(number, Integral) and 0 <= number < 2**63 for number in found):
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


def from_the_end(layers: Any, n_layers: int) -> Any:
    """The same layers, with -1 and the like as the model's own numbers."""
    if isinstance(layers, str):
        items = (each.strip() for each in layers.split(","))
        return ",".join(
            str(from_the_end(int(each), n_layers)) if re.fullmatch("-[0-9]{1,18}", each) else each
            for each in items
        )
    if isinstance(layers, Iterable):
        return [from_the_end(each, n_layers) for each in layers]
    if isinstance(layers, Integral) and int(layers) < 0:
        if -int(layers) > n_layers:
            raise InputError(f"There is no layer {layers}: the model has {n_layers}.")
        return int(layers) + n_layers
    return layers


def choose_layers(layers: Numbers | None, available: Sequence[int], n_layers: int | None = None) -> list[int]:
    """The layers asked for; by default all that are available. If those are not all of the model's, give `n_layers`."""
    if layers is None:
        return list(available)
    chosen = parse_numbers(from_the_end(layers, n_layers or len(available)), "layers")
    if missing := set(chosen) - set(available):
        raise InputError(
            f"There is no layer {format_numbers(missing)}. Choose from layers {format_numbers(available)}."
        )
    return chosen


def sweep(sites: Names | None, layers: Sequence[int], valid: Sequence[str] = SITES) -> list[Site]:
    """The sites of a sweep in model order; by default every distinct state of the stream."""
    names = parse_sites(sites, valid)
    chosen = [Site(name, layer) for layer in layers for name in names or ("resid_mid", "resid_post")]
    if not names and 0 in layers:
        chosen.append(Site("resid_pre", 0))
    return sorted(chosen, key=lambda site: site.order)
