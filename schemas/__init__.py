"""The vocabulary that every other folder shares. Nothing here reads or writes a file."""

from ..system.errors import DamageError, InputError, MidstreamError, ModelError, StoreError
from .edits import Edit
from .findings import Finding, Support
from .options import Label, Options
from .sites import SITES

__all__ = [
    "SITES",
    "DamageError",
    "Edit",
    "Finding",
    "InputError",
    "Label",
    "MidstreamError",
    "ModelError",
    "Options",
    "StoreError",
    "Support",
]
