"""The few rows and columns of a result that matter, as the terminal, a notebook and the report show them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from .samples import by_column
from .sentences import figure

INTERVAL, CHOSEN = "95% interval", "_chosen"
LONGEST_CELL, MOST_COLUMNS = 300, 8


class Cells(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    values: list[float | None]
    """For the bars; empty if there are none."""


@dataclass(frozen=True)
class Overview:
    title: str
    """What the numbers are."""
    rows: pl.DataFrame
    """Under the names that the chart uses. `ci_low` and `ci_high` make one column, and `_chosen` is never left out.

    With no such column, the highest and the lowest `value` are kept.
    """
    value: str | None = None
    """The column to draw as bars."""
    form: str = ".2f"
    ranked: bool = True
    """Whether the first rows matter most. If not, too many rows are thinned evenly."""
    whole: float = 1
    """The value of a full bar, unless one is larger."""

    def cells(self, most: int) -> Cells:
        """At most `most` rows, as text. What is the same in all rows is said once, in the title."""
        rows, count = self._some(most), self.rows.height
        columns = {name: each for name, each in self._texts(rows).items() if any(each)}
        same = [
            name
            for name in columns
            if count > 3 and name in rows.columns and name != self.value and self.rows[name].n_unique() == 1
        ]
        same = same if len(same) < len(columns) else []
        title = self.title
        if rows.height < count:
            title += f" ({'the first ' * self.ranked}{rows.height} of {count:,} rows)"
        if same:
            title += ". In every row: " + "; ".join(f"{name} {columns.pop(name)[0]}" for name in same)
        return Cells(
            f"{title.removeprefix('. ')}." if title else "",
            list(columns),
            list(map(list, zip(*columns.values(), strict=True))),
            [name == INTERVAL or rows[name].dtype.is_numeric() for name in columns],
            rows[self.value].fill_nan(None).to_list() if self.value else [],
        )

    def _some(self, most: int) -> pl.DataFrame:
        if self.ranked or self.rows.height <= most:
            return self.rows.head(most)
        kept = pl.col(CHOSEN).fill_null(False) if CHOSEN in self.rows.columns else pl.lit(False)
        if self.value and CHOSEN not in self.rows.columns:
            kept = pl.int_range(pl.len()).is_in(
                [self.rows[self.value].arg_min(), self.rows[self.value].arg_max()]
            )
        # A layer, or a slice, is shown with all its rows or not at all, unless it has too many.
        units = self.rows.get_column("layer", default=self.rows.to_series()).rle_id().to_numpy()
        units = units if 3 * np.bincount(units).max() <= most else np.arange(len(units))
        for step in range(2, len(units) + 1):
            if (some := self.rows.filter(kept | pl.Series((units[-1] - units) % step == 0))).height <= most:
                return some
        return self.rows.tail(most)

    def _texts(self, rows: pl.DataFrame) -> dict[str, list[str]]:
        texts = {}
        for name in rows.columns:
            if name == "ci_low" and "ci_high" in rows.columns:
                ends = rows["ci_low", "ci_high"].rows()
                texts[INTERVAL] = [
                    "" if None in each else " to ".join(map(self._text, each)) for each in ends
                ]
            elif name != CHOSEN and not (name == "ci_high" and "ci_low" in rows.columns):
                texts[name] = list(map(self._text, rows[name].to_list()))
        return texts

    def _text(self, value: Any) -> str:
        if isinstance(value, float):
            return figure(value, self.form)
        text = (
            "" if value is None else f"{value:,}" if type(value) is int and abs(value) > 9999 else str(value)
        )
        return text if len(text) <= LONGEST_CELL else text[:LONGEST_CELL] + "…"


def renamed(table: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    """Those of these columns that the table has. The interval follows the first column that is a float."""
    kept = [name for name in names if name in table.columns]
    if "ci_low" in table.columns:
        first = next((place for place, name in enumerate(kept) if table[name].dtype.is_float()), len(kept))
        kept[first + 1 : first + 1] = ["ci_low", "ci_high"]
    return table.select(*(pl.col(name).alias(names.get(name, name)) for name in kept), pl.col(f"^{CHOSEN}$"))


def sliced(table: pl.DataFrame, by: str | None) -> tuple[pl.DataFrame, dict[str, str]]:
    """With the label `by` in a column that clashes with none of ours; and that column's name, for `renamed`."""
    if not by:
        return table, {}
    return table.with_columns(_slice=pl.col(by_column(by)).cast(pl.String)), {"_slice": f"by {by}"}


def by_site(
    title: str, table: pl.DataFrame, names: Mapping[str, str], form: str = ".2f", chosen: Any = None
) -> Overview:
    """A row for each site, with the first of `names` as bars. Heads are many, so the highest come first.

    `chosen` is the row of the site that the finding names.
    """
    value = next(iter(names))
    if heads := any(each in table.columns and table[each].count() for each in ("head", "neuron")):
        table = table.sort(value, descending=True, nulls_last=True, maintain_order=True)
    elif chosen:
        table = table.with_columns(
            ((pl.col("site") == chosen["site"]) & (pl.col("layer") == chosen["layer"])).alias(CHOSEN)
        )
    keys = {name: name for name in ("run", "rank", "layer", "head", "neuron", "site")}
    keys |= {"pool": "pool"} if chosen and chosen.get("pool") else {}
    if "run" in table.columns and table["run"].n_unique() == 1:
        del keys["run"]
    return Overview(title, renamed(table, keys | dict(names)), names[value], form, ranked=heads)


def form_for(values: pl.Series) -> str:
    """Two decimals, unless they would hide the largest value."""
    return ".2f" if max(map(abs, values.drop_nulls()), default=1) >= 0.1 else ".2g"
