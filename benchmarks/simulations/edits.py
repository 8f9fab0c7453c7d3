"""Steering, erasure, patching and the swap, on small random models."""

from pathlib import Path

import numpy as np
import torch
from scipy.special import log_softmax

from midstream.intervene import erase, patch, steer, swap

from .rates import LEVEL, Rates, just_detectable
from .worlds import DIGITS, World, forget

EXAMPLES, STEERED, WATCHED = 200, 10, 7


class Steering:
    """The edit is to the last site, so the readout alone gives its effect."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.world = World(folder, seed, 200, n_layers=2, width=32)
        self.columns = {"prompt": self.world.random_prompts(EXAMPLES, 2)}
        self.run = self.world.run(self.columns, choices="3,7")
        self.values = self.run.activations("resid_post", 1, at="last").values

    def logprobs(self, values: np.ndarray) -> np.ndarray:
        logits = self.run.readout(values.reshape(-1, values.shape[-1]).astype(np.float32))
        return log_softmax(logits, axis=1)[:, WATCHED].reshape(values.shape[:-1])

    def steer(self, **options: object) -> dict[str, float]:
        result = steer(
            self.run, layer=1, strengths="1", watch=str(WATCHED), model=self.world.loaded, **options
        )
        row = result.table.row(0, named=True)
        forget(result)
        return row


def steering_by_a_label(folder: Path, trials: int, seed: int) -> Rates:
    """The plain test takes its directions from permuted labels."""
    study, rates = Steering(folder, seed), Rates()
    rng, steered, others = study.world.rng, study.values[:STEERED], study.values[STEERED:]
    signal, noise = study.logprobs(study.values), rng.standard_normal((trials, EXAMPLES))
    signal, before = (signal - np.median(signal)) / signal.std(), study.logprobs(steered).mean()
    draws = np.array([np.arange(len(others)), *(rng.permutation(len(others)) for _ in range(99))])

    def plain_power(size: float) -> float:
        found = []
        for labels in size * signal + noise > 0:
            has = labels[STEERED:][draws]
            gaps = has @ others / has[0].sum() - ~has @ others / (~has[0]).sum()
            gaps *= np.linalg.norm(gaps[0]) / np.linalg.norm(gaps, axis=1, keepdims=True)
            sizes = np.abs(study.logprobs(steered + gaps[:, None]).mean(1) - before)
            found.append(np.mean(sizes >= sizes[0]) <= LEVEL)
        return float(np.mean(found))

    planted = just_detectable(plain_power, 4) * signal + noise > 0
    labels = {f"none{t}": each for t, each in enumerate(noise > 0)} | {
        f"planted{t}": each for t, each in enumerate(planted)
    }
    study.run = study.world.run(study.columns | labels, choices="3,7")
    with study.run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                row = study.steer(direction=f"{name}{trial}", example=f"0-{STEERED - 1}", seed=trial)
                outcomes.append(row["p_value"] <= LEVEL)
    return rates


def steering_by_a_vector(folder: Path, trials: int, seed: int) -> Rates:
    study, rates = Steering(folder, seed), Rates()
    with study.run.store.one_refresh():
        for trial in range(trials):
            vector = study.world.rng.standard_normal(32) * study.values.std() / 2
            row = study.steer(direction=vector, sample=STEERED, seed=trial)
            rates.alarms.append(row["p_value"] <= LEVEL)
            truth = (study.logprobs(study.values + vector) - study.logprobs(study.values)).mean()
            rates.add_interval("effect", row, truth, "effect ci_low ci_high")
    return rates


def steering_in_groups(folder: Path, trials: int, seed: int) -> Rates:
    """A group's prompts end in one word, which decides most of an edit's effect. Each trial steers ten groups."""
    study, rates = Steering(folder, seed), Rates()
    rng, groups = study.world.rng, np.repeat(np.arange(200), 5)
    words = np.stack([rng.integers(200, size=len(groups)), groups], 1)
    study.run = study.world.run({"prompt": study.world.prompts(words), "word": groups}, choices="3,7")
    values = study.run.activations("resid_post", 1, at="last").values
    with study.run.store.one_refresh():
        for trial in range(trials):
            vector = rng.standard_normal(32) * values.std() / 2
            chosen = f"word in {tuple(rng.choice(200, 10, replace=False).tolist())}"
            row = study.steer(direction=vector, where=chosen, group="word", controls=1, seed=trial)
            truth = (study.logprobs(values + vector) - study.logprobs(values)).mean()
            rates.add_interval("effect", row, truth, "effect ci_low ci_high")
    return rates


def erasure(folder: Path, trials: int, seed: int) -> Rates:
    """Each prompt's answer is the digit that the model favours. The planted label is how far it favours 7 over 3."""
    study, rates = Steering(folder, seed), Rates()
    logits = study.run.readout(study.values)
    leaning, noise = logits[:, 7] - logits[:, 3], study.world.rng.standard_normal((trials, EXAMPLES))
    labels = {f"none{t}": each for t, each in enumerate(noise)}
    labels |= {f"planted{t}": leaning / leaning.std() + each / 2 for t, each in enumerate(noise)}
    columns = study.columns | labels | {"answer": np.where(leaning > 0, 7, 3)}
    run = study.world.run(columns, choices="3,7", answer_column="answer")
    with run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                result = erase(
                    run,
                    target=f"{name}{trial}",
                    layers=1,
                    controls=19,
                    sample=20,
                    seed=trial,
                    model=study.world.loaded,
                )
                outcomes.append(result.table["p_value"][0] <= LEVEL)
                forget(result)
    return rates


def patching(folder: Path, trials: int, seed: int) -> Rates:
    """A pair's answers are 3 and 7. The model tells them apart only weakly, and in some pairs wrongly."""
    world, rates, count = World(folder, seed, 200, n_layers=2), Rates(), 4000
    words = world.rng.integers(world.n_words, size=(count, 3))
    ids = world.ids(words)

    def leaning(ids: torch.Tensor) -> np.ndarray:
        logits = world.model(ids).logits[:, -1]
        return (logits[:, 7] - logits[:, 3]).numpy()

    own = leaning(ids)
    order = np.argsort(own + own.std() * world.rng.standard_normal(count))
    targets, sources = world.rng.permutation(order[: count // 2]), order[count // 2 :]
    partner = np.full(count, -1)
    partner[targets] = sources
    columns = {"prompt": world.prompts(words), "digit": np.where(partner < 0, 7, 3)}
    run = world.run(columns | {"partner": [int(each) if each >= 0 else None for each in partner]})
    truths = []
    for position in range(3):  # at the first site, a patch is the source's token in the target's prompt
        mixed = ids[targets].clone()
        mixed[:, position] = ids[sources, position]
        truths.append((leaning(mixed) - own[targets]).mean() / (own[sources] - own[targets]).mean())
    options = {
        "pairs": "partner",
        "answer": "digit",
        "sites": "resid_pre",
        "layers": 0,
        "model": world.loaded,
    }
    with run.store.one_refresh():
        for trial in range(trials):
            result = patch(run, sample=20, seed=trial, **options)
            for row, truth in zip(result.table.to_dicts(), truths, strict=True):
                rates.add_interval(row["place"], row, truth, "effect ci_low ci_high")
            forget(result)
    return rates


def swapping(folder: Path, trials: int, seed: int) -> Rates:
    """Three prompts a trial. With no effect, the target is any digit.

    Planted, words differ in 3 of the 32 dimensions, and the target is the answer with the two words exchanged.
    """
    rates = Rates()
    for planted, outcomes in ((False, rates.alarms), (True, rates.finds)):
        world = World(folder, seed, 200, n_layers=1, width=32)
        if planted:
            world.embeddings[:, 3:] = world.embeddings[0, 3:] / 3
        words = world.rng.integers(world.n_words, size=(40 * trials, 2))
        ids = world.ids(words)
        said, goals = (world.model(each).logits[:, -1, :10].argmax(1).numpy() for each in (ids, ids.flip(1)))
        if not planted:
            goals = np.array(
                [world.rng.choice(np.setdiff1d(range(10), pair)) for pair in zip(said, goals, strict=True)]
            )
        kept = np.flatnonzero(said != goals)[: 3 * trials]
        run = world.run(
            {"prompt": world.prompts(words[kept]), "goal": goals[kept]},
            choices=",".join(DIGITS),
            mark=["one=/^\\S+/", "two=/\\S+$/"],
            predict=True,
        )
        with run.store.one_refresh():
            for trial in range(trials):
                examples = f"{3 * trial}-{3 * trial + 2}"
                result = swap(
                    run, example=examples, at="one,two", target="goal", seed=trial, model=world.loaded
                )
                outcomes.append(result["swap_summary"]["p_value"].max() <= LEVEL)
                forget(result)
    return rates


CELLS = {
    "steering along a label's difference of means": steering_by_a_label,
    "steering along a random vector": steering_by_a_vector,
    "steering, 10 groups of 5": steering_in_groups,
    "erasure, 20 examples": erasure,
    "patching, 20 pairs with small gaps": patching,
    "swap, 3 prompts with 3 controls of each kind": swapping,
}
