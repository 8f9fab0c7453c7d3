"""Transfer between two sets, and probes for vectors, on embeddings whose make-up is known."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from midstream.analyze import probe, transfer

from .probes import PLANTED, Design, Study
from .rates import LEVEL, Rates
from .worlds import World, forget

SITE = {"sites": "resid_pre", "layers": 0}
FRESH = 20_000


def across(center: bool, folder: Path, trials: int, seed: int) -> Rates:
    """Two sets of 120 in groups of 4. The label follows one axis in the first set, and in the second the same or not.

    With no effect, the second set's label is turned until the first set's best probe would score exactly 0 on it.
    With `center`, the second set is far off.
    """
    n, rates = 120, Rates()
    world = World(folder, seed, 2 * n * trials, n_layers=1)

    def draw(count: int, width: int) -> np.ndarray:
        own, shared = world.rng.standard_normal((2, count, width))
        return (own + shared[np.arange(count) // 4]) / 2**0.5

    lines = np.arange(world.n_words)
    values, noise, second = draw(len(lines), 16), draw(len(lines), 1)[:, 0], lines // n % 2 == 1
    world.embeddings[:] = torch.from_numpy(values + 3 * center * second[:, None])
    fresh, fresh_noise = draw(FRESH, 16), draw(FRESH, 1)[:, 0]
    turned = {"none": np.array([0.5, 0.75**0.5]), "planted": np.array([1.0, 0])}
    labels = {
        name: np.where(second, values[:, :2] @ way, values[:, 0]) + noise for name, way in turned.items()
    }
    columns = {"prompt": world.prompts(lines[:, None]), "trial": lines // (2 * n), "family": lines // 4}
    run = world.run(columns | labels | {"second": second}, sites="resid_pre")
    with run.store.one_refresh():
        for trial in range(trials):
            train = slice(2 * n * trial, 2 * n * trial + n)
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                options = {"where": f"trial = {trial}", "group": "family", "center": center, "seed": trial}
                result = transfer(run, target=name, across="second", **options, **SITE)
                row = result.table.row(1, named=True)
                outcomes.append(row["ci_low"] > row["chance"])
                x, y = values[train], labels[name][train]
                x, y = (x - x.mean(0), y - y.mean()) if center else (x, y)
                fitted = make_pipeline(StandardScaler(), Ridge(row["penalty"] * n)).fit(x, y)
                rates.add_interval(
                    name, row, r2_score(fresh[:, :2] @ turned[name] + fresh_noise, fitted.predict(fresh))
                )
                forget(result)
    return rates


def misread(way: str, folder: Path, trials: int, seed: int) -> Rates:
    """Two classes that are decided by one axis and noise of half its size, in sets of 120 in groups of 4.

    For `inverted`, the second set's classes follow another axis, or the same one backwards. For `shifted`, the second
    set is like the first, or lies two deviations along that axis.
    """
    n, rates = 120, Rates()
    world = World(folder, seed, 3 * n * trials, n_layers=1)
    lines = np.arange(world.n_words)
    own, shared = world.rng.standard_normal((2, len(lines), 17))
    values, part = (own + shared[lines // 4]) / 2**0.5, lines // n % 3
    first, other, noise = values[:, 0].copy(), values[:, 1], values[:, 16] / 2
    if way == "inverted":
        first = np.choose(part, [first, other, -first])
    else:
        values[:, 0] += 2 * (part == 2)
    world.embeddings[:] = torch.from_numpy(values[:, :16])
    columns = {"prompt": world.prompts(lines[:, None]), "trial": lines // (3 * n), "family": lines // 4}
    run = world.run(columns | {"y": first + noise > 0, "part": part}, sites="resid_pre")
    with run.store.one_refresh():
        for trial in range(trials):
            result = transfer(
                run, "y", across="part", where=f"trial = {trial}", group="family", seed=trial, **SITE
            )
            rates.alarms.append(result.cells["misread"][1] == way)
            rates.finds.append(result.cells["misread"][2] == way)
            forget(result)
    return rates


def vectors(folder: Path, trials: int, seed: int) -> Rates:
    """A target of 12 dimensions of unequal size, of which the planted one's first three follow a middle site."""
    study, rates = Study(folder, Design(120, (4,)), trials, seed), Rates()
    sizes, site = np.geomspace(2, 0.5, 12), {"sites": PLANTED[0], "layers": "5-8"}
    signal = np.column_stack([study.feature(PLANTED) for _ in range(3)])
    noise = study.noise(12)
    labels = {"none": noise * sizes, "planted": (noise + np.pad(signal, ((0, 0), (0, 9))) / 2) * sizes}
    run = study.labelled(**{name: each.tolist() for name, each in labels.items()})
    with run.store.one_refresh():
        for trial in range(trials):
            for name, outcomes in (("none", rates.alarms), ("planted", rates.finds)):
                options = {"kind": "linear", "where": f"trial = {trial}", "group": "family", "seed": trial}
                result = probe(run, target=name, **options, **site)
                outcomes.append(result.table["p_value"].min() <= LEVEL)
                predicted = result.fitted(*PLANTED)(study.values[PLANTED][study.fresh])
                truth = r2_score(labels[name][study.fresh], predicted, multioutput="variance_weighted")
                rates.add_interval(name, result.table.filter(layer=PLANTED[1]).row(0, named=True), truth)
                forget(result)
    return rates


CELLS = {
    "transfer, sets of 120 in groups of 4": partial(across, False),
    "transfer, the same with --center": partial(across, True),
    "a probe is inverted on another set": partial(misread, "inverted"),
    "a probe is shifted on another set": partial(misread, "shifted"),
    "a vector of 12 dimensions, n = 120, in groups of 4": vectors,
}
