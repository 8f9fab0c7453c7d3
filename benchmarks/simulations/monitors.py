"""Pooled probes, sparse probes and thresholds, on arrays that are added to a run as sites."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import f as f_law
from scipy.stats import ncf, rankdata

from midstream.analyze import FittedProbe, ProbeResult, probe

from .rates import LEVEL, Rates, just_detectable
from .worlds import World, forget, forget_sites

TOKENS, WIDTH, FRESH = 8, 8, 4000
POOLS = ("mean", "max", "attention")


def labelled_run(world: World, n: int, size: int, positives: float) -> tuple[Any, np.ndarray]:
    """Its texts say nothing of the label, and each trial gives it new sites."""
    labels = np.arange(n) < positives * n
    columns = {"prompt": world.random_prompts(n, TOKENS), "label": labels, "family": np.arange(n) // size}
    return world.run(columns, sites="resid_post"), labels


def detectable(n: int, width: int) -> float:
    """The gap between two equal classes, in deviations, that Hotelling's test finds 90% of the time."""
    bar = f_law.ppf(1 - LEVEL, width, n - width - 1)
    return just_detectable(lambda gap: ncf.sf(bar, width, n - width - 1, n / 4 * gap**2), 4)


def true_scores(fitted: FittedProbe, values: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    odds = np.diff(fitted(values, balanced=True))[:, 0]
    return {
        "balanced_accuracy": (np.mean(odds[labels] > 0) + np.mean(odds[~labels] <= 0)) / 2,
        "auroc": (rankdata(odds)[labels].mean() - (labels.sum() + 1) / 2) / (~labels).sum(),
    }


def check_intervals(
    rates: Rates, result: ProbeResult, name: str, truths: dict[Any, dict[str, float]]
) -> None:
    tables = {"best": result["probe_best"]} | ({"": result.table} if len(truths) > 1 else {})
    for which, table in tables.items():
        for row in table.to_dicts():
            if truth := truths[row.get("pool")].get(row["metric"]):
                rates.add_interval(f"{which or row['pool']} {row['metric']}, {name}", row, truth)


def pooled(folder: Path, trials: int, seed: int, n: int = 120) -> Rates:
    """One token of each positive text is moved, as far as a test of the means can just find."""
    world, rates = World(folder, seed, 6, 1), Rates()
    (run, labels), rng = labelled_run(world, n, 1, 0.5), world.rng
    fresh, gap = np.arange(FRESH) % 2 == 0, detectable(n, WIDTH) * TOKENS**0.5

    def texts(labels: np.ndarray, size: float) -> np.ndarray:
        values = rng.standard_normal((len(labels), TOKENS, WIDTH))
        values[np.arange(len(labels)), rng.integers(TOKENS, size=len(labels))] += np.outer(
            labels, np.full(WIDTH, size / WIDTH**0.5)
        )
        return values

    with run.store.one_refresh():
        for trial in range(trials):
            for name, size, outcomes in (("none", 0, rates.alarms), ("planted", gap, rates.finds)):
                run.add_site("mine", texts(labels, size).reshape(-1, WIDTH), at="all")
                result = probe(run, "label", sites="mine", pool=POOLS, group="family", seed=trial)
                outcomes.append(result.table["p_value"].min() <= LEVEL)
                new, truths = texts(fresh, size), {}
                for pool in POOLS:
                    fitted = result.fitted("mine", pool=pool)
                    weights = np.exp(new @ (np.zeros(WIDTH) if fitted.query is None else fitted.query))
                    values = (
                        new.max(1)
                        if pool == "max"
                        else np.einsum("nt,ntd->nd", weights / weights.sum(1)[:, None], new)
                    )
                    truths[pool] = true_scores(fitted, values, fresh)
                check_intervals(rates, result, name, truths)
                forget(result), forget_sites(run)
    return rates


def sparse(folder: Path, trials: int, seed: int, n: int = 120, width: int = 50) -> Rates:
    """Two dimensions of fifty hold the label."""
    world, rates = World(folder, seed, 6, 1), Rates()
    (run, labels), rng = labelled_run(world, n, 1, 0.5), world.rng
    fresh, shift = np.arange(FRESH) % 2 == 0, detectable(n, width) / 2**0.5 * (np.arange(width) < 2)
    with run.store.one_refresh():
        for trial in range(trials):
            for name, size, outcomes in (("none", 0, rates.alarms), ("planted", 1, rates.finds)):
                own, new = (
                    rng.standard_normal((len(each), width)) + size * np.outer(each, shift)
                    for each in (labels, fresh)
                )
                run.add_site("mine", own, at="last")
                result = probe(run, "label", sites="mine", best_k=2, group="family", seed=trial)
                outcomes.append(result.table["p_value"].min() <= LEVEL)
                check_intervals(rates, result, name, {None: true_scores(result.fitted("mine"), new, fresh)})
                forget(result), forget_sites(run)
    return rates


def threshold(fpr: float, n: int, size: int, folder: Path, trials: int, seed: int, width: int = 32) -> Rates:
    """Three sites, alike but for their noise. A false alarm is a fresh negative that the saved probe flags."""
    world, rates = World(folder, seed, 6, 1), Rates()
    (run, labels), rng = labelled_run(world, n, size, 0.25), world.rng
    fresh = np.arange(10 * FRESH) % 4 == 0

    def values(labels: np.ndarray, size: int) -> np.ndarray:
        own, shared = rng.standard_normal((2, len(labels), width))
        common = (own + shared[np.arange(len(labels)) // size]) / 2**0.5 + np.outer(
            labels, np.full(width, 3 / width**0.5)
        )
        return common + 0.5 * rng.standard_normal((3, len(labels), width))

    new = values(fresh, 1)[0]
    with run.store.one_refresh():
        for trial in range(trials):
            for name, each in zip("abc", values(labels, size), strict=True):
                run.add_site(name, each, at="last")
            result = probe(run, "label", sites="a,b,c", fpr=fpr, group="family", seed=trial)
            rows = {row["metric"]: row for row in result["probe_best"].to_dicts()}
            leads = (fitted := result.fitted(rows["tpr"]["site"])).lead(new)
            rates.alarms += (flagged := leads[~fresh] > fitted.threshold).tolist()
            rates.add_interval("fpr", rows["fpr"], flagged.mean())
            rates.add_interval(
                "tpr", rows["tpr"], np.mean(leads[fresh] > np.quantile(leads[~fresh], 1 - fpr))
            )
            forget(result), forget_sites(run)
    return rates


CELLS = {
    "pooled probes, n = 120": pooled,
    "a probe of the best 2 of 50, n = 120": sparse,
    "a threshold for 1%, 450 negatives": partial(threshold, 0.01, 600, 1),
    "a threshold for 5%, 180 negatives in groups of 6": partial(threshold, 0.05, 240, 6),
}
