"""Values as a model computed them, in float32."""

import numpy as np

HELD_AS = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}
"""NumPy has no bfloat16, so uint16 stands for its bits."""
BFLOAT16_NAN = 0x7FC0
INFINITY_BITS = {"float32": 0x7F80_0000, "float16": 0x7C00, "uint16": 0x7F80}


def is_finite(values: np.ndarray) -> bool:
    """From the largest bit patterns of each sign, which is far quicker than a test of each value."""
    size, infinity = values.itemsize, INFINITY_BITS[values.dtype.name]
    positive, negative = values.view(f"i{size}").max(initial=0), values.view(f"u{size}").max(initial=0)
    return bool(positive < infinity and negative < infinity + 2 ** (8 * size - 1))


def as_float32(values: np.ndarray) -> np.ndarray:
    """Exactly, and with no copy if it is float32 already."""
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)
