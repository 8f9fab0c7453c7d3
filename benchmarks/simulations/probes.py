"""Probes over 32 correlated sites: the stream of a random model of 16 layers, given one random vector."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy.stats import rankdata

from midstream.analyze import ProbeResult, probe
from midstream.store import Run

from .rates import LEVEL, Rates, just_detectable
from .worlds import World, forget

LAYERS, FRESH = 16, 12_000
SITES = [(name, layer) for layer in range(LAYERS) for name in ("resid_mid", "resid_post")]
PLANTED = ("resid_post", 7)
CLASSIFIERS = ("logistic", "means")
CHECKED = SITES[3::8]
"""The sites whose intervals are held to the truth, beside the best."""


@dataclass(frozen=True)
class Design:
    n: int
    sizes: tuple[int, ...] = (1,)
    """Of the groups, in turn. Half of the variance of an embedding, and of a label's noise, is its group's."""
    constant: bool = False
    """Whether a group has one label."""
    positives: float = 0.5
    held_out: bool = False
    given: bool = False
    """Whether the label also follows a covariate that the sites hold."""


class Study:
    """Each trial has samples of its own. Those of trial -1 are fresh, and give the true scores."""

    def __init__(self, folder: Path, design: Design, trials: int, seed: int) -> None:
        self.design, self.trials = design, trials
        pattern = np.repeat(np.arange(design.n), np.resize(design.sizes, design.n))[: design.n]
        count = trials + FRESH // design.n
        self.group = (pattern + design.n * np.arange(count)[:, None]).ravel()
        self.trial = np.repeat(np.where(np.arange(count) < trials, np.arange(count), -1), design.n)
        self.world = world = World(folder, seed, len(self.group), LAYERS)
        world.embeddings[:] = torch.from_numpy(self.noise(16))
        self.columns = {"prompt": world.prompts(np.arange(len(self.group))[:, None]), "trial": self.trial}
        self.columns |= {"family": self.group, "held": np.tile(pattern % 3 == 0, count)}
        run = world.run(self.columns)
        self.values = {site: run.activations(*site).values for site in [("resid_pre", 0), *SITES]}
        self.fresh = self.trial < 0

    def noise(self, width: int) -> np.ndarray:
        own, shared = self.world.rng.standard_normal((2, len(self.group), width))
        return (own + shared[self.group]) / 2**0.5

    def feature(self, site: tuple[str, int]) -> np.ndarray:
        along = self.values[site] @ self.world.rng.standard_normal(16)
        return (along - along.mean()) / along.std()

    def labelled(self, **labels: np.ndarray) -> Run:
        return self.world.run(self.columns | labels)

    def plain_power(self, labels: np.ndarray, covariate: np.ndarray) -> float:
        """A plain permutation test: ridge's cross-validated correlation, at its largest over the sites."""
        design, rng, found = self.design, np.random.default_rng(0), []
        group = self.group[: design.n]
        fold, (_, first) = group % 5, np.unique(group, return_index=True)
        if design.constant:
            draws = [rng.permutation(first)[group] for _ in range(99)]
        else:
            size = design.sizes[0]
            draws = [
                rng.permutation(rng.permuted(np.arange(design.n).reshape(-1, size), axis=1)).ravel()
                for _ in range(99)
            ]
        draws, tests = np.array([np.arange(design.n), *draws]).T, [fold == each for each in range(5)]
        if design.held_out:
            tests = [group % 3 == 0]
        for trial in range(self.trials):
            lines = slice(trial * design.n, (trial + 1) * design.n)
            known = np.linalg.qr(np.column_stack([np.ones(design.n), covariate[lines]][: 1 + design.given]))[
                0
            ]
            x, y = np.stack([self.values[site][lines] for site in SITES]), labels[lines].astype(float)
            x, y = x - known @ (known.T @ x), (y - known @ (known.T @ y))[draws]
            x, y = (x / x.std(1, keepdims=True)).astype(np.float32), (y - y.mean(0)).astype(np.float32)
            products = squares = 0
            for test in tests:
                train, gram = x[:, ~test].swapaxes(1, 2), x[:, test].swapaxes(1, 2) @ x[:, test]
                inverse = np.linalg.inv(
                    train @ x[:, ~test] + np.eye(16, dtype=np.float32) * (~test).sum() / 2
                )
                weights = inverse @ (train @ y[~test])
                products += (weights * (x[:, test].swapaxes(1, 2) @ y[test])).sum(1)
                squares += (weights * (gram @ weights)).sum(1)
            best = (products / np.sqrt(squares * (y[np.any(tests, axis=0)] ** 2).sum(0) + 1e-12)).max(0)
            found.append(np.mean(best >= best[0]) <= LEVEL)
        return float(np.mean(found))

    def truths(
        self, result: ProbeResult, site: tuple[str, int], labels: np.ndarray, trial: int
    ) -> dict[str, float]:
        """The saved probe's scores on the fresh samples."""
        fitted, x, y = result.fitted(*site), self.values[site][self.fresh], labels[self.fresh]
        if fitted.kind == "reverse":
            mean = self.values[site][self.trial == trial].mean(0)
            return {"variance_explained": 1 - ((x - fitted(y)) ** 2).sum() / ((x - mean) ** 2).sum()}
        if fitted.kind == "taylor":
            y = Polynomial(result.table.filter(site=site[0], layer=site[1])["polynomial"][-1].to_list())(y)
        if not fitted.classes:
            return {"r2": 1 - np.mean((y - fitted(x)) ** 2) / y.var()}
        odds = np.diff(fitted(x, balanced=True))[:, 0]
        return {
            "accuracy": np.mean(fitted(x).argmax(1) == y),
            "balanced_accuracy": (np.mean(odds[y] > 0) + np.mean(odds[~y] <= 0)) / 2,
            "auroc": (rankdata(odds)[y].mean() - (y.sum() + 1) / 2) / (~y).sum(),
        }


def sweep(kind: str, design: Design, folder: Path, trials: int, seed: int) -> Rates:
    study, rates = Study(folder, design, trials, seed), Rates()
    signal, noise, covariate = study.feature(PLANTED), study.noise(1)[:, 0], study.feature(("resid_pre", 0))
    if design.constant:
        signal, noise = (
            np.bincount(study.group, each)[study.group] / np.bincount(study.group)[study.group]
            for each in (signal, noise)
        )

    def label(size: float) -> np.ndarray:
        values = size * signal + noise + 2 * design.given * covariate
        return values > np.quantile(values, 1 - design.positives) if kind in CLASSIFIERS else values

    size = just_detectable(lambda size: study.plain_power(label(size), covariate), 4)
    labels = {"none": label(0), "planted": label(size)}
    run = study.labelled(**labels, covariate=covariate)
    options: dict[str, Any] = {"kind": kind, "sites": "resid_mid,resid_post", "group": "family"}
    options |= {"degree": 2 if kind == "taylor" else None, "given": "covariate" if design.given else None}
    options |= {"test_where": "held" if design.held_out else None}
    with run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                result = probe(run, target=name, where=f"trial = {trial}", seed=trial, **options)
                outcomes.append(result.table["p_value"].min() <= LEVEL)
                if not design.given:  # such a probe has no weights that apply alone
                    _check_intervals(study, result, name, labels[name], trial, rates)
                forget(result)
    return rates


def _check_intervals(
    study: Study, result: ProbeResult, name: str, labels: np.ndarray, trial: int, rates: Rates
) -> None:
    top = result.table["degree"].max()
    rows = [("", row) for row in result.table.to_dicts() if (row["site"], row["layer"]) in CHECKED]
    rows += [("best ", row) for row in result["probe_best"].to_dicts()]
    truths: dict[tuple[str, int], dict[str, float]] = {}
    for which, row in rows:
        site = row["site"], row["layer"]
        truths[site] = truths.get(site) or study.truths(result, site, labels, trial)
        if row["degree"] == top and row["metric"] in truths[site]:
            rates.add_interval(f"{which}{row['metric']}, {name}", row, truths[site][row["metric"]])


def margin(folder: Path, trials: int, seed: int) -> Rates:
    """“Better than the inputs”: of a label that is linear in the embedding, and of one that is in the last site."""
    study, rates, sites = Study(folder, Design(300), trials, seed), Rates(), [("resid_pre", 0), SITES[-1]]
    noise = study.noise(1)[:, 0]
    labels = {"none": study.feature(sites[0]) + noise, "planted": 2 * study.feature(sites[1]) + noise}
    run = study.labelled(**labels)
    with run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                result = probe(run, target=name, where=f"trial = {trial}", seed=trial)
                outcomes.append(result.best["margin_low"][0] > 0)
                if (row := result.table.row(-1, named=True))["baseline_kind"] == "embedding":
                    first, last = (study.truths(result, site, labels[name], trial)["r2"] for site in sites)
                    rates.add_interval(name, row, last - first, "margin margin_low margin_high")
                forget(result)
    return rates


CELLS = {
    f"{kind} probe, n = {n}{', in groups of 6' if size > 1 else ''}": partial(sweep, kind, Design(n, (size,)))
    for kind in ("logistic", "linear", "means", "taylor", "reverse")
    for n in (60, 300)
    for size in (1, 6)
} | {
    "logistic probe, n = 300, 7% positives": partial(sweep, "logistic", Design(300, positives=0.07)),
    "linear probe, n = 300, one label for each group of 2 to 20": partial(
        sweep, "linear", Design(300, (2, 20, 4, 9, 5), constant=True)
    ),
    "linear probe, n = 300, in groups of 6, --test-where": partial(
        sweep, "linear", Design(300, (6,), held_out=True)
    ),
    "linear probe, n = 300, in groups of 6, --given": partial(sweep, "linear", Design(300, (6,), given=True)),
    "a probe's margin over the inputs, n = 300": margin,
}
