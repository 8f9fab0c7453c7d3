"""One slice of a probe's samples: its folds, and each score with all that stands beside it."""

from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ...schemas.sites import Site
from ...system.errors import InputError
from ..common.intervals import Jackknife, number, ratio
from ..common.samples import codes
from ..common.sentences import named_site
from ..common.shuffling import donors
from ..common.statistics import family_p_values
from .alarms import Alarms, Cut
from .controls.permutations import MAX_ROWS, MIN_ROWS, PermutationTest, standardised
from .controls.uncertainty import margin, score_interval
from .features import Features, covariates, unexplained
from .folds import N_FOLDS, Folds
from .inputs import Source
from .metrics import ceilings, chance, class_scores, log_odds, r2, variance_scores, vector_r2
from .question import Question
from .solvers.classifiers import fit_logistic, fit_means
from .solvers.fits import Fit, Learner, Problem, directions, powers
from .solvers.logistic import NEVER
from .solvers.regressions import fit_reverse, fit_ridge
from .solvers.vectors import fit_vectors

KINDS: dict[str, Callable[[Features, Problem], list[list[Fit]]]] = {
    "linear": fit_ridge,
    "logistic": fit_logistic,
    "means": fit_means,
    "taylor": partial(fit_ridge, taylor=True),
    "reverse": fit_reverse,
}


class NothingLeft(InputError):
    """The covariates give the target entirely."""


class Scored(NamedTuple):
    """A site's lines of `probe_results` for one degree, but for the p-value, which needs all the sites."""

    lines: list[dict[str, Any]]
    statistic: np.ndarray | None

    def placed(self, keys: dict[str, Any]) -> "Scored":
        return Scored([keys | line for line in self.lines], self.statistic)


@dataclass
class Best:
    """Each test fold's predictions, from the site that did best on the other folds."""

    fit: Fit
    sites: dict[int, Any]

    def consider(self, site: Site | Source, fit: Fit, folds: Folds) -> None:
        assert fit.losses is not None and self.fit.losses is not None
        for fold in folds.tested:
            if fit.losses[fold] < self.fit.losses[fold]:
                lines, self.sites[fold], self.fit.losses[fold] = folds.lines[fold], site, fit.losses[fold]
                self.fit.actual[lines], self.fit.predicted[lines] = fit.actual[lines], fit.predicted[lines]


class Scoresheet:
    def __init__(
        self,
        question: Question,
        index: pl.DataFrame,
        rows: np.ndarray,
        deal: Callable[[np.ndarray | None], Folds],
        strata: np.ndarray | None,
        *,
        sliced: bool,
        part: tuple[int, int],
        fitting: bool = True,
    ) -> None:
        """`deal` makes folds that balance some classes, such as `strata`.

        `sliced` says that the user chose the test samples. `part` is this slice's number, and how many the sweep has.
        """
        self.question, self.index, self.rows, self.sliced = question, index, rows, sliced
        self.part, self.most_rows = part[0], max(MAX_ROWS // part[1], MIN_ROWS)
        actual = question.values(index)
        stratified = question.kind in ("logistic", "means")
        self.folds = folds = deal(strata if stratified else None)
        self.tested = folds.mask(folds.tested)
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
        self.examples = codes(index["example_id"])
        control = actual[donors(folds.group, self.examples, 1, np.random.default_rng([question.seed, 1]))[0]]
        control_folds = deal(control) if stratified else None
        self.problem = Problem(
            folds,
            [actual, control],
            len(question.classes),
            question.degree,
            given,
            control_folds,
            question.vectors,
            bool(question.fpr),
        )
        self.solve = KINDS[question.kind] if question.vectors is None else fit_vectors
        self.is_plain = given is None and question.kind != "reverse" and question.vectors is None
        self.jack = Jackknife(folds.group[self.tested])
        self.baselines: dict[tuple[int | None, str], tuple[str, np.ndarray]] = {}
        self.best: dict[int | None, Best] = {}
        self.unconverged: list[str] = []
        self.cuts: dict[Source, Cut | None] = {}
        own = actual[self.tested] == question.positive, rows[self.tested], folds.group[self.tested]
        self.alarms = Alarms(question.fpr, *own) if question.fpr else None
        chosen = self.tested if sliced else slice(None)
        self.ceilings = {
            degree: ceilings(actual[chosen], rows[chosen], len(question.classes), degree)
            for degree in (range(1, question.degree + 1) if self.is_plain else ())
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

    def add_baseline(self, name: str, features: Features) -> None:
        alone = replace(self.problem, targets=self.problem.targets[:1], thresholded=False)
        for fit in self.solve(features, alone)[0]:
            self._check(fit, f"the baseline “{name}”")
            for metric, scores in self._scores(fit, self.folds, self.jack).items():
                known = self.baselines.get((fit.degree, metric))
                if np.isfinite(scores[0, 0]) and (not known or scores[0, 0] > known[1][0, 0]):
                    self.baselines[fit.degree, metric] = name, scores

    def probe(
        self, source: Source, features: Features, learn: Learner | None = None
    ) -> tuple[list[Scored], Fit]:
        """A site's scores for each degree, and its fit of the highest."""
        fits, controls = (
            fit_logistic(features, self.problem, learn) if learn else self.solve(features, self.problem)
        )
        for fit in fits:
            self._check(fit, named_site(source.columns))
            if fit.degree not in self.best:
                self.best[fit.degree] = Best(deepcopy(fit), dict.fromkeys(self.folds.tested, source))
            self.best[fit.degree].consider(source, fit, self.folds)
        if self.is_plain:
            fits[-1].arrays["spans"] = self._spans(features, fits[-1].arrays["weights"])
        if self.sliced:
            statistics = [self.agreement(fit, features) for fit in fits]
        elif self.folds.group.min() == self.folds.group.max():
            statistics = [None] * len(fits)
        else:
            found = self._test.association(features, self._label_columns)
            statistics = [standardised(each) for each in found[-len(fits) :]]
            if learn:
                statistics = [np.maximum(statistics[0], self._unseen_agreement(fits[0]))]
        lines = [self.lines(fit, control) for fit, control in zip(fits, controls, strict=True)]
        if self.alarms:
            self.cuts[source] = cut = self._cut(self.alarms, fits[0], features)
            lines[0] += self.alarms.lines(cut)
            fits[0].arrays |= {"threshold": np.array([cut.threshold])} if cut else {}
        return list(map(Scored, lines, statistics)), fits[-1]

    def _cut(self, alarms: Alarms, fit: Fit, features: Features) -> Cut | None:
        positive, arrays = self.question.positive or 0, fit.arrays
        scores = log_odds((fit.predicted[:, 0] if fit.alike is None else fit.alike)[self.tested])[:, positive]
        if "query" in arrays:  # `features` are not what it reads
            return alarms.cut(scores, None)
        return alarms.cut(
            scores, log_odds((features.dot(arrays["weights"]) + arrays["bias"])[self.tested])[:, positive]
        )

    def lines(self, fit: Fit, control: Fit | None) -> list[dict[str, Any]]:
        crossed, lines, controls = len(self.folds.tested) > 1, [], {}
        if control:
            folds = self.problem.folds_of(1)
            controls = self._scores(control, folds, Jackknife(np.zeros(folds.mask(folds.tested).sum(), int)))
        for metric, scores in self._scores(fit, self.folds, self.jack).items():
            line: dict[str, Any] = {
                "metric": metric,
                "score": number(scores[0, 0]),
                **score_interval(self.jack, metric, scores, crossed),
                "p_value": None,
                "chance": chance(metric, self.problem.targets[0][self.tested]),
                "control": number(controls[metric][0, 0]) if control else None,
                **dict.fromkeys(("baseline", "baseline_kind", "margin", "margin_low", "margin_high")),
                "ceiling": self.ceilings.get(fit.degree or 1, {}).get(metric),
                "n": int(self.tested.sum()),
                "degree": fit.degree,
                "penalty": fit.penalty,
                "polynomial": self.question.polynomial(fit),
            }
            if known := self.baselines.get((fit.degree, metric)):
                if known[1][0, 0] < line["chance"]:  # a margin over a baseline that misleads would flatter
                    known = "constant guess", np.full(scores.shape, line["chance"])
                line |= {"baseline": float(known[1][0, 0]), "baseline_kind": known[0]}
                line |= margin(self.jack, scores, known[1], crossed)
            lines.append(line)
        return lines

    def best_lines(self) -> list[dict[str, Any]]:
        """The lines of `probe_best`. The site that it names is the one that most folds chose."""
        found = []
        for best in self.best.values():
            ((site, votes),) = Counter(best.sites.values()).most_common(1)
            place = site.columns | {"chosen_by": votes / len(best.sites)}
            found += [place | line for line in self.lines(best.fit, None)]
            if self.alarms:
                found += [place | line for line in self.alarms.lines(self._best_cut(best, site))]
        return found

    def _best_cut(self, best: Best, named: Source) -> Cut | None:
        """Each fold's positives are flagged at the site that the other folds chose."""
        if not (self.alarms and (cut := self.cuts[named])):
            return None
        flags, fold = cut.flags.copy(), self.folds.fold[self.tested]
        for each, source in best.sites.items():
            own = (fold == each) & self.alarms.positive
            flags[own] = (self.cuts[source] or cut).flags[own]
        return cut._replace(flags=flags)

    def predictions(self, source: Source, fit: Fit) -> pl.DataFrame:
        table = self.index.select("example_id", "position").with_columns(fold=self.folds.fold)
        table = table.with_columns(**self.question.describe(fit, self.folds.fold)).filter(self.tested)
        return table.with_columns(flagged=cut.flags[:, 0]) if (cut := self.cuts.get(source)) else table

    def agreement(self, fit: Fit, features: Features) -> np.ndarray:
        """The test of a held-out slice: its labels are permuted, and the predictions stay."""
        labels, n_classes = self.problem.targets[0], self.problem.n_classes
        if (vectors := self.question.vectors) is not None:
            axes = self.question.axes
            actual, predicted = (vectors @ axes)[labels], features.dot(fit.arrays["weights"] @ axes)
            return standardised(self._test.agreement(actual[self.tested], predicted[self.tested]))
        if n_classes:
            actual = np.eye(n_classes)[labels]
        elif self.question.kind == "reverse":
            actual = powers(labels, self.question.degree, *fit.arrays["scaling"])
        else:
            actual = fit.actual[:, :1]
        if self.question.kind == "reverse":
            predicted = features.dot(fit.arrays["weights"])
        elif n_classes:
            predicted = _centred_scores(fit.predicted[:, 0])
        else:
            predicted = fit.predicted[:, :1]
        return standardised(self._test.agreement(actual[self.tested], predicted[self.tested]))

    def _unseen_agreement(self, fit: Fit) -> np.ndarray:
        """That test for folds 0 and 1, as the probe of the other three predicts them. It sees what was learned."""
        lines = self.folds.mask((0, 1))
        scores = fit.predicted[lines, np.where(self.folds.fold[lines], N_FOLDS - 1, 1)]
        actual = np.eye(self.problem.n_classes)[self.problem.targets[0][lines]]
        return standardised(self._unseen_test.agreement(actual, _centred_scores(scores)))

    def forget_draws(self) -> None:
        """They are the same when they are made again."""
        for name in ("_test", "_unseen_test", "_label_columns"):
            vars(self).pop(name, None)

    @cached_property
    def _test(self) -> PermutationTest:
        return self._test_of(self.tested if self.sliced else slice(None))

    @cached_property
    def _unseen_test(self) -> PermutationTest:
        return self._test_of(self.folds.mask((0, 1)))

    def _test_of(self, lines: np.ndarray | slice) -> PermutationTest:
        given = self.problem.given
        return PermutationTest(
            self.problem.targets[0][lines],
            self.rows[lines],
            self.folds.group[lines],
            self.examples[lines],
            None if given is None else given[lines],
            self.most_rows,
            np.random.default_rng([self.question.seed, 7, self.part]),
        )

    @cached_property
    def _label_columns(self) -> np.ndarray:
        vectors = None if self.question.vectors is None else self.question.vectors @ self.question.axes
        return self._test.label_columns(self.problem.n_classes, self.question.degree, vectors)

    def _spans(self, features: Features, weights: np.ndarray) -> np.ndarray:
        """See `FittedProbe.spans`."""
        train = self.folds.mask(self.folds.final)
        along = features.dot(directions(weights))[train]
        if not self.problem.n_classes:
            return along.std(0)
        members = np.eye(self.problem.n_classes)[self.problem.targets[0][train]]
        inside, outside = (ratio((along * side).sum(0), side.sum(0)) for side in (members, 1 - members))
        return np.abs(inside - outside)

    def _check(self, fit: Fit, name: str) -> None:
        if not fit.converged:
            self.unconverged.append(name)

    def _scores(self, fit: Fit, folds: Folds, jack: Jackknife) -> dict[str, np.ndarray]:
        return scores_of(self.question, fit, folds, folds.mask(folds.tested), jack)


def _centred_scores(scores: np.ndarray) -> np.ndarray:
    known = np.where(scores > NEVER / 2, scores, np.nan)
    return np.nan_to_num(known - np.nanmean(known, axis=1, keepdims=True))


def scores_of(
    question: Question, fit: Fit, folds: Folds, tested: np.ndarray, jack: Jackknife
) -> dict[str, np.ndarray]:
    """Each metric of some tested samples, as `jack` gives it."""
    actual, predicted = fit.actual[tested], fit.predicted[tested]
    if question.kind == "reverse":
        return variance_scores(jack, actual, predicted)
    if question.vectors is not None:
        return {"r2": vector_r2(jack, question.vectors[actual[:, 0]], predicted)}
    if question.classes:
        return class_scores(jack, actual[:, 0], predicted, fit.balanced(folds.fold)[tested])
    return {"r2": r2(jack, actual, predicted)}


def with_p_values(scored: list[Scored]) -> list[dict[str, Any]]:
    """The lines of a whole sweep, which is the family of its p-values."""
    tested = [each for each in scored if each.statistic is not None]
    p_values = family_p_values(np.array([each.statistic for each in tested])) if tested else []
    for each, p_value in zip(tested, p_values, strict=True):
        for line in (line for line in each.lines if "p_value" in line):
            line["p_value"] = p_value
    return [line for each in scored for line in each.lines]
