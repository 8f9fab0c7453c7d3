"""One slice of a probe's samples: its folds, and each score with all that stands beside it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ...system.errors import InputError
from ..common.intervals import Bootstrap, interval, number
from ..common.samples import codes
from .features import Features, covariates, unexplained
from .folds import Folds, permutation
from .metrics import ceilings, score_fit
from .solvers.classifiers import fit_logistic, fit_means
from .solvers.fits import Fit, Problem
from .solvers.logistic import log_softmax
from .solvers.regressions import fit_reverse, fit_ridge

KINDS: dict[str, Callable[[Features, Problem], list[list[Fit]]]] = {
    "linear": fit_ridge,
    "logistic": fit_logistic,
    "means": fit_means,
    "taylor": partial(fit_ridge, taylor=True),
    "reverse": fit_reverse,
}


class NothingLeft(InputError):
    """The covariates give the target entirely."""


@dataclass(frozen=True)
class Question:
    target: str
    kind: str
    classes: list[Any]
    """Empty when the target is taken as a number."""
    degree: int
    given: list[str]
    group: str | None
    seed: int

    def values(self, index: pl.DataFrame) -> np.ndarray:
        column = index[self.target]
        if not self.classes:
            return column.cast(pl.Float64).to_numpy()
        places = {value: place for place, value in enumerate(self.classes)}
        return np.array([places[value] for value in column])


class Scoresheet:
    def __init__(
        self,
        question: Question,
        index: pl.DataFrame,
        rows: np.ndarray,
        folds: Folds,
        sliced: bool,
        fitting: bool = True,
    ) -> None:
        """`sliced` says that the test samples are a slice that the user chose, and not a random share."""
        self.question, self.index, self.folds = question, index, folds
        actual, self.tested = question.values(index), folds.mask(folds.tested)
        if fitting and len(np.unique(actual[folds.mask(folds.final)])) < 2:
            what = "only one class" if question.classes else "one constant value"
            raise InputError(
                f"The target {question.target!r} has {what} in the training samples: nothing to probe."
            )
        given = covariates(index, question.given) if question.given else None
        if given is not None:
            columns = np.eye(len(question.classes))[actual] if question.classes else actual[:, None]
            if unexplained(columns, given, folds.fold >= 0).var(0).sum() < 1e-8 * columns.var(0).sum():
                raise NothingLeft(f"--given explains all of {question.target!r}: nothing is left to probe.")
        group = codes(index[question.group]) if question.group else None
        control = actual[permutation(actual, rows, group, question.seed)]
        self.problem = Problem(folds, [actual, control], len(question.classes), question.degree, given)
        self.boot = Bootstrap(folds.group[self.tested], question.seed)
        self.once = Bootstrap(folds.group[self.tested], resamples=0)
        self.baselines: dict[tuple[int | None, str], float] = {}
        chosen = self.tested if sliced else slice(None)
        self.ceilings = {
            degree: ceilings(actual[chosen], rows[chosen], len(question.classes), degree)
            for degree in (
                range(1, question.degree + 1) if given is None and question.kind != "reverse" else ()
            )
        }

    def absent_classes(self) -> set[Any]:
        """Classes that some fold was tested on and never trained on."""
        actual, folds = self.problem.targets[0], self.folds
        pairs = (
            (actual[folds.fold == test], actual[folds.mask(folds.without(test))]) for test in folds.tested
        )
        absent = (
            {c for tested, trained in pairs for c in np.setdiff1d(tested, trained)}
            if self.question.classes
            else ()
        )
        return {self.question.classes[c] for c in absent}

    def unseen(self, label: str) -> np.ndarray:
        """For each tested sample, whether its value of a label is absent from its fold's training samples."""
        values, folds = codes(self.index[label]), self.folds
        return np.concatenate(
            [
                ~np.isin(values[folds.fold == test], values[folds.mask(folds.without(test))])
                for test in folds.tested
            ]
        )

    def add_baseline(self, features: Features) -> None:
        kind = self.question.kind
        for fit in KINDS[kind](features, replace(self.problem, targets=self.problem.targets[:1]))[0]:
            for metric, scores in score_fit(kind, self.once, fit, self.tested).items():
                self.baselines[fit.degree, metric] = np.fmax(
                    scores[0], self.baselines.get((fit.degree, metric), np.nan)
                )

    def probe(self, features: Features) -> tuple[list[dict[str, Any]], Fit]:
        """The lines of `probe_results` for a site, and its fit of the highest degree."""
        fits, controls = KINDS[self.question.kind](features, self.problem)
        return [
            line for fit, control in zip(fits, controls, strict=True) for line in self.lines(fit, control)
        ], fits[-1]

    def lines(self, fit: Fit, control: Fit) -> list[dict[str, Any]]:
        kind = self.question.kind
        chance = score_fit(kind, self.once, control, self.tested)
        return [
            {
                "metric": metric,
                "score": number(scores[0]),
                **interval(scores),
                "control": number(chance[metric][0]),
                "baseline": number(self.baselines.get((fit.degree, metric), np.nan)),
                "ceiling": self.ceilings.get(fit.degree or 1, {}).get(metric),
                "n": int(self.tested.sum()),
                "degree": fit.degree,
                "penalty": fit.penalty,
                "polynomial": fit.polynomial,
            }
            for metric, scores in score_fit(kind, self.boot, fit, self.tested).items()
        ]

    def predictions(self, fit: Fit) -> pl.DataFrame:
        table = self.index.select("example_id", "position").with_columns(fold=self.folds.fold)
        return table.with_columns(**describe(self.question, fit.predicted, fit.actual)).filter(self.tested)


def describe(question: Question, predicted: np.ndarray, actual: np.ndarray | None) -> dict[str, Any]:
    """The columns of `probe_predictions`. `error` is a squared error, or a class's negative log-probability."""
    if question.kind == "reverse":
        return {"error": predicted[:, 0].astype(np.float32)}
    if question.classes:
        names = pl.Series(question.classes).cast(pl.String)
        columns: dict[str, Any] = {"predicted_class": names[predicted.argmax(1)]}
        if actual is not None:
            error = -log_softmax(predicted)[np.arange(len(actual)), actual]
            columns |= {"actual_class": names[actual], "error": error.astype(np.float32)}
        return columns
    columns = {"predicted": predicted}
    if actual is not None:
        columns |= {"actual": actual, "error": (actual - predicted) ** 2}
    return {name: values.astype(np.float32) for name, values in columns.items()}
