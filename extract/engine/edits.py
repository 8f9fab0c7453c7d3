"""Edits as the engine takes them, and the public `Edit` compiled into one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from ...schemas.edits import ONWARD, Edit
from ...schemas.sites import Site
from ...system.errors import InputError
from ..model.devices import to_device


@dataclass(frozen=True)
class SiteEdit:
    """A function from values (positions, width) to their replacement, in one prompt of a batch.

    It is given the positions that a pass computes: the prompt's together, and then each generated one. So
    it may mix rows only if all of its positions are in the prompt.
    """

    site: Site
    prompt: int
    positions: Sequence[int]
    function: Callable[[Tensor], Tensor]

    @property
    def first(self) -> int:
        return (
            self.positions.start if isinstance(self.positions, range) else min(self.positions, default=ONWARD)
        )

    def within(self, length: int) -> np.ndarray:
        """The positions that a sequence of this length has."""
        if isinstance(self.positions, range):
            return np.arange(self.positions.start, min(self.positions.stop, length), self.positions.step)
        return np.array([position for position in self.positions if position < length], int)


def compile_edit(edit: Edit, prompt: int) -> SiteEdit:
    """`edit` has been placed."""
    return SiteEdit(Site(edit.site, edit.layer), prompt, edit.positions, partial(edited, edit=edit))


def edited(values_pd: Tensor, edit: Edit) -> Tensor:
    """A site's values at the edit's positions, after the edit."""
    dimensions = (
        slice(None) if edit.dimensions is None else to_device(list(edit.dimensions), values_pd.device)
    )
    old, result = values_pd[:, dimensions], values_pd.clone()
    if edit.operation == "swap":
        result[:, dimensions] = old.flip(0)
        return result
    if edit.function:
        result[:, dimensions] = _called(edit.function, old.clone())
        return result
    given = to_device(np.array(edit.values), old.device).to(old.dtype)[..., dimensions]
    if edit.operation == "project":
        unit = given / given.norm(dim=-1, keepdim=True)
        given = old - (old * unit).sum(-1, keepdim=True) * unit
    result[:, dimensions] = old + given if edit.operation == "add" else given
    return result


def _called(function: Callable[[Tensor], Tensor | None], values_pd: Tensor) -> Tensor:
    """As with a hook of torch's, a function that returns None may have changed its argument."""
    if (new := function(values_pd)) is None:
        return values_pd
    if not isinstance(new, Tensor) or new.shape != values_pd.shape:
        found = f"one of shape {tuple(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
        raise InputError(
            f"An edit's function was given a tensor of shape {tuple(values_pd.shape)}, and returned {found}."
        )
    return new.to(values_pd)
