"""Tokens with the text around them."""

import numpy as np
import polars as pl

from ...store.runs import KEY, Run

BEFORE, AFTER = 12, 4


def in_context(run: Run, lines: pl.DataFrame) -> pl.DataFrame:
    """With the columns `before`, `token` and `after`. The run's tokens are read a piece at a time."""
    wanted, found = lines.select(KEY).unique(), []
    for piece in run.pieces("tokens"):
        own = piece.select(KEY).with_row_index("line").join(wanted, on=KEY)
        places, ids = own["line"].to_numpy().astype(int), piece["example_id"].to_numpy()
        texts = piece["token"].fill_null("")

        def text(
            offsets: range, places: np.ndarray = places, ids: np.ndarray = ids, texts: pl.Series = texts
        ) -> pl.Expr:
            near = [np.clip(places + each, 0, len(ids) - 1) for each in offsets]
            same = [
                (each - places == offset) & (ids[each] == ids[places])
                for each, offset in zip(near, offsets, strict=True)
            ]
            return pl.concat_str(
                texts[each].set(pl.Series(~kept), "") for each, kept in zip(near, same, strict=True)
            )

        spans = {"before": range(-BEFORE, 0), "token": range(1), "after": range(1, AFTER + 1)}
        found.append(own.select(*KEY, **{name: text(each) for name, each in spans.items()}))
    return lines.join(pl.concat(found), on=KEY, how="left", maintain_order="left")


def shortly(before: int = 30, after: int = 10) -> pl.Expr:
    """Those columns as one line of text, with the token in brackets."""
    start = pl.col("before").str.replace(rf"(?s)^.+(.{{{before}}})$", "…$1")
    text = pl.format(
        "{}[{}]{}", start, "token", pl.col("after").str.replace(rf"(?s)^(.{{{after}}}).+$", "$1…")
    )
    return text.str.replace_all(r"\s", " ")
