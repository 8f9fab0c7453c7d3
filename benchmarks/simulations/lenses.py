"""The lens, on a random model whose top tokens are mostly digits."""

from functools import partial
from pathlib import Path

import numpy as np

from midstream.analyze import lens

from .rates import LEVEL, Rates, just_detectable
from .worlds import World, forget


def detection(n: int, size: int, skewed: bool, folder: Path, trials: int, seed: int) -> Rates:
    """With no effect, a label is a random digit; without groups, it is a third of the time the model's own output.

    Prompts of a group end alike, and have one label. A planted label is the top token after the first layer.
    If `skewed`, all prompts end alike, so the model favours a few digits; and no label is copied from its output.
    """
    world, rates, count = World(folder, seed, 200, n_layers=3), Rates(), n * trials
    world.model.lm_head.weight[:10] *= 2
    rng, group = world.rng, np.arange(count) // size
    words = rng.integers(world.n_words, size=(count, 4))
    words[:, 2:] = words[group * size, 2:]
    if skewed:
        words[:, -1], world.model.lm_head.weight[10:] = 0, 0
        world.embeddings[0] *= 2
    columns = {"prompt": world.prompts(words), "trial": np.arange(count) // n, "family": group}
    run = world.run(columns, at="last")
    tops = np.array(
        [run.readout(run.activations(*site, at="last").values).argmax(1) for site in run.manifest.sites]
    )
    hits, own = (tops[..., None] == np.arange(10)).any(0), tops[-1]
    random, chance, copied = (each[group] for each in (rng.integers(10, size=count), *rng.random((2, count))))
    early = tops[2][group * size]

    def label(share: float) -> np.ndarray:
        return np.where((chance < share) & (early < 10), early, random)

    def shares(labels: np.ndarray, lines: np.ndarray) -> np.ndarray:
        counted = labels != own[lines]
        return (hits[lines, labels] & counted).sum(-1) / np.maximum(counted.sum(-1), 1)

    draws = np.array([np.arange(n), *(rng.permutation(n // size)[group[:n]] * size for _ in range(199))])

    def plain_power(share: float) -> float:
        labels = label(share)
        found = [shares(labels[lines][draws], lines) for lines in np.arange(count).reshape(trials, n)]
        return float(np.mean([np.mean(each >= each[0]) <= LEVEL for each in found]))

    none = random if size > 1 or skewed else np.where((copied < 1 / 3) & (own < 10), own, random)
    labels = {"none": none, "planted": label(just_detectable(plain_power, 1))}
    run = world.run(columns | labels, at="last")
    with run.store.one_refresh():
        for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
            truth = float(shares(labels[name], np.arange(count)))
            for trial in range(trials):
                result = lens(run, target=name, where=f"trial = {trial}", group="family", top_k=1, seed=trial)
                row = result["lens_summary"].row(0, named=True)
                outcomes.append(row["p_value"] is not None and row["p_value"] <= LEVEL)
                rates.add_interval(name, row, truth, "share ci_low ci_high")
                forget(result)
    return rates


CELLS = {
    "lens, n = 60": partial(detection, 60, 1, False),
    "lens, n = 300": partial(detection, 300, 1, False),
    "lens, n = 300, a model that favours a few digits": partial(detection, 300, 1, True),
    "lens, n = 300, in groups of 6": partial(detection, 300, 6, False),
}
