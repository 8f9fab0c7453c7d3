"""Experiments that go back to the model: the partial embedding swap, patching and steering."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .own_edits import EditedOutputs, run_edits
    from .patching.patch import patch
    from .steering.steer import steer
    from .swaps.swap import swap

__all__ = ["EditedOutputs", "patch", "run_edits", "steer", "swap"]
__getattr__ = exports(
    __name__,
    {
        "own_edits": ["EditedOutputs", "run_edits"],
        "patching.patch": ["patch"],
        "steering.steer": ["steer"],
        "swaps.swap": ["swap"],
    },
)
