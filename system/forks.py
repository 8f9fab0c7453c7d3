"""Polars' threads do not survive a fork, and a child that uses them waits for ever."""

import os

from .errors import MidstreamError

_reader: list[int] = []


def require_unforked() -> None:
    """Call it before reading a table. It refuses in a process that was forked from one that has."""
    if not _reader:
        _reader.append(os.getpid())
    if _reader[0] != os.getpid():
        raise MidstreamError(
            "This process was forked from one that had read a store, and reading tables here would hang. Give the "
            'DataLoader multiprocessing_context="spawn", or use ActivationDataset, which works in forked workers.'
        )
