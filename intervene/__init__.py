"""Experiments that go back to the model: swaps, patching, ablation, steering, alignment and erasure."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
