"""Experiments that go back to the model: swaps, patching, ablation, steering, alignment and erasure."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .ablation.ablate import ablate
    from .alignment.align import align
    from .directions.contrast import direction
    from .directions.live import editing
    from .erasure.erase import erase
    from .own_edits import EditedOutputs, run_edits
    from .patching.patch import patch
    from .steering.steer import steer
    from .swaps.swap import swap
    from .texts.monitor import apply_probe

__all__ = [
    "EditedOutputs",
    "ablate",
    "align",
    "apply_probe",
    "direction",
    "editing",
    "erase",
    "patch",
    "run_edits",
    "steer",
    "swap",
]
__getattr__ = exports(
    __name__,
    {
        "ablation.ablate": ["ablate"],
        "alignment.align": ["align"],
        "directions.contrast": ["direction"],
        "directions.live": ["editing"],
        "erasure.erase": ["erase"],
        "own_edits": ["EditedOutputs", "run_edits"],
        "patching.patch": ["patch"],
        "steering.steer": ["steer"],
        "swaps.swap": ["swap"],
        "texts.monitor": ["apply_probe"],
    },
)
