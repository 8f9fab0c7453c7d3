"""Stores: Zarr arrays, runs, saved results, verifying, publishing and downloading."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .dataset import ActivationDataset
    from .exporter import export
    from .labels.api import label
    from .remote.pull import pull
    from .remote.push import push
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
    "label",
    "open_store",
    "pull",
    "push",
    "sql",
    "verify",
]
__getattr__ = exports(
    __name__,
    {
        "exporter": ["export"],
        "dataset": ["ActivationDataset"],
        "labels.api": ["label"],
        "remote.pull": ["pull"],
        "remote.push": ["push"],
        "runs": ["Activations", "Run"],
        "stores": ["Store", "info", "open_store", "sql"],
        "verification": ["verify"],
    },
)
