"""The lens and the probes, each through its public function, against the plain way to the same numbers."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import combinations
from timeit import timeit
from typing import Any

import numpy as np
import polars as pl
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, log_loss, mean_squared_error, r2_score
from sklearn.preprocessing import StandardScaler
from timing import compare, ratios, spread

from midstream.analyze import lens, probe
from midstream.analyze.common.samples import codes
from midstream.analyze.lenses.spellings import Spellings
from midstream.analyze.probes.folds import make_folds
from midstream.analyze.probes.solvers import classifiers, ridge
from midstream.store import Run, label, open_store
from midstream.system.terminal import hushed


def time_lens(run: Run, every: int, repeats: int, k: int = 10) -> None:
    """Ours also ranks shuffled targets, attributes, tests and saves."""
    where = f"intermediate between 0 and 9 and example_id % {every} = 0"
    index = run.samples(at="last", where=where)
    spellings = Spellings(run.tokenizer, run.readout.n_tokens)
    spells = torch.zeros(10, run.readout.n_tokens, dtype=torch.bool)
    for digit in range(10):
        spells[digit, spellings.single(str(digit))] = True
    targets, unembedding = (
        torch.tensor(index["intermediate"]),
        torch.tensor(run.readout.tensors["unembedding"]),
    )

    def ours() -> np.ndarray:
        table = lens(run, target="intermediate", where=where, top_k=k, recompute=True)["lens_results"]
        ranks = table.partition_by("site", "layer", as_dict=True)
        return np.array([ranks[site].sort("example_id")["rank"].fill_null(0) for site in run.manifest.sites])

    def plain() -> np.ndarray:
        """A rank is masked where the target is tied with a neighbour, up to rounding."""
        ranks, tied = [], []
        for site in run.manifest.sites:
            normalised = torch.from_numpy(run.readout.normalise(run.values(site, index)))
            tops = [(block @ unembedding.T).topk(k + 1) for block in normalised.split(256)]
            logits, top = map(torch.cat, zip(*tops, strict=True))
            hits = spells[targets[:, None], top]
            ranks.append((hits.int().argmax(1) + 1) * hits[:, :k].any(1))
            tied.append(((logits.diff() > -2e-5) & (hits[:, 1:] != hits[:, :-1])).any(1))
        return np.ma.array(ranks, mask=tied)

    compare(
        f"lens, {index.height:,} samples at {len(run.manifest.sites)} sites", ours, plain, repeats, within=0
    )


def time_probe(run: Run, target: str, layers: list[int], repeats: int) -> None:
    """Ours also fits the baselines and a final probe and a control, gives intervals and p-values, and saves."""
    index = run.samples(at="last")
    linear, group = index[target].dtype.is_numeric(), codes(index["subexpression"])
    y = index[target].cast(pl.Float64).to_numpy() if linear else codes(index[target])
    folds = make_folds([group], None if linear else y, "grouped", None, 0)
    penalties, score = (ridge.PENALTIES, r2_score) if linear else (classifiers.PENALTIES, accuracy_score)

    def fit(penalty: float, values: np.ndarray, labels: np.ndarray) -> Any:
        alpha = penalty * len(labels)
        return (Ridge(alpha) if linear else LogisticRegression(C=1 / alpha, max_iter=3000)).fit(
            values, labels
        )

    def loss(model: Any, values: np.ndarray, labels: np.ndarray) -> float:
        if linear:
            return mean_squared_error(labels, model.predict(values))
        return log_loss(labels, model.predict_proba(values), labels=model.classes_)

    def at_site(layer: int) -> float:
        values = run.activations("resid_post", layer, at="last").values.astype(float)
        losses, predicted = np.zeros((len(folds.tested), len(penalties))), np.zeros(len(y))
        for pair in combinations(folds.tested, 2):  # each inner training set serves two test folds
            train = ~np.isin(folds.fold, pair)
            scaled = StandardScaler().fit(values[train]).transform(values)
            for place, penalty in enumerate(penalties):
                model = fit(penalty, scaled[train], y[train])
                for test, check in (pair, pair[::-1]):
                    held = folds.fold == check
                    losses[test, place] += held.sum() * loss(model, scaled[held], y[held])
        for test in folds.tested:
            train = folds.fold != test
            scaled = StandardScaler().fit(values[train]).transform(values)
            predicted[~train] = fit(penalties[losses[test].argmin()], scaled[train], y[train]).predict(
                scaled[~train]
            )
        return score(y, predicted)

    def ours() -> np.ndarray:
        table = probe(run, target=target, sites="resid_post", layers=layers, recompute=True).table
        return table.filter(pl.col("metric").is_in(["r2", "accuracy"]))["score"].to_numpy()

    name = (
        f"{'linear' if linear else 'logistic'} probe of {target}, {len(y):,} samples at {len(layers)} sites"
    )
    compare(name, ours, lambda: list(map(at_site, layers)), repeats, within=1e-6 if linear else 5e-3)


def time_classes(run: Run, repeats: int) -> None:
    """The examples are put in order of their operands, and cut into so many classes of equal size."""
    columns = [f"'c' || ntile({k}) over (order by a, b, c) as of_{k}" for k in (10, 100)]
    label(run, sql=f"select example_id, {', '.join(columns)} from examples")
    site = {"sites": "resid_post", "layers": spaced(run, 1), "group": "example_id", "recompute": True}
    ask = partial(probe, run.store.run(run.name), where="example_id % 4 = 0", **site)
    rounds = [[timeit(partial(ask, target=f"of_{k}"), number=1) for k in (10, 100)] for _ in range(repeats)]
    few, many = zip(*rounds, strict=True)
    print(
        f"100 classes against 10: {ratios(many, few)} the time; {spread(many, ' s')} against {spread(few, ' s')}"
    )


def spaced(run: Run, count: int) -> list[int]:
    return [run.layers[len(run.layers) * (2 * i + 1) // (2 * count)] for i in range(count)]


WORK: dict[str, Callable[[Run, argparse.Namespace], None]] = {
    "lens": lambda run, args: time_lens(run, args.every, args.repeats),
    "linear": lambda run, args: time_probe(run, "intermediate", spaced(run, args.sites), args.repeats),
    "logistic": lambda run, args: time_probe(
        run, "intermediate_overlaps", spaced(run, args.sites), args.repeats
    ),
    "classes": lambda run, args: time_classes(run, args.repeats),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="with one run, of the arithmetic set")
    parser.add_argument("work", choices=WORK)
    parser.add_argument("--sites", type=int, default=6, help="how many a probe sweeps")
    parser.add_argument("--every", type=int, default=1, help="the lens takes one example in so many")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with hushed():
        WORK[args.work](open_store(args.store).run(), args)
