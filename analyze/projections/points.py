"""What PCA and UMAP share: the layers that they show, and the colours of their points."""

from typing import Annotated

import polars as pl

from ...schemas.options import Flag
from ...schemas.sites import Names, Numbers
from ...store.runs import Run

MAX_CATEGORIES = 20

Color = Annotated[str | None, Flag("Colour the points by this label.", "LABEL")]
PictureLayers = Annotated[Numbers | None, Flag("Layers. Default: the first, middle and last.", "RANGES")]


def pictured_layers(run: Run, layers: Numbers | None, heads: Names | None) -> list[int]:
    kept = run.choose_layers(layers)
    return sorted({kept[0], kept[len(kept) // 2], kept[-1]}) if layers is None and heads is None else kept


def colouring(index: pl.DataFrame, color: str | None) -> dict[str, pl.Series]:
    """Each sample's `label` as text; and its `amount`, if the label is a number with many values."""
    column = index[color] if color else pl.repeat(None, index.height, eager=True)
    is_quantity = column.dtype.is_numeric() and column.n_unique() > MAX_CATEGORIES
    amount = column if is_quantity else pl.repeat(None, index.height, eager=True)
    return {"label": column.cast(pl.String), "amount": amount.cast(pl.Float64)}
