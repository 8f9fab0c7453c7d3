"""Whether contrast pairs have a direction in common."""

from pathlib import Path

import numpy as np
import torch

from midstream.intervene import direction

from .rates import LEVEL, Rates
from .worlds import World, forget

PAIRS, LENGTH = 20, 3


def contrast(folder: Path, trials: int, seed: int) -> Rates:
    """Both sides are random words. To plant a direction, one side ends in a word whose embedding is shifted."""
    world, rates = World(folder, seed, 2000, n_layers=8), Rates()
    half = world.n_words // 2
    world.embeddings[half:] += 2 * torch.nn.functional.normalize(torch.randn(16), dim=0)
    count = 2 * PAIRS * trials
    words = world.rng.integers(half, size=(2 * count, LENGTH))
    words[count + 1 :: 2, -1] += half
    lines = np.arange(2 * count)
    run = world.run({"prompt": world.prompts(words), "side": lines % 2, "pair": lines // 2}, at="last")
    with run.store.one_refresh():
        for number in range(2 * trials):
            where = f"pair // {PAIRS} = {number}"
            result = direction(run, target="side", group="pair", where=where, seed=number)
            (rates.alarms if number < trials else rates.finds).append(result.table["p_value"].min() <= LEVEL)
            forget(result)
    return rates


CELLS = {"a direction, from 20 pairs at 8 layers": contrast}
