"""Indirect objects: after two names and the repeat of one, the sentence goes on with the other."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from ..schemas.examples import Example, Mark
from ..schemas.sites import STREAM
from ..system.errors import InputError
from .base import Labels, Task
from .judging import judge_words
from .marking import Template

# All have one shape, and every word is one token in GPT-2, so that positions line up across prompts.
TEMPLATES = [
    "When {first} and {second} got to the {place}, {third} handed a {item} to",
    "After {first} and {second} walked into the {place}, {third} gave the {item} to",
    "While {first} and {second} waited at the {place}, {third} passed the {item} to",
    "Once {first} and {second} arrived at the {place}, {third} offered a {item} to",
    "As {first} and {second} stood outside the {place}, {third} threw the {item} to",
    "Before {first} and {second} drove to the {place}, {third} sent a {item} to",
]
NAMES = """Adam Alice Amy Anna Ben Carl Chris Daniel David Emily Emma Eric Frank George Helen Henry Jack James Jane
Jason Julia Karen Kate Kevin Laura Linda Lisa Lucy Maria Mark Martin Michael Paul Peter Rachel Robert Sam Sarah
Simon Susan"""
PLACES = "airport bank beach garden hospital hotel library market museum office school station"
ITEMS = "ball book bottle camera card coin key letter map pen ring ticket"
SIZE = 300
MOST = 1_000_000


def _lines(seed: int) -> Iterator[dict[str, Any]]:
    """In threes: a prompt; its partner, which repeats the other name; and one with three other names."""
    rng, seen = random.Random(seed), set()
    while True:
        a, b, *others = rng.sample(NAMES.split(), 5)
        scene = {"template": rng.randrange(len(TEMPLATES))}
        scene |= {"place": rng.choice(PLACES.split()), "item": rng.choice(ITEMS.split())}
        if (key := (a, b, *scene.values())) in seen:
            continue
        triple = len(seen)
        seen.add(key)
        orders = [("ABBA", "first", a, b), ("BABA", "second", b, a)]
        for turn, (order, io_place, io, s) in enumerate(orders[::-1] if triple % 2 else orders):
            labels = {"order": order, "io": io, "s": s, "answer": io, "io_place": io_place}
            labels |= {"partner": 3 * triple + 1 - turn, "clean": None, "triple": triple}
            yield labels | {"first": a, "second": b, "third": s} | scene
        names = dict(zip(("first", "second", "third"), others, strict=True))
        yield {"order": "ABC", "clean": 3 * triple, "triple": triple} | names | scene


class IndirectObjects(Task):
    name = "ioi"
    description = (
        "Indirect object identification. Each prompt names two people and repeats one of them, and the model should "
        "go on with the other. A third of the prompts name three different people instead: they have no right "
        "answer, and only patching and ablation use them."
    )
    meanings = {
        "io": "the right name, which is not repeated",
        "s": "the wrong name, which is repeated",
        "io_place": "whether the right name is the first or the second of the two. With the other value, the other "
        "name would be right.",
        "order": "a second name for io_place: ABBA is first, BABA is second, and ABC has no right name",
        "first": "the first name",
        "second": "the second name",
        "third": "the third name",
        "triple": "the number of a set of three prompts that differ only in their names",
        "partner": "the prompt that repeats the other name",
    }
    places = {
        "io": "the right name",
        "s1": "the repeated name, the first time",
        "s2": "the repeated name, the second time",
    }
    groups = {"*": "triple"}
    sites = (*STREAM, "z", "pattern")
    inputs = ("first", "second", "third")
    strata = ("template",)
    corrupted = "partner"
    judge = staticmethod(judge_words)

    def __init__(self, *, sample: int = SIZE, seed: int = 0, against: str | None = None) -> None:
        """It draws its own sample, since one of single prompts would part them from their partners."""
        if sample > MOST:
            raise InputError(
                f"--sample is too large: {sample:,}. The ioi task makes at most {MOST:,} prompts."
            )
        lines = [{"example_id": i, **line} for i, line in zip(range(sample), _lines(seed), strict=False)]
        super().__init__(pl.DataFrame(lines, schema_overrides={"clean": pl.Int64}), against=against)

    def example(self, labels: Labels, tokenizer: Any) -> Example:
        prompt, spans = Template(TEMPLATES[labels["template"]]).fill(labels)
        if labels["io"] is None:
            return Example(prompt)
        io, s1 = ("first", "second") if labels["io_place"] == "first" else ("second", "first")
        marks = [Mark(name, spans[field][0]) for name, field in (("io", io), ("s1", s1), ("s2", "third"))]
        return Example(prompt, marks=marks, answers=[labels["io"]])

    @staticmethod
    def against_label(options: Mapping[str, Any]) -> str | None:
        return options.get("against", "s")

    @staticmethod
    def counterfactual(target: str, labels: Labels, value: Any) -> str | None:
        """Another name is its own answer. Another place gives the name that stands there."""
        if labels["io"] is None or value is None:
            return None
        if target == "io_place":
            return labels[value]
        return value if target == "io" else None
