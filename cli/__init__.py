"""The commands `midstream` and `extract`."""

from .app import extract_main, main

__all__ = ["extract_main", "main"]
