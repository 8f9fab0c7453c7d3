"""CKA between two added sites whose covariances are known."""

from functools import partial
from pathlib import Path

import numpy as np

from midstream.analyze import compare

from .rates import Rates
from .worlds import World, forget, forget_sites

WIDTH = 100


def alignment(texts: int, tokens: int, folder: Path, trials: int, seed: int) -> Rates:
    """Half of a token's variance is its text's. The sites are unrelated, or have a true CKA of 0.5 or 0.95."""
    world, rates = World(folder, seed, texts * tokens, 1), Rates()
    run = world.run(
        {"prompt": world.prompts(np.arange(texts * tokens).reshape(texts, tokens))}, sites="resid_post"
    )
    sizes = np.arange(1, WIDTH + 1) ** -0.35

    def draw() -> np.ndarray:
        own, shared = (world.rng.standard_normal((texts, each, WIDTH)) for each in (tokens, 1))
        return (own + shared).reshape(-1, WIDTH) * sizes

    with run.store.one_refresh():
        for _ in range(trials):
            run.add_site("one", one := draw(), at="all")
            truths = {"none": 0.0, "half": 0.5, "most": 0.95}
            for name, truth in truths.items():
                run.add_site(name, truth**0.5 * one + (1 - truth) ** 0.5 * draw() + 3, at="all")
            result = compare(run, sites="one", other_sites=list(truths), at="all", group="example_id")
            for row in result.table.to_dicts():
                rates.add_interval(row["other_site"], row, truths[row["other_site"]], "cka ci_low ci_high")
            rates.alarms.append(result.table["ci_low"][0] > 0)
            rates.finds.append(result.table["ci_low"][1] > 0)
            forget(result), forget_sites(run)
    return rates


CELLS = {
    "CKA, 60 samples of width 100": partial(alignment, 60, 1),
    "CKA, 30 texts of 8 tokens": partial(alignment, 30, 8),
}
