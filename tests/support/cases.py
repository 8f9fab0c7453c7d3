"""Choosing which cases of a test CI has time for."""

import pytest


def usually(some, among):
    """All the cases. Those that are not in `some` run only in `make thorough`."""
    assert set(some) < set(among)
    return [pytest.param(each, marks=() if each in some else pytest.mark.thorough) for each in among]
