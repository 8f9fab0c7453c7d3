"""Values as a model computed them, in float32."""

import numpy as np


def widen(values: np.ndarray, out: np.ndarray) -> None:
    """Copy into float32, exactly. NumPy has no bfloat16, so uint16 stands for its bits."""
    if values.dtype == np.uint16:
        np.left_shift(values, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = values


def as_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.float32:
        return values
    out = np.empty(values.shape, np.float32)
    widen(values, out)
    return out
