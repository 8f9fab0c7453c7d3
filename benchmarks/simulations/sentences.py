"""A probe for the tags of words, in sentences of many lengths that often start alike."""

from pathlib import Path

import numpy as np

from midstream.analyze import probe

from .rates import LEVEL, Rates
from .worlds import World, forget

SENTENCES, FRESH, STARTS = 40, 2000, 5


def tags(folder: Path, trials: int, seed: int) -> Rates:
    """Half of a tag's noise is its sentence's. The planted tag also follows the word's embedding."""
    world, rates, count = World(folder, seed, 2000, n_layers=4), Rates(), SENTENCES * trials + FRESH
    rng, feature = world.rng, world.embeddings[:, 0].numpy()
    sentences = [
        np.append(rng.integers(STARTS), rng.integers(world.n_words, size=length))
        for length in rng.integers(2, 14, count)
    ]
    noise = [(rng.standard_normal() + rng.standard_normal(len(words))) / 2**0.5 for words in sentences]
    columns = {
        "words": [[f"w{word}" for word in words] for words in sentences],
        "none": [each.tolist() for each in noise],
        "planted": [
            (each + 0.4 * feature[words]).tolist() for each, words in zip(noise, sentences, strict=True)
        ],
        "trial": np.minimum(np.arange(count) // SENTENCES, trials),
    }
    run = world.run(columns)
    fresh = run.activations("resid_post", 0, at="word", where=f"trial = {trials} and position > 0")
    with run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                result = probe(run, target=name, at="word", where=f"trial = {trial}", seed=trial)
                outcomes.append(result.table["p_value"].min() <= LEVEL)
                actual = fresh.index[name].to_numpy()
                errors = actual - result.fitted("resid_post", 0)(fresh.values)
                row = result.table.filter(site="resid_post", layer=0).row(0, named=True)
                rates.add_interval(name, row, 1 - np.mean(errors**2) / actual.var())
                forget(result)
    return rates


CELLS = {"linear probe, the words of 40 sentences": tags}
