"""Ranking an autoencoder's features by a label, and ablating one."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from scipy.stats import mannwhitneyu, spearmanr

from midstream.analyze import features
from midstream.intervene import ablate
from midstream.schemas import InputError

from .rates import LEVEL, Rates, just_detectable
from .worlds import World, forget

WIDTH, FRESH = 64, 6000


def saved(folder: Path, encoder: np.ndarray, decoder: np.ndarray, bias: float, hook: str) -> Path:
    """As SAELens writes a ReLU autoencoder."""
    tensors = {
        "W_enc": encoder,
        "W_dec": decoder,
        "b_enc": np.full(len(decoder), bias),
        "b_dec": np.zeros(len(encoder)),
    }
    (folder := folder / "sae").mkdir(exist_ok=True)
    save_file(
        {name: np.ascontiguousarray(each, np.float32) for name, each in tensors.items()},
        folder / "sae_weights.safetensors",
    )
    (folder / "cfg.json").write_text(json.dumps({"architecture": "standard", "hook_name": hook}))
    return folder


def ranking(classes: bool, n: int, size: int, folder: Path, trials: int, seed: int) -> Rates:
    """The features are an embedding's own dimensions, and fire on 3% to 50% of the samples.

    The label follows the first as far as a rank test of half the samples can just find, among all the features.
    """
    total, rates = trials * n + FRESH, Rates()
    world, group = World(folder, seed, total, 1, WIDTH), np.arange(total) // size
    own, shared = world.rng.standard_normal((2, total, WIDTH + 1))
    mixed, trial = (own + shared[group]) / 2**0.5, np.minimum(np.arange(total) // n, trials)
    values, noise = np.maximum(mixed[:, 1:] - np.resize([0.5, 0, 1, 1.9], WIDTH), 0), mixed[:, 0]
    world.embeddings[:] = torch.from_numpy(values)

    def label(effect: float) -> np.ndarray:
        return (
            (score := effect * values[:, 0] + noise) > np.median(score)
            if classes
            else effect * values[:, 0] + noise
        )

    def power(effect: float) -> float:
        halves = [each[: trials * n].reshape(-1, n // 2) for each in (values[:, 0], label(effect))]
        return float(
            np.mean([spearmanr(*pair).pvalue <= LEVEL / WIDTH for pair in zip(*halves, strict=True)])
        )

    labels = {"none": label(0), "planted": label(just_detectable(power, 8))}
    columns = {"prompt": world.prompts(np.arange(total)[:, None]), "trial": trial, "family": group}
    run = world.run(columns | labels, sites="resid_pre")
    with run.store.one_refresh():
        features(run, sae=saved(folder, np.eye(WIDTH), np.eye(WIDTH), 0, "blocks.0.hook_resid_pre"))
        for number in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                result = features(run, target=name, where=f"trial = {number}", group="family", seed=number)
                found = result.finding.passed and result.table["feature"][0] == 0
                outcomes.append(found if name == "planted" else result.table["p_value"].min() <= LEVEL)
                for row in result.table[[0, 9]].to_dicts():
                    x, y = values[trial == trials, row["feature"]], labels[name][trial == trials]
                    side = y == (row["goes_with"] == "True")
                    truth = (
                        mannwhitneyu(x[side], x[~side]).statistic / side.sum() / (~side).sum()
                        if classes
                        else spearmanr(x, y).statistic
                    )
                    rates.add_interval(f"rank {row['rank']}, {name}", row, truth)
                forget(result)
    return rates


def ablation(folder: Path, trials: int, seed: int, count: int = 400, width: int = 32) -> Rates:
    """Features of very different sizes, in random directions. The planted ones write toward the answer."""
    world, rates = World(folder, seed, 40, 1, width), Rates()
    rng, unembedding = world.rng, world.model.lm_head.weight.numpy()
    run = world.run({"prompt": world.random_prompts(60, 3), "answer": [1] * 60, "wrong": [2] * 60})
    with run.store.one_refresh():
        for trial in range(trials):
            if trial % 20 == 0:
                encoder, decoder = rng.standard_normal((width, count)), rng.standard_normal((count, width))
                decoder[0] = unembedding[1] - unembedding[2]
                decoder *= (
                    np.exp(rng.standard_normal((count, 1)))
                    / np.linalg.norm(decoder, axis=1, keepdims=True)
                    / 50
                )
                features(
                    run,
                    sae=saved(folder, encoder, decoder, 0, "blocks.0.hook_resid_post"),
                    min_explained=-np.inf,
                    center=False,
                )
            for feature, outcomes in ((rng.integers(1, count), rates.alarms), (0, rates.finds)):
                options = {
                    "answer": "answer",
                    "against": "wrong",
                    "at": "last",
                    "sample": 10,
                    "group": "example_id",
                }
                with suppress(InputError):  # it fires in none of the prompts
                    outcomes.append(
                        bool(
                            (
                                result := ablate(
                                    run, features=feature, seed=trial, model=world.loaded, **options
                                )
                            ).finding.passed
                        )
                    )
                    forget(result)
    return rates


CELLS = {
    "ranking 64 features by two classes, n = 200": partial(ranking, True, 200, 1),
    "ranking 64 features by a number, n = 240, in groups of 4": partial(ranking, False, 240, 4),
    "ablating a feature": ablation,
}
