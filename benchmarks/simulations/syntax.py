"""Prompts from CausalGym's templates, and a model's run on them."""

import random
import re
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from midstream.extract import LoadedModel, extract, load_model
from midstream.store import Run

PAIRS, AGREEING = 200, 0.8
Row = dict[str, Any]


def draw_pairs(task: Row, seed: int) -> list[Row]:
    """Two prompts to a pair, which differ only in the words that carry the label. `regions` has each word's end."""
    rng, template, variables, rows = random.Random(seed), task["templates"][0], task["variables"], {}
    space = " " * task["result_prepend_space"]
    for pair in range(20 * PAIRS):
        places, answer, both = {}, rng.random(), []
        for value in task["labels"]:
            text, regions, shared = "", {}, None
            for literal, name in re.findall(r"([^{]*)(?:\{([^}]+)\})?", template):
                text += literal
                if name:
                    typed = isinstance(variables[name], dict)
                    words = variables[name][value] if typed else variables[name]
                    place = rng.random() if typed else places.setdefault(name.partition(".")[0], rng.random())
                    text += (word := words[int(place * len(words))])
                    shared = word if not typed and len(words) > 2 else shared
                    regions[name] = len(text)
            right = task["labels"][value]
            both.append(
                {
                    "prompt": text,
                    "value": value,
                    "answer": space + right[int(answer * len(right))],
                    "regions": regions,
                    "shared": shared,
                }
            )
        if len(rows) < 2 * PAIRS and not rows.keys() & {each["prompt"] for each in both}:
            for own, other in (both, both[::-1]):
                rows[own["prompt"]] = own | {"wrong": other["answer"], "pair": pair}
    return list(rows.values())


def useless_labels(rows: list[Row], seed: int) -> pl.DataFrame:
    """`idle` splits the words of the last slot that a pair shares. `proxy` is the label in 80% of the prompts."""
    rng, first = random.Random(seed), rows[0]["value"]
    words = sorted({row["shared"] for row in rows})
    half = set(rng.sample(words, len(words) // 2))
    proxy = [(row["value"] == first) == (rng.random() < AGREEING) for row in rows]
    frame = pl.DataFrame(
        [{name: row[name] for name in ("prompt", "value", "answer", "wrong")} for row in rows]
    )
    return frame.with_columns(idle=pl.Series(row["shared"] in half for row in rows), proxy=pl.Series(proxy))


@cache
def loaded(model: str) -> LoadedModel:
    return load_model(model, dtype="float32")


def extracted(model: str, frame: pl.DataFrame, out: Path, **options: Any) -> Run:
    return extract(
        loaded(model), prompts=frame, answer_column="answer", bos=True, sites="resid_post", out=out, **options
    ).run()
