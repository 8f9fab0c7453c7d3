"""Probes with no --group, of prompts that share their wording: in sets of near-duplicates, or all in one template."""

from functools import partial
from pathlib import Path

import numpy as np

from midstream.analyze import probe

from .rates import LEVEL, Rates
from .worlds import World, forget

WORDS, LENGTH, PROMPTS = 3000, 12, 160


def cell(copies: int, folder: Path, trials: int, seed: int) -> Rates:
    """A set's prompts differ in one word, and have one label. With no copies, all but three words are a template's."""
    world, rates, count = World(folder, seed, WORDS, 2), Rates(), trials * PROMPTS // copies
    words = world.rng.integers(WORDS, size=(count, LENGTH))
    if copies == 1:
        words[:, :-3] = words[0, :-3]
    signal = world.embeddings[words[:, -1]].numpy() @ world.rng.standard_normal(16)
    noise = world.rng.standard_normal(count)
    labels = {"none": noise > 0, "planted": (1 if copies == 1 else 3) * signal / signal.std() + noise > 0}
    words = np.repeat(words, copies, 0)
    if copies > 1:
        words[np.arange(len(words)), world.rng.integers(LENGTH - 1, size=len(words))] = world.rng.integers(
            WORDS, size=len(words)
        )
    columns = {"prompt": world.prompts(words), "trial": np.arange(len(words)) // PROMPTS}
    run = world.run(columns | {name: np.repeat(each, copies) for name, each in labels.items()}, at="last")
    with run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                result = probe(run, target=name, where=f"trial = {trial}", seed=trial)
                outcomes.append(result.table["p_value"].min() <= LEVEL)
                forget(result)
    return rates


CELLS = {
    "logistic probe, 40 sets of 4 near-duplicates": partial(cell, 4),
    "logistic probe, 160 prompts in one template": partial(cell, 1),
}
