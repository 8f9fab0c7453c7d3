"""Arithmetic transformers whose use of the intermediate is known: what each is to hold, and what to read.

All have two layers. The first gathers a and b at the last token, and the second fetches c and answers.
`circuits.py` sets such a model's weights by hand, and `interchange.py` trains them.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import GPT2Config, PreTrainedTokenizerFast

from midstream.extract import extract, load_model
from midstream.store import Run

TOKENS = [*map(str, range(109)), "*", "+", ">", "=", "no", "yes", "<end>"]
END, LAST = TOKENS.index("<end>"), 5
OPERANDS, THIRD = range(1, 10), range(1, 7)
SLIPS = 0.25


@dataclass(frozen=True)
class Mechanism:
    holds: tuple[str, ...]
    """The variables that the last token has after the first layer."""
    reads: tuple[str, ...]
    """Those of them from which the second layer answers."""
    task: str = "a * b + c"
    slips: str | None = None
    """before or after the intermediate."""
    rival: str | None = None
    """The label that a careful researcher would name with --rival."""
    by_size: bool = False
    """Built by hand, whether the intermediate is one number, and so linear in the operands."""

    @property
    def uses(self) -> bool:
        return self.reads == ("intermediate",)


ALL, ONE, OPERANDS_ONLY = ("a", "b", "intermediate"), ("intermediate",), ("a", "b")
MECHANISMS = {
    "uses it": Mechanism(ALL, ONE),
    "uses it, and slips before": Mechanism(ALL, ONE, slips="before"),
    "uses it, and slips after": Mechanism(ALL, ONE, slips="after"),
    "uses it for a yes or no": Mechanism(ALL, ONE, "a * b > c"),
    "uses a sum": Mechanism(ALL, ONE, "a + b * c", by_size=True),
    "uses it, and holds a proxy": Mechanism((*ALL, "proxy"), ONE, rival="proxy"),
    "holds it, and looks the answer up": Mechanism(ALL, OPERANDS_ONLY),
    "holds it, and looks up a yes or no": Mechanism(ALL, OPERANDS_ONLY, "a * b > c"),
    "holds a sum, and looks the answer up": Mechanism(ALL, OPERANDS_ONLY, "a + b * c", by_size=True),
    "holds it, and uses a proxy": Mechanism((*ALL, "proxy"), ("proxy",), rival="proxy"),
    "holds only the answer": Mechanism(("answer",), ("answer",)),
    "holds nothing": Mechanism((), ()),
}


class Sums:
    """The 486 prompts of a mechanism's task, and what it makes of them. Tasks are read from left to right."""

    def __init__(self, mechanism: Mechanism, seed: int) -> None:
        self.mechanism, self.seed, rng = mechanism, seed, np.random.default_rng(seed)
        _, self.first, _, self.second, _ = mechanism.task.split()
        self.a, self.b, self.c = np.array(list(itertools.product(OPERANDS, OPERANDS, THIRD))).T
        a, b = np.indices((10, 10))
        self.right = a * b if self.first == "*" else a + b
        """By a and b, as the next two are."""
        neighbour = self.right[a, np.where(b == 9, 8, b + 1)]
        self.proxy = np.where(rng.random(a.shape) < SLIPS, neighbour, self.right)
        self.held = self.proxy if mechanism.slips == "before" else self.right
        self.slipped = (rng.random((82, 7)) < SLIPS) & (mechanism.slips == "after")
        """By the intermediate and c."""
        if mechanism.slips == "before":  # no researcher has a label with the model's own slips
            self.proxy = np.where(rng.random(a.shape) < SLIPS, neighbour, self.right)

    def answer(self, intermediate: np.ndarray, c: np.ndarray) -> np.ndarray:
        """The right answers, as tokens. For a yes or no, the bar is 6 times c."""
        if self.second == ">":
            return TOKENS.index("no") + (intermediate > 6 * c)
        return intermediate + c if self.second == "+" else intermediate * c

    def variables(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> dict[str, np.ndarray]:
        found = {"a": a, "b": b, "intermediate": self.held[a, b], "proxy": self.proxy[a, b]}
        return found | {"answer": self.answer(self.right[a, b], c)}

    def says(self, read: list[np.ndarray], c: np.ndarray) -> np.ndarray:
        """The model's answers, given the variables that it reads."""
        if not read:
            return self.answer(np.full_like(c, 12), c)
        if self.mechanism.reads == ("answer",):
            return read[0]
        value = self.right[read[0], read[1]] if len(read) == 2 else read[0]
        return self.answer(value, c) + self.slipped[value, c]

    def tokens(self) -> np.ndarray:
        first, second, equals = (
            np.full_like(self.a, TOKENS.index(each)) for each in (self.first, self.second, "=")
        )
        return np.stack([self.a, first, self.b, second, self.c, equals], axis=1)

    def table(self) -> pl.DataFrame:
        words, value = np.array(TOKENS), self.right[self.a, self.b]
        return pl.DataFrame(
            {
                "prompt": [" ".join(line) for line in words[self.tokens()]],
                "answer": words[self.answer(value, self.c)].tolist(),
                "a": self.a,
                "b": self.b,
                "c": self.c,
                "operands": 10 * self.a + self.b,
                "intermediate": value,
                "proxy": self.proxy[self.a, self.b],
            }
        )

    def run(self, model: Any, out: Path, **options: Any) -> tuple[Run, Any]:
        """The model's run, and the model as loaded."""
        raw = Tokenizer(WordLevel({token: place for place, token in enumerate(TOKENS)}, unk_token="<end>"))
        raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        loaded = load_model(model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=raw))
        options = {"prompts": self.table(), "mark": ["second=/(?<=^. . )./"]} | options
        store = extract(loaded, answer_column="answer", out=out, **options)
        return store.run(store.extracted[0]), loaded


def config(width: int, inner: int, activation: str) -> GPT2Config:
    return GPT2Config(
        vocab_size=len(TOKENS),
        n_positions=64,
        n_embd=width,
        n_inner=inner,
        n_layer=2,
        n_head=4,
        activation_function=activation,
        initializer_range=width**-0.5,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=END,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    )
