"""When `attn_out` or `mlp_out`, as the difference of two 16-bit states of the stream, is too far off to use."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..schemas.sites import SITES, Site
from ..system.errors import InputError

UNIT = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
"""The most that rounding moves a value, as a share of it."""
TYPICAL = 0.42
"""The root mean square of that move, in units."""
TOLERATED = 0.1
"""As a share of the vector's length."""


def is_ruined(after_length: Any, after_largest: Any, added_length: Any, dtype: str) -> Any:
    """For arrays or tensors. A few huge dimensions do not average out, so the largest counts by its worst case."""
    allowed = TOLERATED / UNIT[dtype] * added_length
    return (TYPICAL * after_length > allowed) | (after_largest > allowed)


def ruined_rows(after_nd: np.ndarray, added_nd: np.ndarray, dtype: str) -> np.ndarray:
    after, added = (np.linalg.norm(each, axis=1) for each in (after_nd, added_nd))
    return is_ruined(after, np.abs(after_nd).max(1), added, dtype)


def named(sites: Iterable[Site]) -> list[str]:
    return sorted({site.name for site in sites}, key=SITES.index)


class Ruined(InputError):
    """An analysis that meets it starts again, on a run that leaves such samples out."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self.sites = set(sites)
        names = named(self.sites)
        super().__init__(
            f"This run has {' and '.join(names)} only as a difference of 16-bit streams, and rounding has ruined "
            f"some of these values. Extract it again with --overwrite, or with --sites {','.join(names)}."
        )
