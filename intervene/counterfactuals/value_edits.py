"""The value edit: add μ(new) − μ(old), where μ is what a site holds for a value of the label alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from ...analyze.common.samples import codes, slices
from ...schemas.sites import Site
from ...store.runs import Run
from ..common.sample_edits import SampleEdit, random_directions
from .rules import Line

N_FOLDS = 5
MAX_EXAMPLES, MAX_BYTES = 10_000, 2**29
MAX_VALUES, KNOTS = 512, 8
MAX_COLUMNS, TOKENS_BACK = 1500, 16
RIDGE = 0.1


class Basis:
    """A label as a column for each common value; or, for a number that seldom repeats, for each knot of a line."""

    def __init__(self, column: pl.Series, group: np.ndarray) -> None:
        frame = pl.DataFrame({"value": column, "group": group})
        counts = frame.group_by("value").agg(lines=pl.len(), groups=pl.n_unique("group"))
        shared = counts.filter(pl.col("groups") > 1).sort("lines", "value", descending=True).head(MAX_VALUES)
        self.places = {value: place for place, value in enumerate(shared["value"])}
        self.knots = None
        if column.dtype.is_numeric() and 2 * shared["lines"].sum() < len(column):
            self.knots = np.unique(np.quantile(column.cast(pl.Float64).to_numpy(), np.linspace(0, 1, KNOTS)))

    def __call__(self, values: Sequence[Any] | pl.Series) -> np.ndarray:
        """A value that only one group has is a row of zeros: its mean would be that group's inputs."""
        if self.knots is not None:
            numbers = np.asarray(values, float)
            return np.column_stack([np.interp(numbers, self.knots, peak) for peak in np.eye(len(self.knots))])
        places = np.array([self.places.get(value, -1) for value in values])
        return (places[:, None] == np.arange(len(self.places))).astype(float)


class ValueEdits:
    """μ for the samples of `index`: for each mark apart, or in a toy model for each position.

    μ is a mean over other groups than the edited example's, adjusted for the `covariates` and the tokens, by how
    they act among samples of one value. With None, it is a plain mean. All that a `rival` label could account
    for is taken out.
    """

    def __init__(
        self,
        run: Run,
        index: pl.DataFrame,
        target: str,
        group: str,
        covariates: Sequence[str] | None,
        rival: str | None,
        seed: int,
    ) -> None:
        self.run, self.index, self.target, rng = run, index, target, np.random.default_rng([seed, 6])
        self.by = "mark" if run.kind.has_tokenizer and "mark" in index.columns else "position"
        examples = index.unique("example_id", keep="last", maintain_order=True)
        groups = codes(examples[group])
        fold = _folds(groups, codes(examples[target]), rng)
        self.folds = dict(zip(examples["example_id"], fold.tolist(), strict=True))
        most = min(MAX_EXAMPLES, MAX_BYTES * examples.height // (4 * run.width * index.height))
        kept = np.sort(rng.permutation(examples.height)[:most])
        self.basis = Basis(examples[target][kept], groups[kept])
        rivals = rival and Basis(examples[rival][kept], np.arange(len(kept)))
        self.reference = index.join(examples[kept], on="example_id", how="semi", maintain_order="left")
        self.parts: dict[Any, tuple[np.ndarray, np.ndarray]] = {}
        """For each mark or position, its lines, and the weights (folds, values, lines) that make μ of them."""
        self.known: list[np.ndarray] = []
        """For each fold, the projection onto the differences between values that can be estimated."""
        for key, lines in sorted(slices(self.reference, self.by), key=lambda part: len(part[1])):
            part = self.reference[lines]
            values, given = self.basis(part[target]), _columns(run, part, covariates)
            excluded = rivals(part[rival]) if rival and rivals else np.zeros((len(lines), 0))
            weights, fold = np.zeros((N_FOLDS, *values.T.shape)), self._fold(part)
            for number in range(N_FOLDS):
                others = (fold != number) & values.any(1)
                weights[number][:, others] = _adjusted_means(values[others], given[others], excluded[others])
            self.parts[key], self.known = (lines, weights), list(weights @ values)

    def allows(self, mine: Line, theirs: Line) -> bool:
        """Whether other groups show what the donor's value differs by from the example's."""
        old, new = self.basis([mine[self.target], theirs[self.target]])
        known = self.known[self.folds[mine["example_id"]]]
        return bool(old.any() and new.any() and np.allclose((new - old) @ known, new - old, atol=1e-6))

    def moves(self, site: Site, samples: pl.DataFrame, donors: pl.DataFrame) -> np.ndarray:
        """What to add to each sample, so that it holds its donor's value."""
        change, fold = self.basis(donors[self.target]) - self.basis(samples[self.target]), self._fold(samples)
        needed = self.reference[self.by].is_in(samples[self.by].unique().to_list())
        stored, places = (
            self.run.values(site, self.reference.filter(needed)),
            np.cumsum(needed.to_numpy()) - 1,
        )
        moves = np.zeros((samples.height, self.run.width), np.float32)
        for key, here in slices(samples, self.by):
            if key in self.parts:
                lines, weights = self.parts[key]
                values = stored[places[lines]]
                means = weights.astype(np.float32) @ (values - values.mean(0))
                for number in range(N_FOLDS):
                    own = here[fold[here] == number]
                    moves[own] = change[own] @ means[number]
        return moves

    def _fold(self, samples: pl.DataFrame) -> np.ndarray:
        return np.array([self.folds[example_id] for example_id in samples["example_id"]])


def random_edits(
    run: Run,
    reference: pl.DataFrame,
    edit: SampleEdit,
    changes: np.ndarray,
    count: int,
    seed: int,
    within: str | None,
) -> Iterator[SampleEdit]:
    """Value edits with the norms of `edit`, each from its own fixed random μ, which is shaped like the stream.

    `changes` has, for each sample, its new value less its old, in some basis. The shape is that `within` the values of
    a label, if one is named: where the stream varies mostly with that label, random edits would be the real one.
    """

    def read(site: Site, samples: pl.DataFrame) -> np.ndarray:
        values = run.values(site, samples)
        centred = values.copy()
        for _, rows in slices(samples, within):
            centred[rows] -= values[rows].mean(0)
        return centred if within and np.abs(centred).max() > 1e-5 * np.abs(values).max() else values

    changes, norms = changes[:, changes.any(0)], np.linalg.norm(edit.values, axis=1, keepdims=True)
    for table in np.split(
        random_directions(read, edit.site, reference, count * changes.shape[1], seed), count
    ):
        drawn = changes @ table
        lengths = np.maximum(np.linalg.norm(drawn, axis=1, keepdims=True), np.finfo(np.float32).tiny)
        yield edit.adding((drawn / lengths * norms).astype(np.float32))


def _folds(group: np.ndarray, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whole groups are dealt value by value, so that those of one value fall in different folds."""
    first = np.unique(group, return_index=True)[1]
    order = np.argsort(value[first] + rng.random(len(first)))
    return (np.argsort(order) % N_FOLDS)[group]


def _columns(run: Run, part: pl.DataFrame, labels: Sequence[str] | None) -> np.ndarray:
    """A column for each measured label, and for each common value of any other, or of one of the last tokens."""
    if labels is None:
        return np.zeros((part.height, 0))
    measured = [name for name in labels if part[name].dtype.is_float()]
    levels = [codes(part[name]) for name in labels if name not in measured]
    if run.kind.has_tokenizer:
        tokens = run.tokens.join(part, on="example_id", how="semi").select(
            "example_id", "position", "token_id"
        )
        for back in range(TOKENS_BACK):
            earlier = part.select("example_id", pl.col("position") - back)
            levels.append(
                codes(earlier.join(tokens, on=earlier.columns, how="left", maintain_order="left")["token_id"])
            )
    common = [
        (count, place, level)
        for place, each in enumerate(levels)
        for level, count in enumerate(np.bincount(each))
        if 1 < count < part.height
    ]
    columns = [levels[place] == level for _, place, level in sorted(common, reverse=True)[:MAX_COLUMNS]]
    for name in measured:
        numbers = np.nan_to_num(part[name].to_numpy().astype(float))
        columns.append((numbers - numbers.mean()) / (numbers.std() or 1))
    return np.array(columns, float).reshape(-1, part.height).T


def _adjusted_means(values: np.ndarray, given: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """The weights (values, samples) of an analysis of covariance, in which the covariates' slopes are penalised."""

    def inverse(columns: np.ndarray) -> np.ndarray:
        scales, axes = np.linalg.eigh(columns.T @ columns)
        kept = scales > 1e-9 * len(columns)
        return axes[:, kept] / scales[kept] @ (columns @ axes[:, kept]).T

    without = inverse(excluded)
    values, given = values - excluded @ (without @ values), given - excluded @ (without @ given)
    means = inverse(values)
    within = given - values @ (means @ given)
    penalised = within.T @ within + RIDGE * np.eye(given.shape[1])
    return means - np.linalg.solve(penalised, (means @ given).T).T @ within.T
