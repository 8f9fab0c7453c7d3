"""An edit to a site, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ..system.errors import InputError, require_choice
from .sites import EDITABLE, from_the_end, require_site

OPERATIONS = ("set", "add", "swap", "project")
ONWARD = 2**62
"""`range(start, ONWARD)` is every position from `start`, however many are generated."""


@dataclass(frozen=True, kw_only=True)
class Edit:
    """Change one site at some positions.

    `set` and `add` take `values`: one vector, or one for each position. `project` removes the direction
    `values`. `swap` exchanges two positions. With `dimensions`, only those change.

    A `function` takes the place of an operation. It is given one sequence's tensor (positions, width), and
    returns its replacement, or None to go on with that tensor.
    """

    site: str
    layer: int
    at: Sequence[int | str] | int | str
    """Positions (negative ones count from the prompt's end), marks, `prompt`, `generated` or `all`."""
    operation: str | None = None
    values: Any = None
    dimensions: Sequence[int] | None = None
    function: Callable[[Any], Any] | None = None

    @property
    def positions(self) -> list[int]:
        """`at`, once the edit has been placed."""
        return cast(list[int], self.at)

    @property
    def places(self) -> list[Any]:
        import numpy as np

        return self.at.split(",") if isinstance(self.at, str) else list(np.ravel(np.array(self.at, object)))

    def counted_from_0(self, n_layers: int) -> "Edit":
        return replace(self, layer=from_the_end(self.layer, n_layers))

    def while_generating(
        self, marks: Mapping[str, Sequence[int]], length: int, n_layers: int, width: int
    ) -> list["Edit"]:
        """This edit, placed: its part in a prompt of `length`, and its part in all that follows."""
        parts, own = [], [each for each in self.places if each != "generated" or each in marks]
        if own:
            parts.append(replace(self, at=own).placed(marks, length, n_layers, width))
        if len(own) < len(self.places) or "all" in own:
            one = replace(self, at=0).placed(marks, 1, n_layers, width)
            parts.append(replace(one, at=range(length, ONWARD)))
        return parts

    def placed(self, marks: Mapping[str, Sequence[int]], length: int, n_layers: int, width: int) -> "Edit":
        """This edit, checked, with `at` as positions in one example. `width` is its site's."""
        import numpy as np

        require_site(self.site, EDITABLE)
        if self.function is None:
            require_choice("operation", self.operation, OPERATIONS)
        elif not callable(self.function) or self.operation is not None or self.values is not None:
            raise InputError(
                "An edit with a function needs one that can be called, and no operation or values."
            )
        if not 0 <= self.layer < n_layers:
            raise InputError(f"There is no layer {self.layer}. Choose from layers 0-{n_layers - 1}.")
        positions: list[int] = []
        marks = {**marks, "all": range(length), "prompt": marks.get("prompt", range(length))}
        for place in self.places:
            if isinstance(place, str):
                require_choice("mark of this example", place, marks)
                positions += marks[place]
            elif -length <= place < length:
                positions.append(int(place) % length)
            else:
                raise InputError(f"There is no position {place} in an example of {length} tokens.")
        if len(set(positions)) < len(positions) or (self.operation == "swap" and len(positions) != 2):
            raise InputError(f"An edit needs different positions, and a swap two of them, not {positions}.")
        if self.dimensions is not None and not all(0 <= each < width for each in self.dimensions):
            raise InputError(f"Dimensions run from 0 to {width - 1}.")
        if self.operation == "swap" or self.function:
            return replace(self, at=positions)
        values = np.asarray(self.values, np.float32)
        if values.shape not in ((width,), (len(positions), width)):
            raise InputError(
                f"{self.site} has width {width}, so an edit cannot use values of shape {values.shape}."
            )
        if not np.isfinite(values).all():
            raise InputError("An edit's values must be finite.")
        used = values if self.dimensions is None else values[..., list(self.dimensions)]
        if self.operation == "project" and not used.any(-1).all():
            raise InputError("A direction to project out cannot be zero.")
        return replace(self, at=positions, values=values)
