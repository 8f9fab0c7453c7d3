"""Stores: Zarr arrays, runs, saved results, verifying, publishing and downloading."""

from typing import TYPE_CHECKING

from ..schemas.lazy import exports

if TYPE_CHECKING:
    from .runs import Activations, Run
    from .stores import Store, info, open_store, sql
    from .verification import verify

__all__ = ["Activations", "Run", "Store", "info", "open_store", "sql", "verify"]
__getattr__ = exports(
    __name__,
    {
        "runs": ["Activations", "Run"],
        "stores": ["Store", "info", "open_store", "sql"],
        "verification": ["verify"],
    },
)
