"""The only code that loads, trains or runs a model."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .api import extract
    from .restore_readout import restore
    from .toys.grid import train

__all__ = ["extract", "restore", "train"]
__getattr__ = exports(__name__, {"api": ["extract"], "restore_readout": ["restore"], "toys.grid": ["train"]})
