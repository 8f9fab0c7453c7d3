"""The data of the regression task: sequences x₁, y₁, …, x₆₅, y₆₅ with y = w·x."""

import numpy as np

from ..system.errors import require_choice

PAIRS = 65
SPLITS = {"train": range(4000), "test": range(4000, 5000), "ood": range(5000, 6000)}
"""Each split's example ids."""


def sequences(split: str, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The slopes (n,) and the interleaved sequences (n, 130) of a split, in float32.

    x and w are uniform in [-0.75, 0.75]. In the split `ood` their magnitudes are uniform in [0.75, 1].
    """
    require_choice("split", split, SPLITS)
    draws = np.random.default_rng(seed).uniform(-1, 1, (SPLITS["ood"].stop, 1 + PAIRS))[SPLITS[split]]
    values = (np.sign(draws) * 0.75 + draws / 4 if split == "ood" else draws * 0.75).astype(np.float32)
    w, x = values[:, 0], values[:, 1:]
    return w, np.stack([x, w[:, None] * x], axis=-1).reshape(len(w), -1)
