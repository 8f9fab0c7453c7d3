"""Stores: Zarr arrays, runs, saved results, verifying, publishing and downloading."""

from typing import TYPE_CHECKING

from ..schemas.lazy import exports

if TYPE_CHECKING:
    from .exporting import export
    from .loader import ActivationDataset
    from .pulling import pull
    from .pushing import push
    from .runs import Activations, Run
    from .stores import Store, info, open_store, sql
    from .verification import verify

__all__ = [
    "ActivationDataset",
    "Activations",
    "Run",
    "Store",
    "export",
    "info",
    "open_store",
    "pull",
    "push",
    "sql",
    "verify",
]
__getattr__ = exports(
    __name__,
    {
        "exporting": ["export"],
        "loader": ["ActivationDataset"],
        "pulling": ["pull"],
        "pushing": ["push"],
        "runs": ["Activations", "Run"],
        "stores": ["Store", "info", "open_store", "sql"],
        "verification": ["verify"],
    },
)
