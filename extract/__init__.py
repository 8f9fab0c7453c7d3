"""The only code that loads, trains or runs a model."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .api import extract
    from .engine.loaded_model import LoadedModel, load_model
    from .rescoring import rescore
    from .restore_readout import restore
    from .toys.grid import train

__all__ = ["LoadedModel", "extract", "load_model", "rescore", "restore", "train"]
__getattr__ = exports(
    __name__,
    {
        "api": ["extract"],
        "engine.loaded_model": ["LoadedModel", "load_model"],
        "rescoring": ["rescore"],
        "restore_readout": ["restore"],
        "toys.grid": ["train"],
    },
)
