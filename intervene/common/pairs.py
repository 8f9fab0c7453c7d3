"""Pairs: a base prompt that is run and edited, a source that an edit can take values from, and their group."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ...analyze.common.samples import codes, default_group, link
from ...schemas.examples import common_prefix
from ...schemas.sites import Names
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from .cases import Case, draw, load_cases, matching_ids
from .sources import Named, load_sources, named_sources


class Pair(NamedTuple):
    number: int
    base: Case
    source: Case
    """The base itself, where an edit needs no other prompt."""
    group: int
    """Pairs of one group are related, and count as one observation."""
    example: Case
    """The one whose labels hold the answers, whichever of the two is run. At first it is the base."""

    @property
    def common(self) -> int:
        """How many first positions have the same activations in both."""
        edited = [
            position
            for case in (self.base, self.source)
            for each in case.edits
            for position in each.positions
        ]
        return min([common_prefix(self.base.tokens, self.source.tokens), *edited])


class Pairs(list[Pair]):
    @classmethod
    def of(
        cls, bases: Sequence[Case], sources: Sequence[Case] | None, groups: Sequence[int] | np.ndarray
    ) -> "Pairs":
        return cls(map(Pair, range(len(bases)), bases, sources or bases, map(int, groups), bases))

    @property
    def groups(self) -> np.ndarray:
        return np.array([pair.group for pair in self])

    def reversed(self) -> "Pairs":
        return Pairs(pair._replace(base=pair.source, source=pair.base) for pair in self)

    def where(self, kept: Sequence[bool] | np.ndarray) -> "Pairs":
        """Some of them, numbered anew."""
        some = (pair for pair, keep in zip(self, kept, strict=True) if keep)
        return Pairs(pair._replace(number=number) for number, pair in enumerate(some))

    def at_random(self, candidates: Sequence[Case], at: Names, seed: int) -> "Pairs":
        """Each base with a random one of the other prompts that line up with it, or else with itself."""
        rng, alike, pairs = np.random.default_rng([seed, 2]), defaultdict(list), Pairs()
        for case in candidates:
            alike[case.shape(at)].append(case)
        for pair in self:
            others = [
                each
                for each in alike[pair.base.shape(at)]
                if not np.array_equal(each.tokens, pair.base.tokens)
            ]
            pairs.append(pair._replace(source=others[rng.integers(len(others))] if others else pair.base))
        return pairs

    def samples(self, index: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows of an index for each `_pair`'s base, each position once; and in line with them its source's.

        The two line up by mark, whatever the marks' order.
        """
        key = ["_pair", *["mark"] * ("mark" in index.columns)]
        bases, sources = (
            pl.DataFrame({"_pair": [pair.number for pair in self], "example_id": ids})
            .join(index, on="example_id", maintain_order="left_right")
            .with_columns(_turn=pl.int_range(pl.len()).over(key))
            for ids in ([pair.base.id for pair in self], [pair.source.id for pair in self])
        )
        bases = bases.unique(["_pair", "position"], keep="first", maintain_order=True)
        return bases, bases.select(*key, "_turn").join(sources, on=[*key, "_turn"], maintain_order="left")


def choose_pairs(
    run: Run,
    source: str | None = None,
    *,
    where: str | None = None,
    sample: int | None = 20,
    group: str | None = None,
    seed: int = 0,
) -> Pairs:
    """A seeded sample of the examples as bases. The label `source` holds each one's source: an id, or any prompt."""
    named = named_sources(run, source) if source else None
    having = require_having(matching_ids(run, where), named, f"a second prompt, named by `{source}`")
    return draw_pairs(run, having, named, sample, group, seed)


def require_having(chosen: list[int], having: Container[int] | None, needs: str) -> list[int]:
    """Those of the chosen examples that are among `having`, which `needs` puts in words."""
    if not (kept := [each for each in chosen if having is None or each in having]):
        raise InputError(f"No chosen example has {needs}.")
    if len(kept) < len(chosen):
        remark(f"{len(kept):,} of {len(chosen):,} examples have {needs}.")
    return kept


def draw_pairs(
    run: Run,
    ids: list[int],
    named: Named | None,
    sample: int | None,
    group: str | None,
    seed: int,
    at: Names = "last",
) -> Pairs:
    """A pair and its reverse are of one group."""
    bases, label = load_cases(run, draw(ids, sample, seed)), group_label(run, group, at)
    sources = bases if named is None else load_sources(bases, named)
    couples = [sorted((base.id, source.id)) for base, source in zip(bases, sources, strict=True)]
    groups = codes(pl.Series([case.labels[label] for case in bases]))
    return Pairs.of(
        bases, sources, link([np.unique(couples, axis=0, return_inverse=True)[1].ravel(), groups])
    )


def pairs_of_samples(run: Run, index: pl.DataFrame, group: str | None = None) -> Pairs:
    """The examples of an index, each as its own source. A group is one value of that column."""
    examples = index.unique("example_id", keep="first").sort("example_id")
    return Pairs.of(
        load_cases(run, examples["example_id"].to_list()), None, codes(examples[group or "example_id"])
    )


def group_label(run: Run, group: str | None, at: Names | None) -> str:
    """The label that says which examples are related: the user's, or else the task's or that of near-duplicates."""
    group = group or default_group(run, at) or "example_id"
    require_choice("label of an example", group, run.examples.columns)
    return group
