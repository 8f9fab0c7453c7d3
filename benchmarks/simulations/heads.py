"""Attribution, attention, ablation, and the best cell of a patch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

from midstream.analyze import attention, attribute
from midstream.extract import extract
from midstream.intervene import ablate, patch

from .rates import LEVEL, Rates
from .worlds import World, forget

TRIPLES, DRAWN = 1500, 20
IDLE = 16


def means_on_gpt2(analysis: Callable, column: str, folder: Path, trials: int, seed: int) -> Rates:
    """Real heads are skewed, as a random model's are not. The truth is each one's mean over all prompts."""
    options = {"task": "ioi", "sample": 3 * TRIPLES, "at": "last", "predict": False, "seed": seed}
    run = extract("openai-community/gpt2", out=folder / "store", **options).run()
    rng, rates, drawn = np.random.default_rng(seed), Rates(), []

    def heads(where: str) -> pl.DataFrame:
        result = analysis(run, where=f"io is not null and {where}")
        table = result.table.drop_nulls("head").select("layer", "head", "ci_low", "ci_high", estimate=column)
        forget(result)
        return table

    with run.store.one_refresh():
        truths = heads("true").select("layer", "head", truth="estimate")
        for _ in range(trials):
            drawn.append(
                heads(f"triple in ({', '.join(map(str, rng.choice(TRIPLES, DRAWN, replace=False)))})")
            )
    lines = pl.concat(drawn).join(truths, on=["layer", "head"])
    # A layer's heads are pooled, each in units of its own error.
    error = ((pl.col("estimate") - pl.col("truth")) ** 2).mean().sqrt().over("layer", "head")
    for row in lines.with_columns(pl.col("estimate", "ci_low", "ci_high", "truth") / error).to_dicts():
        rates.add_interval(f"layer {row['layer']}", row, row["truth"], "estimate ci_low ci_high")
    return rates


def best_patch(method: str, folder: Path, trials: int, seed: int) -> Rates:
    """The last word makes the gap. Those before it are drawn alike in source and target, so their mean effect is 0."""
    world, rates, half = World(folder, seed, 200, n_layers=2), Rates(), 2000
    words = world.rng.integers(world.n_words, size=(2 * half, IDLE + 1))
    logits = world.model(world.ids(words)).logits[:, -1].numpy()
    by_word = pl.DataFrame({"word": words[:, -1], "leaning": logits[:, 7] - logits[:, 3]})
    ranked = by_word.group_by("word").mean().sort("leaning")["word"]
    words[:half, -1], words[half:, -1] = ranked[0], ranked[-1]
    columns = {"prompt": world.prompts(words), "digit": [3] * half + [7] * half}
    columns["partner"] = [*range(half, 2 * half), *[None] * half]
    run = world.run(
        columns, mark=[f"m{place}=/^(?:\\S+ ){{{place}}}(\\S+)/" for place in range(IDLE)], layers=0
    )
    options = {"pairs": "partner", "answer": "digit", "sites": "resid_pre", "layers": 0, "method": method}
    idle = [f"m{place}" for place in range(IDLE)]
    with run.store.one_refresh():
        for trial in range(trials):
            for marks, outcomes in ((idle, rates.alarms), ([*idle, "last"], rates.finds)):
                result = patch(run, at=marks, top=2, seed=trial, model=world.loaded, **options)
                best = result.summary["best"]
                outcomes.append(best["ci_low"] is not None and not best["ci_low"] <= 0 <= best["ci_high"])
                if marks == idle:
                    rates.add_interval("best", best, 0, "effect ci_low ci_high")
                forget(result)
    return rates


def ablation(folder: Path, trials: int, seed: int) -> Rates:
    """Sets of 4 of 64 neurons: a random one, or four that are made to write the right answer."""
    world, rates, count = World(folder, seed, 200, n_layers=2), Rates(), 4000
    words = world.rng.integers(world.n_words, size=(count, 3))
    mlp, readout = world.model.model.layers[1].mlp, world.model.lm_head.weight
    mlp.up_proj.weight[:4] = mlp.gate_proj.weight[:4]  # so that they are never negative
    mlp.down_proj.weight[:, :4] = (readout[7] - readout[3])[:, None]
    run = world.run({"prompt": world.prompts(words), "right": [7] * count, "wrong": [3] * count})
    replacements = {"zero": lambda values: 0, "mean": lambda values: values.mean(0)}
    replacements["resample"] = lambda values: values.roll(1, 0)

    def lead() -> float:
        logits = world.model(world.ids(words)).logits[:, -1]
        return float((logits[:, 7] - logits[:, 3]).mean())

    def truth(neurons: list[int], mode: str) -> float:
        def replace(_: torch.nn.Module, given: tuple[torch.Tensor]) -> None:
            given[0][:, -1, neurons] = replacements[mode](given[0][:, -1, neurons])

        with world.model.model.layers[0].mlp.down_proj.register_forward_pre_hook(replace):
            return lead() - before

    def ablated(units: list[tuple[int, int]], **options: object) -> dict[str, float]:
        names = ",".join(f"{layer}.{neuron}" for layer, neuron in units)
        result = ablate(
            run, neurons=names, at="last", answer="right", against="wrong", model=world.loaded, **options
        )
        row = result.table.row(0, named=True)
        forget(result)
        return row

    before, every = lead(), [(layer, neuron) for layer in range(2) for neuron in range(32)]
    planted = [(1, neuron) for neuron in range(4)]
    with run.store.one_refresh():
        for trial in range(trials):
            random = [every[place] for place in world.rng.choice(len(every), 4, replace=False)]
            for units, outcomes in ((random, rates.alarms), (planted, rates.finds)):
                outcomes.append(ablated(units, mode="zero", seed=trial)["p_value"] <= LEVEL)
            neurons = world.rng.choice(32, 4, replace=False).tolist()
            for mode in replacements:
                row = ablated([(0, neuron) for neuron in neurons], mode=mode, controls=0, seed=trial)
                rates.add_interval(mode, row, truth(neurons, mode), "effect ci_low ci_high")
    return rates


CELLS = {
    "attribution on GPT-2, 40 prompts in pairs": partial(
        means_on_gpt2, partial(attribute, target="io", against="s"), "logit"
    ),
    "attention on GPT-2, 40 prompts in pairs": partial(
        means_on_gpt2, partial(attention, to="io"), "attention"
    ),
    "patching's best of 16 cells, 20 pairs": partial(best_patch, "exact"),
    "patching's best of 16 cells, by the gradient": partial(best_patch, "gradient"),
    "ablation, 20 examples": ablation,
}
