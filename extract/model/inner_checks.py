"""The self-checks of heads, patterns and neurons. Call them while the model computes in float32."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...schemas.sites import Site, format_numbers
from ...store.projections import PROJECTED, Projection
from ...system.errors import ModelError, first_line
from ..engine.edits import SiteEdit
from ..engine.passes import Abilities, Engine, Read
from .adapters import Adapter
from .attention import ungrouped
from .devices import is_out_of_memory
from .readouts import copy_projection
from .self_checks import SHORT
from .traces import relative_error

TOLERANCE = 1e-3


def _read(adapter: Adapter, sequence: np.ndarray, sites: Sequence[Site]) -> dict[Site, Tensor]:
    engine = Engine(adapter, Abilities())
    batch = engine.batch([sequence])
    found = engine.run(batch, [Read(site, batch.slots[0]) for site in sites])
    return {site: values.float().cpu() for site, values in zip(sites, found, strict=True)}


def sum_error(name: str, adapter: Adapter, sequence: np.ndarray, layers: Sequence[int]) -> float:
    """How far `z` or `neurons`, through the projection that a run keeps, is from what the stream gains."""
    names, errors = (name, PROJECTED[name], "resid_post"), []
    found = _read(adapter, sequence, [Site(each, layer) for layer in layers for each in names])
    for layer in layers:
        values, added, stream = (found[Site(each, layer)] for each in names)
        if values.shape[1] != adapter.inner.width(name):
            raise ValueError(
                f"it has width {values.shape[1]}, and the config gives {adapter.inner.width(name)}"
            )
        site = Site(name, layer)
        summed = Projection.of(copy_projection(adapter, site).tensors(site), site)(values.numpy())
        errors.append(
            relative_error(torch.from_numpy(summed), added, added.norm(dim=-1) + 1e-2 * stream.norm(dim=-1))
        )
    return max(errors)


def pattern_error(adapter: Adapter, sequence: np.ndarray, layers: Sequence[int]) -> float:
    """How far the pattern times `v` is from `z`."""
    found = _read(adapter, sequence, [Site(name, layer) for layer in layers for name in ("pattern", "z")])
    with ungrouped(adapter):
        found |= _read(adapter, sequence, [Site("v", layer) for layer in layers])
    asking, asked = torch.tril_indices(len(sequence), len(sequence))
    errors = []
    for layer in layers:
        pattern, values, z = (found[Site(name, layer)] for name in ("pattern", "v", "z"))
        taken = pattern[..., None] * values.unflatten(1, (adapter.inner.heads, -1))[asked]
        errors.append(relative_error(torch.zeros_like(z).index_add(0, asking, taken.flatten(1)), z))
    return max(errors)


def input_error(name: str, adapter: Adapter, sequence: np.ndarray, layers: Sequence[int]) -> float:
    """How far an edit to the first head's `q`, `k` or `v` moves the other heads. It must move its own."""
    size, layer, engine = adapter.inner.head_size, layers[0], Engine(adapter, Abilities())
    z, noise = Site("z", layer), torch.zeros(len(sequence), adapter.inner.width(name))
    noise[:, :size] = torch.randn(len(sequence), size, generator=torch.Generator().manual_seed(0))
    plain = _read(adapter, sequence, [z])[z]
    edits = [SiteEdit(Site(name, layer), 0, range(len(sequence)), lambda values: values + noise.to(values))]
    with ungrouped(adapter):
        batch = engine.batch([sequence], edits)
        moved = engine.run(batch, [Read(z, batch.slots[0])], edits)[0].cpu() - plain
    if not moved[:, :size].any():
        raise ValueError("it does not move its own head")
    return relative_error(moved[:, size:], 0 * moved[:, size:], plain.norm(dim=-1))


Check = Callable[[Adapter, np.ndarray, Sequence[int]], float]
CHECKS: dict[str, tuple[Check, str]] = {
    "z": (partial(sum_error, "z"), "the heads do not sum to attn_out"),
    "neurons": (partial(sum_error, "neurons"), "the neurons do not give mlp_out"),
    "pattern": (pattern_error, "the pattern times v does not give z"),
    **{name: (partial(input_error, name), "an edit to one head does not reach it alone") for name in "qkv"},
}


def _lacks(adapter: Adapter, name: str, layer: int) -> bool:
    inside = adapter.inside(layer)
    return ("v" if name == "pattern" else name) not in (*inside.inputs, *inside.projections)


def _error(name: str, adapter: Adapter, layers: Sequence[int]) -> tuple[float, str | None]:
    """And what is wrong, if anything is."""
    if any(_lacks(adapter, name, layer) for layer in layers):
        return np.inf, "no module is known to give what that takes"
    try:
        error = CHECKS[name][0](adapter, adapter.fixed_inputs(SHORT), layers)
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError, ZeroDivisionError) as failure:
        if is_out_of_memory(failure):
            raise
        return np.inf, first_line(failure)
    return error, f"relative error {error:.2g}" if error > TOLERANCE else None


def check_inside(adapter: Adapter, names: Collection[str], layers: Sequence[int]) -> dict[str, float]:
    """The error of each named site that has a check. One that fails is refused.

    A watched model's layers may be of several kinds, so each is checked alone.
    """
    errors, groups = {}, [[layer] for layer in layers] if adapter.watched else [layers]
    for name in (name for name in CHECKS if name in names and layers):
        found = {group[0]: _error(name, adapter, group) for group in groups}
        errors[name] = max(error for error, _ in found.values())
        if failed := [layer for layer, (_, problem) in found.items() if problem]:
            passed = format_numbers(found.keys() - set(failed))
            where = f"in layer {failed[0]}, " if adapter.watched else ""
            raise ModelError(
                f"The site {name} is not supported for this {adapter.family} model: {where}{CHECKS[name][1]} "
                f"({found[failed[0]][1]}). Choose other --sites{f', or --layers {passed}' if passed else ''}."
            )
    return errors


def layers_to_check(adapter: Adapter, sites: Collection[Site]) -> list[int]:
    """For edits of these sites. A listed family's layers are all alike."""
    layers = sorted({site.layer for site in sites if site.name in CHECKS})
    return layers if adapter.watched else sorted({*layers[:1], *layers[-1:]})
