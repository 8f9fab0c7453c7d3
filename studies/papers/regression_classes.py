"""The rule that classes each model of the regression study."""

import numpy as np
import polars as pl

NEW_W = 0.5
ZERO_MSE = (0.75**2 / 3) ** 2
"""The error of always predicting zero."""
CLASSES = ["succeeds", "partial", "partial, sign lost", "fails", "edit destructive"]
RULE = (
    "Progress is the share by which the edit cuts the median distance of ŵ from 0.5. A model whose error is over "
    "half that of predicting zero fails. Otherwise the edit is destructive if writing the true w takes the error "
    "over halfway to that of predicting zero. Otherwise it succeeds with progress of 0.8; is partial with the sign "
    "lost if |ŵ| makes progress of 0.5 while a quarter of ŵ stay negative; is partial with progress of 0.25; or fails."
)


def progress(before: np.ndarray | pl.Series, after: np.ndarray | pl.Series) -> float:
    return float(1 - np.median(np.abs(after - NEW_W)) / np.median(np.abs(before - NEW_W)))


def classify(slopes: pl.DataFrame, mse: float, true_w_mse: float | None) -> str:
    """`RULE`, given each sequence's slope before and after the edit."""
    before, after = slopes["w_before"].to_numpy(), slopes["w_after"].to_numpy()

    if mse > ZERO_MSE / 2:
        return "fails"
    if true_w_mse is not None and true_w_mse > (mse + ZERO_MSE) / 2:
        return "edit destructive"
    if progress(before, after) >= 0.8:
        return "succeeds"
    if progress(np.abs(before), np.abs(after)) >= 0.5 and np.mean(after < 0) >= 0.25:
        return "partial, sign lost"
    return "partial" if progress(before, after) >= 0.25 else "fails"
