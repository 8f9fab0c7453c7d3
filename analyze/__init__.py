"""Analyses that need no model: the lenses, probes and their transfer, PCA, UMAP, attribution and attention."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
