"""Examples beside their donors."""

from dataclasses import dataclass

import numpy as np
import polars as pl


@dataclass(frozen=True)
class Pairs:
    """Pairs are numbered from 0, in the order of their examples."""

    own: np.ndarray
    donor: np.ndarray
    """Both are example ids."""
    group: np.ndarray
    expected: pl.DataFrame
    """For each `pair` and each `position` at which the model answers, what each outcome would look like."""

    def __len__(self) -> int:
        return len(self.own)

    def samples(self, index: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The lines of an index for each `_pair`, and in line with them the donor's."""
        own, donors = (
            pl.DataFrame({"example_id": ids})
            .with_row_index("_pair")
            .join(index, on="example_id", maintain_order="left_right")
            for ids in (self.own, self.donor)
        )
        return own, donors

    def first(self, count: int) -> "Pairs":
        expected = self.expected.filter(pl.col("pair") < count)
        return Pairs(self.own[:count], self.donor[:count], self.group[:count], expected)
