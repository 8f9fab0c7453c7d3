"""When `attn_out` or `mlp_out`, as the difference of two 16-bit states of the stream, is too far off to use."""

from collections.abc import Iterable
from dataclasses import dataclass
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


@dataclass
class Spared:
    """The sites at which a run leaves ruined samples out, and the most that it has left out of one choice."""

    sites: frozenset[Site] = frozenset()
    left_out: int = 0
    among: int = 0

    def count(self, sound: np.ndarray, further: bool) -> None:
        if further:
            self.left_out, self.among = self.left_out + int((~sound).sum()), self.among + len(sound)
        elif not sound.any():
            raise Ruined(self.sites)
        elif (~sound).sum() > self.left_out:
            self.left_out, self.among = int((~sound).sum()), len(sound)

    def cautions(self, names: list[str], dtype: str) -> list[str]:
        """For a reader of the sites of these names, which the run has as differences."""
        if dtype not in UNIT or not names:
            return []
        rounded = (
            f"The run has {' and '.join(names)} as a difference of {dtype} streams, which can be up to about "
            f"{TOLERATED:.0%} off. For exact values, extract with --sites {','.join(names)}."
        )
        counted = (
            f"{self.left_out:,} of {self.among:,} samples are left out, since rounding would take them further off "
            "than that. There the stream is far larger than what is added, as at the first token."
        )
        return [rounded, counted] if self.left_out else [rounded]
