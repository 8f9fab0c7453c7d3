"""Stores: Zarr arrays, runs, saved results, verifying, publishing and downloading."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
