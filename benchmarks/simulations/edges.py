"""A circuit's intervals, and its test against random circuits."""

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from midstream.analyze.common.statistics import positive_mean_interval
from midstream.extract import extract, load_model
from midstream.intervene import circuit
from midstream.intervene.circuits.trials import faithfulness

from .rates import Rates
from .worlds import World, forget

TESTED = 36
"""As many pairs as the default command tests on."""


def intervals_on_gpt2(task: str, group: str, count: int, folder: Path, trials: int, seed: int) -> Rates:
    """Each circuit runs once on all pairs, whose mean is the truth. A trial draws some of their groups."""
    model, rng, rates = load_model("openai-community/gpt2"), np.random.default_rng(seed), Rates()
    run = extract(model, out=folder / "store", task=task, sample=count, at="last", layers=11, seed=seed).run()
    options = {"metric": "prob-diff" if task == "greater-than" else None, "controls": 0, "model": model}
    for size, steps in ((100, 0), (324, 40)):
        found = circuit(run, edges=size, steps=steps, sample=40, **options)
        pairs = circuit(run, circuit=found, sample=count, **options)["circuit_pairs"]
        pairs = pairs.join(run.examples.select("example_id", group), on="example_id")
        groups = pairs.partition_by(group)
        truths = _estimates(pairs.with_row_index("drawn"))
        for _ in range(trials):
            drawn = rng.integers(len(groups), size=TESTED * len(groups) // pairs.height)
            some = pl.concat(groups[each].with_columns(drawn=place) for place, each in enumerate(drawn))
            for name, figures in _estimates(some).items():
                row = dict(zip(("score", "ci_low", "ci_high"), figures, strict=True))
                rates.add_interval(f"{name} at {size}", row, truths[name][0])
    return rates


def _estimates(pairs: pl.DataFrame) -> dict[str, tuple]:
    values, groups = pairs["clean", "corrupted", "circuit"].to_numpy(), pairs["drawn"].to_numpy()
    return {
        "faithfulness": tuple(faithfulness(values, groups)[:, 0]),
        "KL": positive_mean_interval(pairs["kl"].to_numpy(), groups),
    }


def against_random(folder: Path, trials: int, seed: int) -> Rates:
    """A random model, in which the first word changes the output. With no effect, the circuit is itself random."""
    world, rates, count = World(folder, seed, 200, n_layers=2), Rates(), 2000
    clean, corrupted = np.repeat(world.rng.integers(world.n_words, size=(1, count, 3)), 2, 0)
    corrupted[:, 0] = (clean[:, 0] + world.rng.integers(1, world.n_words, count)) % world.n_words
    run = world.run({"prompt": world.prompts(clean), "other": world.prompts(corrupted)})
    options = {"corrupted": "other", "metric": "kl", "group": "example_id", "model": world.loaded}
    with run.store.one_refresh():
        for trial in range(trials):
            found = circuit(run, edges=20, steps=0, sample=60, seed=trial, **options)
            rates.finds.append(bool(found.finding and found.finding.passed))
            found.mask = world.rng.permutation(found.mask)
            tested = circuit(run, circuit=found, sample=18, seed=trials + trial, **options)
            rates.alarms.append(bool(tested.finding and tested.finding.passed))
            forget(tested)
            forget(found)
    return rates


CELLS = {
    "a circuit against 39 random ones, 18 pairs": against_random,
    "a circuit's faithfulness and KL on GPT-2's ioi, 36 pairs": partial(
        intervals_on_gpt2, "ioi", "triple", 900
    ),
    "a circuit's faithfulness and KL on GPT-2's greater-than, 36 pairs": partial(
        intervals_on_gpt2, "greater-than", "year", 600
    ),
}
