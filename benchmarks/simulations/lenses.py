"""The lens, on a random model whose top tokens are mostly digits."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from midstream.analyze import lens, tune_lens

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


def first_tokens(folder: Path, trials: int, seed: int) -> Rates:
    """Values of one or two tokens. The long ones begin with 0 to 2, and go to the samples with those on top early.

    With no effect that is all, which an unmatched control would take for one. 15% of the planted values begin
    with the very token that is on top.
    """
    world, rates, n = World(folder, seed, 200, n_layers=3), Rates(), 300
    world.model.lm_head.weight[10:] = 0
    rng, count = world.rng, n * trials
    columns = {"prompt": world.random_prompts(count, 4), "trial": np.arange(count) // n}
    run = world.run(columns, at="last")
    early = run.readout(run.activations("resid_post", 0, at="last").values).argmax(1)
    long = early < 3
    firsts = {"none": np.where(long, rng.integers(3, size=count), rng.integers(3, 10, size=count))}
    firsts["planted"] = np.where((rng.random(count) < 0.15) & (early < 10), early, firsts["none"])
    labels = {
        name: [f"{first} 5" if is_long else str(first) for first, is_long in zip(each, long, strict=True)]
        for name, each in firsts.items()
    }
    run = world.run(columns | labels, at="last")
    with run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                options = {"sites": "resid_post", "layers": 0, "top_k": 1, "seed": trial}
                result = lens(run, target=name, match="first-token", where=f"trial = {trial}", **options)
                outcomes.append(result["lens_summary"]["p_value"][0] <= LEVEL)
                forget(result)
    return rates


def tuning(folder: Path, trials: int, seed: int) -> Rates:
    """The interval of the tuned lens's gain, from 100 texts of 6 tokens. Its truth is the gain on 1,000 others."""
    world, rates, site = World(folder, seed, 200, n_layers=3), Rates(), ("resid_post", 0)
    trial_of = np.arange(100 * (trials + 10)) // 100
    run = world.run({"prompt": world.random_prompts(len(trial_of), 6), "trial": trial_of})
    fresh, final = (
        run.activations(*each, where=f"trial >= {trials}").values for each in (site, ("resid_post", 2))
    )
    output = np.exp(log_softmax(run.readout(final), axis=1))
    with run.store.one_refresh():
        for trial in range(trials):
            result = tune_lens(
                run, where=f"trial = {trial}", sites=site[0], layers=site[1], steps=8, seed=trial
            )
            tuned, plain = (
                log_softmax(run.readout(each), axis=1) for each in (result.translate(fresh, *site), fresh)
            )
            truth = float((output * (tuned - plain)).sum(1).mean())
            rates.add_interval("gain", result.table.row(0, named=True), truth, "gain ci_low ci_high")
            forget(result)
    return rates


CELLS = {
    "lens, n = 60": partial(detection, 60, 1, False),
    "lens, n = 300": partial(detection, 300, 1, False),
    "lens, n = 300, a model that favours a few digits": partial(detection, 300, 1, True),
    "lens, n = 300, in groups of 6": partial(detection, 300, 6, False),
    "lens, n = 300, by first tokens": first_tokens,
    "a tuned lens's gain, 100 texts": tuning,
}
