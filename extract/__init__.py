"""The only code that loads, trains or runs a model."""

from typing import TYPE_CHECKING

from ..schemas.lazy import exports

if TYPE_CHECKING:
    from .extraction import extract
    from .restoring import restore
    from .training import train

__all__ = ["extract", "restore", "train"]
__getattr__ = exports(__name__, {"extraction": ["extract"], "restoring": ["restore"], "training": ["train"]})
