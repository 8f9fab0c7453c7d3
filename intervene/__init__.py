"""Experiments that go back to the model: the partial embedding swap, patching and steering."""

from typing import TYPE_CHECKING

from ..schemas.lazy import exports

if TYPE_CHECKING:
    from .editing import EditedOutputs, run_edits
    from .patching import patch
    from .steering import steer
    from .swapping import swap

__all__ = ["EditedOutputs", "patch", "run_edits", "steer", "swap"]
__getattr__ = exports(
    __name__,
    {
        "editing": ["EditedOutputs", "run_edits"],
        "patching": ["patch"],
        "steering": ["steer"],
        "swapping": ["swap"],
    },
)
