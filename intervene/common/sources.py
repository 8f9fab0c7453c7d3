"""The sources that a label names: other examples of the run, or prompts that it lacks."""

import re
from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from os.path import commonprefix

import numpy as np
import polars as pl

from ...schemas.examples import Example, common_prefix
from ...schemas.options import split_key
from ...store.labels.own_text import OwnText
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from .cases import Case, load_cases

WORDS = re.compile(r"\w+|\W")
Named = dict[int, int | str]
"""For each example, another's id, or a prompt that the run lacks."""


def load_sources(bases: Sequence[Case], named: Named) -> list[Case]:
    wanted = [named[case.id] for case in bases]
    stored = iter(load_cases(bases[0].run, [each for each in wanted if isinstance(each, int)]))
    new = iter(
        _rewritten([(case, each) for case, each in zip(bases, wanted, strict=True) if isinstance(each, str)])
    )
    return [next(stored if isinstance(each, int) else new) for each in wanted]


def named_sources(run: Run, named: str) -> Named:
    """`named` is a label that holds another example's `example_id` or any prompt; or `LABEL=KEY`, for its KEY."""
    examples = run.examples
    column, key = split_key(named)
    run.look_for(column, key or "id")
    require_choice("label of an example", column, examples.columns)
    guessed, takes_prompts = (
        not key,
        key in (None, "prompt") and examples[column].dtype == pl.String and run.kind.has_tokenizer,
    )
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
    if guessed and takes_prompts:
        _require_prompts(
            run, column, {example: each for example, each in found.items() if isinstance(each, str)}
        )
    return found


def _require_prompts(run: Run, column: str, texts: dict[int, str]) -> None:
    """Keys, or the values of a template's slot, would be run as prompts and give numbers that look sound."""
    examples, own, distinct = run.examples, OwnText(run.manifest), set(texts.values())
    for other in examples.select(pl.col(pl.String)).drop(column, "prompt", "prediction").get_columns():
        holds = other.is_unique().all() and 2 * len(distinct & set(other)) > len(distinct)
        if holds and all(len(each.split()) == 1 for each in distinct) and not other.equals(examples[column]):
            raise InputError(
                f"{column} holds values of {other.name}, and not prompts. Write {column}={other.name}."
            )
    prompts = dict(examples["example_id", "prompt"].rows())
    short = [text for example, text in texts.items() if 2 * len(text) < len(own.of(prompts[example]))]
    if 2 * len(short) > len(texts):
        raise InputError(
            f"{column} holds texts such as {short[0][:60]!r}, far shorter than the prompts. To put one in the place of "
            f"a label's value, give replace(prompt, LABEL, {column}). If they are prompts, write {column}=prompt."
        )


def stored_partners(run: Run, named: str) -> dict[int, int]:
    """For a method that reads its sources' activations from the store."""
    found = {base: source for base, source in named_sources(run, named).items() if isinstance(source, int)}
    if not found:
        raise InputError(f"No value of {named} is the prompt of an example of the run. Write {named}=KEY.")
    return found


def _rewritten(asked: Sequence[tuple[Case, str]]) -> list[Case]:
    """Each example with another text, which gets the run's preamble, chat template and BOS. It keeps its labels."""
    from ...extract.pipeline.encoder import run_encoder

    if not asked:
        return []
    run, cases = asked[0][0].run, []
    if not (frame := OwnText(run.manifest)).known:
        raise InputError(
            "This run's prompts have no one frame around your own text, so a prompt that it lacks cannot be set as "
            "they were. Extract both prompts of each pair."
        )
    encoder, chat = run_encoder(run, None, None, 0), bool(run.manifest.task.options.get("chat"))

    def likeness(before: str, after: str) -> float:
        couples = ((case.labels["prompt"], before + text + after) for case, text in asked[:5])
        return sum(SequenceMatcher(None, WORDS.findall(a), WORDS.findall(b)).ratio() for a, b in couples)

    # A text that was made from the whole prompt has the frame already, though it may have changed that too.
    framed = likeness("", "") >= likeness(frame.before, frame.after)
    for case, text in asked:
        whole = framed or (text.startswith(frame.before) and text.endswith(frame.after))
        prompt = text if whole else frame.before + text + frame.after
        tokens = encoder.encode(Example(prompt, templated=chat)).tokens
        cases.append(Case(run, case.labels | {"prompt": prompt}, tokens, _moved_marks(case, tokens)))
    old, new = asked[0][0].labels["prompt"], cases[0].labels["prompt"]
    start = max(len(commonprefix([old, new])) - 60, 0)
    old, new = (
        "…" * bool(start) + each[start : start + 160] + "…" * (len(each) > start + 160) for each in (old, new)
    )
    remark(f"Prompts that the run lacks are run as new text, such as {new!r} for {old!r}.")
    return cases


def _moved_marks(case: Case, tokens: np.ndarray) -> dict[str, list[int]]:
    """Where the lengths differ, marks are found by the start or the end that the two texts share, or are lost."""
    length, shift = len(case.tokens), len(tokens) - len(case.tokens)
    start = length if not shift else common_prefix(case.tokens, tokens)
    end = length - min(common_prefix(case.tokens[::-1], tokens[::-1]), min(length, len(tokens)) - start)
    moved = {
        mark: [each if each < start else each + shift for each in positions]
        for mark, positions in case.marks.items()
        if all(each < start or each >= end for each in positions)
    }
    return moved | {"last": [len(tokens) - 1]}
