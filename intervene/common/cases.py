"""A run's examples as an experiment needs them: with their tokens, marks and labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from ...analyze.common.samples import choose_samples, find_examples
from ...schemas.edits import Edit
from ...schemas.sites import EDITABLE, SITES, Names, Numbers, parse_names
from ...schemas.units import Inner
from ...schemas.vocabulary import spell_out
from ...store.runs import KEY, Run
from ...system.errors import InputError, require_at_least

INNER = [name for name in EDITABLE if name not in SITES]


def inner_of(run: Run, sites: Sequence[str]) -> Inner:
    """How many heads and neurons the run's model has, whether or not it stores any. It must have these sites."""
    from ...extract.model.families import inner_shape, require_inner_site

    model = run.manifest.model
    inner = model.inner or inner_shape(model.config, model.width)
    for name in sites:
        require_inner_site(name, inner, model.family)
    return inner


def width_of(run: Run, site: str) -> int:
    if site in run.additions.sites:
        return run.added_site(site).width
    return inner_of(run, [site]).width(site) if site in INNER else run.width


@dataclass(frozen=True, eq=False)
class Case:
    """A prompt, with its example's labels."""

    run: Run
    labels: dict[str, Any]
    tokens: np.ndarray
    marks: dict[str, list[int]]
    edits: Sequence[Edit] = ()
    """Those that are part of it, such as noise that corrupts it. They have been placed."""

    @property
    def id(self) -> int:
        return self.labels["example_id"]

    def __str__(self) -> str:
        return f"example {self.id}" + (f" ({self.labels['prompt'][-60:]!r})" if self.labels["prompt"] else "")

    @cached_property
    def texts(self) -> list[str]:
        """Of its tokens. A toy model's are empty."""
        return (
            spell_out(self.run.tokenizer, self.tokens.tolist())
            if self.run.kind.has_tokenizer
            else [""] * len(self.tokens)
        )

    def positions(self, at: Names) -> list[int]:
        """Those of some marks, mark by mark and each once; or `all`."""
        return list(self._named(at))

    def shape(self, at: Names) -> tuple[str, ...]:
        """A name for each of `positions`. Prompts with the same names line up."""
        return tuple(self._named(at).values())

    def _named(self, at: Names) -> dict[int, str]:
        """A first token is unlike all others, so among `all` it has a name of its own."""
        if (marks := parse_names(at)) == ["all"]:
            return {position: "later" if position else "first" for position in range(len(self.tokens))}
        named: dict[int, str] = {}
        for mark in marks:
            named |= {position: mark for position in self.marks.get(mark, []) if position not in named}
        return named

    def place(self, edit: Edit) -> Edit:
        try:
            return edit.counted_from_0(self.run.manifest.model.n_layers).placed(
                self.marks, len(self.tokens), self.run.manifest.model.n_layers, width_of(self.run, edit.site)
            )
        except InputError as error:
            raise InputError(f"Cannot edit {self}: {error}") from None


def load_cases(run: Run, ids: Sequence[int]) -> list[Case]:
    """In the order of `ids`. What the model generated after a prompt is no part of its case."""
    if not len(ids):
        return []
    chosen = pl.col("example_id").is_in(list(ids))
    column, dtype = run.kind.input_column, run.kind.input_dtype
    in_prompt = ~pl.col("generated") if run.manifest.task.generation else True
    tokens = dict(run.lines_of("tokens", ids).filter(in_prompt).group_by("example_id").agg(column).rows())
    marks: dict[int, dict[str, list[int]]] = defaultdict(dict)
    for example_id, mark, positions in (
        run.marks.filter(chosen).group_by("example_id", "mark", maintain_order=True).agg("position").rows()
    ):
        if max(positions) < len(tokens[example_id]):
            marks[example_id][mark] = sorted(set(positions))
    labels = {row["example_id"]: row for row in run.lines_of("examples", ids).iter_rows(named=True)}
    return [Case(run, labels[i], np.array(tokens[i], dtype), marks[i]) for i in ids]


def require_in_prompt(run: Run, places: pl.DataFrame) -> None:
    """An edit to a stored generated token would leave the rest of its text as it was, which the model would not."""
    if places["position"].null_count():
        raise InputError("A mean is not a position, so it cannot be edited. Choose a mark, or all.")
    if (
        run.manifest.task.generation
        and run.tokens.filter("generated").join(places, on=KEY, how="semi").height
    ):
        raise InputError(
            "This edits prompts, and some of those tokens were generated. Choose marks of the prompt with --at. "
            "To edit while generating, give `steer` --max-new-tokens."
        )


def one_per_prompt(run: Run, lines: pl.DataFrame) -> pl.DataFrame:
    """Those of each prompt's first sample among them. An edit of a prompt is the same for all of its samples."""
    if run.samples_per_prompt == 1:
        return lines
    return lines.filter(pl.col("example_id") == pl.min("example_id").over("prompt_id"))


def matching_ids(run: Run, where: str | None) -> list[int]:
    examples = run.examples
    if where is not None:
        examples = examples.filter(run.scoped_sql().matches(examples, where))
    if examples.is_empty():
        raise InputError(f"No example of {run.name!r} is left where {where}.")
    return one_per_prompt(run, examples)["example_id"].to_list()


def draw(ids: Sequence[int], sample: int | None, seed: int) -> list[int]:
    require_at_least(1, sample=sample)
    require_at_least(0, seed=seed)
    return sorted(np.random.default_rng(seed).permutation(ids)[:sample].tolist())


def edited_samples(
    run: Run,
    at: Names,
    where: str | None,
    example: Numbers | None,
    prompt: str | None,
    sample: int | None,
    seed: int,
) -> pl.DataFrame:
    """The stored samples to edit: every chosen mark of a sample of examples, or of those named."""
    index = choose_samples(run, at, where, [])
    require_in_prompt(run, index)
    named = example is not None or prompt is not None
    ids = (
        find_examples(run, example, prompt)
        if named
        else draw(one_per_prompt(run, index)["example_id"].unique().sort().to_list(), sample, seed)
    )
    if (index := index.filter(pl.col("example_id").is_in(ids))).is_empty():
        raise InputError(f"Example {ids[0]} has no such mark, or does not pass --where.")
    return one_per_prompt(run, index).unique(["example_id", "position"], keep="first", maintain_order=True)
