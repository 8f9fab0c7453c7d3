"""A linear probe with its control at one site, against scikit-learn over the same folds and penalties.

python benchmarks/probes.py STORE [REPEATS]
"""

import sys

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error, r2_score
from sklearn.preprocessing import StandardScaler
from timing import compare

from midstream.analyze.features import Features
from midstream.analyze.fits import Problem
from midstream.analyze.folds import make_folds, permutation
from midstream.analyze.regressions import fit_ridge
from midstream.analyze.ridge import PENALTIES
from midstream.analyze.samples import codes
from midstream.store import open_store

run = open_store(sys.argv[1]).run()
acts = run.activations("resid_post", run.layers[len(run.layers) // 2], at="last")
y, group = acts.index["intermediate"].to_numpy().astype(float), codes(acts.index["subexpression"])
folds = make_folds([group], None, "grouped", None, 0)
targets = [y, y[permutation(y, group, group, 0)]]


def ours() -> list[float]:
    return [
        r2_score(fit.actual, fit.predicted)
        for (fit,) in fit_ridge(Features.of(acts.values), Problem(folds, targets))
    ]


def looped() -> list[float]:
    values, predicted = acts.values.astype(float), np.zeros((len(targets), len(y)))
    for test in folds.tested:
        held, outer = folds.fold == folds.validation(test), folds.fold != test
        inner = outer & ~held
        trial, final = (StandardScaler().fit(values[train]).transform(values) for train in (inner, outer))
        for target, out in zip(targets, predicted, strict=True):
            errors = [
                mean_squared_error(
                    target[held],
                    Ridge(penalty * inner.sum()).fit(trial[inner], target[inner]).predict(trial[held]),
                )
                for penalty in PENALTIES
            ]
            out[~outer] = (
                Ridge(PENALTIES[np.argmin(errors)] * outer.sum())
                .fit(final[outer], target[outer])
                .predict(final[~outer])
            )
    return list(map(r2_score, targets, predicted))


compare(f"linear probe on {acts.values.shape}", ours, looped, int([*sys.argv, 3][2]), within=1e-6)
