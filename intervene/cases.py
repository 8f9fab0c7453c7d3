"""A run's examples as an experiment needs them: with their tokens, marks and labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ..analyze.common.samples import choose_samples, find_examples, require_run
from ..schemas.edits import Edit
from ..schemas.sites import EDITABLE, SITES, Names, Numbers
from ..schemas.units import Inner
from ..schemas.vocabulary import last_token, token_spans
from ..store.runs import KEY, Run
from ..system.errors import InputError, require_at_least, require_choice
from ..tasks.arithmetic import Arithmetic, expression_marks

INNER = [name for name in EDITABLE if name not in SITES]


def inner_of(run: Run, sites: Sequence[str]) -> Inner:
    """How many heads and neurons the run's model has, whether or not it stores any. It must have these sites."""
    from ..extract.model.families import inner_shape, require_inner_site

    model = run.manifest.model
    inner = model.inner or inner_shape(model.config, model.width)
    for name in sites:
        require_inner_site(name, inner, model.family)
    return inner


@dataclass(frozen=True)
class Case:
    run: Run
    labels: dict[str, Any]
    tokens: np.ndarray
    marks: dict[str, list[int]]

    @property
    def id(self) -> int:
        return self.labels["example_id"]

    def __str__(self) -> str:
        return f"example {self.id}" + (f" ({self.labels['prompt'][-60:]!r})" if self.labels["prompt"] else "")

    def place(self, edit: Edit) -> Edit:
        try:
            width = inner_of(self.run, [edit.site]).width(edit.site) if edit.site in INNER else self.run.width
            return edit.placed(self.marks, len(self.tokens), self.run.manifest.model.n_layers, width)
        except InputError as error:
            raise InputError(f"Cannot edit {self}: {error}") from None


def load_cases(run: Run, ids: Sequence[int]) -> list[Case]:
    """In the order of `ids`. What the model generated after a prompt is no part of its case."""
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
    if (
        run.manifest.task.generation
        and run.tokens.filter("generated").join(places, on=KEY, how="semi").height
    ):
        raise InputError(
            "This edits prompts, and some of those tokens were generated. Choose marks of the prompt with --at. "
            "To edit while generating, use `steer --max-new-tokens`."
        )


def one_per_prompt(run: Run, lines: pl.DataFrame) -> pl.DataFrame:
    """Those of each prompt's first sample among them. An edit of a prompt is the same for all of its samples."""
    if run.samples_per_prompt == 1:
        return lines
    return lines.filter(pl.col("example_id") == pl.min("example_id").over("prompt_id"))


def matching_ids(run: Run, where: str | None) -> list[int]:
    examples = require_run(run).examples
    if where is not None:
        examples = examples.filter(run.scoped_sql().matches(examples, where))
    if examples.is_empty():
        raise InputError(f"No example of {run.name!r} is left where {where}.")
    return one_per_prompt(run, examples)["example_id"].to_list()


def draw(ids: Sequence[int], sample: int | None, seed: int) -> list[int]:
    require_at_least(1, sample=sample)
    require_at_least(0, seed=seed)
    return sorted(np.random.default_rng(seed).permutation(ids)[:sample].tolist())


def named_cases(run: Run, example: Numbers | None, prompt: str | None) -> list[Case]:
    """Stored examples; or an expression of the arithmetic set that the run's sample left out."""
    try:
        return load_cases(run, find_examples(require_run(run), example, prompt))
    except InputError:
        if example is not None or not isinstance(run, Run) or run.manifest.task.name != Arithmetic.name:
            raise
        if "operands" in run.manifest.task.options:  # its ids are those of another set
            raise
    wanted = re.sub(r"[\s=]", "", str(prompt))
    found = Arithmetic().table.filter(pl.col("expression").str.replace_all(" ", "") == wanted)
    if found.is_empty():
        raise InputError(
            f"{prompt!r} is neither in the run nor in the arithmetic set, so it has no marks or labels. "
            "Extract it with --prompts and --mark."
        )
    return [_like(load_cases(run, run.examples["example_id"][:1].to_list())[0], found.row(0, named=True))]


def _like(model: Case, labels: dict[str, Any]) -> Case:
    """An expression with the preamble, template and BOS of a stored one."""
    tokenizer, stored = model.run.tokenizer, model.labels["prompt"]
    before, _, after = stored.rpartition(model.labels["expression"])
    prompt = before + labels["expression"] + after
    encoding = tokenizer.encode(prompt, add_special_tokens=False)
    shift = len(model.tokens) - len(tokenizer.encode(stored, add_special_tokens=False).ids)
    tokens = np.array([*model.tokens[: max(shift, 0)], *encoding.ids[max(-shift, 0) :]], np.int32)
    offsets = token_spans(encoding.offsets)
    marks = {
        mark.name: [(last_token(offsets, mark.span) or 0) + shift]
        for mark in expression_marks(labels, len(before))
    }
    unknown = dict.fromkeys([*model.run.additions.labels_of("examples"), *model.run.derived])
    return Case(model.run, labels | unknown | {"prompt": prompt}, tokens, marks | {"last": [len(tokens) - 1]})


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
    if index["position"].null_count():
        raise InputError("A mean is not a position, so it cannot be edited. Choose a mark, or all.")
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


def partners(run: Run, pairs: str) -> dict[int, int]:
    """For each example that names a partner in the run, the partner's id.

    `pairs` is a label that holds the partner's `example_id` or prompt, or `LABEL=KEY` for its value of KEY.
    """
    examples = run.examples
    column, _, key = pairs.partition("=")
    run.look_for(column, key or "id")
    require_choice("label", column, examples.columns)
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
    places: dict[str, list[int]] = defaultdict(list)
    for example_id, value in zip(examples["example_id"], examples[key].cast(pl.String), strict=True):
        places[value].append(example_id)
    found = {}
    for example_id, value in zip(examples["example_id"], examples[column].cast(pl.String), strict=True):
        if value is not None and value in places:
            if len(places[value]) > 1 and key != "prompt":
                raise InputError(
                    f"Several examples have the {key} {value}, so {column} names no one partner."
                )
            found[example_id] = places[value][0]
    if not found:
        raise InputError(f"No value of {column} is the {key} of an example of the run. Write {column}=KEY.")
    return found
