"""Pairs: a base prompt that is run and edited, a source that an edit can take values from, and their group."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ...analyze.common.samples import codes, default_group, link
from ...schemas.examples import common_prefix
from ...schemas.options import split_key
from ...schemas.sites import Names
from ...store.labels.own_text import OwnText
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from .cases import Case, draw, load_cases, matching_ids, rewritten

Named = dict[int, int | str]
"""For each example, another's id, or a prompt that the run lacks."""


class Pair(NamedTuple):
    number: int
    base: Case
    source: Case
    """The base itself, where an edit needs no other prompt."""
    group: int
    """Pairs of one group are related, and count as one observation."""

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
        return cls(map(Pair, range(len(bases)), bases, sources or bases, map(int, groups)))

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
        """The rows of an index for each `_pair`'s base, and in line with them its source's."""
        bases, sources = (
            pl.DataFrame({"_pair": [pair.number for pair in self], "example_id": ids}).join(
                index, on="example_id", maintain_order="left_right"
            )
            for ids in ([pair.base.id for pair in self], [pair.source.id for pair in self])
        )
        return bases, sources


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
    return sample_pairs(run, named, f"a partner named by {source}", where, sample, group, seed)


def sample_pairs(
    run: Run,
    named: Named | None,
    needs: str,
    where: str | None,
    sample: int | None,
    group: str | None,
    seed: int,
) -> Pairs:
    """`needs` is what an example has if it is `named`, in words. A pair and its reverse are of one group."""
    chosen = matching_ids(run, where)
    if not (having := [each for each in chosen if named is None or each in named]):
        raise InputError(f"No chosen example has {needs}.")
    if len(having) < len(chosen):
        remark(f"{len(having):,} of {len(chosen):,} examples have {needs}.")
    bases = load_cases(run, draw(having, sample, seed))
    sources = bases if named is None else load_sources(bases, named)
    couples = [sorted((base.id, source.id)) for base, source in zip(bases, sources, strict=True)]
    related = [np.unique(couples, axis=0, return_inverse=True)[1].ravel(), groups_of(bases, group, "last")]
    return Pairs.of(bases, sources, link(related))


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


def groups_of(cases: Sequence[Case], group: str | None, at: Names | None) -> np.ndarray:
    label = group_label(cases[0].run, group, at)
    return codes(pl.Series([case.labels[label] for case in cases]))


def load_sources(bases: Sequence[Case], named: Named) -> list[Case]:
    wanted = [named[case.id] for case in bases]
    stored = iter(load_cases(bases[0].run, [each for each in wanted if isinstance(each, int)]))
    new = iter(
        rewritten([(case, each) for case, each in zip(bases, wanted, strict=True) if isinstance(each, str)])
    )
    return [next(stored if isinstance(each, int) else new) for each in wanted]


def named_sources(run: Run, named: str) -> Named:
    """`named` is a label that holds another example's `example_id` or any prompt; or `LABEL=KEY`, for its KEY."""
    examples = run.examples
    column, key = split_key(named)
    run.look_for(column, key or "id")
    require_choice("label of an example", column, examples.columns)
    takes_prompts = not key and examples[column].dtype == pl.String and run.kind.has_tokenizer
    if not key:
        key = "example_id" if examples[column].dtype.is_integer() else "prompt"
        if key == "example_id" and "id" in examples.columns and not examples["id"].equals(examples[key]):
            raise InputError(
                f"{column} could hold an id or an example_id. Write {column}=id or {column}=example_id."
            )
    if key == "example_id" and run.samples_per_prompt > 1:
        raise InputError(
            f"With several samples of each prompt, {column} names no one example. Extract a run without --samples."
        )
    require_choice("label", key, examples.columns)
    holders: dict[str, list[int]] = defaultdict(list)
    for example_id, value in zip(examples["example_id"], examples[key].cast(pl.String), strict=True):
        holders[value].append(example_id)
    found, own, keys = Named(), OwnText(run.manifest), set(holders)
    for example_id, value in zip(examples["example_id"], examples[column].cast(pl.String), strict=True):
        value = own.as_stored(value, keys) if key == "prompt" else value
        if value is not None and value in holders:
            if len(holders[value]) > 1 and key != "prompt":
                raise InputError(
                    f"Several examples have the {key} {value}, so {column} names no one partner."
                )
            found[example_id] = holders[value][0]
        elif takes_prompts and value and value.strip():
            found[example_id] = value
    if not found:
        raise InputError(f"No value of {column} is the {key} of an example of the run. Write {column}=KEY.")
    _require_no_key(examples, column, {each for each in found.values() if isinstance(each, str)})
    return found


def _require_no_key(examples: pl.DataFrame, column: str, texts: set[str]) -> None:
    """Single words that another label holds, one to an example, are more likely its keys than prompts."""
    if texts and all(len(each.split()) == 1 for each in texts):
        for other in examples.select(pl.col(pl.String)).drop(column, "prompt", "prediction").get_columns():
            if (
                other.is_unique().all()
                and 2 * len(texts & set(other)) > len(texts)
                and not other.equals(examples[column])
            ):
                raise InputError(
                    f"{column} holds values of {other.name}, and not prompts. Write {column}={other.name}."
                )


def stored_partners(run: Run, named: str) -> dict[int, int]:
    """For a method that reads its sources' activations from the store."""
    found = {base: source for base, source in named_sources(run, named).items() if isinstance(source, int)}
    if not found:
        raise InputError(f"No value of {named} is the prompt of an example of the run. Write {named}=KEY.")
    return found
